"""Find the files of an HDF5 dataset, open them with h5py, and turn what h5py gives into plain values and errors."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from demoreel.dataset.field import as_text
from demoreel.errors import UNREADABLE, DamageError, DataError
from demoreel.formats.conventions import folder_splits
from demoreel.storage import limits
from demoreel.storage.file_errors import error_class, naming_os_errors
from demoreel.storage.files import SourceFile, children
from demoreel.storage.locations import Location, as_path, is_remote
from demoreel.storage.open_files import Stream

if TYPE_CHECKING:
    import h5py

# Each object is visited once, so HDF5's own cache of megabytes only costs time to fill and to free.
_METADATA_CACHE_BYTES = 64 << 10
_SUFFIXES = (".h5", ".hdf5", ".hdf")
_ROBOMIND_FOLDER = "success_episodes"
_NUMBER = re.compile(r"[0-9]+")
_MOST_LOOKED_BESIDE = 3
_DATA = re.compile(
    r"(?i).*\.(mp4|mov|avi|mkv|jpe?g|png|csv|tsv|parquet|jsonl?|np[yz]|pkl)|(cam(era)?|video|image|csv)s?"
)
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SMALLEST_USER_BLOCK = 512
# The HDF5 library reports a damaged file through any of these.
H5PY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


def recognizes(path: Location) -> bool:
    if path.is_dir():
        return bool(_directly_in(path) or _in_numbered_folders(path) or _is_robomind(path))
    return path.is_file() and (path.suffix.lower() in _SUFFIXES or has_signature(SourceFile.at(path)))


def files_at(path: Location) -> list[SourceFile]:
    """List the dataset's files. A folder gives its own, else those of its numbered subfolders, else all below it."""
    if not path.is_dir():
        return [SourceFile.at(path)]
    found = _directly_in(path) or _in_numbered_folders(path) or _all_below(path, set(), 0)
    if not found:
        raise DamageError(f"{path} holds no .h5 or .hdf5 file.", "unsupported")
    # A link whose target is gone is listed as an empty file, so that the reader reports it and reads the others.
    return [SourceFile.at(file) if file.exists() else SourceFile(str(file), 0, 0, 0) for file in found]


def split_folders(path: Location) -> list[Location]:
    """List the subfolders such as train and val, if together they give just the files that each gives alone."""
    folders = [child for child in children(path) if folder_splits([f"{child.name}/"]) and recognizes(child)]
    own = {file.path for folder in folders for file in files_at(folder)}
    return folders if folders and own == {file.path for file in files_at(path)} else []


def unread_beside(files: list[SourceFile], read: Iterable[SourceFile]) -> list[str]:
    """List the tables, frames and videos, and the folders of such, that lie beside the first few files."""
    own = {as_path(file.path) for file in read}
    folders = list(dict.fromkeys(as_path(file.path).parent for file in files[:_MOST_LOOKED_BESIDE]))
    return [str(one) for folder in folders for one in children(folder) if _DATA.fullmatch(one.name) and one not in own]


def file_names(root: Location, files: list[SourceFile]) -> list[str]:
    """Name each file as episode ids do: by its path from the root, with a suffix only if that is needed."""
    folder = root if root.is_dir() else root.parent
    if is_remote(root):  # a web address holds some characters escaped
        names = [as_path(file.path).relative_to(folder).as_posix() for file in files]
    else:
        skipped = len(str(folder).rstrip("/\\")) + 1
        names = [file.path[skipped:].replace("\\", "/") for file in files]
    stems = [re.sub(r"\.[^./]+$", "", name) for name in names]
    return stems if len(set(stems)) == len(stems) else names


def episode_ids(root: Location, files: list[SourceFile]) -> Callable[[SourceFile, str], str]:
    """Return a function from an episode's file and its name there, which may be "", to its id."""
    stems, in_folder = dict(zip(files, file_names(root, files), strict=True)), root.is_dir()
    return lambda file, name: f"{stems[file]}/{name}" if in_folder and name else name or stems[file]


def _directly_in(folder: Location) -> list[Location]:
    return [child for child in children(folder) if child.suffix.lower() in _SUFFIXES and not child.is_dir()]


def _in_numbered_folders(folder: Location) -> list[Location]:
    """List the files in the subfolders, if all that hold such files are named alike but for a number."""
    subfolders = [child for child in children(folder) if child.is_dir()]
    if not any(_NUMBER.search(child.name) for child in subfolders):
        return []
    found = [file for child in subfolders for file in _directly_in(child)]
    patterns = {_NUMBER.sub("/", file.parent.name) for file in found}
    return found if len(patterns) == 1 and "/" in patterns.pop() else []


def _is_robomind(folder: Location) -> bool:
    """Whether this is a robot's, a task's or a split's folder in <robot>/<task>/success_episodes/<split>/."""

    def is_task(place: Location) -> bool:
        return any(child.name == _ROBOMIND_FOLDER for child in children(place))

    subfolders = [child for child in children(folder) if child.is_dir()]
    if _ROBOMIND_FOLDER in (folder.name, folder.parent.name, *(child.name for child in subfolders)):
        return True
    with suppress(*UNREADABLE):  # a subfolder that cannot be listed is for the search to pass over
        return bool(subfolders) and all(map(is_task, subfolders))
    return False


def _all_below(folder: Location, seen: set[Location], depth: int) -> list[Location]:
    limits.require_depth(folder, depth)
    if folder.resolve() in seen:
        return []
    seen.add(folder.resolve())
    below = (_all_below(child, seen, depth + 1) for child in children(folder) if child.is_dir())
    return _directly_in(folder) + [file for files in below for file in files]


