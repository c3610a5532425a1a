"""From a file to the uint8 pixels of a crop."""
