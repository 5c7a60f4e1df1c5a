"""Write one Parquet file of steps."""

import json
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from demoreel.errors import DataError
from demoreel.formats.images import encode_lossless
from demoreel.formats.lerobot.texts import MEMBERS, stored_messages
from demoreel.formats.lerobot.writer.features import Feature


class TableWriter:
    """Writes the steps of these features, of which none is a video, to one Parquet file. Close it to end the file."""

    def __init__(self, out: IO[bytes], features: Sequence[Feature]) -> None:
        # Hugging Face's `datasets` decodes only those images that the file's own metadata declares.
        images = {feature.name: {"_type": "Image"} for feature in features if feature.storage == "image"}
        metadata = {"huggingface": json.dumps({"info": {"features": images}})}
        self._features = features
        self._schema = pa.schema([(feature.name, _type_of(feature)) for feature in features], metadata)
        self._writer = pq.ParquetWriter(out, self._schema, write_page_checksum=True)

    def add(self, columns: Sequence[np.ndarray | list[bytes]]) -> None:
        """Write one row group from each feature's values. Images are given as frames, or as a list of image files."""
        arrays = [_array(feature, values) for feature, values in zip(self._features, columns, strict=True)]
        self._writer.write_table(pa.Table.from_arrays(arrays, schema=self._schema))

    def close(self) -> None:
        self._writer.close()


def _array(feature: Feature, values: np.ndarray | list[bytes]) -> Any:
    if isinstance(values, np.ndarray) and feature.storage != "image":
        return _messages(values, _type_of(feature)) if feature.storage == "messages" else _nested(values)
    images = values if isinstance(values, list) else map(encode_lossless, values)
    return pa.array([{"bytes": image} for image in images], _type_of(feature))


def _type_of(feature: Feature) -> Any:
    if feature.storage == "image":
        return pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    if feature.storage == "messages":
        types = {"timestamp": pa.float32(), "tool_calls": pa.list_(pa.string())}
        return pa.list_(pa.struct([(member, types.get(member, pa.string())) for member in MEMBERS[feature.name]]))
    return _nested(np.empty((0, *feature.field.shape), feature.field.dtype)).type


def _nested(values: np.ndarray) -> Any:
    """A vector is a list of fixed size, and an array is lists of free size, as `datasets` stores them."""
    array = pa.array(values.reshape(-1), pa.string() if values.dtype.hasobject else None)
    if values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(array, values.shape[1])
    for size in reversed(values.shape[1:]):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array


def _messages(texts: np.ndarray, kind: Any) -> Any:
    positions: dict[str, int] = {}
    rows = [positions.setdefault(text, len(positions)) for text in texts.tolist()]
    try:
        return pa.array(list(map(stored_messages, positions)), kind).take(rows)
    except (ValueError, TypeError, AttributeError) as error:
        raise DataError(f"A language column holds text that is no list of messages ({error}). Rename it.") from error
