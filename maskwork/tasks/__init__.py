"""The table of tasks: one for each kind of target. Nothing else knows what a model's outputs mean."""

from __future__ import annotations

from maskwork.config.schema.training import LayoutSettings
from maskwork.core.models.spec import ModelSpec
from maskwork.errors import UserError
from maskwork.tasks.anomalies import AnomalyTask
from maskwork.tasks.base import Task
from maskwork.tasks.classes.one_label import ClassTask
from maskwork.tasks.classes.several_labels import LabelsTask
from maskwork.tasks.masks import MaskTask
from maskwork.tasks.numbers import NumberTask

TASKS: dict[str, Task] = {
    task.name: task for task in (ClassTask(), LabelsTask(), NumberTask(), MaskTask(), AnomalyTask())
}


def task_named(name: str) -> Task:
    if name not in TASKS:
        raise UserError(f"target cannot be {name!r}: this release has {', '.join(TASKS)}.")
    return TASKS[name]


def task_for(settings: LayoutSettings) -> Task:
    return task_named(settings.target_name)


def task_of(spec: ModelSpec) -> Task:
    """Of a model that has a head."""
    assert spec.target
    return task_named(spec.target)
