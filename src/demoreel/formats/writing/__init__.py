"""What the formats' writers share. Nothing here is imported in order to read."""
