"""The vision transformer and its parts."""
