"""A stand-in for the Hugging Face Hub's dataset repositories, as far as huggingface_hub reads them.

Every write is a commit. Text files redirect within the Hub, and the others to a signed address on a second server.
An address that was asked for with a Range holds for that range alone.
"""

import hashlib
import re
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlencode

from builders.servers.server import Reply, file_reply, json_reply, serving
from builders.servers.store import Store

TOKEN, SIGNATURE, PAGE = "hf_standInToken5Rw8Tn2Yc6Bd", "cdn-sig-9Fj3Qs7w", 1000
_DATE = "2024-01-01T00:00:00.000Z"
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info|commits|refs)(?:/([^/]+)(?:/(.*))?)?)?")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")
_CACHED = re.compile(r"/api/resolve-cache/datasets/([^/]+/[^/]+)()/([^/]+)/(.*)")


class Blob(NamedTuple):
    oid: str
    sha256: str
    size: int


@dataclass
class Repository:
    private: bool = True
    commits: dict = field(default_factory=dict)  # each the blobs by path
    refs: dict = field(default_factory=dict)  # branches
    tags: dict = field(default_factory=dict)

    @property
    def head(self):
        return self.commits.get(self.refs.get("main"), {})

    def commit(self, blobs):
        self.commits[sha := hashlib.sha1(uuid.uuid4().bytes).hexdigest()] = blobs
        self.refs["main"] = sha


