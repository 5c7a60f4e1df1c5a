"""Save an output's meaning under its new keys, with checksums that show later whether another tool has changed it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from demoreel.dataset.description import with_field
from demoreel.formats.saved_meaning import meaning_to_json, tail_checksum
from demoreel.formats.writing.base import Mapped
from demoreel.formats.writing.request import Request
from demoreel.output.job import Advance, Part, Receipt

_CHECKED_SUFFIXES = (".parquet", ".tfrecord")


def saved_meaning(request: Request, fields: Sequence[Mapped], checksums: Mapping[str, str]) -> dict[str, Any]:
    source, keys = request.data.source, {mapped.source: mapped.key for mapped in fields}
    columns = {mapped.key: with_field(request.column(mapped.source), mapped.field) for mapped in fields}
    output = replace(source, columns=columns, meaning=source.meaning.rekeyed(keys.get))
    return meaning_to_json(output) | {"episodes": len(request.data), "checksums": dict(checksums)}


def with_checksums(parts: Sequence[Part]) -> list[Part]:
    """The same parts. The first and the last of those that hold numbers also report a checksum."""
    names = [part.name for part in parts if any(suffix in part.name for suffix in _CHECKED_SUFFIXES)]
    return [_Checked(part) if part.name in (*names[:1], *names[-1:]) else part for part in parts]


def split_receipts(receipts: Mapping[str, Receipt]) -> tuple[dict[str, Receipt], dict[str, str]]:
    """The parts' own receipts, and the checksums."""
    checked = {name: receipt for name, receipt in receipts.items() if _Checked.KEY in receipt}
    own = {**receipts, **{name: receipt["own"] for name, receipt in checked.items()}}
    return own, {name: checked[name][_Checked.KEY] for name in sorted(checked)}


def write_meaning(path: Path, saved: Mapping[str, Any]) -> None:
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in saved.items())
    path.write_text(f"{{\n{lines}\n}}\n")


@dataclass(frozen=True)
class _Checked:
    part: Part
    KEY = "/checksum"  # no camera has this name

    @property
    def name(self) -> str:
        return self.part.name

    @property
    def work(self) -> int:
        return self.part.work

    @property
    def expected_bytes(self) -> int:
        return self.part.expected_bytes

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        return {"own": self.part.write(out, advance), self.KEY: tail_checksum(out)}
