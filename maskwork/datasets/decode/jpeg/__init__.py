"""The fast path for JPEG files."""