def has_signature(file: SourceFile) -> bool:
    """Whether HDF5's signature is at the file's start, or after a user block whose size is a power of two."""
    offset = 0
    while offset + len(_SIGNATURE) <= file.size:
        if file.open().read(offset, len(_SIGNATURE)) == _SIGNATURE:
            return True
        offset = max(2 * offset, _SMALLEST_USER_BLOCK)
    return False


@contextmanager
def open_file(file: SourceFile) -> Iterator["h5py.File"]:
    """Open the file read-only and without a lock. What h5py raises in the block becomes an error that names it."""
    file.require_unchanged()
    file.require_content()
    if not has_signature(file):
        text = f"{file.path} is not an HDF5 file: it lacks the signature. Copy it again."
        raise DamageError(text, "corrupt-file", file=file.path)
    with _naming_h5py_errors(file), open_as_stream(file) if is_remote(file.path) else _open(file) as handle:
        yield handle


@contextmanager
def open_as_stream(file: SourceFile) -> Iterator["h5py.File"]:
    """Like `open_file`, but links to other files cannot be followed.

    For reads in the background: HDF5 would refuse the caller's own `h5py.File` of a file that it knows to be open
    with other locking, and this way it does not know.
    """
    import h5py

    _load_filters()
    file.require_unchanged()
    with _naming_h5py_errors(file), file.stream() as stream, h5py.File(stream, "r") as handle:
        _refuse_links(cast(Stream, stream))
        yield handle


@contextmanager
def open_for_one_pass(file: SourceFile) -> Iterator[Any]:
    """Yield the file's identifier for h5py's low-level interface, which is several times faster than its groups."""
    with open_file(file) as handle:
        config = handle.id.get_mdc_config()
        config.set_initial_size = True
        config.initial_size = config.min_size = _METADATA_CACHE_BYTES
        handle.id.set_mdc_config(config)
        yield handle.id


def _open(file: SourceFile) -> "h5py.File":
    import h5py

    _load_filters()
    try:
        return h5py.File(file.path, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
    with naming_os_errors(file.path):  # this process has it open already, and HDF5 insists on the same settings
        return h5py.File(file.path, "r")


def _refuse_links(stream: Stream) -> None:
    """Asked for another file, h5py gives HDF5 the same stream again, and so wrong values under the same names.

    It shows as a second look for the signature.
    """
    read_into = stream.read_into

    def read_unless_reopening(offset: int, out: memoryview) -> None:
        if (offset, len(out)) == (0, len(_SIGNATURE)):
            text = f"{stream.name} links to other HDF5 files, which is followed only on a local disk. Download them."
            raise DamageError(text, "unsupported", file=stream.name)
        read_into(offset, out)

    stream.read_into = read_unless_reopening


@contextmanager
def _naming_h5py_errors(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except H5PY_ERRORS as error:
        code, explanation = _explain(error)
        raise error_class(error)(f"{file.path} {explanation}", code, file=file.path) from error


def _explain(error: Exception) -> tuple[str, str]:
    """Return a code for what h5py raised, and the rest of a sentence that starts with the file's path."""
    text = str(error)
    if "truncated file" in text:
        return "cut-off-file", f"is cut off, as an unfinished write or copy leaves it ({text}). Copy it again."
    if "already open for write" in text:
        advice = "If nothing is writing it, run `h5clear -s` on a copy."
        return "cut-off-file", f"is still being written, or its recorder died. {advice}"
    if "plugin" in text or "required filter" in text or "can't open directory" in text:
        if find_spec("hdf5plugin"):
            return "unsupported", "is compressed with a filter that hdf5plugin lacks. Add it to HDF5_PLUGIN_PATH."
        return "unsupported", "is compressed with a filter that is not installed. Run `pip install hdf5plugin`."
    return "corrupt-file", f"is damaged: HDF5 cannot read it ({text}). Copy it again."


def has_filter_plugins() -> bool:
    """Whether hdf5plugin is installed. An index that was built without it must be built again with it."""
    return find_spec("hdf5plugin") is not None


@cache
def _load_filters() -> None:
    """Make the filters of hdf5plugin (Blosc, LZ4, Zstandard and more) available, if it is installed."""
    with suppress(ImportError):
        import hdf5plugin  # noqa: F401


def as_name(text: str) -> bytes:
    """Encode a name as the file stores it. This undoes `as_text`."""
    return text.encode(errors="surrogateescape")


def members(group: Any, path: bytes = b".") -> list[bytes]:
    """List the names in the group at `path`, without opening what they lead to."""
    names: list[bytes] = []
    group.links.iterate(names.append, obj_name=path)
    return names


def attributes(node: "h5py.HLObject") -> dict[str, Any]:
    """Read the attributes of a group or dataset as plain values, without those that h5py cannot read."""
    found = {}
    for name in node.attrs:
        with suppress(OSError, TypeError):
            found[as_text(name)] = plain_value(node.attrs[name])
    return found


def plain_value(value: Any) -> Any:
    """Convert an attribute or a dataset's content to Python scalars, `str`, lists of those, or a numeric array."""
    import h5py

    if isinstance(value, h5py.Empty):
        return None
    if isinstance(value, bytes | str):
        return str(as_text(value))
    if isinstance(value, h5py.Reference):
        return repr(value)
    if isinstance(value, np.generic):
        return plain_value(value.item())
    if isinstance(value, np.ndarray):
        if value.ndim == 0:
            return plain_value(value[()])
        if value.dtype.kind in "OSU":
            return [plain_value(item) for item in value]
        return value.astype(value.dtype.newbyteorder("="), copy=False)
    return value
