"""The tasks of one class and of several labels, and what they share."""
