"""Build a dataset's index ahead of training, and share it as one file."""
