"""The commands and their arguments. Each is a function in the module of its name, imported only when it is run."""

from __future__ import annotations

import argparse
from typing import Any, Callable, NamedTuple, Sequence

from maskwork import __version__
from maskwork.cli.flags import Words, add_settings, add_switch
from maskwork.config.loading.layers import DEFAULT_RECIPES, recipe_names
from maskwork.config.schema.execution import DeviceSettings, IpuInference, TorchInference
from maskwork.config.schema.tasks import (
    DEFAULT_ENCODER,
    SPLITS,
    TASK_DEFAULTS,
    EvaluateConfig,
    FitConfig,
    FitSettings,
    InferenceSettings,
)
from maskwork.config.schema.training import BandSettings, FileSettings, LayoutSettings
from maskwork.jobs.prepare.settings import methods_for, schemas

_MODEL = "a run folder, a weights file, a timm or transformers folder, or a Hugging Face id"
_HELD_OUT = "validation, or else what the run held out, or else test"
_SWITCHES = "Defaults in brackets apply where the recipe is silent. Turn any switch off with --no_NAME."
_EVERYDAY = ["data_path", "generated_data", "output", "resume", "method", "init_from", "teacher", "finetune"]
_EVERYDAY += ["model", "input_size", "epochs", "max_steps", "global_batch_size", "batch_size", "blr", "lr", "seed"]
_EVERYDAY += ["eval_every", "device", "precision", "num_workers", "balance", "target"]
_OF_INFERENCE = ["data_path", "generated_data", "label_column", "tile", "device", "precision", "batch_size"]


# What the commands that run a frozen model have in common, and so is kept out of each one's own help.
_TOPICS = {
    "--help_data": ("how lists, labels and masks are read", [*FileSettings.model_fields]),
    "--help_hardware": (
        "the settings for GPUs, IPUs and several processes",
        [name for group in (DeviceSettings, TorchInference, IpuInference) for name in group.model_fields],
    ),
}


class Parser(argparse.ArgumentParser):
    words: Sequence[str] = ()  # of the command line, which say what the help shows

    def add_settings(self, *kinds: Any, everyday: Sequence[str] = _EVERYDAY, **options: Any) -> None:
        topics = _TOPICS if issubclass(kinds[0], InferenceSettings) else {}
        self.add_argument(
            "--help_all", action="help", help=f"show {'all other settings' if topics else 'every setting'}"
        )
        for flag, (about, _) in topics.items():
            self.add_argument(flag, action="help", help=f"show {about}")

        def is_shown(name: str) -> bool:
            if asked := [names for flag, (_, names) in topics.items() if flag in self.words]:
                return any(name in names for names in asked)
            is_own = not any(name in names for _, names in topics.values())
            return name in everyday or (is_own and "--help_all" in self.words)

        add_settings(self, kinds, everyday, is_shown, **options)


class Command(NamedTuple):
    summary: str
    add_arguments: Callable[[Parser], None]
    takes_settings: bool = True  # and so reports unknown flags itself, beside the other mistakes


def _recipe(parser: Parser, task: str | None = None, without: Sequence[str] = ()) -> None:
    default = DEFAULT_RECIPES[task or "pretrain"]
    about = (
        f"a recipe, a YAML file, or FILE:NAME in Graphcore's format [{default}]. Recipes: {', '.join(recipe_names())}"
    )
    parser.add_argument("--config", help=about)
    parser.epilog = _SWITCHES
    kinds = [
        kind for each in ([task] if task else schemas()) for kind in (*methods_for(each).values(), schemas()[each])
    ]
    parser.add_settings(*kinds, defaults=TASK_DEFAULTS.get(task or "", {}), without=without)


def _fit(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=f"{_MODEL} [{DEFAULT_ENCODER}]")
    parser.epilog = "Turn any switch off with --no_NAME."
    everyday = [
        "data_path",
        "output",
        "target",
        "label_column",
        "group_column",
        "group_pattern",
        "tile",
        *FitSettings.model_fields,
    ]
    parser.add_settings(
        FitConfig, everyday=[*everyday, "device", "precision"], defaults=TASK_DEFAULTS["fit"], without=["encoder"]
    )