def _error(status, code, message):
    return json_reply(
        {"error": message}, status, {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
    )


def _is_large(name):
    return not name.endswith((".json", ".jsonl", ".md", ".txt", ".yaml"))


def _entry(name, blob):
    if blob is None:
        return {"type": "directory", "oid": hashlib.sha1(name.encode()).hexdigest(), "size": 0, "path": name}
    large = {"lfs": {"oid": blob.sha256, "size": blob.size, "pointerSize": 132}} if _is_large(name) else {}
    return {"type": "file", "oid": blob.oid, "size": blob.size, "path": name, **large}


def _refs(kind, commits):
    return [{"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": sha} for name, sha in commits.items()]


def _with_folders(blobs):
    return {folder.as_posix(): None for name in blobs for folder in list(Path(name).parents)[:-1]} | blobs


class Hub(Store):
    root = "hf://datasets/robots"

    def __init__(self, folder):
        super().__init__()
        self.folder, self.secrets, self._repositories = Path(folder), [TOKEN, SIGNATURE], {}

    def _split(self, location):
        owner, name, *path = location.removeprefix("hf://datasets/").split("/")
        return self._repositories.setdefault(f"{owner}/{name}", Repository()), "/".join(path)

    def repository(self, location):
        """To make it public, or to name a commit in its `refs`."""
        return self._split(location)[0]

    def _keep(self, data):
        oid = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        blob = Blob(oid, hashlib.sha256(data).hexdigest(), len(data))
        if not (path := self.folder / blob.sha256).exists():
            path.write_bytes(data)
        return blob

    def copy_in(self, files):
        repository = self.repository(next(iter(files)))
        added = {self._split(location)[1]: self._keep(file.read_bytes()) for location, file in files.items()}
        repository.commit(repository.head | added)

    def write(self, location, data):
        repository, name = self._split(location)
        repository.commit(repository.head | {name: self._keep(data)})

    def read(self, location):
        repository, name = self._split(location)
        return (self.folder / repository.head[name].sha256).read_bytes()

    def delete(self, location):
        repository, name = self._split(location)
        repository.commit({other: blob for other, blob in repository.head.items() if other != name})

    def files(self, location):
        top = "/".join(location.split("/")[:5])
        every = sorted(f"{top}/{name}" for name in self.repository(location).head)
        return [file for file in every if f"{file}/".startswith(f"{location}/")]

    def answer(self, request):
        route = _CACHED.fullmatch(request.path) or _API.fullmatch(request.path) or _FILE.fullmatch(request.path)
        if not route:
            return _error(404, None, "The stand-in has no such page.")
        name, verb, revision, path = route.groups()
        revision, path = unquote(revision or "main"), unquote(path or "").strip("/")
        token, repository = request.headers.get("Authorization"), self._repositories.get(name)
        if token not in (None, f"Bearer {TOKEN}"):
            return _error(401, None, "Invalid credentials in Authorization header")
        if not (repository and repository.commits) or (repository.private and not token):
            return _error(404, "RepoNotFound", "Repository not found") if token else _error(401, None, "Sign in.")
        if (sha := (repository.refs | repository.tags).get(revision, revision)) not in repository.commits:
            return _error(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        blobs = repository.commits[sha]
        match verb:
            case None | "revision":
                siblings = {} if "expand" in request.query else {"siblings": [{"rfilename": file} for file in blobs]}
                return json_reply({"id": name, "sha": sha, "private": repository.private, **siblings})
            case "refs":
                branches, tags = _refs("heads", repository.refs), _refs("tags", repository.tags)
                return json_reply({"branches": branches, "converts": [], "tags": tags})
            case "commits":
                shas = list(repository.commits)
                notes = {"authors": [], "date": _DATE, "title": "Upload", "message": ""}
                return json_reply([{"id": earlier, **notes} for earlier in shas[shas.index(sha) :: -1]])
            case "paths-info":
                entries, asked = _with_folders(blobs), parse_qs(request.body.decode()).get("paths", [])
                return json_reply([_entry(path, entries[path]) for path in asked if path in entries])
            case "tree":
                return self._tree(request, _with_folders(blobs), path)
        if path not in blobs:
            return _error(404, "EntryNotFound", "Entry not found")
        blob, headers = blobs[path], {"X-Repo-Commit": sha}
        if not verb:
            return file_reply(request, self.folder / blob.sha256, headers | {"ETag": f'"{blob.oid}"'})
        if not _is_large(path):
            target = f"/api/resolve-cache/datasets/{name}/{sha}/{quote(path, safe='')}"
            return Reply(307, headers | {"Location": target, "X-Linked-Etag": f'"{blob.oid}"'})
        target = f"{self.cdn}/{blob.sha256}/{name}/{quote(path)}?Expires=4102444800&Signature={SIGNATURE}"
        if "Range" in request.headers:
            target += "&" + urlencode({"Range": request.headers["Range"]})
        return Reply(
            302, headers | {"Location": target, "X-Linked-Etag": f'"{blob.sha256}"', "X-Linked-Size": blob.size}
        )

    def _tree(self, request, entries, folder):
        if folder and entries.get(folder, "absent") is not None:
            return _error(404, "EntryNotFound", "Entry not found")
        prefix, query = f"{folder}/" if folder else "", request.query
        names = sorted(name for name in entries if name.startswith(prefix))
        if query.get("recursive", "").lower() not in ("true", "1"):
            names = [name for name in names if "/" not in name.removeprefix(prefix)]
        start, headers = int(query.get("cursor", 0)), {}
        if start + PAGE < len(names):
            following = f"{self.address}{request.path}?{urlencode(query | {'cursor': start + PAGE})}"
            headers["Link"] = f'<{following}>; rel="next"'
        return json_reply([_entry(name, entries[name]) for name in names[start : start + PAGE]], headers=headers)

    def answer_for_cdn(self, request):
        if "Authorization" in request.headers:
            return Reply(400, body=b"The Hub's token was sent to another host.")
        if request.query.get("Signature") != SIGNATURE:
            return Reply(403)
        if request.query.get("Range") not in (None, request.headers.get("Range")):
            return Reply(403, body=b"Auth failed: invalid range")
        # The tag is not the one that the listing gives, which a client cannot count on.
        sha256 = request.path.split("/")[1]
        return file_reply(request, self.folder / sha256, {"ETag": f'"{sha256[::-1]}"'})


@contextmanager
def hub_server(folder):
    hub = Hub(folder)
    with serving(hub.answer, hub.traffic) as hub.address, serving(hub.answer_for_cdn, hub.traffic) as hub.cdn:
        hub.environment = {"HF_ENDPOINT": hub.address, "HF_TOKEN": TOKEN}
        yield hub
