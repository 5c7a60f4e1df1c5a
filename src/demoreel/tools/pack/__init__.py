"""Write a dataset as a pack."""
