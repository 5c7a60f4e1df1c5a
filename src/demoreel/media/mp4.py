"""Check an MP4 file from its box headers alone, so that opening a dataset need not read its videos."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from demoreel.errors import DamageError
from demoreel.storage.files import SourceFile
from demoreel.storage.open_files import OpenFile

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide")
_SAMPLE_TABLE = (b"mdia", b"minf", b"stbl")
_SIZE_IN_SETTINGS, _MATRIX_IN_TRACK, _MATRIX_IN_MOVIE = 40, 40, 36  # bytes into their boxes
_MAX_BOXES = 64  # a plain file has a handful at each level; a fragmented one is told by its first few


class Orientation(NamedTuple):
    """How stored frames are turned to be shown, as the display matrix or "rotation tag" of an MP4 file asks."""

    is_transposed: bool = False
    # After that, -1 reverses the rows or the columns.
    row_step: int = 1
    column_step: int = 1

    def size(self, height: int, width: int) -> tuple[int, int]:
        return (width, height) if self.is_transposed else (height, width)

    def turn(self, frame: np.ndarray) -> np.ndarray:
        turned = (frame.swapaxes(0, 1) if self.is_transposed else frame)[:: self.row_step, :: self.column_step]
        return frame if self == (False, 1, 1) else np.ascontiguousarray(turned)


def declared_frames(file: SourceFile) -> int | None:
    """The number of samples in the first video track, or None if the file is fragmented and does not say.

    Raises DataError if the file is no MP4 or is cut off.
    """
    opened = file.open()
    if file.size >= 8 and opened.read(4, 4) not in _FIRST_BOXES:
        raise DamageError(
            f"{file.path} is not an MP4 file. Remux it with `ffmpeg -i IN -c copy OUT.mp4`.",
            "corrupt-file",
            file=file.path,
        )
    top = dict(_boxes(opened, (0, file.size)))
    if b"moov" not in top:
        raise DamageError(
            f"{file.path} has no frame index (moov box), as an unfinished write or copy leaves it.",
            "cut-off-file",
            file=file.path,
        )
    if b"moof" in top:
        return None
    track = _video_track(opened, top[b"moov"])
    settings = _find(opened, track, *_SAMPLE_TABLE, b"stsd")
    if settings and int.from_bytes(opened.read(settings[0] + 4, 4), "big") > 1:
        raise DamageError(f"{file.path} changes its codec settings midway. Encode it again with FFmpeg.")
    sizes = _find(opened, track, *_SAMPLE_TABLE, b"stsz")
    return int.from_bytes(opened.read(sizes[0] + 8, 4), "big") if sizes else None


def declared_size(file: SourceFile) -> tuple[int, int] | None:
    """Height and width of the first video track as it is shown, if the header gives them."""
    opened = file.open()
    movie = _find(opened, (0, file.size), b"moov")
    settings = movie and _find(opened, _video_track(opened, movie), *_SAMPLE_TABLE, b"stsd")
    if settings is None:
        return None
    width, height = struct.unpack(">HH", opened.read(settings[0] + _SIZE_IN_SETTINGS, 4))
    return declared_orientation(file).size(height, width)


def declared_orientation(file: SourceFile) -> Orientation:
    """The orientation of the first video track. An angle in between counts as the nearest quarter turn."""
    opened = file.open()
    if (movie := _find(opened, (0, file.size), b"moov")) is None:
        return Orientation()
    of_track = _matrix(opened, _find(opened, _video_track(opened, movie), b"tkhd"), _MATRIX_IN_TRACK)
    of_movie = _matrix(opened, _find(opened, movie, b"mvhd"), _MATRIX_IN_MOVIE)
    (a, b), (c, d) = (of_track @ of_movie).tolist()  # the pixel (x, y) is shown at (a x + c y, b x + d y)
    is_transposed = abs(b) > abs(a)
    return Orientation(is_transposed, *(-1 if factor < 0 else 1 for factor in ((b, c) if is_transposed else (d, a))))


def _matrix(opened: OpenFile, header: tuple[int, int] | None, offset: int) -> np.ndarray:
    """Read the part of a display matrix that turns and mirrors. Version 1 has 12 more bytes of dates before it."""
    if header is None:
        return np.eye(2)
    start = header[0] + offset + (12 if opened.read(header[0], 1)[0] else 0)
    return np.frombuffer(opened.read(start, 24), ">i4").reshape(2, 3)[:, :2].astype(float)


def steady_times(file: SourceFile) -> np.ndarray | None:
    """The time of each frame in seconds, if the header shows that they are evenly spaced and that none is hidden."""
    opened, count = file.open(), declared_frames(file)
    movie = _find(opened, (0, file.size), b"moov")
    if movie is None or not count or count > file.size:
        return None
    track = _video_track(opened, movie)
    ticks, movie_ticks = _ticks(opened, track, b"mdia", b"mdhd"), _ticks(opened, movie, b"mvhd")
    # Runs of frames that last equally long. The last frame's length moves no other.
    durations = _short_table(opened, _find(opened, track, *_SAMPLE_TABLE, b"stts"), ">II")
    if not (ticks and movie_ticks and durations) or durations[0][0] < count - 1:
        return None
    interval = durations[0][1] / ticks
    if edit_list := _find(opened, track, b"edts", b"elst"):
        edits = _short_table(opened, edit_list, ">Qq4x" if opened.read(edit_list[0], 1)[0] else ">Ii4x")
        if len(edits) != 1 or edits[0][0] / movie_ticks < (count - 0.5) * interval:
            return None
    return np.arange(count) * interval


def _ticks(opened: OpenFile, span: tuple[int, int], *kinds: bytes) -> int:
    """Read the ticks per second of a movie's or a track's clock. Version 1 of a header has wider dates before them."""
    header = _find(opened, span, *kinds)
    if header is None:
        return 0
    return int.from_bytes(opened.read(header[0] + (20 if opened.read(header[0], 1)[0] else 12), 4), "big")


def _short_table(opened: OpenFile, box: tuple[int, int] | None, row: str) -> list[tuple[int, ...]]:
    """Read the rows of a box that has one or two. Any other box gives none."""
    if box is None or box[1] - box[0] - 8 not in (struct.calcsize(row), 2 * struct.calcsize(row)):
        return []
    return list(struct.iter_unpack(row, opened.read(box[0] + 8, box[1] - box[0] - 8)))


def _video_track(opened: OpenFile, movie: tuple[int, int]) -> tuple[int, int]:
    for kind, track in _boxes(opened, movie):
        handler = _find(opened, track, b"mdia", b"hdlr") if kind == b"trak" else None
        if handler and opened.read(handler[0] + 8, 4) == b"vide":
            return track
    raise DamageError(f"{opened.path} has no video track.")


def _find(opened: OpenFile, span: tuple[int, int], *kinds: bytes) -> tuple[int, int] | None:
    for kind in kinds:
        inner = next((found for name, found in _boxes(opened, span) if name == kind), None)
        if inner is None:
            return None
        span = inner
    return span


def _boxes(opened: OpenFile, span: tuple[int, int]) -> Iterator[tuple[bytes, tuple[int, int]]]:
    """Yield the kind of each box in `span`, and the span of its content."""
    start, end = span
    for _ in range(_MAX_BOXES):
        if end - start < 8:
            return
        size, kind = struct.unpack(">I4s", opened.read(start, 8))
        header = 16 if size == 1 else 8
        size = int.from_bytes(opened.read(start + 8, 8), "big") if size == 1 else size or end - start
        if not header <= size <= end - start:
            raise DamageError(
                f"{opened.path} is cut off, as an unfinished write or copy leaves it. Copy it again.",
                "cut-off-file",
                file=opened.path,
            )
        yield kind, (start + header, start + size)
        start += size
