"""Writers of small datasets in each format, for tests."""
