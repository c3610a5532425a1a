"""From a configuration to small records in which nothing is left to decide."""
