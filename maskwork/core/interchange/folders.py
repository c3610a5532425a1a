"""A library's model folder, on disk or on the Hugging Face Hub, and the files in it."""

from __future__ import annotations

import functools
import logging
import re
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch

from maskwork.core.interchange.pickles import read_pickled
from maskwork.core.methods.base import Tensors
from maskwork.errors import UserError
from maskwork.files import read_json

log = logging.getLogger(__name__)

WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_FIRST_FILES = ("config.json", WEIGHTS_FILES[0])  # every repository that opens has one of these
_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".tar", ".ckpt")


def read_tensors(path: Path) -> dict[str, Any]:
    """The dictionary in a safetensors file or a file from `torch.save`, without the tensors of an optimiser."""
    with open(path, "rb") as file:
        has_json_header = file.read(9)[8:] == b"{"
    if path.suffix != ".safetensors" and not has_json_header:
        return read_pickled(path, skip=("optimizer", "opt", "predictor"))
    try:
        return safetensors.torch.load_file(str(path))
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None


class Folder:
    def __init__(self, path: Path | str) -> None:
        self.name = str(path)

    def find(self, file: str) -> Path | None:
        path = Path(self.name, file)
        return path if path.is_file() else None

    def json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(file)
        return read_json(path) if path else {}

    def tensors(self) -> Tensors:
        for file in WEIGHTS_FILES:
            if path := self.find(file):
                return read_tensors(path)
            if index := self.json(f"{file}.index.json"):
                shards = sorted(set(index["weight_map"].values()))
                return {name: tensor for shard in shards for name, tensor in self._shard(shard).items()}
        raise self.incomplete(f"has a config but no weights: it needs {' or '.join(WEIGHTS_FILES)}.")

    def incomplete(self, fault: str) -> UserError:
        return UserError(f"{self.name} {fault}")

    def _shard(self, file: str) -> Tensors:
        path = self.find(file) if Path(file).name == file else None
        if path is None:
            raise self.incomplete(f"lacks {file}, which its index lists. Copy or download it again.")
        return read_tensors(path)


def hub_id(model: str) -> str | None:
    """The repository that `model` names, with any `@revision`, unless it looks more like a path on this machine."""
    match = re.fullmatch(r"(hf:/+|hf[-_]hub:)?((\w[\w.-]*)/\w[\w.-]*(@\w[\w./-]*)?)", model)
    if match and (match[1] or not (Path(match[3]).exists() or model.endswith(_WEIGHTS_SUFFIXES))):
        return match[2]
    return None


class HubFolder(Folder):
    """Downloads a file when it is first asked for. Where the Hub cannot be reached, the cache stands for it."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._repository, _, revision = name.partition("@")
        self._revision = revision or None
        self._is_offline = False
        self._not_cached: set[str] = set()

    def incomplete(self, fault: str) -> UserError:
        if self._is_offline:
            return UserError(f"Hugging Face cannot be reached, and the cached copy of {self.name} {fault}")
        return super().incomplete(fault)

    def find(self, file: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub.utils import (
            EntryNotFoundError,
            GatedRepoError,
            LocalEntryNotFoundError,
            RevisionNotFoundError,
        )

        in_cache = functools.partial(hub.try_to_load_from_cache, self._repository, revision=self._revision)
        cached = in_cache(file)
        if cached is not None and not isinstance(cached, str):  # the Hub has said before that there is no such file
            return None
        if self._is_offline:  # asking again would only wait again
            return Path(cached) if cached else self._taken_as_absent(file)
        try:
            return Path(hub.hf_hub_download(self._repository, file, revision=self._revision))
        except GatedRepoError:
            raise UserError(
                f"{self._repository} is gated: its owner must let you in. Ask for access at "
                f"https://huggingface.co/{self._repository}. Once it is granted, set HF_TOKEN to a token of that "
                "account, from https://huggingface.co/settings/tokens, or log in with `hf auth login`."
            ) from None
        except RevisionNotFoundError:
            raise UserError(
                f"{self._repository} has no branch, tag or commit {self._revision}. Correct it, or leave it out."
            ) from None
        except Exception as error:  # the classes of network errors change with the library's HTTP client
            if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
                return None
            log.debug("Fetching %s of %s failed.", file, self.name, exc_info=True)
            if isinstance(error, LocalEntryNotFoundError) and any(isinstance(in_cache(f), str) for f in _FIRST_FILES):
                self._is_offline = True
                return self._taken_as_absent(file)
            raise UserError(
                f"{self.name} is not a file or folder here, and Hugging Face did not supply its {file} "
                f"({type(error).__name__}). Check the spelling; for a model on the Hub, also the connection, and "
                "that you are logged in if it is private or gated."
            ) from None

    def _taken_as_absent(self, file: str) -> Path | None:
        """A cache need not record what the repository lacks. Weights have other forms, but a config has none."""
        if file.endswith("config.json") and file not in self._not_cached:
            self._not_cached.add(file)
            log.warning(
                "Hugging Face cannot be reached, and the cached copy of %s has no %s, so it is read without one. "
                "If the model has that file, open it once while online.",
                self.name,
                file,
            )
        return None
