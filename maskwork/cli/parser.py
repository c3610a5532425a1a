"""The commands and their arguments. Each is a function in the module of its name, imported only when it is run."""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple, Sequence

from maskwork import __version__
from maskwork.cli.flags import Words, add_settings, add_switch
from maskwork.config.loading.layers import DEFAULT_RECIPES, recipe_names
from maskwork.config.schema.tasks import (
    DEFAULT_ENCODER,
    SPLITS,
    TASK_DEFAULTS,
    EvaluateConfig,
    FitConfig,
    InferenceSettings,
)
from maskwork.config.schema.training import BandSettings, LayoutSettings
from maskwork.config.schema.values import Settings
from maskwork.jobs.prepare.settings import methods_for, schemas

_ANY_MODEL = "a run folder, a weights file, a timm or transformers folder, or a Hugging Face id"
_MEAN_OR_CLS = "the mean of the normed patch tokens, or the class token"
_AS_IN_FIT = "what the head that is fitted to an encoder reads, as in fit; attentive takes that probe instead [levels]"
_SWITCHES = "Turn any switch off with --no_NAME."
_TASKS = ("pretrain", "finetune")


class Command(NamedTuple):
    summary: str
    arguments: Sequence[tuple[str, dict[str, Any]]] = ()
    settings: type[Settings] | None = None
    tasks: Sequence[str] = ()  # it takes --config, and the settings of these


def _arg(name: str, about: str | None = None, **options: Any) -> tuple[str, dict[str, Any]]:
    return name, {"help": about, **options}


def _output(metavar: str, about: str | None = None, required: bool = True) -> tuple[str, dict[str, Any]]:
    return _arg("--output", about, metavar=metavar, required=required)


_MODEL, _RUN = _arg("model", _ANY_MODEL, metavar="MODEL"), _arg("model", _ANY_MODEL, metavar="RUN")
_HELD_OUT = _arg("--split", "which samples [validation, or else what the run held out, or else test]", choices=SPLITS)
_ALL = _arg("--split", "which samples [all]", choices=SPLITS)
_FIT = [_arg("model", f"{_ANY_MODEL} [{DEFAULT_ENCODER}]", metavar="MODEL", nargs="?")]
_EVALUATE = [_RUN, _HELD_OUT, _arg("--by", "also score each value of a column, group or folder", metavar="COLUMN")]
_PROBE = [
    _MODEL,
    _arg("--data_path", "labelled images or videos"),
    _arg("--generated_data", "use generated data instead", action="store_true"),
    _arg("--generated_length", "how many generated samples have labels [200]", type=int),
    _HELD_OUT,
    _arg(
        "--pool",
        f"{_MEAN_OR_CLS}; attentive adds a probe that learns how to pool [mean]",
        choices=["mean", "cls", "attentive"],
    ),
]
_COMPARE = [
    _arg("models", f"{_ANY_MODEL}; the others are set against the first", metavar="MODEL", nargs="+"),
    _arg("--data_path", "labelled images or videos", required=True),
    _HELD_OUT,
    _arg("--metric", "such as top1, balanced_accuracy, map or rmse; auto is as for --best_by [auto]"),
    _arg("--pool", _AS_IN_FIT, choices=["levels", "mean", "cls", "attentive"]),
]
_INPUT_SIZE: dict[str, Any] = {"nargs": "+", "action": Words, "metavar": "X"}
_SELECT = [
    _arg("model", f"a run, to go on from its labels, or any encoder [{DEFAULT_ENCODER}]", metavar="MODEL", nargs="?"),
    _arg("--data_path", "the pool: a folder or a list, or several as A,B", required=True),
    _arg("--count", "how many images to choose [100]", type=int),
    _output("F.csv", "gets the paths, with empty labels; F.html shows the images"),
    _arg("--input_size", "one side, or two [as in fit]", **_INPUT_SIZE),
    _arg("--seed", "another one gives another choice [0]", type=int),
]
_EMBED = [
    _MODEL,
    _arg("--data_path", "images or videos", required=True),
    _output("F.npz", "gets the arrays `paths` and `features`"),
    _arg("--input_size", "one side, or two [the model's]", **_INPUT_SIZE),
    _ALL,
    _arg("--pool", f"{_MEAN_OR_CLS} [mean]", choices=["mean", "cls"]),
]
_PREDICT = [
    _RUN,
    _arg("files", "files, folders or lists", metavar="PATH", nargs="+"),
    _output("F.csv|DIR", "gets a row for each sample; for masks, a folder gets the masks too", required=False),
    _arg("--format", "masks as annotations to correct; an --output F.json is coco", choices=["coco", "labelme"]),
    _arg("--heat_maps", "a folder that gets, for each image, where the evidence lies", metavar="DIR"),
    _arg("--all_classes", "give the probability of every class", action="store_true"),
    _arg("--top", "how many classes to print [5]", type=int),
    _ALL,
]
_RECONSTRUCT = [
    _MODEL,
    _arg("files", metavar="FILE", nargs="+"),
    _output("F.png"),
    _arg("--mask_ratio", "the share that is hidden [the model's]", type=float),
    _arg("--seed", "decides the masks [0]", type=int),
]
_EXPORT = [
    _MODEL,
    _arg("--format", required=True, choices=["timm", "transformers", "onnx"]),
    _arg("--quantize", "for onnx: a quarter of the size, and faster on a CPU", choices=["int8"]),
    _arg("--data_path", "samples to check the quantised model on [those of the run that it was not trained on]"),
    _output("DIR"),
]
_INSPECT = [
    _arg("--batches", "how many micro-batches [1]", type=int),
    _output("F.npz|F.png", "arrays, or an image with the masks"),
]
_PLAN = [_arg("--hosts", "also print the poprun command for these hosts", nargs="+", metavar="HOST")]
_PACK = [
    _arg("data_path", "a folder, a list, or tar, zip or Parquet files", metavar="D"),
    _output("DIR"),
    _arg("--short_side", "shrink larger images to this; without it the bytes are kept", type=int),
    _arg("--num_workers", "processes [one per core]", type=int),
    _arg("--cache_dir", "where file indexes are kept [~/.cache/maskwork]"),
]
_BENCHMARK = [
    _arg("what", "the loader alone, or the model on a resident batch", choices=["data", "step"]),
    _arg("--seconds", "about how long to measure for [10]", type=float),
]
_REPORT = [
    _arg("runs", metavar="RUN", nargs="+"),
    _output("F.html", "the page [report.html, in the run if there is only one]", required=False),
    _arg("--data_path", "labelled data to score the runs on, in place of their own validation"),
    _HELD_OUT,
]

