"""Read pickles and the files of NumPy and PyTorch as trees, and leave their large arrays where they lie."""

import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset.field import as_text
from demoreel.errors import DamageError
from demoreel.formats.folders import dataframes
from demoreel.formats.folders.contents import NO_OFFSET, Contents, Unread, flat
from demoreel.media.images import MAGIC_BYTES, looks_encoded
from demoreel.storage import limits
from demoreel.storage.files import SourceFile
from demoreel.storage.open_files import Stream
from demoreel.storage.pickles import Extent, Pickled, PickledArray

_ZIP_MAGIC, _ZIP_HEADER = b"PK", struct.Struct("<26xHH")
_MOST_VALUES = 200_000_000  # a pickle's shared references can stand for far more than it holds


def read_pickle(
    file: SourceFile,
    contents: Contents,
    start: int = 0,
    member: bytes | None = None,
    storages: dict[str, Extent] | None = None,
) -> Any:
    """Read the pickles in a file, or in a `member` of it. A recorder may append one for each step, to give a list."""
    trees, count = list[Any](), 0

    def offset(payload: Any) -> int:
        return payload.offset if isinstance(payload, Extent) and member is None else NO_OFFSET

    def plain(pickled: Pickled, part: Any, depth: int) -> Any:
        nonlocal count
        limits.require_depth(file.path, depth)
        limits.require_within(file.path, "values", count := count + 1, _MOST_VALUES)
        if isinstance(part, np.ndarray):  # a column of a table
            return part
        if isinstance(part, dict) and dataframes.is_table(part):
            try:
                part = dataframes.columns_of(part, pickled)
            except (
                ValueError,
                TypeError,
                LookupError,
                AttributeError,
                ArithmeticError,
                StopIteration,
                RecursionError,
            ) as error:
                if depth:
                    return Unread("it is a pandas table of an unknown kind")
                text = f"{file.path} is a pandas table of an unknown kind ({error}). Save it with to_parquet or to_csv."
                raise DamageError(text, "unsupported") from None
            contents.is_table |= not depth
            if isinstance(part, dict):
                part = {
                    name: Unread("it is neither numbers nor text") if own is None else own for name, own in part.items()
                }
            return plain(pickled, part, depth + 1)
        if isinstance(part, dict) and list(part) == ["items"] and type(part) is not dict:  # a deque, say
            return plain(pickled, part["items"], depth + 1)
        if isinstance(part, dict):
            names = (pickled.whole(name) if isinstance(name, PickledArray) else name for name in part)
            names = (as_text(name) if isinstance(name, bytes) else name for name in names)
            return {name: plain(pickled, one, depth + 1) for name, one in zip(names, part.values(), strict=True)}
        if isinstance(part, list | tuple) and not isinstance(part, Extent):
            return [plain(pickled, one, depth + 1) for one in part]
        if isinstance(part, Extent | bytes):
            size = (len(part) if isinstance(part, bytes) else part.size,)
            return contents.store(size, np.dtype(np.uint8), partial(pickled.whole, part), offset(part), is_bytes=True)
        if not isinstance(part, PickledArray):
            return part if isinstance(part, str | int | float | Unread | None) else Unread("it is no plain value")
        if part.tick:
            return pickled.nanoseconds(part)
        if part.dtype is None:
            return Unread("it is neither numbers nor text")
        if part.dtype.hasobject:
            items = [plain(pickled, one, depth + 1) for one in part.payload]
            return items[0] if not part.shape else items if len(part.shape) == 1 else Unread("it is a grid of objects")
        if _may_be_picture(part.shape, part.dtype) and looks_encoded(pickled.head(part.payload, MAGIC_BYTES)):
            size = (max(part.shape),)
            return contents.store(
                size, part.dtype, lambda: pickled.whole(part).tobytes(), offset(part.payload), is_bytes=True
            )
        place = offset(part.payload) if list(part.axes) == sorted(part.axes) else NO_OFFSET
        shape = tuple(part.shape[axis] for axis in part.axes)
        return contents.store(shape, part.dtype, partial(pickled.whole, part), place)

    while not trees or (storages is None and start < (file.size if member is None else len(member))):
        try:
            pickled = Pickled(file, start, member, with_records=True, storages=storages)
        except DamageError as error:
            if not trees:
                raise
            contents.fault = error.problem.replace(file=file.path)
            return trees
        trees.append(plain(pickled, pickled.outline, 0))
        start = pickled.end
    return trees[0] if len(trees) == 1 else trees


