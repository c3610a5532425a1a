"""Masks among the data: telling them from images, and finding the one that belongs to each image."""
