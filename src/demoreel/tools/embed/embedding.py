"""`demoreel.embed`."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.dataset import Dataset
from demoreel.dataset.field import Field
from demoreel.output.origin import Origin, files_digest
from demoreel.output.progress import Report
from demoreel.tools.embed.encoders import FunctionEncoder, TimmEncoder, behaviour, probe_frames
from demoreel.tools.pack.job import PackJob, checked_size, chosen_fields
from demoreel.tools.pack.shards import Encoder, Treatment

_LOCAL = "local-dir:"


def embed(
    data: Dataset | str | os.PathLike[str],
    out: str | os.PathLike[str],
    encoder: str | Callable[[np.ndarray], Any] = "resnet18",
    *,
    size: tuple[int, int] | None = None,
    fields: Iterable[str] | None = None,
    batch_size: int = 64,
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Run a frozen encoder over every frame once, and write a pack in which each camera holds float32 features [D].

    As with `pack`, a second call is free, a stopped one continues, and a pack that was made otherwise is replaced.

    Args:
        data: A dataset, a selection of one, or a path.
        out: The folder to write, here or in a bucket (s3://, gs://).
        encoder: The name of a pretrained timm model, or a function from NumPy frames [B, H, W, C] as stored to an
            array or tensor [B, D].
        size: Resize frames to this (height, width) first. With none, a timm model gets the size it was trained on.
        fields: Keep only these, besides the task and the timestamps.
        batch_size: The most frames that the encoder gets at once.
        device: Where a timm model runs. With none, on a GPU if there is one.
        overwrite: Replace the pack at `out` even if it holds data that its source no longer has.
        progress: Tell on stderr how much disk it needs and how far it is.

    Returns:
        The path of the pack, for `open`.

    Raises:
        DataError: If the source cannot be read, or `out` cannot be written or may not be replaced.

    Examples:
        >>> def mean_colour(frames):
        ...     return frames.mean(axis=(1, 2))
        >>> path = dr.embed("demos.hdf5", "features.reel", mean_colour, progress=False)
        >>> dr.open(path)[0]["image"].shape
        (20, 3)
    """
    if not (isinstance(encoder, str) or callable(encoder)):
        raise TypeError(f"encoder is a timm model's name or a function, not {type(encoder).__name__}.")
    if not (isinstance(batch_size, Integral) and batch_size >= 1):
        raise ValueError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
    size, origin = checked_size(size), Origin(data)
    settings: dict[str, Any] = {"size": size, "fields": chosen_fields(origin.given, fields)}
    cameras = _cameras(origin.given, settings["fields"])
    if isinstance(encoder, str):
        _require_eight_bits(cameras)
        settings["encoder"] = encoder
        if encoder.startswith(_LOCAL):  # unlike a published model's, these weights can change under their name
            settings["weights"] = files_digest(Path(encoder.removeprefix(_LOCAL)))
        # Loaded only if there is work to do.
        treat = partial(_by_timm, cache(partial(TimmEncoder, encoder, size, batch_size, device)))
    else:
        function = FunctionEncoder(encoder, batch_size)
        function.description["size"] = size
        settings["encoder"] = behaviour(function, [probe_frames(_at_size(one, size)) for one in cameras.values()])
        treat = partial(_as_features, function)
    job = PackJob(
        origin, settings, lambda lossless: treat(lossless) if lossless.key in cameras else lossless, overwrite
    )
    return job.write(out, Report("Embedding", quiet=not progress))


def _cameras(data: Dataset, kept: list[str] | None) -> dict[str, Field]:
    cameras = {key: data.fields[key] for key in kept or data.fields if data.fields[key].kind == "image"}
    if not cameras:
        raise ValueError(f"{data.path} has no camera{' among the chosen fields' if kept else ''} to embed.")
    return cameras


def _require_eight_bits(cameras: dict[str, Field]) -> None:
    for key, field in cameras.items():
        if field.dtype != np.uint8:
            raise ValueError(
                f"{key!r} holds {field.dtype} frames, whose range is unknown, and a timm model needs uint8. "
                "Choose the other fields, or give a function as the encoder."
            )


def _at_size(field: Field, size: tuple[int, int] | None) -> Field:
    return field if size is None else replace(field, shape=(*size, *field.shape[2:]))


def _by_timm(load: Callable[[], TimmEncoder], camera: Treatment) -> Treatment:
    model = load()
    return _as_features(model, replace(camera, stored=_at_size(camera.stored, model.size), size=model.size))


def _as_features(encoder: Encoder, camera: Treatment) -> Treatment:
    features = encoder(probe_frames(camera.stored))
    return replace(camera, stored=Field(features.shape[1:], features.dtype), encoder=encoder)
