"""Files and encodings: everything that turns bytes into messages and arrays, and back."""
