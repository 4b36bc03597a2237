"""Worker processes, for code that may crash or hang, and what runs in them: native plugins and Grappler."""
