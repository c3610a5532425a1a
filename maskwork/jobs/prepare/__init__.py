"""From settings to a job that is ready to train: its recipe, data, pixels, teacher and batch size."""
