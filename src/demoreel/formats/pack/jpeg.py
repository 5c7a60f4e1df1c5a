"""The JPEG frames of a pack."""

import numpy as np
import simplejpeg

from demoreel.errors import DamageError
from demoreel.formats.pack import REMEDY


def decode_into(data: bytes | memoryview, out: np.ndarray, where: object) -> None:
    try:
        decoded = simplejpeg.decode_jpeg(data, "RGB" if out.shape[2:] == (3,) else "GRAY", buffer=out)
        if decoded.shape[:2] != out.shape[:2]:
            raise ValueError("it has another size")
    except ValueError as error:
        raise DamageError(f"{where} holds a frame that does not decode ({error}). {REMEDY}") from None
