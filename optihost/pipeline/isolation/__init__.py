"""`--isolate`: Python plugins that are imported and run only in a worker process."""
