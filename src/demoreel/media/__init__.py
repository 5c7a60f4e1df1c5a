"""Pixels: decoding images and video, and resizing. Nothing here knows what a dataset is."""