COMMANDS = {
    "fit": Command("fit a head on a frozen encoder: the quick way from a few labels to a model", _FIT, FitConfig),
    "select": Command("choose the images to label next", _SELECT, InferenceSettings),
    "pretrain": Command("pre-train an encoder without labels", tasks=["pretrain"]),
    "finetune": Command("train a model to predict classes or numbers", tasks=["finetune"]),
    "evaluate": Command("a model's metrics, overall and for each class or column", _EVALUATE, EvaluateConfig),
    "probe": Command("nearest-neighbour and linear accuracy of frozen features", _PROBE, InferenceSettings),
    "compare": Command("whether one model is better than another by more than noise", _COMPARE, InferenceSettings),
    "embed": Command("write the features of a folder", _EMBED, InferenceSettings),
    "predict": Command("predict the labels of files, folders and lists", _PREDICT, InferenceSettings),
    "reconstruct": Command("draw what an MAE makes of masked images", _RECONSTRUCT, BandSettings),
    "export": Command("write a folder for timm, transformers or ONNX", _EXPORT),
    "inspect": Command("see the first batches just as the model gets them", _INSPECT, tasks=_TASKS),
    "plan": Command("stages, memory, graphs, batch and learning rate, without an SDK or data", _PLAN, tasks=_TASKS),
    "doctor": Command("check the SDK, the devices and shared memory"),
    "pack": Command("turn a data set into tar shards", _PACK, LayoutSettings),
    "benchmark": Command("measure throughput and find what limits it", _BENCHMARK, tasks=_TASKS),
    "report": Command("one HTML page for one run or several", _REPORT),
}


def _add_arguments(parser: argparse.ArgumentParser, name: str, words: Sequence[str]) -> None:
    _, arguments, settings, tasks = COMMANDS[name]
    parser.add_argument("--json", action="store_true", help="print one JSON object, and nothing else")
    for flag, options in arguments:
        parser.add_argument(flag, **options)
    positional = [own.get("metavar") or "|".join(own["choices"]) for flag, own in arguments if flag[0] != "-"]
    parser.usage = " ".join(["maskwork", name, *positional, "[options]"])
    if tasks:
        about = f"a recipe, a YAML file, or FILE:NAME in Graphcore's format [{DEFAULT_RECIPES[tasks[0]]}]."
        parser.add_argument("--config", help=f"{about} Recipes: {', '.join(recipe_names())}")
        parser.epilog = f"Defaults in brackets apply where the recipe is silent. {_SWITCHES}"
        kinds = [kind for task in tasks for kind in (*methods_for(task).values(), schemas()[task])]
        add_settings(parser, kinds, TASK_DEFAULTS.get(name, {}), words)
    elif settings:
        parser.epilog = _SWITCHES if settings is FitConfig else None
        add_settings(parser, [settings], TASK_DEFAULTS.get(name, {}), words)


def build_parser(words: Sequence[str]) -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    """The whole parser, and that of the command among `words`. No other command gets its arguments."""
    about = "Pre-train vision transformers by hiding part of the input."
    parser = argparse.ArgumentParser(prog="maskwork", description=about)
    parser.add_argument("--version", action="version", version=f"maskwork {__version__}")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, *_) in COMMANDS.items():
        about = f"{summary[0].upper()}{summary[1:]}."
        commands.add_parser(
            name, help=summary, description=about, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
    if chosen := next((word for word in words if word in COMMANDS), ""):
        _add_arguments(commands.choices[chosen], chosen, words)
    return parser, commands.choices.get(chosen, parser)


def parse(words: Sequence[str], switches: Sequence[str] = ()) -> dict[str, Any]:
    """A command that has many settings reports unknown flags itself, beside the other mistakes."""
    parser, own = build_parser(words)
    for name in switches:
        add_switch(own, name, argparse.SUPPRESS)
    rest = parser.parse_known_args(words)[1]
    if "--help_all" in own._option_string_actions:
        for flag in {word.partition("=")[0] for word in rest if word.startswith("--") and word.strip("-=")}:
            own.add_argument(flag, dest=flag[2:], nargs="*", action=Words)
    return vars(parser.parse_args(words))
