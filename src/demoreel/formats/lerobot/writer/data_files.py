"""Write one Parquet file of steps."""

import io
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any, cast

import numpy as np

from demoreel.errors import DataError
from demoreel.formats.lerobot.columns import ImageColumn
from demoreel.formats.lerobot.texts import MEMBERS, stored_messages
from demoreel.formats.lerobot.writer.features import Feature
from demoreel.formats.lerobot.writer.statistics import Colours, counts_colours
from demoreel.formats.lerobot.writer.steps import Steps
from demoreel.formats.writing.rows import Piece, regrouped
from demoreel.output.parts import Receipt
from demoreel.runtime.executors import Advance

_ROW_GROUP_BYTES = 16 << 20
_PNG_LEVEL = 3  # higher levels take twice the time to save a few percent
_IMAGE_SHARE = 0.5  # of the pixels' size, roughly


@dataclass(frozen=True)
class DataFile:
    """No row group spans two episodes, as LeRobot writes them."""

    name: str
    steps: Steps
    episodes: range

    @property
    def work(self) -> int:
        return self._rows * row_bytes(self.steps)

    @property
    def expected_bytes(self) -> int:
        shares = (one.field.nbytes * (_IMAGE_SHARE if one.field.is_picture else 1) for one in columns(self.steps))
        return math.ceil(self._rows * sum(shares))

    @property
    def _rows(self) -> int:
        return sum(self.steps.lengths[episode] for episode in self.episodes)

    def write(self, out: IO[bytes], advance: Advance) -> Receipt:
        import pyarrow as pa
        import pyarrow.parquet as pq

        features, size = columns(self.steps), row_bytes(self.steps)
        colours = {one.name: Colours(one.field.shape[2]) for one in features if counts_colours(one)}
        schema = _schema(features)
        with pq.ParquetWriter(out, schema, write_page_checksum=True) as writer:
            for episode in self.episodes:
                most = min(max(1, _ROW_GROUP_BYTES // size), self.steps.lengths[episode])
                each = (self._arrays(one, episode, most, colours.get(one.name)) for one in features)
                for arrays in zip(*each, strict=True):
                    writer.write_table(pa.Table.from_arrays(list(arrays), schema=schema))
                    advance(len(arrays[0]) * size)
                for counter in colours.values():
                    counter.end_episode()
        return {name: counter.receipt() for name, counter in colours.items()}

    def _arrays(self, feature: Feature, episode: int, most: int, colours: Colours | None) -> Iterator[Any]:
        import pyarrow as pa

        stored = self._stored_images(feature, episode) if feature.keeps_bytes else None
        for _, values in regrouped(_numbered(self.steps.pieces(feature, episode)), most):
            if colours is not None:
                colours.add(values)
            if feature.storage == "values":
                yield _nested(values)
            elif feature.storage == "messages":
                yield _messages(values, _type_of(feature))
            else:
                images = map(_encoded, values) if stored is None else islice(stored, len(values))
                yield pa.array([{"bytes": bytes(image)} for image in images], _type_of(feature))

    def _stored_images(self, feature: Feature, episode: int) -> Iterator[bytes | bytearray]:
        request = self.steps.request
        origin = request.column(feature.source).origin(request.data.episodes.item(episode))
        column, number = cast(tuple[ImageColumn, int], origin)
        return column.encoded(np.arange(*column.starts[number : number + 2]))


def columns(steps: Steps) -> list[Feature]:
    return [feature for feature in steps.features if feature.storage != "video"]


def row_bytes(steps: Steps) -> int:
    return sum(feature.field.nbytes for feature in columns(steps))


def _numbered(pieces: Iterator[np.ndarray]) -> Iterator[Piece]:
    row = 0
    for values in pieces:
        yield Piece(row, values)
        row += len(values)


def _schema(features: list[Feature]) -> Any:
    """Hugging Face's `datasets` decodes only those images that the file's own metadata declares."""
    import pyarrow as pa

    images = {feature.name: {"_type": "Image"} for feature in features if feature.storage == "image"}
    metadata = {"huggingface": json.dumps({"info": {"features": images}})}
    return pa.schema([(feature.name, _type_of(feature)) for feature in features], metadata)


def _type_of(feature: Feature) -> Any:
    import pyarrow as pa

    if feature.storage == "image":
        return pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    if feature.storage == "messages":
        types = {"timestamp": pa.float32(), "tool_calls": pa.list_(pa.string())}
        return pa.list_(pa.struct([(member, types.get(member, pa.string())) for member in MEMBERS[feature.name]]))
    return _nested(np.empty((0, *feature.field.shape), feature.field.dtype)).type


def _nested(values: np.ndarray) -> Any:
    """A vector is a list of fixed size, and an array is lists of free size, as `datasets` stores them."""
    import pyarrow as pa

    array = pa.array(values.reshape(-1), pa.string() if values.dtype.hasobject else None)
    if values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(array, values.shape[1])
    for size in reversed(values.shape[1:]):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array


def _messages(texts: np.ndarray, kind: Any) -> Any:
    import pyarrow as pa

    positions: dict[str, int] = {}
    rows = [positions.setdefault(text, len(positions)) for text in texts.tolist()]
    try:
        return pa.array(list(map(stored_messages, positions)), kind).take(rows)
    except (ValueError, TypeError, AttributeError) as error:
        raise DataError(f"A language column holds text that is no list of messages ({error}). Rename it.") from error


def _encoded(frame: np.ndarray) -> bytes:
    from PIL import Image

    image, out = Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame), io.BytesIO()
    if frame.dtype.kind == "f":
        image.save(out, "TIFF")
    else:
        image.save(out, "PNG", compress_level=_PNG_LEVEL)
    return out.getvalue()
