"""One module for each user action, with a function of the same name."""
