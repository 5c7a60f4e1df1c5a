"""Bytes on disk: source files, and the cache of what was learnt from them."""
