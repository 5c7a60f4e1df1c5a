"""Measure each episode once, and compare it with its peers. `check` and `rank` both build on this."""
