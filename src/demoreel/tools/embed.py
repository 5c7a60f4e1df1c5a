"""`demoreel.embed`: turn frames into features, with the caller's function or a pretrained model from timm."""

import copy
import hashlib
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.field import Field, at_size
from demoreel.dataset.view import DatasetLike, View
from demoreel.errors import DataError, needing_extra, suggestion
from demoreel.formats.images import check_size
from demoreel.output.listing import files_digest
from demoreel.output.progress import Report
from demoreel.storage.locations import Location
from demoreel.tools.origin import Origin
from demoreel.tools.pack import Encoder, FieldSpec, PackJob, choose_fields

_ON_DEVICE = ("_model", "_mean", "_std")
_LOCAL = "local-dir:"


class _FunctionEncoder:
    """Encodes with the caller's function. Calls are made one at a time, so it need not be thread-safe."""

    wants_gpu = True  # for all that is known

    def __init__(self, function: Callable[[np.ndarray], Any], batch_size: int) -> None:
        self._function = function
        self._lock = threading.Lock()
        self.batch_size = batch_size
        named = function if hasattr(function, "__qualname__") else type(function)
        self.description: dict[str, Any] = {"name": named.__qualname__, "library": None}

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        with self._lock:
            result = self._function(frames.copy())  # its own, to keep or to change
            if hasattr(result, "detach"):  # a torch tensor, on any device
                result = result.detach().float().cpu().numpy()
            features = np.asarray(result)
            if features.dtype.kind not in "buif" or features.ndim != 2 or len(features) != len(frames):
                raise ValueError(
                    f"For frames of shape {frames.shape}, the encoder returned {features.dtype} {features.shape}. "
                    f"It must return numbers of shape ({len(frames)}, D)."
                )
            return features.astype(np.float32)


