"""Which settings may change when a run is resumed."""

from __future__ import annotations

import logging
from typing import Any, Mapping

from maskwork.config.schema.execution import DeviceSettings, IpuSettings, RunSettings, TorchSettings
from maskwork.config.schema.tasks import STARTING_WEIGHTS
from maskwork.errors import Problems

log = logging.getLogger(__name__)

_NUMERICS = {"precision", "device_iterations", "ema_every", "stochastic_rounding", "half_partials", "half_accumulation"}
_EXECUTION = {name for group in (DeviceSettings, TorchSettings, IpuSettings) for name in group.model_fields} - _NUMERICS
_QUIET = {*RunSettings.model_fields, "cache_dir", "eval_samples", "max_bad_share"}
_MENTIONED = {*_EXECUTION, "data_path", "memory_cache", "epochs", "max_steps"}


def check_resumable(now: Mapping[str, Any], stored: Mapping[str, Any], problems: Problems) -> None:
    """Say what differs from the `stored` settings, and refuse whatever would alter the result unannounced."""
    if stored.get("task") != now["task"]:
        problems.add(
            f"The run to resume is a {stored.get('task')} run, not a {now['task']} one. Choose another --output."
        )
        return
    changed = {
        name: f"{name} was {stored[name]} and is now {now[name]}"
        for name in now
        if stored.get(name, now[name]) != now[name]
    }
    if str(stored.get("device")).startswith("ipu") != now["device"].startswith("ipu"):
        problems.add(
            f"{changed.pop('device')}, and an optimiser's state cannot move between an IPU and other hardware. "
            f"Start a new run from these weights with --{STARTING_WEIGHTS[now['task']]}."
        )
    new_length = bool(changed.keys() & {"epochs", "max_steps"})
    allowed = _MENTIONED | ({"warmup_epochs"} if new_length else set())
    if refused := [text for name, text in changed.items() if name not in allowed | _QUIET]:
        problems.add(
            f"Resuming would alter the result: {'; '.join(refused)}. Put the old values back, or start a new run in "
            "another --output."
        )
    elif mentioned := [text for name, text in changed.items() if name in allowed]:
        log.info("%s.%s", "; ".join(mentioned), " The schedules now span the new length." if new_length else "")