def read_torch(file: SourceFile, contents: Contents) -> Any:
    """Read a file of `torch.save`: an archive of a pickle and of each tensor's values, none of them packed."""
    if file.open().read(0, min(file.size, len(_ZIP_MAGIC))) != _ZIP_MAGIC:
        text = f"{file.path} is not as torch.save has written files since PyTorch 1.6. Load it, and save it again."
        raise DamageError(text, "unsupported")
    with _blaming_array(file.path, "PyTorch"):
        members = {name.partition("/")[2]: Extent(start, size) for name, start, size, _ in _members(file)}
        is_big_endian = "byteorder" in members and file.open().read(*members["byteorder"]) != b"little"
        if (
            "data.pkl" not in members
            or is_big_endian
            or any(one.offset == NO_OFFSET for one in members.values() if one.size)
        ):
            raise ValueError("it holds no tensors that lie as they do in memory")
    storages = {name.removeprefix("data/"): extent for name, extent in members.items()}
    tree = read_pickle(file, contents, members["data.pkl"].offset, storages=storages)
    if isinstance(tree, dict) and any(name.endswith(".weight") for name in flat(tree)):
        return Unread("it holds the weights of a model")
    return tree


def read_npy(file: SourceFile, contents: Contents, opened: Callable[[], Any], start: int, size: int) -> Any:
    """Read an array's header. `start` is where its `size` bytes lie in the file, or NO_OFFSET if they are packed."""

    def read() -> np.ndarray:
        with _blaming_array(file.path), opened() as stream:
            data = stream.read()
            if dtype.names:
                return np.frombuffer(data, dtype, offset=head)
            array = np.frombuffer(data, dtype, offset=head).reshape(shape, order="F" if is_fortran else "C")
            limits.require_characters(array)
            return array.astype(dtype.newbyteorder("="), order="C")

    with _blaming_array(file.path), opened() as stream:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        head = stream.tell()
        if dtype.hasobject:
            return read_pickle(file, contents, head) if start == 0 else read_pickle(file, contents, 0, stream.read())
        if (wanted := head + math.prod(shape) * dtype.itemsize) != size:
            raise ValueError(f"it has {size:,} bytes, and its header calls for {wanted:,}")
        if _may_be_picture(shape, dtype) and looks_encoded(stream.read(MAGIC_BYTES)):
            place = NO_OFFSET if start == NO_OFFSET else start + head
            return contents.store(shape[:1], dtype, lambda: read().tobytes(), place, is_bytes=True)
    if dtype.names:
        records = read()
        return {name: np.ascontiguousarray(records[name]) for name in dtype.names}
    return contents.store(shape, dtype, read, NO_OFFSET if is_fortran or start == NO_OFFSET else start + head)


def read_npz(file: SourceFile, contents: Contents) -> dict[str, Any]:
    with _blaming_array(file.path):
        tree = {
            name.removesuffix(".npy"): read_npy(file, contents, opened, start, size)
            for name, start, size, opened in _members(file)
        }
    return tree[next(iter(tree))] if list(tree) == ["arr_0"] else tree


def _members(file: SourceFile) -> Iterator[tuple[str, int, int, Callable[[], Any]]]:
    """Yield each file in an archive: its name, where it starts unless it is packed, its size, and what opens it."""
    stream: Any = Stream(file.path, file.size, lambda offset, out: file.open().read_into(offset, out))
    archive = zipfile.ZipFile(stream)
    for info in archive.infolist():
        start = NO_OFFSET
        if info.compress_type == zipfile.ZIP_STORED:
            lengths = _ZIP_HEADER.unpack(file.open().read(info.header_offset, _ZIP_HEADER.size))
            start = info.header_offset + _ZIP_HEADER.size + sum(lengths)
        yield info.filename, start, info.file_size, partial(archive.open, info)


def _may_be_picture(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether an array has the shape that `cv2.imencode` gives the bytes of an image file."""
    return dtype == np.uint8 and bool(shape) and shape[1:] in ((), (1,)) and shape[0] > MAGIC_BYTES


@contextmanager
def _blaming_array(path: str, kind: str = "NumPy") -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, SyntaxError, zipfile.BadZipFile, zlib.error, NotImplementedError, OSError) as error:
        text = f"{path} is not a readable {kind} file ({error}). It is cut off or corrupt."
        raise DamageError(text, "corrupt-file", file=path) from None
