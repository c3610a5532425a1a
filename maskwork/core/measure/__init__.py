"""Figures about a model: its cost, where its time goes, and the worth of its features."""
