"""The one way that tools write a dataset: in parts, on all cores, resumably, and complete or not at all."""
