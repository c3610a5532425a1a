"""What the commands share. This is where `maskwork.datasets` and `maskwork.core` meet."""
