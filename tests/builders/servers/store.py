"""What every server here offers a test, behind the back of the code under test: none of it counts as traffic."""

import gzip
import uuid
from pathlib import Path

from builders.servers.traffic import Traffic


class Store:
    """A subclass gives `root`, `write(location, data)`, `read(location)`, `delete(location)` and `files(location)`."""

    def __init__(self):
        self.traffic = Traffic()
        self.environment = {}  # what a client needs to find this store, and be let in
        self.secrets = []  # what must never be shown or stored
        self.names = []  # of the locations that `fresh` has given

    def fresh(self):
        """A location with nothing at it, which no process has seen."""
        self.names.append(name := f"t{uuid.uuid4().hex[:10]}")
        return f"{self.root}/{name}"

    def put(self, path, parent=None):
        """Copy a file or folder, under its own name, into `parent` or a fresh location. Returns where it is."""
        path = Path(path)
        location = f"{parent or self.fresh()}/{path.name}"
        if path.is_file():
            self.copy_in({location: path})
        else:
            files = sorted(file for file in path.rglob("*") if file.is_file())
            self.copy_in({f"{location}/{file.relative_to(path).as_posix()}": file for file in files})
        return location

    def copy_in(self, files):
        for location, file in files.items():
            self.write(location, file.read_bytes())

    def get(self, location, path):
        """Copy the file or folder at `location` to `path`, and return that."""
        for file in self.files(location):
            target = Path(path, file.removeprefix(location).lstrip("/"))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(self.read(file))
        return path


class FolderStore(Store):
    """Keeps its files in a folder, each with a version that rises at every write."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)
        self._versions = {}
        self.gzipped = set()  # paths of the files that are stored with Content-Encoding: gzip

    def _path(self, location):
        return self.folder / location.removeprefix(self.root).lstrip("/")

    def version(self, path):
        return self._versions.get(path, 0)

    def write(self, location, data):
        path = self._path(location)
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := self.folder / f".{uuid.uuid4().hex}").write_bytes(data)
        self._versions[path] = self.version(path) + 1
        draft.replace(path)
        self.gzipped.discard(path)

    def gzip(self, location):
        """Store each file at or below `location` with Content-Encoding: gzip, as `gsutil cp -Z` does."""
        for file in self.files(location):
            self.write(file, gzip.compress(self.read(file)))
            self.gzipped.add(self._path(file))

    def read(self, location):
        return self._path(location).read_bytes()

    def delete(self, location):
        self._path(location).unlink()

    def files(self, location):
        """The location of each file at or below `location`."""
        path = self._path(location)
        found = [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())
        return [f"{self.root}/{file.relative_to(self.folder).as_posix()}" for file in found]
