"""Write Zarr replay buffers file by file, so that tests can also write what zarr-python would not."""

import json
import zipfile
from itertools import product

import google_crc32c
import numcodecs
import numpy as np

BLOSC = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0}
ENDS = [4, 7, 12]
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


def actions(steps=ENDS[-1]):
    return np.random.default_rng(0).normal(size=(steps, 2)).astype(np.float32)


def frames(steps=ENDS[-1], shape=(6, 8, 3)):
    return np.random.default_rng(1).integers(256, size=(steps, *shape), dtype=np.uint8)


def write_json(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2, **options))


def edit_json(path, **entries):
    write_json(path, json.loads(path.read_text()) | entries)


def _blocks(values, shape):
    """Each position of the grid, and its values padded to `shape`."""
    for position in product(*(range(-(-size // side)) for size, side in zip(values.shape, shape, strict=True))):
        part = values[tuple(slice(at * side, (at + 1) * side) for at, side in zip(position, shape, strict=True))]
        yield position, np.pad(part, [(0, side - size) for side, size in zip(shape, part.shape, strict=True)])


def _encoded(block, codec):
    return block.tobytes() if codec is None else bytes(numcodecs.get_codec(dict(codec)).encode(block))


def _shard(block, chunk, codec, omit):
    data, index = b"", []
    for _, inner in _blocks(block, chunk):
        stored = b"" if omit and not inner.any() else _encoded(inner, codec)
        index.append((len(data), len(stored)) if stored else (2**64 - 1, 2**64 - 1))
        data += stored
    index = np.array(index, "<u8").tobytes()
    return data + index + google_crc32c.value(index).to_bytes(4, "little")


def write_array(folder, values, chunk=5, version=2, codec=BLOSC, shard=None, omit=False):
    """`chunk` and `shard` are rows, or whole shapes. With `omit`, chunks of zeros are left out."""
    chunk, held = ((size, *values.shape[1:]) if isinstance(size, int) else size for size in (chunk, shard or chunk))
    if version == 2:
        declared = {"shape": values.shape, "chunks": chunk, "dtype": values.dtype.str, "fill_value": 0, "order": "C"}
        declared |= {"filters": None, "compressor": codec, "zarr_format": 2}
        write_json(folder / ".zarray", declared, sort_keys=not omit)
    else:
        codecs = [_BYTES, *([{"name": codec["id"], "configuration": codec}] if codec else [])]
        sharding = {"chunk_shape": chunk, "codecs": codecs, "index_codecs": [_BYTES, {"name": "crc32c"}]}
        declared = {"zarr_format": 3, "node_type": "array", "shape": values.shape, "data_type": values.dtype.name}
        declared |= {"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": held}}, "fill_value": 0}
        declared |= {"codecs": [{"name": "sharding_indexed", "configuration": sharding}] if shard else codecs}
        write_json(folder / "zarr.json", declared | {"chunk_key_encoding": {"name": "default"}})
    for position, block in _blocks(values, held):
        if block.any() or not omit:
            path = folder / (".".join(map(str, position)) if version == 2 else "/".join(["c", *map(str, position)]))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_shard(block, chunk, codec, omit) if shard else _encoded(block, codec))


def write_buffer(root, arrays=None, ends=ENDS, version=2, attributes=None, **storage):
    """`arrays` go under data/. `storage` goes to `write_array`."""
    for group in (root, root / "data", root / "meta"):
        own = attributes if group == root else None
        if version == 3:
            write_json(group / "zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": own or {}})
            continue
        write_json(group / ".zgroup", {"zarr_format": 2})
        if own:
            write_json(group / ".zattrs", own)
    write_array(root / "meta/episode_ends", np.array(ends), 100, version, None)
    for key, values in ({"action": actions(), "img": frames()} if arrays is None else arrays).items():
        write_array(root / "data" / key, values, version=version, **storage)
    return root


def zipped(root, path, prefix="", compression=zipfile.ZIP_STORED):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for file in sorted(root.rglob("*")):
            archive.write(file, prefix + file.relative_to(root).as_posix())
    return path
