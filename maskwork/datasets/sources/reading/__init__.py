"""The one reader that turns any container's listing into labels, splits and groups."""
