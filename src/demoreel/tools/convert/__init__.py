"""Write a dataset in another tool's format, and prove that nothing was lost."""
