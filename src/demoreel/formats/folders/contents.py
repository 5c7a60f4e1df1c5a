"""Read a file of any kind as a tree of dicts, lists and values, without reading its large arrays."""

import base64
import gzip
import json
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from demoreel.dataset.field import Field, as_text
from demoreel.dataset.small_columns import SMALL_STEP_BYTES
from demoreel.errors import DamageError, Problem
from demoreel.formats.folders import dataframes, files
from demoreel.formats.folders.layout import compiled
from demoreel.formats.hdf5.columns import field_of
from demoreel.formats.hdf5.files import as_name, attributes, open_file, plain_value
from demoreel.formats.hdf5.index import Index
from demoreel.formats.hdf5.rows import read_leaf
from demoreel.media.images import MAGIC_BYTES, looks_encoded
from demoreel.storage import limits
from demoreel.storage.documents import read_document
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import as_path
from demoreel.storage.open_files import Stream
from demoreel.storage.pickles import Extent, Pickled, PickledArray

if TYPE_CHECKING:  # only tables need pyarrow
    from demoreel.formats.folders.tables import Top

NO_OFFSET = -1
_ZIP_MAGIC, _ZIP_HEADER = b"PK", struct.Struct("<26xHH")
_BLOCK_BYTES = 1 << 20
_MOST_VALUES = 200_000_000  # a pickle's shared references can stand for far more than it holds
_STEP_LISTS = ("steps", "frames", "data", "timesteps", "trajectory", "transitions", "records", "samples")
_BASE64_PICTURE = re.compile(r"(?:data:image/\w+;base64,)?(?=/9j/|iVBORw0KGgo)")  # how JPEG and PNG files start
_PRINTED_VECTOR = re.compile(r"\[((?:[-+.,0-9e\s]|nan|inf)+)\]")
_CLOSERS = {"{": "}", "[": "]"}
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[][{}"]')


@dataclass(frozen=True)
class Stored:
    """An array, or the bytes of a picture, that is still only in its file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Any]
    number: int  # among the file's `stored`, or for HDF5 the leaf of its index
    offset: int = NO_OFFSET  # where its bytes lie, if they do so in C order and unpacked
    is_bytes: bool = False
    hdf5_field: Field | None = None


@dataclass(frozen=True)
class Unread:
    """A value that cannot be a field."""

    why: str


@dataclass
class Contents:
    """What a file holds."""

    tree: Any = None
    stored: list[Stored] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    fault: Problem | None = None  # it is cut off, and `tree` has what comes before the cut
    top: "Top | None" = None  # of a table of text
    is_table: bool = False  # of pandas, in a pickle
    may_be_cut: bool = False  # its last row has no line end, so that row's last number may be incomplete

    def store(self, shape: tuple[int, ...], dtype: np.dtype, read: Callable[[], Any], offset: int, **more: Any) -> Any:
        """Return a small array itself, and a large one as `Stored`."""
        if not more and (dtype.kind not in "buif" or math.prod(shape) * dtype.itemsize <= SMALL_STEP_BYTES):
            return read()
        is_plain = dtype.isnative
        self.stored.append(
            Stored(shape, dtype.newbyteorder("="), read, len(self.stored), offset if is_plain else NO_OFFSET, **more)
        )
        return self.stored[-1]

    def store_bytes(self, data: bytes) -> Stored:
        return self.store((len(data),), np.dtype(np.uint8), lambda: data, NO_OFFSET, is_bytes=True)


def load(file: SourceFile, numbered_header: bool | None = None) -> Contents:
    """Read any file of `files.DOCUMENTS` but HDF5. Raises DamageError, which names it."""
    file.require_content()
    contents, suffix = Contents(), files.suffix_of(file.path)
    try:
        if suffix in files.PICKLES:
            contents.tree = _pickle(file, contents, 0, _unpacked(file) if suffix.endswith(files.GZIP) else None)
        elif suffix in files.TORCH:
            contents.tree = _torch(file, contents)
        elif suffix == ".npy":
            contents.tree = _npy(file, contents, file.stream, 0, file.size)
        elif suffix == ".npz":
            contents.tree = _npz(file, contents)
        elif suffix in files.ARROW_TABLES:
            from demoreel.formats.folders.tables import read_arrow

            with file.path_or_stream() as source:
                contents.tree = _with_stored_bytes(read_arrow(source, file.path, suffix == ".parquet"), contents)
        elif suffix in files.SETTINGS:
            contents.tree = read_document(as_path(file.path))
        else:
            _text(file, suffix, contents, numbered_header)
    except DamageError as error:
        raise DamageError(error.problem.replace(file=file.path)) from error
    return contents


def load_hdf5(index: Index, number: int) -> Contents:
    """Give one file of an index as a tree. Its attributes and single values are read now."""
    part, contents = index.parts[number], Contents({})
    with open_file(part.file) as handle:
        contents.attributes = part.hints.get("", {}) | attributes(handle)
        for leaf in range(part.start, part.stop):
            *groups, name = (path := index.paths[leaf]).split("/")
            form, branch = index.form(leaf), contents.tree
            for group in groups:
                branch = branch.setdefault(group, {})
            if not name:
                continue
            if form.why_unread:
                branch[name] = Unread(form.why_unread)
            elif index.rows[leaf] < 0:
                branch[name] = plain_value(handle[as_name(path)][()])
            else:
                own = field_of(path, form)
                shape = (int(index.leaves["written"][leaf]), *own.shape)
                branch[name] = Stored(shape, own.dtype, partial(read_leaf, index, leaf), leaf, hdf5_field=own)
    return contents


def parts_at(tree: Any, at: str, values: dict[str, str]) -> Iterator[tuple[dict[str, str], Any]]:
    """Yield each part of a tree whose path matches `at`, with the values of the placeholders so far."""
    if not at:
        yield values, tree
        return
    first, _, rest = at.partition("/")
    for name, part in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        if found := compiled(first).fullmatch(str(name)):
            yield from parts_at(part, rest, values | found.groupdict())


def flat(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Give a tree's values by their paths. A list of dicts gives a list for each key, with None where it lacks."""
    if isinstance(tree, Mapping):
        found: dict[str, Any] = {}
        for name, value in tree.items():
            path = f"{prefix}/{name}" if prefix else str(name)
            if isinstance(value, dict | list):
                found |= flat(value, path)
            else:
                found[path] = value
        return found
    if isinstance(tree, list) and isinstance(next((item for item in tree[:2] if item is not None), None), dict):
        return transposed([flat(item, prefix) if isinstance(item, dict) else {} for item in tree])
    if isinstance(tree, list) and tree and all(map(_is_record, tree)):
        return flat([dict(enumerate(item)) for item in tree], prefix)
    return {prefix: tree}


def with_steps_on_top(tree: Any) -> Any:
    """If a dict has one list of steps, such as "steps", put that list's keys beside the dict's own."""
    names = (
        [name for name in _STEP_LISTS if isinstance(own := tree.get(name), list) and own and isinstance(own[0], dict)]
        if isinstance(tree, dict)
        else []
    )
    if len(names) != 1:
        return tree
    steps = flat(tree[names[0]])
    return {f"episode/{name}" if name in steps else name: own for name, own in tree.items() if name != names[0]} | steps


def _is_record(item: Any) -> bool:
    """Whether a list is a tuple such as (observation, action, reward), whose parts are known by their places."""
    return isinstance(item, list) and len(item) > 1 and isinstance(item[0], dict) and not isinstance(item[1], dict)


def transposed(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def _unpacked(file: SourceFile) -> bytes:
    try:
        with file.stream() as stream, gzip.open(stream) as unpacked:
            data = bytearray()
            while block := unpacked.read(_BLOCK_BYTES):
                data += block
                limits.require_within(file.path, "unpacked bytes", len(data), limits.MAX_RECORD_BYTES)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DamageError(f"{file.path} does not unpack ({error}). It is cut off or corrupt.", "corrupt-file") from None
    return bytes(data)


def _text(file: SourceFile, suffix: str, contents: Contents, numbered_header: bool | None) -> None:
    from demoreel.formats.folders import tables

    limits.require_within(file.path, "bytes of text", file.size, limits.MAX_METADATA_BYTES)
    data = _unpacked(file) if suffix.endswith(files.GZIP) else file.open().read(0, file.size)
    text, is_cut = tables.as_unicode(data), False
    if suffix == ".txt" and _PRINTED_VECTOR.match(text):  # as `print(action, file=log)` writes them
        text = _PRINTED_VECTOR.sub(lambda found: " ".join(found[1].replace(",", " ").split()) + "\n", text)
    if suffix not in files.TABLES:
        contents.tree, is_cut = _json(text, file.path, suffix in files.JSON_LINES)
        if "/9j/" in text or "iVBORw0KGgo" in text:
            contents.tree = _with_stored_base64(contents.tree, contents)
    elif suffix == ".txt" and not re.search(r"^[ \t]*[-+]?\.?[0-9][-+.,;:0-9eE \t]*(\S+\.\w{3,4})?\r?$", text, re.M):
        contents.tree = next((line.strip() for line in text.splitlines() if line.strip()), "")
    else:
        contents.tree, is_cut, contents.top = tables.read_csv(text, file.path, numbered_header)
        contents.may_be_cut = not is_cut and text[-1] not in "\r\n"
    if is_cut:
        text = f"{file.path} is cut off, as an interrupted recording or copy leaves it. What precedes the cut is read."
        contents.fault = Problem(text, "cut-off-file", file=file.path)


def _json(text: str, path: str, has_lines: bool) -> tuple[Any, bool]:
    """Parse one JSON value or a series of them, and tell whether it is cut off."""
    decoder, values, at = json.JSONDecoder(), [], 0
    try:
        while start := re.compile(r"\S").search(text, at):
            value, at = decoder.raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        if values and "\n" not in text[at:].strip():
            return _under_heading(values), True
        if not values and (closed := _closed(text)):
            with suppress(ValueError, RecursionError):
                return json.loads(closed), True
        raise DamageError(f"{path} is not valid JSON: {error}. It is cut off or corrupt.", "corrupt-file") from None
    return _as_rows(values[0]) if len(values) == 1 and not has_lines else _under_heading(values), False


def _under_heading(rows: list[Any]) -> Any:
    """Take a first or last line for metadata, if it has entries of its own and none of the measurements of the rest."""
    if len(rows) < 4 or not all(isinstance(row, dict) for row in rows):
        return rows
    from demoreel.formats.folders.tables import is_bookkeeping

    known = {name for row in rows[1:-1] for name in row}
    measured = {name for name, own in rows[1].items() if not (isinstance(own, str) or is_bookkeeping(name))}
    is_first, is_last = (
        bool(measured and measured.isdisjoint(row) and row.keys() - known) for row in (rows[0], rows[-1])
    )
    if not (is_first or is_last):
        return rows
    heading = (rows[0] if is_first else {}) | (rows[-1] if is_last else {})
    own = {f"episode/{name}" if name in _STEP_LISTS else name: value for name, value in heading.items()}
    return own | {"steps": rows[is_first : len(rows) - is_last]}


def _with_stored_base64(tree: Any, contents: Contents) -> Any:
    if isinstance(tree, dict):
        return {name: _with_stored_base64(one, contents) for name, one in tree.items()}
    if isinstance(tree, list):
        return [_with_stored_base64(one, contents) for one in tree]
    if isinstance(tree, str) and (start := _BASE64_PICTURE.match(tree)):
        with suppress(ValueError):
            return contents.store_bytes(base64.b64decode(tree[start.end() :], validate=True))
    return tree


def _as_rows(tree: Any) -> Any:
    """Read a table as pandas saves it: "split", or by default a dict of columns, each a dict by the row's number."""
    if isinstance(tree, dict) and tree.keys() - {"index"} == {"columns", "data"}:
        with suppress(TypeError, ValueError):
            own = [dict(zip(map(str, tree["columns"]), row, strict=True)) for row in tree["data"]]
            return [{"index": n} | row for n, row in zip(tree["index"], own, strict=True)] if "index" in tree else own
    if not (isinstance(tree, dict) and tree and all(isinstance(own, dict) and len(own) > 1 for own in tree.values())):
        return tree
    rows = list(next(iter(tree.values())))
    is_table = all(map(str.isdecimal, rows)) and all(list(own) == rows for own in tree.values())
    if not (is_table and any(isinstance(own[rows[0]], float) for own in tree.values())):
        return tree
    return [{"index": int(row)} | {name: own[row] for name, own in tree.items()} for row in rows]


def _closed(text: str) -> str:
    """Close JSON that ends inside a list of objects, after the last whole one. Return "" for any other."""
    stack: list[str] = []
    ends: dict[int, tuple[int, str]] = {}  # by depth, for the lists that are still open
    for token in _JSON_TOKEN.finditer(text):
        if (mark := token[0]) == '"':
            break
        if mark in _CLOSERS:
            stack.append(_CLOSERS[mark])
        elif mark in "]}":
            ends.pop(len(stack), None)
            if not stack or stack.pop() != mark:
                return ""
            if mark == "}" and stack[-1:] == ["]"]:
                ends[len(stack)] = token.end(), "".join(reversed(stack))
    if not ends:
        return ""
    end, closers = ends[min(ends)]
    return text[:end] + closers


def _torch(file: SourceFile, contents: Contents) -> Any:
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
    tree = _pickle(file, contents, members["data.pkl"].offset, storages=storages)
    if isinstance(tree, dict) and any(name.endswith(".weight") for name in flat(tree)):
        return Unread("it holds the weights of a model")
    return tree


def _pickle(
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


def _npy(file: SourceFile, contents: Contents, opened: Callable[[], Any], start: int, size: int) -> Any:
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
            return _pickle(file, contents, head) if start == 0 else _pickle(file, contents, 0, stream.read())
        if (wanted := head + math.prod(shape) * dtype.itemsize) != size:
            raise ValueError(f"it has {size:,} bytes, and its header calls for {wanted:,}")
        if _may_be_picture(shape, dtype) and looks_encoded(stream.read(MAGIC_BYTES)):
            place = NO_OFFSET if start == NO_OFFSET else start + head
            return contents.store(shape[:1], dtype, lambda: read().tobytes(), place, is_bytes=True)
    if dtype.names:
        records = read()
        return {name: np.ascontiguousarray(records[name]) for name in dtype.names}
    return contents.store(shape, dtype, read, NO_OFFSET if is_fortran or start == NO_OFFSET else start + head)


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


def _npz(file: SourceFile, contents: Contents) -> dict[str, Any]:
    with _blaming_array(file.path):
        tree = {
            name.removesuffix(".npy"): _npy(file, contents, opened, start, size)
            for name, start, size, opened in _members(file)
        }
    return tree[next(iter(tree))] if list(tree) == ["arr_0"] else tree


def _with_stored_bytes(columns: dict[str, Any], contents: Contents) -> dict[str, Any]:
    """Find the pictures in a Parquet table: bytes, or records of `bytes` and `path` as Hugging Face writes them."""

    def stored(cell: Any) -> Any:
        if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:
            cell = cell["bytes"] or cell["path"]
        if isinstance(cell, bytes):
            return contents.store_bytes(cell)
        return cell

    return {name: list(map(stored, own)) if isinstance(own, list) else own for name, own in columns.items()}