def _evaluate(parser: Parser) -> None:
    parser.add_argument("model", metavar="RUN", help=_MODEL)
    _split(parser, _HELD_OUT)
    parser.add_settings(EvaluateConfig, everyday=_OF_INFERENCE)


def _split(parser: Parser, default: str) -> None:
    parser.add_argument("--split", choices=SPLITS, help=f"which samples [{default}]")


def _compare(parser: Parser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help=f"{_MODEL}; the others are set against the first")
    parser.add_argument("--data_path", required=True, help="labelled images or videos")
    _split(parser, _HELD_OUT)
    parser.add_argument(
        "--metric", help="such as top1, balanced_accuracy, map or rmse; auto is as for --best_by [auto]"
    )
    about = "what the head that is fitted to an encoder reads, as in fit; attentive takes that probe instead [levels]"
    parser.add_argument("--pool", choices=["levels", "mean", "cls", "attentive"], help=about)
    parser.add_settings(InferenceSettings, everyday=_OF_INFERENCE)


def _pooling(parser: Parser, attentive: bool = True) -> None:
    about = "the mean of the normed patch tokens, or the class token"
    about += "; attentive adds a probe that learns how to pool" if attentive else ""
    parser.add_argument(
        "--pool", choices=["mean", "cls", *(["attentive"] if attentive else [])], help=f"{about} [mean]"
    )
    parser.add_settings(InferenceSettings, everyday=_OF_INFERENCE)


def _probe(parser: Parser) -> None:
    parser.add_argument("--data_path", help="labelled images or videos")
    parser.add_argument("--generated_data", action="store_true", help="use generated data instead")
    parser.add_argument("--generated_length", type=int, help="how many generated samples have labels [200]")
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    _split(parser, _HELD_OUT)
    _pooling(parser)


def _embed(parser: Parser) -> None:
    parser.add_argument("--data_path", required=True, help="images or videos")
    parser.add_argument("--output", required=True, metavar="F.npz", help="gets the arrays `paths` and `features`")
    parser.add_argument("--input_size", nargs="+", action=Words, metavar="X", help="one side, or two [the model's]")
    _split(parser, "all")
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    _pooling(parser, attentive=False)


def _predict(parser: Parser) -> None:
    parser.add_argument("model", metavar="RUN", help=_MODEL)
    parser.add_argument("files", metavar="PATH", nargs="+", help="files, folders or lists")
    parser.add_argument(
        "--output", metavar="F.csv|DIR", help="gets a row for each sample; for masks, a folder gets the masks too"
    )
    parser.add_argument("--all_classes", action="store_true", help="give the probability of every class")
    parser.add_argument("--top", type=int, help="how many classes to print [5]")
    _split(parser, "all")
    parser.add_settings(InferenceSettings, everyday=_OF_INFERENCE)


