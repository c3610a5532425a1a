"""The host side: sources, samplers, masks and batches. Nothing here imports `maskwork.core`."""
