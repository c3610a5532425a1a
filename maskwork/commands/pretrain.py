"""`pretrain`: train an encoder without labels."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from maskwork.jobs.training import load_training, train


def pretrain(config: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Pre-train an encoder, and return the run's summary. `settings` are the flags of `maskwork pretrain`."""
    return train(*load_training("pretrain", config, settings), config, settings)