def _reconstruct(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("files", metavar="FILE", nargs="+")
    parser.add_argument("--output", required=True, metavar="F.png")
    parser.add_argument("--mask_ratio", type=float, help="the share that is hidden [the model's]")
    parser.add_argument("--seed", type=int, help="decides the masks [0]")
    add_settings(parser, [BandSettings], (), lambda name: True)


def _export(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("--format", required=True, choices=["timm", "transformers", "onnx"])
    parser.add_argument("--quantize", choices=["int8"], help="for onnx: a quarter of the size, and faster on a CPU")
    parser.add_argument("--data_path", help="samples to check the quantised model on [the run's own]")
    parser.add_argument("--output", required=True, metavar="DIR")


def _inspect(parser: Parser) -> None:
    parser.add_argument("--batches", type=int, help="how many micro-batches [1]")
    parser.add_argument("--output", required=True, metavar="F.npz|F.png", help="arrays, or an image with the masks")
    _recipe(parser, without=["output"])


def _plan(parser: Parser) -> None:
    parser.add_argument("--hosts", nargs="+", metavar="HOST", help="also print the poprun command for these hosts")
    _recipe(parser)


def _pack(parser: Parser) -> None:
    parser.add_argument("data_path", metavar="D", help="a folder, a list, or tar, zip or Parquet files")
    parser.add_argument("--output", required=True, metavar="DIR")
    parser.add_argument("--short_side", type=int, help="shrink larger images to this; without it the bytes are kept")
    parser.add_argument("--num_workers", type=int, help="processes [one per core]")
    parser.add_argument("--cache_dir", help="where file indexes are kept [~/.cache/maskwork]")
    add_settings(parser, [LayoutSettings], (), lambda name: True)


def _benchmark(parser: Parser) -> None:
    parser.add_argument("what", choices=["data", "step"], help="the loader alone, or the model on a resident batch")
    parser.add_argument("--seconds", type=float, help="about how long to measure for [10]")
    _recipe(parser)


def _report(parser: Parser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+")
    parser.add_argument("--output", metavar="F.html", help="the page [report.html, in the run if there is only one]")
    parser.add_argument("--data_path", help="labelled data to compare the runs on, in place of their own validation")
    _split(parser, _HELD_OUT)


COMMANDS = {
    "fit": Command("fit a head on a frozen encoder: the quick way from a few labels to a model", _fit),
    "pretrain": Command("pre-train an encoder without labels", lambda parser: _recipe(parser, "pretrain")),
    "finetune": Command("train a model to predict classes or numbers", lambda parser: _recipe(parser, "finetune")),
    "evaluate": Command("a model's metrics, overall and for each class or column", _evaluate),
    "probe": Command("nearest-neighbour and linear accuracy of frozen features", _probe),
    "compare": Command("whether one model is better than another by more than noise", _compare),
    "embed": Command("write the features of a folder", _embed),
    "predict": Command("predict the labels of files, folders and lists", _predict),
    "reconstruct": Command("draw what an MAE makes of masked images", _reconstruct, False),
    "export": Command("write a folder for timm, transformers or ONNX", _export, False),
    "inspect": Command("see the first batches just as the model gets them", _inspect),
    "plan": Command("stages, memory, graphs, batch and learning rate, without an SDK or data", _plan),
    "doctor": Command("check the SDK, the devices and shared memory", lambda parser: None, False),
    "pack": Command("turn a data set into tar shards", _pack, False),
    "benchmark": Command("measure throughput and find what limits it", _benchmark),
    "report": Command("one HTML page for one run or several", _report, False),
}


def build_parser(words: Sequence[str]) -> tuple[Parser, Parser]:
    """The whole parser, and that of the command among `words`. No other command gets its arguments."""
    parser = own = Parser(prog="maskwork", description="Pre-train vision transformers by hiding part of the input.")
    parser.add_argument("--version", action="version", version=f"maskwork {__version__}")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    chosen = next((word for word in words if word in COMMANDS), None)
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=command.summary,
            description=command.summary[0].upper() + command.summary[1:] + ".",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        if name == chosen:
            own, own.words = subparser, words
            own.add_argument("--json", action="store_true", help="print one JSON object, and nothing else")
            command.add_arguments(own)
            positional = [a.metavar or "|".join(a.choices or ()) for a in own._actions if not a.option_strings]
            own.usage = " ".join(["maskwork", name, *map(str, positional), "[options]"])
    return parser, own


def parse(words: Sequence[str], switches: Sequence[str] = ()) -> dict[str, Any]:
    parser, own = build_parser(words)
    for name in switches:
        add_switch(own, name, argparse.SUPPRESS)
    known, rest = parser.parse_known_args(words)
    for flag in {word.partition("=")[0] for word in rest if word.startswith("--") and word.strip("-=")}:
        if COMMANDS[known.command].takes_settings:
            own.add_argument(flag, dest=flag[2:], nargs="*", action=Words)
    return vars(parser.parse_args(words))
