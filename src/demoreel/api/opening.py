"""`open` and `merge`, which make a `Dataset`."""

import os
from collections.abc import Iterable, Mapping

from demoreel.api.dataset import Dataset
from demoreel.formats import opening


def open(
    path: str | os.PathLike[str],
    *,
    split: str | None = None,
    format: str | None = None,
    fps: float | None = None,
    task: str | None = None,
    channel_order: str | None = None,
    flip: str | None = None,
    checksums: bool = False,
    episodes: str | None = None,
    length_from: str | None = None,
    absent_chunks: str | None = None,
    align_to: str | None = None,
    align_by: str | None = None,
    align_tolerance: float | Mapping[str, float] | None = None,
) -> Dataset:
    """Open a recording where it lies. Nothing is converted, and nothing is written beside it.

    Args:
        path: A dataset's folder or file, or a folder a little above it. It may be remote: s3://, gs://,
            hf://datasets/OWNER/NAME or https://.
        split: Keep only this split. With none, every episode.
        format: "lerobot", "rlds", "hdf5", "zarr", "ros", "scenes" or "pack". With none, it is detected.
        fps: Steps per second, in place of what the files say.
        task: The task text of every step, in place of what the files say.
        channel_order: The order in which every camera is stored: "rgb" or "bgr". With none, it is RGB unless the
            files or the table of recorders say otherwise. Frames are served as RGB either way.
        flip: Turn every frame: "vertical" (upside down), "horizontal" (mirrored) or "both" (a half turn).
        checksums: Read everything now, and verify the checksums that the format has.
        episodes: HDF5: what makes an episode, where the layout does not tell. A pattern of groups ("runs/*"),
            "/" for each file, or the arrays that flag last steps ("terminals,timeouts").
        length_from: HDF5: the array that has one row per step, where arrays disagree and none is an action.
        absent_chunks: Zarr: whether a chunk that is not there is "missing", or holds the "fill" value. With none, it
            is missing unless there are signs that the writer left it out.
        align_to: ROS: the topic whose messages are the steps. With none, steps come at the rate `fps`; without that
            too, a camera or the joint states are chosen.
        align_by: ROS: what a step takes from each topic: "hold" (the latest message, and the default), "nearest" or
            "interpolate".
        align_tolerance: ROS: how many seconds a message may be from its step, or a dict with that for some
            topics. With none, three of its topic's usual gaps.

    Returns:
        The dataset. Its values and frames are read when they are asked for.

    Raises:
        DataError: If the path, the format or the split is unknown, or nothing is readable.
        ValueError: If another option has a value that it does not take.

    Warns:
        DataWarning: Once, if only a part is readable. A large remote RLDS or LeRobot dataset opens from its metadata,
            so this warning and that error may come later, when it is indexed.

    Examples:
        >>> data = dr.open("demos.hdf5")
        >>> data.format, len(data), sorted(data.fields)
        ('hdf5', 4, ['action', 'image', 'state', 'task'])
    """
    return Dataset(
        opening.open(
            path,
            split=split,
            format=format,
            fps=fps,
            task=task,
            channel_order=channel_order,
            flip=flip,
            checksums=checksums,
            episodes=episodes,
            length_from=length_from,
            absent_chunks=absent_chunks,
            align_to=align_to,
            align_by=align_by,
            align_tolerance=align_tolerance,
        )
    )


def merge(datasets: Iterable[Dataset] | Mapping[str, Dataset]) -> Dataset:
    """Join the episodes of several datasets, in order. To train on datasets whose fields differ, use `Mix`.

    Dimensions that have the same names in another order are put in the first dataset's order.

    Args:
        datasets: Datasets with the same fields and rate, in a list or in a dict by name.

    Returns:
        One view of them all. An episode's id gains its dataset's position or name, as in "1/demo_3".

    Raises:
        DataError: If the datasets differ in their fields or their rate.

    Examples:
        >>> data = dr.open("demos.hdf5")
        >>> [episode.id for episode in dr.merge({"monday": data[:2], "tuesday": data[3:]})]
        ['monday/demo_0', 'monday/demo_1', 'tuesday/demo_3']
    """
    from demoreel.dataset import merging

    return Dataset(merging.merge(datasets))
