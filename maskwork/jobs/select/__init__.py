"""Choosing the samples to label next."""
