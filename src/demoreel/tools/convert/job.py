"""One conversion: planned when it is made, and then written, verified and moved into place."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

import numpy as np

from demoreel.dataset.description import RATE_SLACK
from demoreel.dataset.view import View, locations_of, prepare_for_cluster
from demoreel.errors import DataError, OutputExistsError, listing
from demoreel.formats.writing.base import LeftOut, Options, Request, Writer, load_target
from demoreel.formats.writing.training import for_training
from demoreel.output.parts import staging_folder
from demoreel.output.progress import Report
from demoreel.output.transaction import Transaction, write_staged
from demoreel.storage.cache import digest
from demoreel.storage.locations import Location, is_remote, real_path
from demoreel.storage.outputs import output_path, require_apart, require_unaliased
from demoreel.tools.convert.conversion import Conversion
from demoreel.tools.convert.mapping import map_fields
from demoreel.tools.convert.verifying import SAMPLED_FRAMES, verify
from demoreel.tools.origin import Origin
from demoreel.version import __version__

_EPISODES_MEASURED = 8


class ConvertJob:
    def __init__(
        self, origin: Origin, out: str | os.PathLike[str], to: str, mapping: Mapping[str, str | None], options: Options
    ) -> None:
        self._writer = load_target(to)
        to = self._writer.name
        self._origin, self._out = origin, self._writer.path_at(real_path(output_path(out)))
        require_apart(locations_of(origin.original), self._out)
        _require_taken(to, self._writer, options)
        _require_convertible(to, self._writer, origin.original)
        require_true_rate(origin.data)
        cameras = {key: origin.data.fields[key] for key in origin.data.roles.cameras}
        to_rgb = [key for key, field in cameras.items() if self._writer.needs_rgb(field) and mapping.get(key, key)]
        data = for_training(origin.data, self._writer.vectors(origin.data), mapping, to_rgb)
        self._request = Request(data, options, self._out.name, self._out.parent.name)
        prepare_for_cluster(origin.data, origin.data.fields)
        fields, left_out = map_fields(self._writer, self._request, mapping)
        if with_alpha := [key for key in to_rgb if cameras[key].shape[2:] == (4,)]:
            left_out.append(LeftOut(f"the alpha of {listing(with_alpha)}", "a camera has three channels here"))
        self._output = self._writer.output(self._request, fields)
        self.opened_by = self._writer.opened_by
        self.key = digest((__version__, to, origin.fingerprint, options, fields))
        self.planned = Conversion(
            path=cast(Path, self._out),
            to=to,
            episodes=len(origin.data),
            steps=sum(self._request.lengths),
            expected_bytes=self._output.expected_bytes,
            fields=tuple(fields),
            left_out=(*left_out, *self._output.left_out),
            lacking=tuple(self._writer.lacking(self._request, fields)),
        )

    def run(self, report: Report, overwrite: bool, compare_all: bool) -> Conversion:
        self._report, self._overwrite = report, overwrite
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
        return verify(written, self._request, self.planned.fields, self._output.order, self._frames_compared)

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


def _require_taken(to: str, writer: Writer, options: Options) -> None:
    given = [name for name, value in asdict(options).items() if value is not None and value is not False]
    if refused := [name.replace("_", " ") for name in given if name not in ("size", *writer.options)]:
        raise ValueError(f"The target {to} has no option for {' or '.join(refused)}. Leave it out.")


def _require_convertible(to: str, writer: Writer, data: View) -> None:
    if not len(data):
        raise ValueError(f"This selection of {data.path} has no episode, so there is nothing to write.")
    if writer.needs_fps and data.fps is None:
        raise DataError(
            f"{data.path} does not say how many steps it has per second, and {to} needs that. Give it with fps=..."
        )


def require_true_rate(data: View) -> None:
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
