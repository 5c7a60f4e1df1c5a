"""A stand-in for the part of Google Cloud Storage's JSON API that gcsfs reads with. Anyone may read."""

import gzip
import re
from contextlib import contextmanager
from urllib.parse import unquote

from builders.servers.server import Reply, file_reply, json_reply, serving
from builders.servers.store import FolderStore

BUCKET, PAGE = "robots", 1000


def _error(status, message):
    return json_reply({"error": {"code": status, "message": message}}, status)


class Gcs(FolderStore):
    root = f"gs://{BUCKET}"

    def answer(self, request):
        route = re.fullmatch(r"(?:/download)?/storage/v1/b/([^/]+)(/o)?(?:/(.*))?", request.path)
        if not route or request.method != "GET":
            return _error(501, "The stand-in only reads")
        bucket, objects, name = route.groups()
        if bucket != BUCKET:
            return _error(404, "The specified bucket does not exist.")
        if not objects:
            return json_reply({"kind": "storage#bucket", "name": bucket})
        return self._object(request, unquote(name)) if name else self._list(request.query)

    def _generation(self, name):
        return str(1_700_000_000_000_000 + self.version(self.folder / name))

    def _describe(self, name):
        generation = self._generation(name)
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str((self.folder / name).stat().st_size),
            "generation": generation,
            "metageneration": "1",
            "etag": f"e{generation}",
            "timeCreated": "2024-01-01T00:00:00.000Z",
            "updated": "2024-01-01T00:00:00.000Z",
            **({"contentEncoding": "gzip"} if self.folder / name in self.gzipped else {}),
        }

    def _object(self, request, name):
        query, generation = request.query, self._generation(name)
        # The bucket keeps no old versions, so a generation that has been replaced is not found.
        if not (self.folder / name).is_file() or query.get("generation", generation) != generation:
            return _error(404, f"No such object: {BUCKET}/{name}")
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412, "A precondition did not hold.")
        if query.get("alt") != "media":
            return json_reply(self._describe(name))
        path, headers = self.folder / name, {"x-goog-generation": generation, "ETag": f"e{generation}"}
        if path in self.gzipped:
            headers["x-goog-stored-content-encoding"] = "gzip"
            if "gzip" not in request.headers.get("Accept-Encoding", ""):  # it is unpacked, and Range is ignored
                return Reply(200, headers, gzip.decompress(path.read_bytes()))
            headers["Content-Encoding"] = "gzip"
        return file_reply(request, path, headers)

    def _list(self, query):
        prefix, entries = query.get("prefix", ""), set()
        for location in self.files(f"{self.root}/{prefix.rpartition('/')[0]}"):
            if (name := location.removeprefix(f"{self.root}/")).startswith(prefix):
                child, slash, _ = name.removeprefix(prefix).partition("/")
                entries.add(prefix + child + slash if query.get("delimiter") else name)
        rest = sorted(entry for entry in entries if entry > query.get("pageToken", ""))
        page = rest[: min(PAGE, int(query.get("maxResults", PAGE)))]
        parts = {
            "items": [self._describe(name) for name in page if not name.endswith("/")],
            "prefixes": [name for name in page if name.endswith("/")],
            "nextPageToken": page[-1] if len(rest) > len(page) else None,
        }
        return json_reply({"kind": "storage#objects"} | {key: value for key, value in parts.items() if value})


@contextmanager
def gcs_server(folder):
    gcs = Gcs(folder)
    with serving(gcs.answer, gcs.traffic) as address:
        gcs.environment = {"STORAGE_EMULATOR_HOST": address}
        yield gcs
