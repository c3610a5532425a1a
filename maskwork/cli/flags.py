"""Command-line flags made from groups of settings, so that a flag and a YAML key are one and the same."""

from __future__ import annotations

import argparse
import typing
from typing import Any, Collection, Sequence

from maskwork.config.loading import graphcore
from maskwork.config.schema.tasks import TASK_DEFAULTS, groups_of
from maskwork.config.schema.values import Settings


class _Words(argparse.Action):
    """Keeps one word as text and several as a list, for the setting's own type to convert."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, words: Any, option: str | None = None) -> None:
        setattr(namespace, self.dest, words[0] if len(words) == 1 else words)


def _parts(annotation: Any) -> list[Any]:
    return [annotation, *(part for inner in typing.get_args(annotation) for part in _parts(inner))]


def _add_switch(group: Any, name: str, description: str, value: str = "yes|no") -> None:
    group.add_argument(f"--{name}", nargs="?", const=True, metavar=value, help=description)
    group.add_argument(f"--no_{name}", f"--no-{name}", dest=name, action="store_false", help=argparse.SUPPRESS)


def describe(group: type[Settings], name: str, task: str | None = None) -> tuple[str, str, str]:
    """A setting's description, its choices and its default, as they are shown to people."""
    field = group.model_fields[name]
    default = TASK_DEFAULTS.get(task or "", {}).get(name, field.default)
    is_choice = typing.get_origin(field.annotation) is typing.Literal
    values = default if isinstance(default, (list, tuple)) else [default]
    plain = [value for value in values if isinstance(value, (int, float, str))]
    shown = " ".join(
        ("on" if v else "off") if isinstance(v, bool) else f"{v:g}" if isinstance(v, float) else str(v) for v in plain
    )
    return field.description or "", "|".join(typing.get_args(field.annotation)) if is_choice else "", shown


def add_settings(
    parser: argparse.ArgumentParser,
    configs: Sequence[type[Settings]],
    task: str | None = None,
    without: Collection[str] = (),
) -> None:
    for settings in groups_of(*configs):
        group = parser.add_argument_group(settings.__doc__)
        for name, field in settings.model_fields.items():
            if name in without:
                continue
            description, choices, default = describe(settings, name, task)
            text = (description + (f" [{default}]" if default else "")).replace("%", "%%")
            parts = _parts(field.annotation)
            if field.annotation is bool or name == "resume":
                _add_switch(group, name, text, "CHECKPOINT" if name == "resume" else "yes|no")
            elif name != "popart_options" and any(typing.get_origin(part) in (list, tuple) for part in parts):
                group.add_argument(f"--{name}", nargs="+", action=_Words, metavar="X", help=text)
            else:
                group.add_argument(f"--{name}", metavar=choices or "X", help=text)
    names = {name for config in configs for name in config.model_fields}
    for alias, (name, _, _) in graphcore.ALIASES.items():
        if name in names:
            _add_switch(parser, alias, argparse.SUPPRESS)
    for name in graphcore.OBSOLETE if "epochs" in names else ():
        parser.add_argument(f"--{name}", nargs="?", const=True, help=argparse.SUPPRESS)


def unknown_settings(words: Sequence[str]) -> dict[str, Any]:
    """Flags that argparse does not know, for the configuration to accept or to report beside its other mistakes."""
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = found[name] = [value] if equals else []
        elif not found:
            raise argparse.ArgumentError(None, f"unexpected argument: {word}")
        else:
            values.append(word)
    return {name: values[0] if len(values) == 1 else values or True for name, values in found.items()}
