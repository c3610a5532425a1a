"""One function per user action, each wiring `maskwork.datasets` to `maskwork.core`."""
