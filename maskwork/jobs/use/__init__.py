"""Running trained models: features, evaluation, probes, comparisons and predictions."""
