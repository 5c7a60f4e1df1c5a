"""Rank episodes from the most suspect to the least."""
