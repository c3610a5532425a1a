"""A stored format: its version, and the steps that bring each earlier version to the next."""

from __future__ import annotations

from typing import Any, Callable, Dict, Mapping, NamedTuple

from maskwork.errors import NewerFormat, UserError

Record = Dict[str, Any]


class Format(NamedTuple):
    version: int
    steps: Mapping[int, Callable[[Record], None]] = {}
    key: str = "format_version"

    def stamped(self, record: Mapping[str, Any]) -> Record:
        """For writing."""
        return {self.key: self.version, **record}

    def is_stamped(self, record: Mapping[str, Any]) -> bool:
        return self.key in record

    def opened(self, record: Mapping[str, Any], origin: object) -> Record:
        """In today's format, and without its version. The steps may change what `record` holds."""
        record = dict(record)
        found = str(record.pop(self.key, None))
        if not (found.isdecimal() and len(found) < 9 and int(found)):
            raise UserError(
                f"{origin} has no valid format version (found {found}); it is damaged or is not maskwork's."
            )
        if int(found) > self.version:
            raise NewerFormat(
                f"{origin} has format version {found}, and this release reads up to {self.version}. Upgrade maskwork "
                "to open it."
            )
        for version in sorted(self.steps.keys() & range(int(found), self.version)):
            self.steps[version](record)
        return record
