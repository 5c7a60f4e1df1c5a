"""RLDS: episodes as TFDS writes them, one TFRecord each. Read without TensorFlow."""

from collections.abc import Iterator
from typing import Any

from demoreel.dataset.source import Catalog, OpenOptions, Source
from demoreel.errors import Problem
from demoreel.storage.documents import read_json
from demoreel.storage.files import as_spelled
from demoreel.storage.locations import Location

DESCRIPTION = "RLDS folders (with dataset_info.json and .tfrecord shards)"
WRITERS = {"rlds": "demoreel.formats.rlds.writer:RLDS"}
BOOKKEEPING = ("is_first", "is_last")
INDEXED_BY_SPLIT = True  # the small fields of each split are gathered apart


def recognizes(path: Location) -> bool:
    """Any two of its three kinds of file. Hugging Face datasets have a dataset_info.json too, so one is not enough."""
    described = sum(as_spelled(path / name).is_file() for name in ("dataset_info.json", "features.json"))
    return described == 2 or (described == 1 and any(path.glob("*.tfrecord*")))


def read(path: Location, options: OpenOptions) -> Source:
    from demoreel.formats.rlds.reader import read_rlds

    return read_rlds(path, options)


def declared(path: Location, options: OpenOptions, always: bool) -> Catalog | None:
    from demoreel.formats.rlds.reader import read_catalog

    return read_catalog(path, options, always)


def credit(source: Source) -> dict[str, Any]:
    """Return what dataset_info.json states of the dataset's origin."""
    info = read_json(source.path / "dataset_info.json")
    terms, location = (
        own if isinstance(own := info.get(key), dict) else {} for key in ("redistributionInfo", "location")
    )
    homepage = urls[0] if isinstance(urls := location.get("urls"), list) and urls else None
    return {"licence": terms.get("license"), "citation": info.get("citation"), "homepage": homepage}


def check(source: Source, deep: bool) -> Iterator[Problem]:
    if deep:
        from demoreel.formats.rlds.reader import wrong_checksums

        yield from wrong_checksums(source)
