"""One reader for each file format. None imports or calls anything that a file names."""
