"""A real S3 server, SeaweedFS, which checks signatures. Clients reach it through a proxy that `Traffic` rules."""

import http.client
import json
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from builders.processes import tethered
from builders.servers.server import Reply, serving
from builders.servers.store import Store

KEY, SECRET = "AKIATESTKEY3M7Q2W9XZ", "s3-secret-Vb6Nc1Xz8Lk4Jh2Gf5Ds"
BUCKET, PUBLIC_BUCKET = "robots", "public"
_IDENTITIES = [
    {
        "name": "tester",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    },
    {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}", f"List:{PUBLIC_BUCKET}"]},
]
_HOP_HEADERS = ("connection", "expect", "transfer-encoding")


class S3(Store):
    root, public_root = f"s3://{BUCKET}", f"s3://{PUBLIC_BUCKET}"

    def __init__(self, port):
        import botocore.config
        import botocore.session

        super().__init__()
        self.secrets, self._port, self._upstream = [KEY, SECRET], port, threading.local()
        self.direct_address = f"http://127.0.0.1:{port}"
        config = botocore.config.Config(connect_timeout=20, read_timeout=20, retries={"max_attempts": 1}, proxies={})
        self.client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.direct_address,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=config,
        )

    @staticmethod
    def _object(location):
        bucket, _, key = location.removeprefix("s3://").partition("/")
        return {"Bucket": bucket, "Key": key}

    def copy_in(self, files):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda location: self.write(location, files[location].read_bytes()), files))

    def write(self, location, data):
        self.client.put_object(**self._object(location), Body=data)

    def read(self, location):
        return self.client.get_object(**self._object(location))["Body"].read()

    def delete(self, location):
        self.client.delete_object(**self._object(location))

    def files(self, location):
        bucket, key = self._object(location).values()
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key)
        every = sorted(f"s3://{bucket}/{item['Key']}" for page in pages for item in page.get("Contents", []))
        return [file for file in every if f"{file}/".startswith(f"{location}/")]

    def answer(self, request):
        """Pass a request on as it is, Host included, so that its signature holds."""
        if "Range" not in request.headers and ";range;" in request.headers.get("Authorization", ""):
            # The fault "whole" has taken a header that was signed.
            found = self.client.get_object(**self._object(unquote(request.path[1:])))
            return Reply(200, {"ETag": found["ETag"]}, found["Body"].read())
        try:
            return self._forward(request)
        except (OSError, http.client.HTTPException):  # the kept connection has been closed
            self._upstream.connection.close()
            return self._forward(request)

    def _forward(self, request):
        if not hasattr(self._upstream, "connection"):
            self._upstream.connection = _Upstream("127.0.0.1", self._port, timeout=60)
        headers = {name: value for name, value in request.headers.items() if name.lower() not in _HOP_HEADERS}
        self._upstream.connection.request(request.method, request.target, request.body or None, headers)
        response = self._upstream.connection.getresponse()
        headers = {name: value for name, value in response.getheaders() if name.lower() not in _HOP_HEADERS}
        return Reply(response.status, headers, response.read())


class _Upstream(http.client.HTTPConnection):
    def __del__(self):
        self.close()


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def _weed(folder):
    folder.mkdir(parents=True)
    (folder / "s3.json").write_text(json.dumps({"identities": _IDENTITIES}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    options = ports | {
        "dir": ".",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.electionTimeout": "200ms",
        "master.volumeSizeLimitMB": 4000,
        "volume.max": 100,
        "volume.minFreeSpace": "0",
        "filer": "true",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    flags = [f"-{name}={value}" for name, value in options.items()]
    # One volume for a bucket, not seven. The first write still waits about 15 s for a new master to settle.
    environment = {"HOME": str(folder), "TMPDIR": str(folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    command = [shutil.which("weed"), "server", *flags]
    try:
        with (
            (folder / "log").open("wb") as log,
            tethered(command, cwd=folder, env=environment, stdout=log, stderr=log) as weed,
        ):
            yield weed, ports["s3.port"]
    finally:
        for port in ports.values():
            for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                left.unlink(missing_ok=True)


def _comes_up(process, s3, deadline):
    from botocore.exceptions import BotoCoreError, ClientError

    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError, BotoCoreError, ClientError):
            socket.create_connection(("127.0.0.1", s3._port), 5).close()
            for bucket in (BUCKET, PUBLIC_BUCKET):
                with suppress(ClientError):  # made by an earlier try
                    s3.client.create_bucket(Bucket=bucket)
                s3.write(f"s3://{bucket}/ready", b"ready")
            return True
        time.sleep(0.1)
    return False


@contextmanager
def s3_server(folder, patience=150):
    deadline = time.monotonic() + patience
    for attempt in range(3):  # another process may take a port between its choice and its use
        with _weed(home := Path(folder, f"weed-{attempt}")) as (process, port):
            if _comes_up(process, s3 := S3(port), deadline):
                with serving(s3.answer, s3.traffic) as address:
                    s3.environment = {
                        "AWS_ENDPOINT_URL": address,
                        "AWS_ACCESS_KEY_ID": KEY,
                        "AWS_SECRET_ACCESS_KEY": SECRET,
                        "AWS_DEFAULT_REGION": "us-east-1",
                    }
                    yield s3
                return
        if time.monotonic() > deadline:
            break
    raise RuntimeError(f"SeaweedFS did not start:\n{(home / 'log').read_text()[-3000:]}")
