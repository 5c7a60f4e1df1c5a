"""The C library in this folder, which `hatch_build.py` compiles on install. ctypes releases the GIL for each call.

This module imports only the standard library, since the build reads `library_name` from it.
"""

import ctypes
import sys
import zlib
from ctypes import POINTER, c_bool, c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent


class Job(ctypes.Structure):
    """What all frames of one call to `edit_frames` share."""

    _fields_ = tuple(
        (name, c_int64)
        for name in (
            *("samples", "frames_each", "height", "width", "channels", "frame_stride", "row_stride"),
            *("new_height", "new_width", "out_frame_stride", "out_row_stride", "out_plane_stride"),
        )
    )


class Change(ctypes.Structure):
    """What `edit_frames` does to one sample. A row of a NumPy table of doubles can stand for it."""

    _fields_ = tuple(
        (name, c_double)
        for name in (
            *("top", "left", "height", "width", "flips_rows", "flips_columns"),
            *("hue", "brightness", "contrast", "saturation"),
        )
    )


# The result and the arguments of each function. The C files say what they mean.
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "has_avx2": (c_bool, []),
    "edit_frames": (c_bool, [POINTER(Job), c_void_p, c_void_p, c_void_p, c_double, c_void_p, c_void_p]),
    "jitter_floats": (None, [c_void_p, c_int64, c_int64, c_int64, c_void_p, c_double]),
    "split_channels": (None, [c_void_p, c_int64, c_int64, c_void_p]),
    "yuv_to_rgb": (None, [c_void_p, c_void_p]),
    "read_cached": (c_int64, [c_void_p, c_int64, c_void_p, c_int64, c_void_p]),
    "take_rows": (c_bool, [c_void_p, c_int64, c_int64, c_void_p, c_int64, c_void_p]),
    "take_from_arrays": (c_bool, [*[c_void_p] * 4, *[c_int64] * 4, c_void_p]),
}


@cache
def library() -> ctypes.CDLL:
    """The fastest build that this processor can run. All builds give the same values."""
    baseline = load("baseline")
    return load("avx2") if baseline.has_avx2() else baseline


def load(build: str) -> ctypes.CDLL:
    path = FOLDER / library_name(build)
    if not path.exists():
        raise ImportError(
            f"{path} is missing, so demoreel's C library was not built from this source. "
            "Install demoreel again; in a checkout, run `pip install -e .`."
        )
    loaded = ctypes.CDLL(str(path))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def library_name(build: str) -> str:
    """The name holds a checksum of the source, so that a checkout never loads a build of other code."""
    checksum = zlib.crc32(b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.[ch]"))))
    return f"kernels-{checksum:08x}-{build}.{'dll' if sys.platform == 'win32' else 'so'}"
