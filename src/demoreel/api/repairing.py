"""`demoreel.repair`."""

import os
from collections.abc import Iterable
from typing import Any

from demoreel.api.dataset import Dataset
from demoreel.output.progress import Report
from demoreel.tools import repair as tool
from demoreel.tools.repair import Repair


def repair(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    to: str | None = None,
    *,
    drop_fields: str | Iterable[str] = (),
    progress: bool = True,
    **options: Any,
) -> Repair:
    """Save everything that can be proved of a damaged dataset into a new one, and list what is lost.

    It guesses no value, keeps every pixel, and never writes to `path`. Nothing is at `out` until it has been read back.

    Args:
        path: The dataset, which need not open, such as a LeRobot recording that was killed.
        out: The folder to write; for HDF5, the file. It must not exist, and may be in a bucket (s3://, gs://).
        to: A target of `convert`, or "pack". The default is the source's own format, or a pack if that has no writer.
        drop_fields: Fields to give up, such as a camera, so that the episodes that lack only those are kept.
        progress: Tell on stderr how far it is.
        **options: The keywords of `open`.

    Returns:
        What was recovered and what is lost. `open` takes it in place of the path.

    Raises:
        DataError: If nothing can be recovered, or `out` exists or cannot be written.

    Examples:
        >>> result = dr.repair("broken.hdf5", "mended.hdf5", progress=False)
        >>> [(loss.episode, loss.step) for loss in result.lost]
        [('demo_1', 5)]
        >>> [finding for finding in dr.check(result).findings if finding.severity == "error"]
        []
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"repair takes the path of a dataset, not {type(path).__name__}. A dataset has it as .path.")
    fields = [drop_fields] if isinstance(drop_fields, str) else drop_fields
    return tool.repair(path, out, to, fields, options, Report("Repairing", quiet=not progress), Dataset)
