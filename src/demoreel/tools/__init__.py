"""Tools take a dataset or a path and return plain data, which the command line presents."""
