"""A training run: its loop, its folder and checkpoints, and what it shows on the way."""
