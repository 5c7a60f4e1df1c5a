"""Show the raw structure of a dataset or an HDF5 file."""
