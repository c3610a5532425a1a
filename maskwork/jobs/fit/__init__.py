"""A head on a frozen encoder: fitted in closed form, scored by cross-validation, and stored as a run."""
