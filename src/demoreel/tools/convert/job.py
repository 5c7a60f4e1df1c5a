"""One conversion: planned when it is made, and then written, verified and moved into place."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from demoreel.dataset.description import RATE_SLACK
from demoreel.dataset.view import View, locations_of, prepare_for_cluster
from demoreel.errors import DataError, OutputExistsError, byte_size, counted, listing
from demoreel.formats.images import check_size
from demoreel.formats.writing.base import LeftOut, Mapped, Request, Writer
from demoreel.formats.writing.training import for_training
from demoreel.formats.writing.writers import check_options
from demoreel.output.parts import staging_folder
from demoreel.output.progress import Report
from demoreel.output.transaction import Transaction, write_staged
from demoreel.storage.cache import digest
from demoreel.storage.locations import Location, is_remote, real_path
from demoreel.storage.outputs import output_path, require_apart, require_unaliased
from demoreel.tools.convert.mapping import map_fields
from demoreel.tools.convert.verifying import SAMPLED_FRAMES, verify
from demoreel.tools.origin import Origin

_WIDEST = 56  # a joined vector's long name does not widen the whole table
_EPISODES_MEASURED = 8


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

    path: Location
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
    lines = [f"{plan.path}: {plan.to}, {size}, about {byte_size(plan.expected_bytes)}"]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if plan.left_out:
        lines += ["Left out:", *(f"  {item.what}: {item.why}" for item in plan.left_out)]
    if plan.lacking:
        lines += ["Lacking for training:", *(f"  {line}" for line in plan.lacking)]
    return lines


def _form(mapped: Mapped) -> str:
    own = mapped.field
    return f"{'text' if own.kind == 'text' else own.dtype} {'x'.join(map(str, own.shape))}".rstrip()


class ConvertJob:
    """One conversion. Making it gives `planned`, and `run` writes it. `transaction.StagedJob` describes the rest."""

    def __init__(
        self,
        origin: Origin,
        out: str | os.PathLike[str],
        writer: Writer,
        mapping: Mapping[str, str | None],
        size: tuple[int, int] | None,
        options: Mapping[str, Any],
    ) -> None:
        self._origin, self._writer, self._out = origin, writer, writer.path_at(real_path(output_path(out)))
        require_apart(locations_of(origin.original), self._out)
        size, options = check_size(size), check_options(writer, options)
        _require_convertible(writer, origin.original)
        _require_true_rate(origin.data)
        cameras = {key: origin.data.fields[key] for key in origin.data.roles.cameras}
        to_rgb = [key for key, field in cameras.items() if writer.needs_rgb(field) and mapping.get(key, key)]
        data = for_training(origin.data, writer.vectors(origin.data), mapping, to_rgb)
        self._request = Request(data, options, size, self._out.name, self._out.parent.name)
        prepare_for_cluster(origin.data, origin.data.fields)
        fields, left_out = map_fields(writer, self._request, mapping)
        if with_alpha := [key for key in to_rgb if cameras[key].shape[2:] == (4,)]:
            left_out.append(LeftOut(f"the alpha of {listing(with_alpha)}", "a camera has three channels here"))
        self._output = writer.output(self._request, fields)
        self.opened_by = writer.opened_by
        self.key = digest((writer.name, writer.version, origin.fingerprint, size, options, fields))
        self.planned = Conversion(
            path=self._out,
            to=writer.name,
            episodes=len(origin.data),
            steps=sum(self._request.lengths),
            expected_bytes=self._output.expected_bytes,
            fields=tuple(fields),
            left_out=(*left_out, *self._output.left_out),
            lacking=tuple(writer.lacking(self._request, fields)),
        )

    def run(self, report: Report, overwrite: bool, compare_all: bool) -> Conversion:
        self._report, self._overwrite = report, overwrite
        self.writes_again = overwrite and self._writer.version is None
        self._frames_compared = None if compare_all else SAMPLED_FRAMES
        psnr, is_new = write_staged(self, self._out, self._report)
        if not is_new:
            self._report.say(f"{self._out} is already this conversion's output.")
            if compare_all:
                psnr = self.verify(self._out)
        return replace(self.planned, psnr=psnr)

    def write(self, transaction: Transaction) -> Location:
        return self._output.write(transaction)

    def verify(self, written: Location) -> dict[str, float]:
        self._origin.require_unchanged()
        self._report.say("Reading it back, to compare it with the source.")
        return verify(
            written,
            self._writer.reopened_as,
            self._request,
            self.planned.fields,
            self._output.order,
            self._frames_compared,
        )

    def require_replaceable(self, names: list[str]) -> None:
        out = self._out
        if foreign := self._writer.why_irreplaceable(self._request, out, names):
            raise OutputExistsError(
                f"{out} exists, and is not just a dataset of this format ({foreign}), so it is never "
                "replaced. Choose a new path, or move that away."
            )
        if not self._overwrite:
            raise OutputExistsError(
                f"{out} exists, and is not known to be this conversion's output. "
                "Choose a new path, or ask to overwrite it."
            )
        for path in self._origin.original.paths:  # the marker is beside the output, so not in a source
            if path.name == out.name and (is_remote(path) or is_remote(out)):
                require_unaliased(out, path, staging_folder(out), path.with_name(staging_folder(out).name))


def _require_convertible(writer: Writer, data: View) -> None:
    if not len(data):
        raise ValueError(f"This selection of {data.path} has no episode, so there is nothing to write.")
    if writer.needs_fps and data.fps is None:
        raise DataError(
            f"{data.path} does not say how many steps it has per second, and {writer.name} needs that. "
            "Give it with fps=..."
        )


def _require_true_rate(data: View) -> None:
    """Refuse a rate that the user gave and the timestamps contradict. It would only relabel the steps."""
    source = data.source
    if not (data.fps and source.time_key and source.options.fps == data.fps):
        return
    intervals = np.concatenate([np.diff(np.asarray(episode.timestamps)) for episode in data[:_EPISODES_MEASURED]])
    if not len(intervals := intervals[intervals > 0]):
        return
    rates = 1 / np.array([np.median(intervals), intervals.mean()])  # pauses spoil one, and uneven steps the other
    if (abs(data.fps / rates - 1) > RATE_SLACK).all():
        raise DataError(
            f"{data.path} has timestamps of {rates[0]:.4g} steps per second, so fps={data.fps:g} would play it at the "
            f"wrong speed. To lower the rate, use edit(resample=...) (--resample). If the timestamps are wrong, drop "
            f"the field {source.time_key!r}."
        )
