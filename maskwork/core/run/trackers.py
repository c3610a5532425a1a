"""Optional copies of a run's figures in TensorBoard and in Weights & Biases."""

from __future__ import annotations

import contextlib
import uuid
from pathlib import Path
from typing import Any, Callable, Mapping

from maskwork.config.schema.execution import RunSettings
from maskwork.errors import Problems
from maskwork.files import write_text
from maskwork.lazy import is_installed


def check_trackers(config: RunSettings, problems: Problems) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(config, name) and not is_installed(name):
            problems.add(f"--{name} needs a package that is not installed: pip install {name}")


class Trackers(contextlib.ExitStack):
    def __init__(self, config: RunSettings, settings: Mapping[str, Any], run: Path | None, first_step: int) -> None:
        """Without `run`, nothing is tracked."""
        super().__init__()
        self._sinks: list[Callable[[int, dict[str, float]], object]] = []
        if run and config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            writer = self.enter_context(SummaryWriter(str(run / "tensorboard"), purge_step=first_step + 1))
            self._sinks.append(lambda step, values: [writer.add_scalar(*item, step) for item in values.items()])
        if run and config.wandb:
            import wandb

            id_file = run / "wandb_id.txt"  # a resumed run continues the same tracked run
            if not id_file.exists():
                write_text(id_file, uuid.uuid4().hex[:12])
            tracked = wandb.init(
                project=config.wandb_project_name,
                name=config.wandb_run_name or run.resolve().name,
                id=id_file.read_text().strip(),
                resume="allow",
                dir=str(run),
                config=dict(settings),
            )
            self.callback(tracked.finish)
            tracked.define_metric("*", step_metric="step")
            self._sinks.append(lambda step, values: tracked.log({"step": step, **values}))

    def log(self, record: Mapping[str, Any]) -> None:
        values = {name: value for name, value in record.items() if name != "step" and isinstance(value, (int, float))}
        for sink in self._sinks:
            sink(record["step"], values)
