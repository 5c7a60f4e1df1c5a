"""Rank episodes from the most suspect to the least: measure each once, and compare it with its peers."""
