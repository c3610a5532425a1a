"""The `maskwork` command. It exits with 2 for a user's mistake, 1 for a failed run, and 128 + n after signal n."""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import logging
import os
import sys
from typing import Any, Callable, Sequence

from maskwork.cli.parser import parse
from maskwork.cli.results import in_words
from maskwork.errors import Interrupted, RunFailed, UserError
from maskwork.notices import Notices, notices_to
from maskwork.wording import printable

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")


def _speaks() -> bool:
    """Of the processes that a launcher started, only the first prints notices and results."""
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0") == "0"


def _show(notice: str) -> None:
    if _speaks():  # sys.stderr is looked up each time, because a progress bar takes it over
        print(notice, file=sys.stderr, flush=True)


def call(command: str, as_json: bool, settings: dict[str, Any]) -> dict[str, Any]:
    """A command whose whole result can be large has a `for_terminal`, which leaves out what is not printed."""
    module = importlib.import_module(f"maskwork.commands.{command}")
    return getattr(module, command if as_json or not hasattr(module, "for_terminal") else "for_terminal")(**settings)


def main(words: Sequence[str] | None = None) -> int:
    return run(parse(sys.argv[1:] if words is None else words), call)


def run(arguments: dict[str, Any], action: Callable[[str, bool, dict[str, Any]], dict[str, Any]]) -> int:
    """Show the notices of `action`, and its result or its error. Gives the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot spell is no reason to fail
    name, as_json, status = arguments.pop("command"), arguments.pop("json"), 0
    try:
        with notices_to(Notices(_show), logging.INFO), contextlib.redirect_stdout(
            sys.stderr if as_json else sys.stdout
        ):
            result = action(name, as_json, arguments)
    except Interrupted as stop:
        result, status = stop.summary, 128 + stop.signal
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except (UserError, RunFailed, OSError) as error:
        print(printable(f"Error: {_explain(error)}", lines=True), file=sys.stderr)
        return 1 if isinstance(error, RunFailed) else 2
    if _speaks() and (text := json.dumps(result) if as_json else in_words(name, result)):
        print(text)
    return status


def _explain(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error)
    where = f"{error.filename}: " if error.filename else ""
    return f"{where}{error.strerror or error}. Check the path, its permissions and the free space."
