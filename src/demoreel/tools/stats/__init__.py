"""Compute a dataset's statistics, and read and write them in the layouts of other tools."""
