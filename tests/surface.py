"""What users' programs can see of the product, in the form that tests/fixtures/api.json pins it."""

import contextlib
import importlib
import inspect
import io
import json
import typing

from maskwork.cli import main
from maskwork.cli.parser import build_parser
from maskwork.config.schema.tasks import TASK_DEFAULTS, EvaluateConfig, InferenceSettings
from maskwork.errors import Problems
from maskwork.jobs.prepare.settings import load_config, schemas
from maskwork.tasks import TASKS
from tests import runs

SCHEMAS = {
    **schemas(),
    "evaluate": EvaluateConfig,
    **dict.fromkeys(["probe", "embed", "predict", "compare"], InferenceSettings),
}


def defaults_of(command):
    function = getattr(importlib.import_module(f"maskwork.commands.{command}"), command)
    own = {p.name: p.default for p in inspect.signature(function).parameters.values() if p.default is not p.empty}
    schema = SCHEMAS[command](**TASK_DEFAULTS.get(command, {})).model_dump(mode="json") if command in SCHEMAS else {}
    return {**schema, **own}


def flags_of(command):
    """By flag or place: how many words it takes, whether it is required, and its default."""
    parser, defaults = build_parser([command])[1], defaults_of(command)
    places = [action for action in parser._actions if not action.option_strings]
    return {
        name: json.dumps([action.nargs, action.required, defaults.get(action.dest)])
        for action in parser._actions
        for name in action.option_strings or [f"argument {places.index(action) + 1}"]
        if not action.dest.startswith("help")
    }


def choices_of(command):
    parser = build_parser([command])[1]
    fields = SCHEMAS[command].model_fields if command in SCHEMAS else {}
    named = {action.dest: action.choices for action in parser._actions if action.choices}
    for name, field in fields.items():
        if typing.get_origin(field.annotation) is typing.Literal:
            named[name] = typing.get_args(field.annotation)
    for name, keys in {
        "best_by": lambda task: [m.key for m in task.metrics],
        "metric": lambda task: task.compared_by,
    }.items():
        named[name] = {"auto", *(key for task in TASKS.values() for key in keys(task))}  # which the tasks check
    return sorted(f"{name}={choice}" for name, choices in named.items() for choice in choices)


def recipe_values(name):
    """Those that are not the defaults, which `flags_of` has."""
    config = load_config(None, name, {}, Problems())
    defaults = defaults_of(config.task)
    changed = {key: value for key, value in config.model_dump(mode="json").items() if value != defaults[key]}
    return {key: json.dumps(value) for key, value in {"task": config.task, **changed}.items()}


def keys_in(value, above=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            if not above.endswith("time_shares."):  # which stages take any time depends on the machine
                yield above + key
                yield from keys_in(inner, f"{above}{key}.")
    elif isinstance(value, list):
        for inner in value:
            yield from keys_in(inner, above)


def result_keys(root):
    """Of each command's `--json`."""
    data, mae, tuned = runs.make_classes(root / "data"), root / "mae", root / "tuned"
    picture, small = data / "train/red/1.jpg", runs.flags(runs.settings_of("mae", data_path=data))
    (data / "validation/red/0.jpg").write_bytes((data / "train/blue/0.jpg").read_bytes())  # so that there is a mistake
    lines = [
        runs.command("mae", mae, data_path=data, eval_every=6),
        runs.command("classifier", tuned, data_path=data),
        ["evaluate", tuned, "--data_path", data],
        ["probe", mae, "--data_path", data],
        ["compare", tuned, mae, "--data_path", data],
        ["embed", mae, "--data_path", data, "--output", root / "f.npz"],
        ["predict", tuned, picture],
        ["reconstruct", mae, picture, "--output", root / "r.png"],
        ["export", tuned, "--format", "timm", "--output", root / "timm"],
        ["inspect", *small, "--output", root / "b.npz"],
        ["plan", "--config", "mae_tiny_ipu"],
        ["doctor"],
        ["pack", data, "--output", root / "pack"],
        ["benchmark", "data", *small, "--seconds", 0.05],
        ["benchmark", "step", *small, "--seconds", 0.05],
        ["report", mae],
    ]
    found = {}
    for words in lines:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert main([*map(str, words), "--json"]) == 0
        name = " ".join(words[:2]) if words[0] == "benchmark" else words[0]
        found[name] = sorted(set(keys_in(json.loads(printed.getvalue()))))
    return found
