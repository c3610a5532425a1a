"""Trained weights: storing them, and starting another model from them."""
