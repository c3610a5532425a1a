"""The device side: models, methods, back ends and the trainer. Nothing here imports `maskwork.datasets`."""
