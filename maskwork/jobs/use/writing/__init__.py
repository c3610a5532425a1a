"""What `predict` writes beside its table: masks, annotations and heat maps."""
