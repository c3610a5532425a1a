"""Heads that set a sample's patches against remembered ones."""
