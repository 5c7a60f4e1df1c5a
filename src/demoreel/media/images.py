"""Decode JPEG, PNG and other still images to height x width x channels."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
import simplejpeg

from demoreel.errors import DamageError, DataError
from demoreel.storage import limits

_JPEG = b"\xff\xd8\xff"
_JPEG_SCAN, _JPEG_END = b"\xff\xda", b"\xff\xd9"
_PNG = b"\x89PNG\r\n\x1a\n"
MAGIC_BYTES = len(_PNG)
_PILLOW_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF")
_PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # by colour type; type 3 has a palette


def looks_encoded(head: bytes) -> bool:
    return head.startswith((_JPEG, _PNG))


def require_frame(data: bytes | bytearray, where: object) -> None:
    if not any(data[:MAGIC_BYTES]):
        raise DamageError(f"{where} holds an empty frame: the recorder stored no image for this step.", "empty-frame")


def decode_image(
    data: bytes | bytearray, where: object, channels: int | None = None, fast_dct: bool = False
) -> np.ndarray:
    """Decode one frame. Padding after its end is ignored.

    With `channels`, 8-bit pixels are converted to that many; without, they stay as stored. Deeper pixels always
    stay as stored. `fast_dct` selects the JPEG transform that TensorFlow uses, in place of Pillow's and OpenCV's.
    """
    try:
        if data.startswith(_JPEG) and channels in (None, 1, 3):
            return _decode_jpeg(data, where, channels, fast_dct)
        require_frame(data, where)
        if data.startswith(_PNG) and (stored := _PNG_CHANNELS.get(data[25])):
            bits = data[24]
            if bits == 16 or (bits == 8 and channels in (None, stored)):
                return _decode_png(data, where, stored, bits)
        return _decode_with_pillow(data, where, channels)
    except (DataError, MemoryError):
        raise
    except Exception as error:  # decoders raise a dozen unrelated types on bad bytes
        raise DamageError(
            f"{where} holds a frame that does not decode ({error}). It is cut off or corrupt.", "corrupt-file"
        ) from error


def decode_into(data: bytes | bytearray, out: np.ndarray) -> bool:
    """Decode a colour JPEG straight into `out`, which is contiguous. Return False if that takes `decode_image`."""
    with suppress(ValueError, KeyError):
        if (
            out.dtype == np.uint8
            and data.startswith(_JPEG)
            and (*simplejpeg.decode_jpeg_header(data)[:2], 3) == out.shape
        ):
            simplejpeg.decode_jpeg(data, "RGB", fastdct=False, buffer=out)
            return True
    return False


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
    return _decode_with_pillow(data, where, channels)


def _decode_png(data: bytes | bytearray, where: object, channels: int, bits: int) -> np.ndarray:
    """FFmpeg is faster than Pillow, verifies the checksums, and keeps the low byte of 16-bit colour."""
    import av

    _require_size(where, int.from_bytes(data[20:24], "big"), int.from_bytes(data[16:20], "big"))
    if data.rfind(b"IEND") < 0:
        raise ValueError("it has no end marker")
    decoder: Any = av.CodecContext.create("png", "r")
    decoder.thread_count, decoder.options = 1, {"err_detect": "crccheck+explode"}
    (frame,) = decoder.decode(av.Packet(bytes(data)))
    decoded, item = len(frame.format.components), bits // 8  # a colour marked as transparent adds a channel
    strides = (frame.planes[0].line_size, decoded * item, item)
    pixels = np.ndarray((frame.height, frame.width, channels), f">u{item}", frame.planes[0], strides=strides)
    return np.ascontiguousarray(pixels, f"u{item}")


def _decode_with_pillow(data: bytes | bytearray, where: object, channels: int | None) -> np.ndarray:
    from PIL import Image

    # Pillow would decode the padding after a cut as pixels.
    if data.startswith(_JPEG) and data.rfind(_JPEG_END) <= data.rfind(_JPEG_SCAN):
        raise ValueError("it has no end marker")
    image: Image.Image = Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
    _require_size(where, image.height, image.width)
    if not image.mode.startswith(("I", "F")):  # 8 bits or fewer
        stored = image.mode if image.mode in _PILLOW_MODES.values() else "L" if image.mode == "1" else "RGB"
        mode = _PILLOW_MODES.get(channels or 0, stored)
        image = image if mode == image.mode else image.convert(mode)
    pixels = np.asarray(image)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False).reshape(image.height, image.width, -1)
