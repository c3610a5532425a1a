"""Choosing the samples to train on and to score, so that no score flatters."""
