"""Compare two datasets."""
