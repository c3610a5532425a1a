"""From recipes, files and flags to one validated configuration."""
