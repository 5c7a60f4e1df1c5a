"""What `convert` returns."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from demoreel.errors import byte_size, counted
from demoreel.formats.writing.base import LeftOut, Mapped

_WIDEST = 56  # a joined vector's long name does not widen the whole table


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote, or would write. It prints as a table, and stands for its path in `open`.

    Attributes:
        path: The output's folder or file.
        to: The output's format.
        episodes: How many episodes it holds.
        steps: How many steps it holds.
        expected_bytes: An estimate of its size, made before writing.
        fields: Where each field went.
        left_out: What the output does not hold, and why.
        psnr: For each camera that was stored with loss, by the source's key, its PSNR in dB once written.
        lacking: What the format's trainer needs and the output does not have.
    """

    path: Path
    to: str
    episodes: int
    steps: int
    expected_bytes: int
    fields: tuple[Mapped, ...]
    left_out: tuple[LeftOut, ...]
    psnr: Mapping[str, float] = field(default_factory=dict)
    lacking: tuple[str, ...] = ()

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return "\n".join(summary_lines(self))


def summary_lines(plan: Conversion) -> list[str]:
    """Describe a conversion in lines, so that a line break in a name can be told from those between them."""
    size = f"{counted(plan.episodes, 'episode')}, {counted(plan.steps, 'step')}"
    rows = [(mapped.source, "->", mapped.name, _form(mapped), mapped.stored_as) for mapped in plan.fields]
    widths = [min(max(map(len, cells)), _WIDEST) for cells in zip(*rows, strict=True)]
    return [
        f"{plan.path}: {plan.to}, {size}, about {byte_size(plan.expected_bytes)}",
        *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        *["Left out:"][: len(plan.left_out)],
        *(f"  {item.what}: {item.why}" for item in plan.left_out),
        *["Lacking for training:"][: len(plan.lacking)],
        *(f"  {line}" for line in plan.lacking),
    ]


def _form(mapped: Mapped) -> str:
    own = mapped.field
    return f"{'text' if own.kind == 'text' else own.dtype} {'x'.join(map(str, own.shape))}".rstrip()
