"""A plain web server for a folder."""

import base64
import html
from contextlib import contextmanager
from email.utils import formatdate, parsedate_to_datetime
from urllib.parse import quote, unquote

from builders.servers.server import Reply, file_reply, serving
from builders.servers.store import FolderStore

USER, PASSWORD, SIGNATURE = "reader", "web-pw-7Hq2xK9v", "web-sig-4Ld8Zp3m"


class Web(FolderStore):
    def __init__(self, folder):
        super().__init__(folder)
        self.secrets = [PASSWORD, SIGNATURE, base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()]
        self.reset()

    def reset(self):
        self.ranges = True  # if not, Range is ignored
        self.index = True  # if not, a folder is 403
        self.validators = ("ETag", "Last-Modified")
        self.conditions = True  # if not, If-Match and its kin are ignored
        self.guard = None  # or "password" or "signature": see `with_password` and `with_signature`

    def with_password(self, location):
        self.guard = "password"
        return location.replace("://", f"://{USER}:{PASSWORD}@", 1)

    def with_signature(self, location):
        self.guard = "signature"
        return f"{location}?Expires=4102444800&Signature={SIGNATURE}"

    def answer(self, request):
        if self.guard == "password" and request.headers.get("Authorization") != f"Basic {self.secrets[2]}":
            return Reply(401, {"WWW-Authenticate": 'Basic realm="data"'})
        if self.guard == "signature" and request.query.get("Signature") != SIGNATURE:
            return Reply(403)
        if request.method not in ("GET", "HEAD"):
            return Reply(405)
        name = unquote(request.path).strip("/")
        path = self.folder / name
        if ".." in name.split("/") or not path.exists() or (path.is_file() and request.path.endswith("/")):
            return Reply(404, {"Content-Type": "text/html"}, b"<h1>Not found</h1>")
        return self._index(request, path) if path.is_dir() else self._file(request, path)

    def _index(self, request, path):
        if not request.path.endswith("/"):
            return Reply(301, {"Location": request.target.replace(request.path, request.path + "/", 1)})
        if not self.index:
            return Reply(403)
        names = sorted(child.name + "/" * child.is_dir() for child in path.iterdir())
        links = [f'<a href="{quote(name)}">{html.escape(name)}</a>' for name in names]
        page = "\n".join(['<html><a href="?C=N;O=D">Name</a> <a href="../">../</a>', *links, "</html>"])
        return Reply(200, {"Content-Type": "text/html; charset=utf-8"}, page.encode())

    def _file(self, request, path):
        modified = 1_700_000_000 + self.version(path)
        known = {"ETag": f'"{path.stat().st_size:x}-{modified:x}"', "Last-Modified": formatdate(modified, usegmt=True)}
        headers = {name: known[name] for name in self.validators}
        if path in self.gzipped:
            headers["Content-Encoding"] = "gzip"
        asked = request.headers if self.conditions else {}
        if asked.get("If-Match", "*") not in ("*", headers.get("ETag")):
            return Reply(412)
        if (since := asked.get("If-Unmodified-Since")) and parsedate_to_datetime(since).timestamp() < modified:
            return Reply(412)
        unchanged = asked.get("If-Range") in (None, *headers.values())
        return file_reply(request, path, headers, self.ranges and unchanged)


@contextmanager
def web_server(folder):
    web = Web(folder)
    with serving(web.answer, web.traffic) as web.root:
        yield web
