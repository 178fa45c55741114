"""Files in: nothing here runs code that a file names."""
