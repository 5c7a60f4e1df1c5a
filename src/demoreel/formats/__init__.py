"""Readers. Each recognizes a path and returns episodes and columns; nothing past here knows a format."""
