"""What optimisation has in common on every back end."""
