"""Command-line flags made from groups of settings, so that a flag and a YAML key are one and the same."""

from __future__ import annotations

import argparse
import typing
from typing import Any, Mapping, Sequence

from pydantic.fields import FieldInfo

from maskwork.config.schema.execution import DeviceSettings, IpuInference, IpuSettings, TorchInference
from maskwork.config.schema.tasks import FitConfig, FitSettings, InferenceSettings, TrainConfig
from maskwork.config.schema.training import FileSettings
from maskwork.config.schema.values import Settings

_OF_TRAINING = ["data_path", "generated_data", "output", "resume", "method", "init_from", "teacher", "finetune"]
_OF_TRAINING += ["model", "input_size", "epochs", "max_steps", "global_batch_size", "batch_size", "blr", "lr", "seed"]
_OF_TRAINING += ["eval_every", "device", "precision", "num_workers", "balance", "target"]
_OF_FIT = ["data_path", "output", "target", "label_column", "group_column", "group_pattern", "tile", "level"]
_EVERYDAY: dict[type[Settings], list[str]] = {
    TrainConfig: _OF_TRAINING,
    FitConfig: [*_OF_FIT, *FitSettings.model_fields, "device", "precision"],
    InferenceSettings: ["data_path", "generated_data", "label_column", "tile", "device", "precision", "batch_size"],
}

# What the commands that run a frozen model have in common, and so is kept out of each one's own help.
_HARDWARE = {*DeviceSettings.model_fields, *TorchInference.model_fields, *IpuInference.model_fields}
_TOPICS = {
    "--help_data": ("how lists, labels and masks are read", {*FileSettings.model_fields}),
    "--help_hardware": ("the settings for GPUs, IPUs and several processes", _HARDWARE),
}


class Words(argparse.Action):
    """Keeps one word as text and several as a list, for the setting's own type to convert. None means yes."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, words: Any, option: str | None = None) -> None:
        setattr(namespace, self.dest, words[0] if len(words) == 1 else words or True)


def _takes_several(annotation: Any) -> bool:
    kind = typing.get_origin(annotation)
    return kind in (list, tuple) or (kind is not dict and any(map(_takes_several, typing.get_args(annotation))))


def add_switch(group: Any, name: str, description: str, value: str = "yes|no") -> None:
    group.add_argument(f"--{name}", nargs="?", const=True, metavar=value, help=description)
    group.add_argument(f"--no_{name}", f"--no-{name}", dest=name, action="store_false", help=argparse.SUPPRESS)


def _in_words(default: Any) -> str:
    if isinstance(default, (list, tuple)):
        return " ".join(filter(None, map(_in_words, default)))
    if isinstance(default, bool):
        return "on" if default else "off"
    return f"{default:g}" if isinstance(default, float) else str(default) if isinstance(default, (int, str)) else ""


def _add_setting(group: Any, name: str, field: FieldInfo, default: Any, shown: bool) -> None:
    text = f"{field.description} [{_in_words(default)}]".replace(" []", "").replace("%", "%%")
    text = text if shown else argparse.SUPPRESS
    is_choice = typing.get_origin(field.annotation) is typing.Literal
    if field.annotation in (bool, typing.Optional[bool]) or name == "resume":
        add_switch(group, name, text, "CHECKPOINT" if name == "resume" else "yes|no")
    elif _takes_several(field.annotation):
        group.add_argument(f"--{name}", nargs="+", action=Words, metavar="X", help=text)
    else:
        choices = "|".join(typing.get_args(field.annotation)) if is_choice else "X"
        group.add_argument(f"--{name}", metavar=choices, help=text)


def add_settings(
    parser: argparse.ArgumentParser, kinds: Sequence[type[Settings]], defaults: Mapping[str, Any], words: Sequence[str]
) -> None:
    """The everyday settings come first in the help, and the others under their groups' titles if `words` ask for them.

    A setting gives way to the command's own argument of that name.
    """
    taken = {"task", "encoder", *(action.dest for action in parser._actions)}
    fields = {name: field for kind in kinds for name, field in kind.model_fields.items() if name not in taken}
    everyday = next((names for kind, names in _EVERYDAY.items() if issubclass(kinds[-1], kind)), [])
    topics = _TOPICS if issubclass(kinds[-1], InferenceSettings) else {}
    if everyday:
        parser.add_argument(
            "--help_all", action="help", help="show all other settings" if topics else "show every setting"
        )
        add_switch(parser, "half", argparse.SUPPRESS)
    others, asked = set(fields), set()
    for flag, (about, names) in topics.items():
        parser.add_argument(flag, action="help", help=f"show {about}")
        others -= names
        asked |= names if flag in words else set()
    shown = asked or {*everyday, *(others if "--help_all" in words or not everyday else ())}
    titles = dict.fromkeys((name for name in everyday if name in fields), "Everyday settings")
    groups = [group for kind in kinds for group in kind.__mro__ if issubclass(group, Settings)]
    for group in sorted(groups, key=lambda group: group in (IpuInference, IpuSettings)):
        inherited = {name for base in group.__bases__ for name in getattr(base, "model_fields", ())}
        for name in (name for name in group.model_fields if name in fields and name not in inherited):
            titles.setdefault(name, group.__doc__ or "")
    sections = {title: parser.add_argument_group(title) for title in dict.fromkeys(titles.values())}
    for name, title in titles.items():
        _add_setting(sections[title], name, fields[name], defaults.get(name, fields[name].default), name in shown)
