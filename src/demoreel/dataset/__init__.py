"""The format-neutral model: fields, columns, episodes and datasets."""
