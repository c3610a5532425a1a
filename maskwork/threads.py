"""How long torch's idle threads spin before they sleep."""

from __future__ import annotations

import os

# By default they spin for milliseconds. On a busy machine that uses up their turn on the core, so every operator waits
# for a thread that is not running. Sleeping at once would slow a quiet machine instead.
SPINS = 500


def spin_briefly() -> None:
    """GNU's OpenMP reads this when torch is imported. Whoever has chosen how to wait is left alone."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
