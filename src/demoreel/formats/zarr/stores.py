"""Recognize a store, in a folder or in a zip, and read each of its files by offset."""

import struct
import zipfile
import zlib
from functools import cached_property

from demoreel.errors import DamageError, DataError
from demoreel.storage import limits
from demoreel.storage.cache import digest
from demoreel.storage.file_errors import naming_os_errors
from demoreel.storage.files import SourceFile, as_spelled, content_file
from demoreel.storage.locations import Location, as_path, scandir
from demoreel.storage.scattered import Span

DATA, ENDS = "data/", "meta/episode_ends"
V2_ARRAY, V2_GROUP, V2_ATTRIBUTES, V3_NODE = ".zarray", ".zgroup", ".zattrs", "zarr.json"
# A file's size, then what its store needs to find it again. Kept in the index, so that a read needs no listing.
Place = tuple[int, int, int, int, int]
_METADATA = (V2_ARRAY, V2_ATTRIBUTES, V2_GROUP)
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, and the lengths of the name and the extra field
_ENCRYPTED = 1


def recognizes(path: Location) -> bool:
    if path.is_dir():
        return (path / ENDS).is_dir() or (is_group(path) and not _is_inside_store(path))
    name = path.name.lower()
    return path.is_file() and (name.endswith(".zarr.zip") or (name.endswith(".zip") and _zips_a_store(path)))


def is_group(folder: Location) -> bool:
    return (folder / V2_GROUP).is_file() or as_spelled(folder / V3_NODE).is_file()


def _is_inside_store(folder: Location) -> bool:
    return is_group(folder.parent) or (folder.parent / ENDS).is_dir()


def _zips_a_store(path: Location) -> bool:
    """Whether a zip holds a store, by the names near its start, which a cut-off zip has too, or near its end."""
    file = SourceFile.at(path)
    size = min(file.size, 1 << 20)
    ends = (file.open().read(offset, size) for offset in (0, file.size - size))
    return any(name.encode() in data for data in ends for name in (V2_GROUP, V2_ARRAY, V3_NODE))


class Member:
    """One file of a store. `start` is where its bytes begin in `file`."""

    by_offset = True
    has_checksum = False

    def __init__(self, where: str, file: SourceFile, start: int, size: int) -> None:
        self.where, self.size = where, size
        self._file, self._start = file, start

    def read(self, offset: int, size: int) -> bytearray:
        return self._file.open().read(self._start + offset, size)

    def read_into(self, offset: int, out: memoryview) -> None:
        self._file.open().read_into(self._start + offset, out)

    def require_content(self) -> None:
        self._file.require_content()


class _Zipped(Member):
    """A file in a zip. Its checksum is verified whenever it is read whole."""

    has_checksum = True

    def __init__(self, where: str, file: SourceFile, place: Place) -> None:
        size, header, self._packed_size, self._method, self._checksum = place
        signature, *lengths = _LOCAL_HEADER.unpack(file.open().read(header, _LOCAL_HEADER.size))
        super().__init__(where, file, header + _LOCAL_HEADER.size + sum(lengths), size)
        self.by_offset = self._method == zipfile.ZIP_STORED
        if signature != b"PK\x03\x04":
            raise self._corrupt("its header is not where the zip's directory says")

    def read(self, offset: int, size: int) -> bytearray:
        if self.by_offset and size < self.size:
            return super().read(offset, size)
        return self._whole[offset : offset + size]

    def require_content(self) -> None:
        if not self.size:
            raise DamageError(f"{self.where} is empty. Zip the store again.", "empty-file", file=self.where)

    @cached_property
    def _whole(self) -> bytearray:
        data = super().read(0, self._packed_size)
        if not self.by_offset:
            limits.require_within(self.where, "bytes", self.size, limits.MAX_RECORD_BYTES)
            try:
                data = bytearray(zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, self.size + 1))
            except zlib.error as error:
                raise self._corrupt(str(error)) from error
        if (len(data), zlib.crc32(data)) != (self.size, self._checksum):
            raise self._corrupt("it fails the zip's checksum")
        return data

    def _corrupt(self, cause: str) -> DataError:
        text = f"{self.where} is corrupt: {cause}. Copy the zip again."
        return DamageError(text, "corrupt-file", file=self.where)


