"""The decoders that a layout can name, for frames whose pixels stand for other values.

Each takes a frame as it is stored, and then that step's value of each field in the stream's `using`.
"""

from collections.abc import Callable

import numpy as np


def _depth_in_rgb(frame: np.ndarray, near: float = 0.0, far: float = 1.0) -> np.ndarray:
    """The three bytes of a pixel are one number, which runs from the near plane to the far one."""
    share = frame[..., :3].astype(np.float64) @ (65536, 256, 1) / (2**24 - 1)
    return (near + share * (far - near)).astype(np.float32)[..., None]


def _depth_in_halves(frame: np.ndarray) -> np.ndarray:
    """The top half of a grey frame holds the low bytes, and the bottom half the high ones."""
    low, high = np.split(frame[..., :1].astype(np.uint16), 2)
    return low + 256 * high


def _depth_in_quarters(frame: np.ndarray) -> np.ndarray:
    """RealSense's L515 counts quarters of a millimetre. This gives millimetres."""
    return frame.astype(np.float32) / 4


DECODERS: dict[str, Callable[..., np.ndarray]] = {
    "depth_in_rgb": _depth_in_rgb,
    "depth_in_halves": _depth_in_halves,
    "depth_in_quarters": _depth_in_quarters,
}
