"""What people call their splits."""

from __future__ import annotations

import re
from typing import NamedTuple

TRAIN, VALIDATION, UNUSED, TEST = range(4)
SPLIT_NAMES = {TRAIN: "train", VALIDATION: "validation", TEST: "test", UNUSED: "unused"}
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainval", "trn"], TRAIN),
    **dict.fromkeys(["validation", "val", "valid", "validate", "dev", "development"], VALIDATION),
    **dict.fromkeys(["test", "testing", "tst", "holdout", "heldout", "eval", "evaluation"], TEST),
}
ALSO_CLASSES = {"train", "training", "trn", "valid", "dev", "development", "eval", "evaluation", "tst"}
_FILLERS = "s|sets?|data|dataset|images?|imgs?|pics|pictures|photos|videos?|files|samples|split|public|private"
_SPLIT_WORD = re.compile(f"({'|'.join(SPLIT_WORDS)})(?:{_FILLERS})?")


class Named(NamedTuple):
    split: int
    word: str
    is_plain: bool  # whether it says nothing else, as `Test set 2` does not, and `test_tube` does


def named_split(name: str) -> Named | None:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"[^\W\d_]+", re.sub(r"\b(hold|held)[ _-]out", r"\1out", spaced))
    found = [match[1] for match in map(_SPLIT_WORD.fullmatch, words) if match]
    splits = {SPLIT_WORDS[word] for word in found}
    if not splits or {TRAIN, TEST} <= splits:
        return None
    rest = [word for word in words if not (_SPLIT_WORD.fullmatch(word) or re.fullmatch(_FILLERS, word))]
    return Named(TRAIN if TRAIN in splits else max(splits), found[0], not rest)