class _Folder:
    """A store in a folder. `version` changes with any file."""

    def __init__(self, path: Location) -> None:
        self.path, self._prefix = path, f"{path}/"
        self.version: object = digest(sorted(self.listing().items()))

    def listing(self) -> dict[str, Place]:
        """Map every file's path from the store's root to its place."""
        files: dict[str, Place] = {}
        self._walk("", files, ())
        return files

    def files(self) -> list[SourceFile]:
        """List the files on disk that hold the store."""
        return [SourceFile(self._prefix + name, *place[:3]) for name, place in self.listing().items()]

    def member(self, name: str, place: Place) -> Member:
        path = str(as_spelled(self.path / name)) if name.endswith(V3_NODE) else self._prefix + name
        return Member(path, SourceFile(path, *place[:3]), 0, place[0])

    def span(self, name: str, place: Place, offset: int, size: int) -> Span:
        """Return about where those bytes of a member lie, without a read."""
        return SourceFile(self._prefix + name, *place[:3]), offset, size

    def _walk(self, folder: str, files: dict[str, Place], above: tuple[tuple[int, int], ...]) -> None:
        """Add the files below `folder`. Every open does this for every chunk, so it uses plain strings."""
        path = self._prefix + folder
        limits.require_depth(path, len(above))
        with naming_os_errors(path):
            status = as_path(path).stat()
            if (identity := (status.st_dev, status.st_ino)) in above:  # a link back up
                return
            with scandir(path) as entries:
                visible = [entry for entry in entries if _is_visible(entry.name)]
            for entry in visible:
                if entry.is_file():  # which a link to a file that was never downloaded is not
                    status = entry.stat()
                    name = V3_NODE if entry.name == "zarr.JSON" else entry.name
                    files[folder + name] = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, 0, 0)
                elif entry.is_dir() and (folder or entry.name in ("data", "meta")):
                    self._walk(f"{folder}{entry.name}/", files, (*above, identity))


class _Zip:
    """A store in a zip, with the same methods as `_Folder`."""

    def __init__(self, path: Location) -> None:
        self.path, self._file = path, content_file(path)
        self.version: object = self._file

    def listing(self) -> dict[str, Place]:
        entries = [entry for entry in self._entries() if all(map(_is_visible, entry.filename.split("/")))]
        root = self._root([entry.filename for entry in entries])
        files = {}
        for entry in entries:  # a name that was written again comes twice, and the last counts
            if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise DamageError(f"{self.path} is encrypted, or compressed other than with deflate. Unzip it.")
            place = (entry.file_size, entry.header_offset, entry.compress_size, entry.compress_type, entry.CRC)
            limits.require_within(self.path, "bytes", max(map(abs, place)), limits.MAX_EXPANSION << 40)
            if entry.filename.startswith(root):
                files[entry.filename[len(root) :]] = place
        return files

    def files(self) -> list[SourceFile]:
        return [self._file]

    def member(self, name: str, place: Place) -> Member:
        return _Zipped(f"{self.path}/{name}", self._file, place)

    def span(self, name: str, place: Place, offset: int, size: int) -> Span:
        return self._file, place[1] + offset, min(size, place[2]) + _LOCAL_HEADER.size + len(name)

    def _entries(self) -> list[zipfile.ZipInfo]:
        try:
            with naming_os_errors(self.path), self._file.path_or_stream() as source, zipfile.ZipFile(source) as archive:
                return archive.infolist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error) as error:
            text = f"{self.path} lacks a zip's directory, as an unfinished write or copy leaves it. Copy it again."
            raise DamageError(text, "cut-off-file", file=self.path) from error

    def _root(self, names: list[str]) -> str:
        """Find the prefix of the store's entries. Zipping a store's folder puts its name before each."""
        ends = (f"{ENDS}/{V2_ARRAY}", f"{ENDS}/{V3_NODE}")
        roots = sorted({name[: name.rindex(ENDS)] for name in names if name.endswith(ends)})
        if len(roots) > 1 and roots[0]:
            raise DamageError(f"{self.path} holds several stores ({roots[0]}, {roots[1]}). Unzip it, and open one.")
        return roots[0] if roots else ""


Store = _Folder | _Zip


def open_store(path: Location) -> Store:
    return _Folder(path) if path.is_dir() else _Zip(path)


def _is_visible(name: str) -> bool:
    return name in _METADATA or (bool(name) and not name.startswith((".", "__MACOSX")))
