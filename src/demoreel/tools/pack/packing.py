"""`demoreel.pack`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Literal

from demoreel.dataset.view import DatasetLike
from demoreel.formats.images import check_size, fits_jpeg
from demoreel.formats.pack.writer import FieldSpec
from demoreel.output.progress import Report
from demoreel.storage.locations import Location
from demoreel.tools.origin import Origin
from demoreel.tools.pack.job import PackJob, choose_fields


def pack(
    data: DatasetLike | str | os.PathLike[str],
    out: str | os.PathLike[str],
    size: tuple[int, int] | None = None,
    frames: Literal["raw", "jpeg"] = "raw",
    quality: int = 95,
    fields: Iterable[str] | None = None,
    *,
    overwrite: bool = False,
    progress: bool = True,
) -> Location:
    """Write a dataset as a pack, which is demoreel's own format and the fastest to train on.

    A second call is free, a stopped one continues, and many ranks may call it at once. A pack at `out` that was made
    from other data or with other options is replaced once the new one is complete, unless data would be lost with it.

    Args:
        data: A dataset, a selection of one, or a path.
        out: The folder to write, here or in a bucket (s3://, gs://).
        size: The (height, width) of every frame. With none, each keeps its own.
        frames: "raw" is exactly what `Window(size=size)` gives. "jpeg" is smaller and slower, and changes pixels
            slightly; depth and labels stay exact.
        quality: Of JPEG frames, from 1 to 100.
        fields: Keep only these, besides the task and the timestamps.
        overwrite: Replace the pack at `out` even if it holds data that its source no longer has.
        progress: Tell on stderr how much disk it needs and how far it is.

    Returns:
        The path of the pack, for `open`.

    Raises:
        DataError: If the source cannot be read, or `out` cannot be written or may not be replaced.

    Examples:
        >>> path = dr.pack("demos.hdf5", "demos.reel", size=(24, 32), progress=False)
        >>> dr.open(path).fields["image"].shape
        (24, 32, 3)
    """
    if frames not in ("raw", "jpeg"):
        raise ValueError(f"frames must be 'raw' or 'jpeg', not {frames!r}.")
    if not (isinstance(quality, Integral) and 1 <= quality <= 100):
        raise ValueError(f"quality must be a whole number from 1 to 100, not {quality!r}.")
    size, origin = check_size(size), Origin(data)
    settings = {
        "size": size,
        "frames": str(frames),
        "quality": int(quality) if frames == "jpeg" else None,
        "fields": choose_fields(origin.original, fields),
    }

    def choose_spec(lossless: FieldSpec) -> FieldSpec:
        is_jpeg = frames == "jpeg" and fits_jpeg(lossless.stored)
        return replace(lossless, encoding="jpeg", quality=int(quality)) if is_jpeg else lossless

    return PackJob(origin, settings, choose_spec, overwrite).write(out, Report("Packing", quiet=not progress))
