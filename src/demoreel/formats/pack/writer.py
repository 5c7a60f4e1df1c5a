"""The parts of a pack. Each reads some rows of one field, or some episodes' metadata, and writes one shard."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple, Protocol

import numpy as np

from demoreel.dataset.column import Column, LostRows, runs, starts_of
from demoreel.dataset.derived_columns import resize_frames
from demoreel.dataset.field import TEXT_FIELD, Field
from demoreel.dataset.view import View
from demoreel.errors import DataError
from demoreel.formats import typed_json
from demoreel.formats.images import encode_jpeg
from demoreel.formats.pack.manifest import Encoding
from demoreel.formats.pack.reader import decode_jpeg_into
from demoreel.formats.pack.shards import ShardWriter
from demoreel.formats.writing.rows import Piece, read_span, rebatch
from demoreel.output.parts import Receipt
from demoreel.runtime.executors import Advance

_MEASURED_EVERY = 16  # frames, for the PSNR


class Span(NamedTuple):
    """Rows that are consecutive both in the source and in the pack."""

    source_row: int
    pack_row: int
    rows: int


def split_into_shards(
    source_rows: np.ndarray, pack_rows: np.ndarray, counts: np.ndarray, most: int
) -> Iterator[tuple[Span, ...]]:
    """Share episodes, given by their first rows and counts, among shards of at most `most` rows.

    Only an episode that is longer than a shard is split, so a video is rarely entered in the middle.
    """
    pieces = -(-counts // most)
    episodes = np.repeat(np.arange(len(counts)), pieces)
    steps = (np.arange(len(episodes)) - starts_of(pieces)[episodes]) * most
    source_rows, pack_rows = source_rows[episodes] + steps, pack_rows[episodes] + steps
    before = starts_of(np.minimum(counts[episodes] - steps, most))
    first = 0
    while first < len(episodes):
        last = int(before.searchsorted(before[first] + most, side="right")) - 1
        shifts = (rows[first:last] - before[first:last] for rows in (source_rows, pack_rows))
        joined = [(first + start, first + stop) for start, stop in runs(*shifts)]
        yield tuple(Span(source_rows.item(a), pack_rows.item(a), before.item(b) - before.item(a)) for a, b in joined)
        first = last


class Encoder(Protocol):
    """Turns frames [B, H, W, C] into float32 features [B, D], on any thread."""

    batch_size: int
    description: dict[str, Any]
    wants_gpu: bool

    def __call__(self, frames: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class FieldSpec:
    """How one field of the source is stored."""

    key: str
    stored: Field
    encoding: Encoding
    size: tuple[int, int] | None = None
    quality: int = 0
    encoder: Encoder | None = None

    def column(self, data: View) -> Column:
        column = data.source.column(self.key)
        column.prepare()  # first, since loading can reveal gaps
        return column if self.size is None else resize_frames(column, self.size)


@dataclass(frozen=True)
class FieldShard:
    name: str
    work: int
    expected_bytes: int
    data: View
    spec: FieldSpec
    spans: tuple[Span, ...]

    @property
    def wants_gpu(self) -> bool:
        return self.spec.encoder is not None and self.spec.encoder.wants_gpu

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        spec, column = self.spec, self.spec.column(self.data)
        holes: list[LostRows] = []
        pieces = self._pieces(column, holes, advance)
        if (encoder := spec.encoder) is not None:
            pieces = (Piece(row, encoder(frames)) for row, frames in rebatch(pieces, encoder.batch_size))
        writer = ShardWriter(out, spec.stored, spec.encoding)
        errors: list[float] = []
        for first_row, values in pieces:
            self._require_fit(values, spec.stored)
            if spec.encoding != "jpeg":
                writer.add(first_row, values)
                continue
            for row, frame in enumerate(values, first_row):
                writer.add_encoded(row, encoded := encode_jpeg(frame, spec.quality))
                if row % _MEASURED_EVERY == 0 or not errors:
                    errors.append(_squared_error(frame, encoded))
        shard = replace(writer.finish(PurePosixPath(self.name).name), absent=self._absent(), holes=holes)
        facts = [hole.reason.as_keywords() for hole in holes]  # which a reason loses as JSON
        return {"shard": shard.to_json(), "facts": facts, "squared_error": sum(errors), "measured": len(errors)}

    def _pieces(self, column: Column, holes: list[LostRows], advance: Advance) -> Iterator[Piece]:
        row_work = self.work // sum(span.rows for span in self.spans)
        for source_row, pack_row, rows in self.spans:
            for row, values in read_span(column, source_row, source_row + rows):
                place = row - source_row + pack_row
                if isinstance(values, DataError):
                    self._require_expected(column, row, values)
                    hole = holes.pop() if holes and holes[-1].stop == place else LostRows(place, place, values.problem)
                    holes.append(hole._replace(stop=place + 1))
                    advance(row_work)
                else:
                    self._require_fit(values, column.field)
                    yield Piece(place, values)
                    advance(row_work * len(values))

    def _require_expected(self, column: Column, row: int, fault: DataError) -> None:
        """A row may be lacking if it is marked absent, or if the source opened as only partly there."""
        source = self.data.source
        is_expected = source.missing or np.any(source.column(self.spec.key).absent(np.array([row])))
        if not is_expected:
            episode = int(column.starts.searchsorted(row, side="right")) - 1
            raise source.read_error(self.spec.key, episode, row - column.starts.item(episode), fault) from fault

    def _require_fit(self, values: np.ndarray, field: Field) -> None:
        if (values.shape[1:], values.dtype) != (field.shape, field.dtype):
            raise DataError(
                f"{self.data.path}: a step of {self.spec.key!r} is {values.dtype} {values.shape[1:]}, but the "
                f"field is {field.dtype} {field.shape}.{' Frames of mixed sizes need a size.' * field.is_picture}"
            )

    def _absent(self) -> list[tuple[int, int]]:
        spans: list[tuple[int, int]] = []
        column = self.data.source.column(self.spec.key)
        for source_row, pack_row, rows in self.spans:
            if (flags := column.absent(np.arange(source_row, source_row + rows))) is not None:
                edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)) + pack_row
                spans += zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True)
        return spans


@dataclass(frozen=True)
class MetaShard:
    """The metadata of some episodes, one in each row."""

    name: str
    work: int
    expected_bytes: int
    data: View
    episodes: range

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        writer = ShardWriter(out, TEXT_FIELD, "json")
        for position in self.episodes:
            writer.add_encoded(position, encoded_meta(self.data, position))
            advance(self.work // len(self.episodes))
        return {"shard": writer.finish(PurePosixPath(self.name).name).to_json()}


def encoded_meta(data: View, position: int) -> bytes:
    return json.dumps(typed_json.to_json(data[position].meta)).encode()


def _squared_error(frame: np.ndarray, encoded: bytes) -> float:
    decoded = np.empty(frame.shape, np.uint8)
    decode_jpeg_into(encoded, decoded, "The encoder's output")
    difference = np.subtract(decoded, frame, dtype=np.float32)
    return float(np.square(difference, out=difference).mean())
