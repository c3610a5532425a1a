"""The settings as people give them: flat, in titled groups, with their types, limits and defaults."""
