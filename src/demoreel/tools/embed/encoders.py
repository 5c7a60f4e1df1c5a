"""The two kinds of encoder: the caller's own function, and a pretrained model from timm."""

import copy
import hashlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from demoreel.dataset.field import Field
from demoreel.errors import DataError, needing_extra, suggestion

_ON_DEVICE = ("_model", "_mean", "_std")


class FunctionEncoder:
    """Calls are made one at a time, so the function need not be thread-safe."""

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


def behaviour(encoder: FunctionEncoder, frames: list[np.ndarray]) -> str:
    """A function's name says nothing of its weights, so it is told from others by what it returns."""
    return hashlib.sha256(b"".join(encoder(batch).tobytes() for batch in frames)).hexdigest()[:32]


def probe_frames(field: Field) -> np.ndarray:
    """Two frames that are the same on every run: a fine pattern, and a ramp from dark to bright."""
    count = int(np.prod(field.shape))
    places = np.arange(count, dtype=np.uint64)
    levels = np.stack([(places * places * 2_654_435_761 >> 13) % 256, places * 256 // max(1, count)])
    return (levels / 255 if field.dtype.kind == "f" else levels).astype(field.dtype).reshape(2, *field.shape)


class TimmEncoder:
    """The model's pooled features, of whole frames that are normalized as its training data was."""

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
        """With its weights, so that no other machine downloads them. Each chooses a device of its own."""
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
