"""The JPEG frames of a pack."""

import numpy as np
import simplejpeg

from demoreel.dataset.field import Field
from demoreel.errors import DamageError
from demoreel.formats.pack import REMEDY

_MAX_SIDE = 65_500


def fits_jpeg(field: Field) -> bool:
    """Only 8-bit colour and grey frames do. Never depth or labels, where a near value is a wrong one."""
    is_plain_image = field.kind == "image" and field.dtype == np.uint8 and field.shape[2:] in ((), (1,), (3,))
    return is_plain_image and all(0 < side <= _MAX_SIDE for side in field.shape[:2])


def encode(frame: np.ndarray, quality: int) -> bytes:
    pixels = np.ascontiguousarray(frame).reshape(*frame.shape[:2], -1)
    if pixels.shape[2] == 1:
        return simplejpeg.encode_jpeg(pixels, quality, "GRAY", "Gray", fastdct=False)
    return simplejpeg.encode_jpeg(pixels, quality, "RGB", "420", fastdct=False)


def decode_into(data: bytes | memoryview, out: np.ndarray, where: object) -> None:
    try:
        decoded = simplejpeg.decode_jpeg(data, "RGB" if out.shape[2:] == (3,) else "GRAY", buffer=out)
        if decoded.shape[:2] != out.shape[:2]:
            raise ValueError("it has another size")
    except ValueError as error:
        raise DamageError(f"{where} holds a frame that does not decode ({error}). {REMEDY}") from None
