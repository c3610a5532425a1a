"""Links: which samples are not independent of each other, or of those that a model was fitted on."""
