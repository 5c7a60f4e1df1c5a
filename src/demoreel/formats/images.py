"""Encode single frames, for the formats that store them as image files, and check the size that is asked of them."""

import io
import operator

import numpy as np
import simplejpeg

from demoreel.dataset.field import Field
from demoreel.storage import limits

_PNG_LEVEL = 3  # higher levels take twice the time to save a few percent
_MAX_SIDE = 65_500


def fits_jpeg(field: Field) -> bool:
    """Only 8-bit colour and grey frames fit. Depth and labels never do, as a near value is a wrong one there."""
    is_plain_image = field.kind == "image" and field.dtype == np.uint8 and field.shape[2:] in ((), (1,), (3,))
    return is_plain_image and all(0 < side <= _MAX_SIDE for side in field.shape[:2])


def encode_jpeg(frame: np.ndarray, quality: int) -> bytes:
    pixels = np.ascontiguousarray(frame).reshape(*frame.shape[:2], -1)
    if pixels.shape[2] == 1:
        return simplejpeg.encode_jpeg(pixels, quality, "GRAY", "Gray", fastdct=False)
    return simplejpeg.encode_jpeg(pixels, quality, "RGB", "420", fastdct=False)


def encode_lossless(frame: np.ndarray, png_level: int = _PNG_LEVEL) -> bytes:
    """Return a PNG file, or for floats a TIFF file."""
    from PIL import Image

    image, out = Image.fromarray(frame[..., 0] if frame.shape[2:] == (1,) else frame), io.BytesIO()
    if frame.dtype.kind == "f":
        image.save(out, "TIFF")
    else:
        image.save(out, "PNG", compress_level=png_level)
    return out.getvalue()


def check_size(size: tuple[int, int] | None) -> tuple[int, int] | None:
    """Return the (height, width) that a user has asked for, as plain numbers."""
    if size is None:
        return None
    try:
        height, width = map(operator.index, size)
    except (TypeError, ValueError):
        height = width = 0
    if min(height, width) < 1 or height * width > limits.MAX_IMAGE_PIXELS:
        raise ValueError(f"size is (height, width), from 1 to {limits.MAX_IMAGE_PIXELS:,} pixels in all, not {size!r}.")
    return height, width
