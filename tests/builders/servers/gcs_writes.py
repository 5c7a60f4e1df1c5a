"""The stand-in for Google Cloud Storage, with the requests that write: resumable upload, compose, rewrite, delete."""

import hashlib
import json
import re
import threading
import uuid
from base64 import b64encode
from contextlib import contextmanager
from urllib.parse import unquote

from builders.servers.gcs import BUCKET, Gcs
from builders.servers.server import Reply, json_reply, serving

_OBJECT = f"b/{BUCKET}/o/([^/]+)"
_QUANTUM = 256 << 10


def _error(status, message):
    return json_reply({"error": {"code": status, "message": message}}, status)


class WritableGcs(Gcs):
    most_kept = None  # of one request's bytes, as the service may keep fewer than it is sent

    def __init__(self, folder):
        super().__init__(folder)
        self._lock = threading.Lock()
        self._sessions, self._tags = {}, {}

    def answer(self, request):
        routes = {
            f"POST /upload/storage/v1/b/{BUCKET}/o": self._begin,
            "PUT /sessions/(.+)": self._receive,
            f"POST /storage/v1/{_OBJECT}/compose": self._compose,
            f"POST /storage/v1/{_OBJECT}/rewriteTo/{_OBJECT}": self._rewrite,
            f"DELETE /storage/v1/{_OBJECT}": self._delete,
        }
        with self._lock:
            for pattern, answer in routes.items():
                if route := re.fullmatch(pattern, f"{request.method} {request.path}"):
                    return answer(request, *map(unquote, route.groups()))
            reply = super().answer(request)
            if not isinstance(reply.body, bytes):  # read now, as the file may be gone by the time it is sent
                reply.body = reply.body.path.read_bytes()[reply.body.start :][: reply.body.length]
            return reply

    def _describe(self, name):
        return super()._describe(name) | {"metadata": self._tags.get((name, self._generation(name)), {})}

    def _store(self, name, content, tags=None):
        self.write(f"{self.root}/{name}", bytes(content))
        self._tags[name, self._generation(name)] = tags or {}
        return self._describe(name)

    def _holds(self, name, condition):
        return condition in (None, self._generation(name) if (self.folder / name).is_file() else "0")

    def _begin(self, request):
        described, condition = json.loads(request.body), request.query.get("ifGenerationMatch")
        if not self._holds(described["name"], condition):
            return _error(412, "A precondition did not hold.")
        self._sessions[session := uuid.uuid4().hex] = described | {"condition": condition, "content": bytearray()}
        return Reply(200, {"Location": f"http://{request.headers['Host']}/sessions/{session}"})

    def _receive(self, request, number):
        session = self._sessions[number]
        if "reply" in session:
            return session["reply"]
        first, size = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+)", request.headers["Content-Range"]).groups()
        first, content = int(first or 0), session["content"]
        if first > len(content) or (first + len(request.body) < int(size) and len(request.body) % _QUANTUM):
            return _error(400, "The chunk is out of place, or not a multiple of 256 KiB.")
        content += request.body[len(content) - first :][: self.most_kept]
        if len(content) < int(size):
            return Reply(308, {"Range": f"bytes=0-{len(content) - 1}"})
        if b64encode(hashlib.md5(content).digest()).decode() != session["md5Hash"]:
            session["reply"] = _error(400, "The MD5 hash does not match.")
        elif not self._holds(session["name"], session["condition"]):
            session["reply"] = _error(412, "A precondition did not hold.")
        else:
            session["reply"] = json_reply(self._store(session["name"], content, session.get("metadata")))
        content.clear()
        return session["reply"]

    def _compose(self, request, name):
        sources = [self.folder / source["name"] for source in json.loads(request.body)["sourceObjects"]]
        if len(sources) > 32:
            return _error(400, "There are more than 32 sources.")
        return json_reply(self._store(name, b"".join(source.read_bytes() for source in sources)))

    def _rewrite(self, request, source, name):
        """In two steps, as for a large object."""
        if not (self.folder / source).is_file():
            return _error(404, "No such object.")
        if "rewriteToken" not in request.query:
            return json_reply({"done": False, "rewriteToken": "half"})
        tags = self._describe(source)["metadata"]
        return json_reply({"done": True, "resource": self._store(name, (self.folder / source).read_bytes(), tags)})

    def _delete(self, request, name):
        if not (self.folder / name).is_file():
            return _error(404, "No such object.")
        self.delete(f"{self.root}/{name}")
        return Reply(204)


@contextmanager
def writable_gcs_server(folder):
    gcs = WritableGcs(folder)
    with serving(gcs.answer, gcs.traffic) as address:
        gcs.environment = {"STORAGE_EMULATOR_HOST": address}
        yield gcs
