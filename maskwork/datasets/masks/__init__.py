"""Masks, drawn on the host with fixed shapes."""
