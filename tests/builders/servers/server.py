"""An HTTP server on a free loopback port, which asks a function for each reply and lets `Traffic` interfere."""

import json
import re
import socket
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit


class Request(NamedTuple):
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self):
        """Still percent-encoded."""
        return urlsplit(self.target).path

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))


@dataclass
class Slice:
    """Part of a file, sent without passing through Python."""

    path: Path
    start: int
    length: int

    def __len__(self):
        return self.length


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes | Slice = b""


def json_reply(value, status=200, headers=None):
    return Reply(status, {"Content-Type": "application/json", **(headers or {})}, json.dumps(value).encode())


def file_reply(request, path, headers, ranges=True):
    """A file, or the one range of it that is asked for."""
    size = path.stat().st_size
    headers = {"Content-Type": "application/octet-stream", **headers}
    if ranges:
        headers["Accept-Ranges"] = "bytes"
    asked = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("Range", ""))
    if not (ranges and asked and any(asked.groups())):
        return Reply(200, headers, Slice(path, 0, size))
    first, last = asked.groups()
    start = int(first) if first else max(0, size - int(last))
    stop = min(size, int(last) + 1) if first and last else size
    if start >= stop:
        return Reply(416, {"Content-Range": f"bytes */{size}"})
    headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    return Reply(206, headers, Slice(path, start, stop - start))


_S3_CODES = {403: "AccessDenied", 429: "TooManyRequests", 500: "InternalError", 503: "SlowDown"}


def _refusal(status):
    """Worded as S3 would, whose client alone reads the body."""
    body = f"<Error><Code>{_S3_CODES.get(status, status)}</Code><Message>Refused by a test</Message></Error>"
    return Reply(status, {"Content-Type": "application/xml"}, body.encode())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            with suppress(ConnectionError):
                super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def _serve(self):
        request = Request(self.command, self.path, self.headers, self._read_body())
        traffic = self.server.traffic
        exchange = traffic.begin(self.command, self.path, self.headers.get("Range"))
        try:
            time.sleep(traffic.latency)
            if exchange.fault == "whole":
                del request.headers["Range"]
            if exchange.fault not in ("drop", "stall"):
                reply = _refusal(exchange.fault) if isinstance(exchange.fault, int) else self.server.answer(request)
                if exchange.fault != "lost":
                    self._send(reply, exchange)
            if exchange.fault in ("stall", "stall-body"):
                traffic.stall()
            if exchange.fault in ("drop", "lost", "short", "stall", "stall-body"):
                self.close_connection = True
        finally:
            traffic.end(exchange)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
            if len(body) < length:
                raise ConnectionAbortedError
            return body
        chunks = []
        while size := int(self.rfile.readline().split(b";")[0], 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def _send(self, reply, exchange):
        body, headers = reply.body, {"Content-Length": len(reply.body), **reply.headers}
        count = len(body) // 2 if exchange.fault in ("short", "trimmed", "stall-body") else len(body)
        if self.command == "HEAD":
            count = 0
        elif exchange.fault == "trimmed":
            headers["Content-Length"] = count
        exchange.status, exchange.bytes = reply.status, count  # first, since the client may look as soon as it has read
        self.send_response_only(reply.status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if count and isinstance(body, Slice):
            with body.path.open("rb") as file:
                self.close_connection |= self.connection.sendfile(file, body.start, count) < count
        elif count:
            self.wfile.write(memoryview(body)[:count])


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


@contextmanager
def serving(answer, traffic):
    """Answer each `Request` with `answer(request)`, a `Reply`, on threads of this process. Yields the address."""
    server = _Server(("127.0.0.1", 0), _Handler)
    server.answer, server.traffic, server.connections = answer, traffic, set()
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.1}, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        traffic.heal()
        server.shutdown()
        server.server_close()
        for connection in list(server.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
