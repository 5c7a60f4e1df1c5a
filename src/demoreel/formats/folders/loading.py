"""Read a file of any kind as a tree of dicts, lists and values, without reading its large arrays."""

import gzip
import re
import zlib
from functools import partial
from typing import Any

from demoreel.errors import DamageError, Problem
from demoreel.formats.folders import files
from demoreel.formats.folders.array_files import read_npy, read_npz, read_pickle, read_torch
from demoreel.formats.folders.contents import Contents, Stored, Unread
from demoreel.formats.folders.json_files import read_json
from demoreel.formats.hdf5.columns import field_of
from demoreel.formats.hdf5.files import as_name, attributes, open_file, plain_value
from demoreel.formats.hdf5.index import Index
from demoreel.formats.hdf5.rows import read_leaf
from demoreel.storage import limits
from demoreel.storage.documents import read_document
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import as_path

_BLOCK_BYTES = 1 << 20
_PRINTED_VECTOR = re.compile(r"\[((?:[-+.,0-9e\s]|nan|inf)+)\]")


def load(file: SourceFile, numbered_header: bool | None = None) -> Contents:
    """Read any file of `files.DOCUMENTS` but HDF5. Raises DamageError, which names it."""
    file.require_content()
    contents, suffix = Contents(), files.suffix_of(file.path)
    try:
        if suffix in files.PICKLES:
            contents.tree = read_pickle(file, contents, 0, _unpacked(file) if suffix.endswith(files.GZIP) else None)
        elif suffix in files.TORCH:
            contents.tree = read_torch(file, contents)
        elif suffix == ".npy":
            contents.tree = read_npy(file, contents, file.stream, 0, file.size)
        elif suffix == ".npz":
            contents.tree = read_npz(file, contents)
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
        contents.tree, is_cut = read_json(text, file.path, suffix in files.JSON_LINES, contents)
    elif suffix == ".txt" and not re.search(r"^[ \t]*[-+]?\.?[0-9][-+.,;:0-9eE \t]*(\S+\.\w{3,4})?\r?$", text, re.M):
        contents.tree = next((line.strip() for line in text.splitlines() if line.strip()), "")
    else:
        contents.tree, is_cut, contents.top = tables.read_csv(text, file.path, numbered_header)
        contents.may_be_cut = not is_cut and text[-1] not in "\r\n"
    if is_cut:
        text = f"{file.path} is cut off, as an interrupted recording or copy leaves it. What precedes the cut is read."
        contents.fault = Problem(text, "cut-off-file", file=file.path)


def _with_stored_bytes(columns: dict[str, Any], contents: Contents) -> dict[str, Any]:
    """Find the pictures in a Parquet table: bytes, or records of `bytes` and `path` as Hugging Face writes them."""

    def stored(cell: Any) -> Any:
        if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:
            cell = cell["bytes"] or cell["path"]
        if isinstance(cell, bytes):
            return contents.store_bytes(cell)
        return cell

    return {name: list(map(stored, own)) if isinstance(own, list) else own for name, own in columns.items()}
