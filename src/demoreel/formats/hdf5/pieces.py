"""Make an HDF5 file as a row of pieces, for a bucket or a cluster, where one file cannot be filled in place.

The layout is stored once without the room for its arrays. Each piece is a stretch of that with the arrays put in.
"""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from demoreel.formats.writing.base import Mapped
from demoreel.formats.writing.request import Request
from demoreel.output.job import Advance, Part, Receipt
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import look_again
from demoreel.storage.remote import uploads

_PIECES, _MOST_PIECES, _USUAL_MOST_BYTES = 64, 4000, 256 << 20
_COPIED_AT_ONCE = 1 << 20


class _Array(NamedTuple):
    offset: int
    size: int
    position: int
    source: str


@dataclass(frozen=True)
class Skeleton:
    layout: Part
    request: Request
    fields: Sequence[Mapped]  # those that the layout has offsets for
    name = "skeleton"
    expected_bytes = 0  # the pieces count them

    @property
    def work(self) -> int:
        return self.layout.work

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        with tempfile.TemporaryFile() as laid_out:  # its arrays are holes, which take no disk
            receipt, done = self.layout.write(laid_out, advance), 0
            arrays = self._arrays(receipt)
            size = max([laid_out.seek(0, 2), *(last.offset + last.size for last in arrays[-1:])])
            for offset, length in [*(array[:2] for array in arrays), (size, 0)]:
                laid_out.seek(done)
                _copy(laid_out, out, offset - done)
                done = offset + length
        return receipt | {"size": size}

    def pieces(self, stored: Path, receipt: Receipt) -> list[Part]:
        """`stored` is where this part was written."""
        size, skeleton = receipt["size"], SourceFile.at(stored)
        share = max(min(size // _PIECES, _USUAL_MOST_BYTES), size // _MOST_PIECES, uploads.CHUNK_BYTES)
        pieces: list[Part] = []
        start = skipped = 0
        for arrays, stop in _grouped(self._arrays(receipt), share, size):
            name = f"{receipt['token']}-{len(pieces)}"
            pieces.append(_Piece(name, self.request, range(start, stop), arrays, skeleton, start - skipped))
            start, skipped = stop, skipped + sum(array.size for array in arrays)
        return pieces

    def _arrays(self, receipt: Receipt) -> list[_Array]:
        """In the file's order, which is not the episodes', as HDF5 puts small arrays into gaps."""
        return sorted(
            _Array(offset, size, position, mapped.source)
            for position, offsets in enumerate(receipt["offsets"])
            for mapped, offset in zip(self.fields, offsets, strict=True)
            if (size := self.request.lengths[position] * mapped.field.nbytes)
        )


def _grouped(arrays: list[_Array], share: int, size: int) -> Iterator[tuple[list[_Array], int]]:
    """Each piece's arrays, and its end. All but the last have `share` bytes or more."""
    first = start = 0
    for number, array in enumerate(arrays):
        if array.offset - start >= share:
            yield arrays[first:number], array.offset
            first, start = number, array.offset
    yield arrays[first:], size


@dataclass(frozen=True)
class _Piece:
    name: str
    request: Request
    span: range  # of the file's bytes
    arrays: Sequence[_Array]
    skeleton: SourceFile
    place_in_skeleton: int

    @property
    def work(self) -> int:
        return sum(array.size for array in self.arrays)

    @property
    def expected_bytes(self) -> int:
        return len(self.span)

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        look_again(self.skeleton.path)  # a worker may have seen its folder before it was there
        with self.skeleton.stream() as skeleton:
            skeleton.seek(self.place_in_skeleton)
            for array in self.arrays:
                _copy(skeleton, out, array.offset - self.span.start - out.tell())
                for values in self.request.pieces(array.source, array.position):
                    advance(out.write(values.tobytes()))
            _copy(skeleton, out, len(self.span) - out.tell())
        return {}


def _copy(source: IO[bytes], out: IO[bytes], size: int) -> None:
    for done in range(0, size, _COPIED_AT_ONCE):
        wanted = min(_COPIED_AT_ONCE, size - done)
        out.write(source.read(wanted).ljust(wanted, b"\0"))  # HDF5 may have reserved more than it wrote
