"""Batch samplers: which samples form each batch, and at what shape."""
