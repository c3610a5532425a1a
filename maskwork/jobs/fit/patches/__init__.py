"""Heads that read each patch token: for masks, for anomalies, and for small things."""
