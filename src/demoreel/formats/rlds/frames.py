"""The JPEG and PNG frames of an RLDS output: copied where the source has such, and otherwise encoded."""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import simplejpeg

from demoreel.dataset.column import Column
from demoreel.dataset.field import Field
from demoreel.errors import DataError
from demoreel.formats.pack import jpeg
from demoreel.formats.writing.request import Request
from demoreel.storage.file_errors import raise_if_transient

CODECS = ("jpeg", "png")
_QUALITY = 95
_PNG_LEVEL = 3
_PNG_HEADER = struct.Struct(">8s8xIIBB")
_PNG_CHANNELS = {0: 1, 2: 3, 6: 4}  # by colour type


@dataclass(frozen=True)
class Frames:
    request: Request
    key: str
    codec: str
    is_copied: bool

    @property
    def stored_as(self) -> str:
        how = ", copied" if self.is_copied else f", quality {self._quality}" if self.codec == "jpeg" else ""
        return self.codec.upper() + how

    @property
    def _quality(self) -> int:
        return self.request.options.quality or _QUALITY

    def of_episode(self, position: int) -> Iterator[bytes]:
        rows = self.request.rows(self.key, position)
        if self.is_copied:
            stored = _stored(self.request.column(self.key), rows)
            yield from (self._copy(position, step, data) for step, data in enumerate(stored))
        else:
            yield from (self._encode(frame) for piece in self.request.pieces(self.key, position) for frame in piece)

    def _copy(self, position: int, step: int, data: bytes) -> bytes:
        """A frame that is not what the others are is decoded, which mends it or tells what is wrong with it."""
        if _codec_of(data, self.request.field(self.key)) == self.codec:
            return data
        return self._encode(self.request.data[position][self.key][step])

    def _encode(self, frame: np.ndarray) -> bytes:
        if self.codec == "jpeg":
            return jpeg.encode(frame, self._quality)
        from PIL import Image

        out = io.BytesIO()
        Image.fromarray(frame[..., 0] if frame.shape[2:] == (1,) else frame).save(out, "PNG", compress_level=_PNG_LEVEL)
        return out.getvalue()


def frames_of(request: Request, key: str) -> Frames | None:
    """None for a field that TFDS's images cannot hold exactly."""
    field, options = request.field(key), request.options
    channels = {"uint8": ((), (1,), (3,), (4,)), "uint16": ((), (1,))}.get(field.dtype.name, ())
    if not (field.is_picture and field.shape[2:] in channels and field.nbytes):
        return None
    stored = _codec_of(next(_stored(request.column(key), request.rows(key, 0)[:1])), field)
    if not jpeg.fits_jpeg(field):
        return Frames(request, key, "png", stored == "png")
    asked = options.codec or ("jpeg" if options.quality else None)
    codec = asked or stored or ("png" if request.data.format == "rlds" else "jpeg")  # so a repair loses nothing
    return Frames(request, key, codec, codec == stored and options.quality is None)


def _stored(column: Column, rows: np.ndarray) -> Iterator[bytes]:
    """Each row's file. From the first that cannot be had, they are empty."""
    done = 0
    if column.is_encoded:
        try:
            for data in column.encoded(rows):
                done += 1
                yield bytes(data)
        except DataError as error:
            raise_if_transient(error)  # a request that failed is no reason to encode frames again
    yield from [b""] * (len(rows) - done)


def _codec_of(data: bytes, field: Field) -> str | None:
    """None unless it is a whole JPEG or PNG file of the field's own size, channels and depth."""
    form = (*field.shape[:2], *(field.shape[2:] or (1,)), 8 * field.dtype.itemsize)
    with suppress(ValueError, KeyError, struct.error):
        if data.startswith(b"\xff\xd8") and data.rfind(b"\xff\xd9") > data.rfind(b"\xff\xda"):
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            channels = {"Gray": 1, "YCbCr": 3, "RGB": 3}[colours]
            return "jpeg" if (height, width, channels, 8) == form else None
        signature, width, height, bits, colour_type = _PNG_HEADER.unpack_from(data)
        if signature == b"\x89PNG\r\n\x1a\n" and data.rfind(b"IEND") > 0:
            return "png" if (height, width, _PNG_CHANNELS[colour_type], bits) == form else None
    return None
