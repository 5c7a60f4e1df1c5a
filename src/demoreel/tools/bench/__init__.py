"""Measure how fast this machine serves a dataset."""
