"""Decode JPEG, PNG and other still images to height x width x channels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import simplejpeg

from demoreel.errors import DataError
from demoreel.storage import limits

_JPEG = b"\xff\xd8\xff"
_PNG = b"\x89PNG\r\n\x1a\n"
MAGIC_BYTES = len(_PNG)
_PILLOW_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF")
_DEEP_PNG_FORMATS = {2: "rgb48le", 6: "rgba64le"}  # by PNG colour type


def looks_encoded(head: bytes) -> bool:
    return head.startswith((_JPEG, _PNG))


def require_frame(data: bytes | bytearray, where: object) -> None:
    if not any(data[:MAGIC_BYTES]):
        raise DataError(f"{where} holds an empty frame: the recorder stored no image for this step.")


def decode_image(
    data: bytes | bytearray, where: object, channels: int | None = None, fast_dct: bool = False
) -> np.ndarray:
    """Decode one frame. Padding after its end is ignored.

    With `channels`, 8-bit pixels are converted to that many; without, they stay as stored. Deeper pixels always
    stay as stored. `fast_dct` selects the JPEG transform that TensorFlow uses, in place of Pillow's and OpenCV's.
    """
    require_frame(data, where)
    with _naming_decoder_errors(where):
        if data.startswith(_JPEG) and channels in (None, 1, 3):
            return _decode_jpeg(data, where, channels, fast_dct)
        if data.startswith(_PNG) and data[24] == 16 and data[25] in _DEEP_PNG_FORMATS:
            return _decode_deep_png(data, where)
        return _decode_with_pillow(data, where, channels)


@contextmanager
def _naming_decoder_errors(where: object) -> Iterator[None]:
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # decoders raise a dozen unrelated types on bad bytes
        raise DataError(f"{where} holds a frame that does not decode ({error}). It is cut off or corrupt.") from error


def _require_size(where: object, height: int, width: int) -> None:
    limits.require_within(where, "pixels in a frame", height * width, limits.MAX_IMAGE_PIXELS)


def _decode_jpeg(data: bytes | bytearray, where: object, channels: int | None, fast_dct: bool) -> np.ndarray:
    try:
        height, width, stored, _ = simplejpeg.decode_jpeg_header(data)
        _require_size(where, height, width)
        grey = channels == 1 or (channels is None and stored == "Gray")
        return simplejpeg.decode_jpeg(data, "GRAY" if grey else "RGB", fastdct=fast_dct)
    except (ValueError, KeyError) as error:
        # Whole frames that TurboJPEG turns down: USB cameras put filler before markers, and some subsample unusually.
        if isinstance(error, ValueError) and not any(
            sign in str(error) for sign in ("extraneous bytes", "subsampling")
        ):
            raise
    if data.rfind(b"\xff\xd9") < 0:
        raise ValueError("it has no end marker")
    return _decode_with_pillow(data, where, channels)


def _decode_deep_png(data: bytes | bytearray, where: object) -> np.ndarray:
    """Pillow would drop the low byte of 16-bit colour."""
    import av

    _require_size(where, int.from_bytes(data[20:24], "big"), int.from_bytes(data[16:20], "big"))
    decoder = av.CodecContext.create("png", "r")
    decoder.thread_count = 1
    (frame,) = decoder.decode(av.Packet(bytes(data)))  # type: ignore[attr-defined]
    return frame.to_ndarray(format=_DEEP_PNG_FORMATS[data[25]])


def _decode_with_pillow(data: bytes | bytearray, where: object, channels: int | None) -> np.ndarray:
    from PIL import Image

    image: Image.Image = Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
    _require_size(where, image.height, image.width)
    deep = image.mode.startswith(("I", "F"))
    if not deep:
        mode = _PILLOW_MODES.get(channels or 0, image.mode if image.mode in _PILLOW_MODES.values() else "RGB")
        image = image if mode == image.mode else image.convert(mode)
    pixels = np.asarray(image)
    if deep:  # older Pillow widens a 16-bit PNG to 32 bits
        pixels = pixels.astype(np.uint16 if data.startswith(_PNG) else pixels.dtype.newbyteorder("="), copy=False)
    return pixels.reshape(image.height, image.width, -1)
