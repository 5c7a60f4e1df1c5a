"""`open`, `from_episodes` and `merge`, which make a `Dataset`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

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
    **options: Any,
) -> Dataset:
    """Open a recording where it lies. Nothing is converted, and nothing is written beside it.

    Args:
        path: A dataset's folder or file, or a folder a little above it. It may be remote: s3://, gs://,
            hf://datasets/OWNER/NAME or https://.
        split: Keep only this split. With none, every episode.
        format: "lerobot", "rlds", "hdf5", "zarr", "ros", "folders", "scenes", "pack" or the name of a plug-in. With
            none, it is detected.
        fps: Steps per second, in place of what the files say.
        task: The task text of every step, in place of what the files say.
        channel_order: The order in which every camera is stored: "rgb" or "bgr". With none, it is RGB unless the
            files or the table of recorders say otherwise. Frames are served as RGB either way.
        flip: Turn every frame: "vertical" (upside down), "horizontal" (mirrored) or "both" (a half turn).
        checksums: Read everything now, and verify the checksums that the format has.
        **options: The format's own options, which its page of the manual describes. HDF5 has `episodes` (what makes
            an episode) and `length_from` (the array with one row per step). Zarr has `absent_chunks` ("missing" or
            "fill"). ROS has `align_to` (the topic whose messages are the steps), `align_by` ("hold", "nearest" or
            "interpolate") and `align_tolerance` (seconds, or a dict with those for some topics). Folders have
            `layout` (the path of a layout file).

    Returns:
        The dataset. Its values and frames are read when they are asked for.

    Raises:
        DataError: If the path, the format or the split is unknown, or nothing is readable.
        ValueError: If an option has a value that it does not take, or belongs to another format.
        TypeError: If no format has an option of that name.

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
            **options,
        )
    )


def from_episodes(
    episodes: Iterable[Mapping[str, Any]] | Mapping[str, Mapping[str, Any]],
    *,
    fps: float | None = None,
    task: str | None = None,
) -> Dataset:
    """Make a dataset of your own arrays. They are copied, one episode at a time, so later changes do not reach it.

    Args:
        episodes: A dict for each episode, in a list, a lazy sequence, a generator or a dict by id. It holds an array or
            a list for each field, whose first axis is the step. A nested dict gives keys such as "obs/state". A string
            is the same text in every step, as in `"task": "wipe"`, and a single number goes into the episode's `meta`.
            Frames may be the bytes of JPEG or PNG files, which are decoded.
        fps: Steps per second.
        task: The task text of the episodes that have no "task" of their own.

    Returns:
        The dataset. Without ids, the episodes are "episode_0", "episode_1" and so on.

    Raises:
        DataError: If an episode's arrays differ in length, or the episodes differ in their fields.
        TypeError: If an episode is not a dict.

    Examples:
        >>> data = dr.from_episodes([{"action": np.zeros((20, 7)), "success": True}], fps=30, task="wipe")
        >>> data[0], data[0].task, data[0].meta
        (<Episode 'episode_0': 20 steps>, 'wipe', {'success': True})
    """
    from demoreel.formats import own_arrays

    return Dataset(own_arrays.from_episodes(episodes, fps, task))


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
