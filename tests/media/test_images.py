import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from demoreel import DataError
from demoreel.media.images import decode_image, looks_encoded

PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max + 1, size=shape, dtype=dtype)


def saved(image, kind, **options):
    out = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(out, kind, **options)
    return out.getvalue()


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png(pixels, claimed_size=None, extra=b""):
    """Pillow cannot write 16-bit colour."""
    height, width = claimed_size or pixels.shape[:2]
    header = struct.pack(">IIBB3x", width, height, 8 * pixels.itemsize, PNG_COLOUR_TYPES[pixels.shape[2]])
    rows = b"".join(b"\0" + row.astype(row.dtype.newbyteorder(">")).tobytes() for row in pixels)
    body = chunk(b"IHDR", header) + extra + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + body


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", PNG_COLOUR_TYPES)
def test_png_is_exact(channels, dtype):
    pixels = noise(5, 7, channels, dtype=dtype)
    assert_same(decode_image(png(pixels), "f"), pixels)
    assert_same(decode_image(bytearray(png(pixels)), "f", channels), pixels)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_transparent_colour_adds_no_channel(channels, dtype):
    pixels = noise(5, 7, channels, dtype=dtype)
    assert_same(decode_image(png(pixels, extra=chunk(b"tRNS", bytes(2 * channels))), "f"), pixels)


def test_channels_are_converted_on_request():
    rgba, grey = noise(5, 7, 4), noise(5, 7, 1)
    assert_same(decode_image(png(rgba), "f", 3), rgba[..., :3])
    assert_same(decode_image(png(grey), "f", 3), grey.repeat(3, axis=2))
    jpeg = saved(grey[..., 0], "JPEG")
    assert_same(decode_image(jpeg, "f", 3), decode_image(jpeg, "f").repeat(3, axis=2))


def test_palette_and_one_bit_png():
    palette = Image.fromarray(noise(5, 7, 3)).quantize(8)
    assert_same(decode_image(saved(palette, "PNG"), "f"), np.asarray(palette.convert("RGB")))
    mask = noise(5, 7) > 127
    assert_same(decode_image(saved(mask, "PNG"), "f"), mask[..., None] * np.uint8(255))


@pytest.mark.parametrize("pixels", [noise(5, 7, dtype=np.uint16), noise(5, 7).astype(np.float32) / 7])
def test_deep_tiff_stays_as_stored(pixels):
    assert_same(decode_image(saved(pixels, "TIFF"), "f", 3), pixels[..., None])


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}])
def test_jpeg_equals_pillows(options):
    data = saved(noise(21, 35, 3), "JPEG", **options)
    assert_same(decode_image(data, "f"), np.asarray(Image.open(io.BytesIO(data))))


def test_the_fast_transform_is_another_but_near():
    data = saved(noise(32, 32, 3), "JPEG")
    difference = np.abs(decode_image(data, "f").astype(int) - decode_image(data, "f", fast_dct=True))
    assert 0 < difference.mean() < 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_padding_is_ignored(kind):
    data = saved(noise(16, 16, 3), kind)
    assert looks_encoded(data)
    assert_same(decode_image(data + bytes(999), "f"), decode_image(data, "f"))


def test_filler_before_a_jpeg_marker():
    data = saved(noise(16, 16, 3), "JPEG")
    assert_same(decode_image(data[:-2] + b"\1" * 40 + data[-2:], "f"), decode_image(data, "f"))


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize("kept", [0.01, 0.3, 0.6, 0.95])
@pytest.mark.parametrize(("kind", "channels"), [("JPEG", 3), ("JPEG", 4), ("PNG", 3), ("PNG", 4)])
def test_a_cut_frame_is_never_filled_in(kind, channels, kept, padding):
    data = saved(noise(48, 48, 3), kind)
    with pytest.raises(DataError, match=r"cam\.bin holds a frame that does not decode"):
        decode_image(data[: int(len(data) * kept)] + bytes(padding), "cam.bin", channels)


def test_a_changed_png_byte_is_noticed():
    data = bytearray(png(noise(16, 16, 3)))
    data[len(data) // 2] ^= 1
    with pytest.raises(DataError, match="does not decode"):
        decode_image(data, "f")


@pytest.mark.parametrize(("data", "message"), [(b"", "empty frame"), (bytes(99), "empty frame"), (b"text", "decode")])
def test_what_is_no_image(data, message):
    assert not looks_encoded(data)
    with pytest.raises(DataError, match=message):
        decode_image(data, "f")


def test_an_absurd_size_is_refused():
    jpeg = bytearray(saved(noise(8, 8, 3), "JPEG"))
    size_at = jpeg.index(b"\xff\xc0") + 5
    jpeg[size_at : size_at + 4] = struct.pack(">HH", 60000, 60000)
    for data in (jpeg, png(noise(1, 1, 3), claimed_size=(60000, 60000))):
        with pytest.raises(DataError, match="3,600,000,000 pixels in a frame, and the limit is"):
            decode_image(data, "f")
