"""`demoreel.convert`."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from demoreel.api.dataset import Dataset
from demoreel.dataset.source import Source
from demoreel.dataset.view import DatasetLike, View, view_of
from demoreel.formats import opening
from demoreel.formats.writing.writers import writer_named
from demoreel.output.progress import Report
from demoreel.tools.convert import Conversion, ConvertJob, summary_lines
from demoreel.tools.origin import Origin


def convert(
    data: DatasetLike | str | os.PathLike[str],
    out: str | os.PathLike[str],
    to: str,
    *,
    mapping: Mapping[str, str | None] | None = None,
    fps: float | None = None,
    size: tuple[int, int] | None = None,
    codec: str | None = None,
    quality: int | None = None,
    keyframe_interval: int | None = None,
    modality: bool = False,
    license: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    compare_all: bool = False,
    progress: bool = True,
    **options: Any,
) -> Conversion:
    """Write a dataset in another tool's format, read it back, and compare it with the source.

    Nothing is at `out` until that comparison has passed. A stopped call continues, and many ranks may call it at once.

    Args:
        data: A dataset, a view of one, or a path.
        out: The folder to write; for HDF5, the file. It may be in a bucket (s3://, gs://).
        to: "lerobot" (the newest), "lerobot-v3.0", "lerobot-v2.1", "rlds", "hdf5", or a plug-in that has a writer.
        mapping: A name in the output by the source's key, in place of the usual one. None leaves a field out.
        fps: Steps per second, which LeRobot needs if the files do not say. It cannot contradict their timestamps.
        size: The (height, width) of every frame. With none, each keeps its own.
        codec: Of colour frames. Depth and labels always stay exact.
        quality: Of that codec.
        keyframe_interval: LeRobot: how many video frames lie between key frames.
        modality: LeRobot: also write GR00T's modality.json.
        license: LeRobot: the licence that the dataset card states, such as "cc-by-4.0". By default it is the source's.
        dry_run: Only work out the mapping and the expected size.
        overwrite: Replace another dataset of this format at `out`, once the new one has passed.
        compare_all: Compare every frame instead of a sample. Numbers and text are always compared in full.
        progress: Tell on stderr the mapping, what is left out, and how far it is.
        **options: Those of a plug-in's writer.

    Returns:
        Where each field went and what was left out. `open` takes it in place of the path.

    Raises:
        DataError: If the source cannot be read, `out` may not be replaced, or the output fails the comparison.
        ValueError: If `to` is unknown, or an option does not fit it.

    Examples:
        >>> result = dr.convert("demos.hdf5", "demos_rlds", "rlds", codec="png", progress=False)
        >>> {one.source: one.key for one in result.fields}["image"]
        'observation/image'
        >>> dr.open(result).format
        'rlds'
    """
    options |= {"codec": codec, "quality": quality, "keyframe_interval": keyframe_interval, "license": license}
    options["modality"] = bool(modality) or None
    writer = writer_named(to, Dataset)
    job = ConvertJob(Origin(data if fps is None else _at_rate(data, fps)), out, writer, mapping or {}, size, options)
    report = Report("Converting", quiet=not progress)
    for line in summary_lines(job.planned):
        report.say(line)
    return job.planned if dry_run else job.run(report, overwrite, compare_all)


def _at_rate(data: DatasetLike | str | os.PathLike[str], fps: float) -> View:
    if not isinstance(data, DatasetLike):
        return opening.open(data, fps=fps)
    if not 0 < fps < math.inf:
        raise ValueError(f"fps must be a positive number, not {fps!r}.")
    data = view_of(data)
    reopen = partial(_with_rate, data.reopen, float(fps))
    return View(_with_rate(lambda: data.source, float(fps)), reopen, data.episodes)


def _with_rate(reopen: Callable[[], Source], fps: float) -> Source:
    source = reopen()
    return replace(source, fps=fps, options=replace(source.options, fps=fps))