def _probe_frames(field: Field) -> np.ndarray:
    """Two frames that are the same on every run: a fine pattern, and a ramp from dark to bright."""
    count = int(np.prod(field.shape))
    places = np.arange(count, dtype=np.uint64)
    levels = np.stack([(places * places * 2_654_435_761 >> 13) % 256, places * 256 // max(1, count)])
    return (levels / 255 if field.dtype.kind == "f" else levels).astype(field.dtype).reshape(2, *field.shape)


class _TimmEncoder:
    """Gives a timm model's pooled features, of whole frames that are normalized as its training data was."""

    def __init__(self, name: str, size: tuple[int, int] | None, batch_size: int, device: str | None) -> None:
        with needing_extra("embed", f"The encoder {name!r}"):
            import timm
            import torch
        self._wanted, self._device, self.wants_gpu = device, _device(device), device != "cpu"
        self._model = _pretrained(name).eval().requires_grad_(False).to(self._device)
        config = timm.data.resolve_model_data_config(self._model)
        self.size: tuple[int, int] = size or tuple(config["input_size"][1:])
        self._mean, self._std = (
            torch.tensor(config[part], device=self._device).reshape(-1, 1, 1) for part in ("mean", "std")
        )
        self._lock = threading.Lock()
        self.batch_size = batch_size
        self.description: dict[str, Any] = {
            "name": name,
            "library": f"timm {timm.__version__}",
            "weights": self._model.pretrained_cfg.get("hf_hub_id") or self._model.pretrained_cfg.get("url"),
            "size": list(self.size),
            "mean": list(config["mean"]),
            "std": list(config["std"]),
        }

    def __getstate__(self) -> dict[str, Any]:
        """Include the weights, so that no other machine downloads them. Each chooses a device of its own."""
        return vars(self) | {name: copy.deepcopy(getattr(self, name)).cpu() for name in _ON_DEVICE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        device = _device(state["_wanted"])
        vars(self).update(state, _device=device, **{name: state[name].to(device) for name in _ON_DEVICE})

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        import torch

        with self._lock, torch.inference_mode():
            pixels = torch.from_numpy(frames.reshape(*frames.shape[:3], -1)).to(self._device).permute(0, 3, 1, 2)
            colour = pixels[:, :3] if pixels.shape[1] >= 3 else pixels[:, :1]  # grey is spread over all three
            try:
                features = self._model((colour.float() / 255 - self._mean) / self._std)
            except AssertionError as error:  # how timm refuses a size
                raise ValueError(f"{self.description['name']} cannot take frames of {self.size}: {error}") from error
            return features.flatten(1).float().cpu().numpy()


def _device(wanted: str | None) -> Any:
    import torch

    found = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=wanted or found).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {wanted!r} cannot be used: {str(error).splitlines()[0]}") from error


def _pretrained(name: str) -> Any:
    import timm

    if ":" not in name and not timm.is_model(name):  # a prefix such as "hf-hub:" names another source
        raise ValueError(f"timm has no model {name!r}.{suggestion(name, timm.list_models())}")
    try:
        return timm.create_model(name, pretrained=True, num_classes=0)
    except (OSError, RuntimeError) as error:
        raise DataError(
            f"The weights of {name!r} cannot be loaded: {error}\n  They are downloaded on first use. "
            "Without a network, copy the model's folder here and name it as 'local-dir:FOLDER'."
        ) from error


def embed(
    data: DatasetLike | str | os.PathLike[str],
    out: str | os.PathLike[str],
    encoder: str | Callable[[np.ndarray], Any] = "resnet18",
    *,
    size: tuple[int, int] | None = None,
    fields: Iterable[str] | None = None,
    batch_size: int = 64,
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Location:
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
    size, origin = check_size(size), Origin(data)
    settings: dict[str, Any] = {"size": size, "fields": choose_fields(origin.original, fields)}
    cameras = _cameras(origin.original, settings["fields"])
    if isinstance(encoder, str):
        for key, field in cameras.items():
            if field.dtype != np.uint8:
                raise ValueError(
                    f"{key!r} holds {field.dtype} frames, whose range is unknown, and a timm model needs uint8. "
                    "Choose the other fields, or give a function as the encoder."
                )
        settings["encoder"] = encoder
        if encoder.startswith(_LOCAL):  # unlike a published model's, these weights can change under their name
            settings["weights"] = files_digest(Path(encoder.removeprefix(_LOCAL)))
        # Loaded only if there is work to do.
        choose_spec = partial(_by_timm, cache(partial(_TimmEncoder, encoder, size, batch_size, device)))
    else:
        function = _FunctionEncoder(encoder, batch_size)
        function.description["size"] = size
        # A function is known by what it returns, since its name says nothing of its weights.
        features = (function(_probe_frames(at_size(camera, size))).tobytes() for camera in cameras.values())
        settings["encoder"] = hashlib.sha256(b"".join(features)).hexdigest()[:32]
        choose_spec = partial(_as_features, function)
    job = PackJob(
        origin, settings, lambda lossless: choose_spec(lossless) if lossless.key in cameras else lossless, overwrite
    )
    return job.write(out, Report("Embedding", quiet=not progress))


def _cameras(data: View, kept: list[str] | None) -> dict[str, Field]:
    cameras = {key: data.fields[key] for key in kept or data.fields if data.fields[key].kind == "image"}
    if not cameras:
        raise ValueError(f"{data.path} has no camera{' among the chosen fields' if kept else ''} to embed.")
    return cameras


def _by_timm(load: Callable[[], _TimmEncoder], camera: FieldSpec) -> FieldSpec:
    model = load()
    return _as_features(model, replace(camera, stored=at_size(camera.stored, model.size), size=model.size))


def _as_features(encoder: Encoder, camera: FieldSpec) -> FieldSpec:
    features = encoder(_probe_frames(camera.stored))
    return replace(camera, stored=Field(features.shape[1:], features.dtype), encoder=encoder)
