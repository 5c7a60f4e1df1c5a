"""Decode a chunk, or learn its size from its headers.

Only the codecs named here are ever run, because numcodecs has others that unpickle.
"""

import bz2
import lzma
import struct
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from demoreel.dataset.field import TEXT, as_text

Read = Callable[[int, int], Any]  # offset and size, to bytes
BLOSC_HEADER = struct.Struct("<BBBBIII")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_REPEAT_BLOCK = 1
TEXT_CODEC = "vlen-utf8"
_STREAMS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "zlib": lambda _: zlib.decompressobj(),
    "gzip": lambda _: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "bz2": lambda _: bz2.BZ2Decompressor(),
    "lzma": lambda config: (
        lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=config["filters"])
        if config.get("format") == lzma.FORMAT_RAW
        else lzma.LZMADecompressor(memlimit=1 << 30)
    ),
}
_SIZED = ("blosc", "zstd", "lz4")
_FILTERS = ("shuffle", "delta", "fixedscaleoffset", "quantize", "bitround", "packbits", "astype")
_CHECKSUMS = ("crc32", "adler32", "fletcher32")
_PLAIN_IMAGES = ("imagecodecs_jpeg", "imagecodecs_png")
# The options of each that bear on decoding. The others differ between the copies of these codecs that recorders keep.
_IMAGES = {"imagecodecs_jpegxl": ("keeporientation",), "imagecodecs_jpeg2k": ("planar",)}
_PACKAGES = dict.fromkeys((*_SIZED, *_FILTERS, *_CHECKSUMS), "numcodecs") | dict.fromkeys(_IMAGES, "imagecodecs")
_EXTRAS = {"numcodecs": "zarr", "imagecodecs": "zarr-images"}
KNOWN = frozenset((TEXT_CODEC, "crc32c", *_STREAMS, *_PLAIN_IMAGES, *_PACKAGES))


class Codec(NamedTuple):
    name: str
    config: dict[str, Any]

    @property
    def is_image(self) -> bool:
        return self.name in (*_IMAGES, *_PLAIN_IMAGES)


def installed_packages() -> list[str]:
    return [package for package in _EXTRAS if find_spec(package)]


def missing_package(codecs: Iterable[Codec], installed: list[str]) -> str | None:
    """Return the end of a sentence about an array, if its codecs need a package that is not installed."""
    for codec in codecs:
        if (package := _PACKAGES.get(codec.name)) and package not in installed:
            command = f"pip install 'demoreel[{_EXTRAS[package]}]'"
            return f"is stored with the codec {codec.name}, which needs the package {package}. Run: {command}"
    return None


def decode(codec: Codec, data: Any, most: int, where: str) -> Any:
    """Undo a codec on bytes or an array. Raises some exception if they are corrupt or unpack to over `most` bytes."""
    if codec.name in _STREAMS:
        stream = _STREAMS[codec.name](codec.config)
        decoded = stream.decompress(data, most + 1)
        if not stream.eof:
            raise ValueError(f"its {codec.name} stream does not end where the chunk does")
        return decoded
    if codec.name == "crc32c":
        return without_checksum(bytes(data))
    if codec.name == TEXT_CODEC:
        return _texts(bytes(data))
    if codec.is_image:
        return _image(codec, bytes(data), where)
    if codec.name in _SIZED:
        view = memoryview(data).cast("B")
        if (size := claimed_size(codec.name, lambda at, count: view[at : at + count], len(view)) or 0) > most:
            raise ValueError(f"it claims {size:,} bytes")
        return decompressor(codec.name)(data)
    import numcodecs

    return numcodecs.get_codec({**codec.config, "id": codec.name}).decode(data)


@cache
def decompressor(name: str) -> Callable[..., Any]:
    """Return the decoder of a codec whose streams describe themselves. It takes the bytes, and perhaps an output."""
    import numcodecs

    return numcodecs.get_codec({"id": name}).decode


def without_checksum(data: bytes) -> bytes:
    if len(data) < 4 or google_crc32c.value(data[:-4]) != int.from_bytes(data[-4:], "little"):
        raise ValueError("it fails its checksum")
    return data[:-4]


def _texts(data: bytes) -> np.ndarray:
    """Decode a count, and then each text after its length. numcodecs would allocate for the count unchecked."""
    texts, at = [], 4
    while at < len(data):
        start = at + 4
        at = start + int.from_bytes(data[at:start], "little")
        texts.append(as_text(data[start:at]))
    if at != len(data) or len(texts) != int.from_bytes(data[:4], "little"):
        raise ValueError("its texts do not end where it does")
    return np.array(texts, TEXT)


def _image(codec: Codec, data: bytes, where: str) -> np.ndarray:
    if codec.name in _PLAIN_IMAGES:
        from demoreel.media.images import decode_image

        return decode_image(data, where)
    import imagecodecs

    options = {name: codec.config.get(name) for name in _IMAGES[codec.name]}
    return getattr(imagecodecs, f"{codec.name.removeprefix('imagecodecs_')}_decode")(data, numthreads=1, **options)


class BloscHeader(NamedTuple):
    version: int
    codec_version: int
    flags: int
    item_bytes: int
    size: int
    block_size: int
    stored_size: int


def claimed_size(codec: str, read: Read, stored_size: int) -> int | None:
    """Return the size of the decoded bytes, if the codec's headers tell it. Raises ValueError for bad ones."""
    if codec == "blosc":
        return blosc_header(read, stored_size).size
    if codec == "zstd":
        return _zstd_size(read, stored_size)
    if codec in ("lz4", "gzip"):
        return _number(read, stored_size, 0 if codec == "lz4" else stored_size - 4, 4)
    return None


def blosc_header(read: Read, stored_size: int) -> BloscHeader:
    """Read and check a header. Blosc trusts the size in it, and would read past the end of a chunk that is cut off."""
    if stored_size < BLOSC_HEADER.size:
        raise ValueError("it ends inside its header")
    header = BloscHeader(*BLOSC_HEADER.unpack(read(0, BLOSC_HEADER.size)))
    if header.stored_size != stored_size:
        raise ValueError(f"it has {stored_size:,} of the {header.stored_size:,} bytes that its header gives")
    return header


def _zstd_size(read: Read, stored_size: int) -> int | None:
    """Return a frame's decoded size, after checking that its blocks end with the chunk. RFC 8878 gives the layout."""
    descriptor = _number(read, stored_size, 4, 1)
    if bytes(read(0, 4)) != _ZSTD_MAGIC:
        raise ValueError("it is not a Zstandard frame")
    is_one_segment = descriptor >> 5 & 1
    at = 6 - is_one_segment + (0, 1, 2, 4)[descriptor & 3]
    width = (is_one_segment, 2, 4, 8)[descriptor >> 6]
    size = _number(read, stored_size, at, width) + (256 if width == 2 else 0) if width else None
    at, block = at + width, 0
    while not block & 1:
        block = _number(read, stored_size, at, 3)
        at += 3 + (1 if block >> 1 & 3 == _ZSTD_REPEAT_BLOCK else block >> 3)
    at += descriptor & 4  # its checksum
    if at != stored_size:
        raise ValueError(f"it has {stored_size:,} bytes, and its frame ends at {at:,}")
    return size


def _number(read: Read, stored_size: int, offset: int, width: int) -> int:
    if not 0 <= offset <= stored_size - width:
        raise ValueError("it ends inside a frame")
    return int.from_bytes(read(offset, width), "little")
