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


class _Box(NamedTuple):
    """The content of a box, or the whole file."""

    opened: OpenFile
    start: int
    end: int

    def number(self, offset: int, size: int = 4) -> int:
        return int.from_bytes(self.opened.read(self.start + offset, size), "big")

    @property
    def is_wide(self) -> bool:
        """Whether this is version 1 of a header, whose dates and durations take 8 bytes in place of 4."""
        return self.number(0, 1) != 0

    def find(self, kind: bytes, *deeper: bytes) -> "_Box | None":
        inner = next((box for name, box in self.children() if name == kind), None)
        return inner.find(*deeper) if inner and deeper else inner

    def children(self) -> "Iterator[tuple[bytes, _Box]]":
        opened, start, end = self
        for _ in range(_MAX_BOXES):
            if end - start < 8:
                return
            size, kind = struct.unpack(">I4s", opened.read(start, 8))
            header = 16 if size == 1 else 8
            size = int.from_bytes(opened.read(start + 8, 8), "big") if size == 1 else size or end - start
            if not header <= size <= end - start:
                text = f"{opened.path} is cut off, as an unfinished write or copy leaves it. Copy it again."
                raise DamageError(text, "cut-off-file", file=opened.path)
            yield kind, _Box(opened, start + header, start + size)
            start += size


def declared_frames(file: SourceFile) -> int | None:
    """Count the samples in the first video track, or return None if the file is fragmented and does not say.

    Raises DataError if the file is no MP4 or is cut off.
    """
    opened = file.open()
    if file.size >= 8 and opened.read(4, 4) not in _FIRST_BOXES:
        text = f"{file.path} is not an MP4 file. Remux it with `ffmpeg -i IN -c copy OUT.mp4`."
        raise DamageError(text, "corrupt-file", file=file.path)
    top = dict(_Box(opened, 0, file.size).children())
    if b"moov" not in top:
        text = f"{file.path} has no frame index (moov box), as an unfinished write or copy leaves it."
        raise DamageError(text, "cut-off-file", file=file.path)
    if b"moof" in top:
        return None
    track = _video_track(top[b"moov"])
    settings = track.find(*_SAMPLE_TABLE, b"stsd")
    if settings and settings.number(4) > 1:
        raise DamageError(f"{file.path} changes its codec settings midway. Encode it again with FFmpeg.")
    sizes = track.find(*_SAMPLE_TABLE, b"stsz")
    return sizes.number(8) if sizes else None


def declared_size(file: SourceFile) -> tuple[int, int] | None:
    """Return the height and width of the first video track as it is shown, if the header gives them."""
    movie = _movie(file)
    if (settings := movie and _video_track(movie).find(*_SAMPLE_TABLE, b"stsd")) is None:
        return None
    width, height = divmod(settings.number(_SIZE_IN_SETTINGS), 1 << 16)
    return declared_orientation(file).size(height, width)


def declared_orientation(file: SourceFile) -> Orientation:
    """Return the orientation of the first video track. An angle in between counts as the nearest quarter turn."""
    if (movie := _movie(file)) is None:
        return Orientation()
    of_track = _matrix(_video_track(movie).find(b"tkhd"), _MATRIX_IN_TRACK)
    of_movie = _matrix(movie.find(b"mvhd"), _MATRIX_IN_MOVIE)
    (a, b), (c, d) = (of_track @ of_movie).tolist()  # the pixel (x, y) is shown at (a x + c y, b x + d y)
    is_transposed = abs(b) > abs(a)
    return Orientation(is_transposed, *(-1 if factor < 0 else 1 for factor in ((b, c) if is_transposed else (d, a))))


def steady_times(file: SourceFile) -> np.ndarray | None:
    """Return each frame's time in seconds, if the header shows that they are evenly spaced and that none is hidden."""
    count, movie = declared_frames(file), _movie(file)
    if movie is None or not count or count > file.size:
        return None
    track = _video_track(movie)
    ticks, movie_ticks = _ticks_per_second(track.find(b"mdia", b"mdhd")), _ticks_per_second(movie.find(b"mvhd"))
    # Runs of frames that last equally long. The last frame's length moves no other.
    durations = _short_table(track.find(*_SAMPLE_TABLE, b"stts"), ">II")
    if not (ticks and movie_ticks and durations) or durations[0][0] < count - 1:
        return None
    interval = durations[0][1] / ticks
    if edit_list := track.find(b"edts", b"elst"):
        edits = _short_table(edit_list, ">Qq4x" if edit_list.is_wide else ">Ii4x")
        if len(edits) != 1 or edits[0][0] / movie_ticks < (count - 0.5) * interval:
            return None
    return np.arange(count) * interval


def _movie(file: SourceFile) -> _Box | None:
    return _Box(file.open(), 0, file.size).find(b"moov")


def _video_track(movie: _Box) -> _Box:
    for kind, track in movie.children():
        handler = track.find(b"mdia", b"hdlr") if kind == b"trak" else None
        if handler and movie.opened.read(handler.start + 8, 4) == b"vide":
            return track
    raise DamageError(f"{movie.opened.path} has no video track.")


def _matrix(header: _Box | None, offset: int) -> np.ndarray:
    """Read the part of a display matrix that turns and mirrors."""
    if header is None:
        return np.eye(2)
    start = header.start + offset + (12 if header.is_wide else 0)
    return np.frombuffer(header.opened.read(start, 24), ">i4").reshape(2, 3)[:, :2].astype(float)


def _ticks_per_second(header: _Box | None) -> int:
    return header.number(20 if header.is_wide else 12) if header else 0


def _short_table(box: _Box | None, row: str) -> list[tuple[int, ...]]:
    """Read the rows of a box that has one or two. Any other box gives none."""
    if box is None or (size := box.end - box.start - 8) not in (struct.calcsize(row), 2 * struct.calcsize(row)):
        return []
    return list(struct.iter_unpack(row, box.opened.read(box.start + 8, size)))
