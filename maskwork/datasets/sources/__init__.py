"""Where samples come from: folders, lists, packs and generators."""
