"""Take apart arrays that hold the frames of several cameras."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from demoreel.dataset.field import Field
from demoreel.formats.conventions import stored_kind
from demoreel.formats.folders.columns import WHOLE
from demoreel.formats.folders.contents import NO_OFFSET
from demoreel.formats.folders.series import ENCODED, Series, joined_key

MOST_CAMERAS = 8  # a longer axis counts steps, or is a side of a picture


def is_stack(key: str, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether one step's array is a few pictures, and not one."""
    if len(shape) < 3 or shape[0] > MOST_CAMERAS or sorted(shape[1:])[-2] <= MOST_CAMERAS:
        return False
    whole = stored_kind(key, shape, dtype)
    is_picture = whole != "numeric" and (whole != "depth" or shape[0] == 1)  # depth has no three channels
    return not is_picture and stored_kind(key, shape[1:], dtype) != "numeric"


def has_cameras_first(key: str, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether an episode's array is one film for each of a few cameras."""
    return len(shape) == 5 and shape[0] <= MOST_CAMERAS < shape[1] and stored_kind(key, shape[2:], dtype) != "numeric"


def unstacked(name: str, key: str, series: Series) -> Iterator[tuple[str, Series]]:
    """Yield a series for each camera of a stack, under its number, and any other series without an axis of one."""
    shape, dtype = series.field.shape, series.field.dtype
    is_film = has_cameras_first(key, (len(series), *shape), dtype)
    if series.holder == "values" and len(shape) == 2 and shape[0] == 1:  # as one of a simulator's environments
        yield name, replace(series, field=replace(series.field, shape=shape[1:]), data=series.data[:, 0])
        return
    if series.holder != "places" or series.field.names == ENCODED or not (is_film or is_stack(key, shape, dtype)):
        yield name, series
        return
    own = Field(shape[1:], dtype, stored_kind(key, shape[1:], dtype))
    places, within = np.repeat(series.data[:, None], shape[0], axis=1), np.arange(shape[0])
    places["row"] = np.where(places["row"] == WHOLE, 0, places["row"]) * shape[0] + within
    places["offset"] += np.where(places["offset"] == NO_OFFSET, 0, within * own.nbytes)
    cameras = places if is_film else places.T
    for number, rows in enumerate(cameras):
        camera = replace(series, field=own, data=rows.copy())
        yield joined_key(name, str(number)) if len(cameras) > 1 else name, camera
