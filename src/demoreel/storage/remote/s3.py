"""Read and write Amazon S3 and the stores that imitate it.

s3fs finds the credentials, connects and lists. Reads and uploads are botocore's own requests: s3fs cannot tie a read to
one version, and its uploads send no checksum of ours, hold 500 MB at once, and repeat whole files.
"""

import asyncio
import hashlib
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from os import PathLike
from typing import IO, Any

import fsspec
import s3fs
from botocore.exceptions import NoCredentialsError

from demoreel.errors import OutputError
from demoreel.storage.remote import retries, uploads
from demoreel.storage.remote.address import Address
from demoreel.storage.remote.http_client import require_range
from demoreel.storage.remote.services import MOST_REQUESTS, Entry, Service
from demoreel.storage.remote.uploads import MD5_TAG, Bucket, Stored, at_once, bucket_and_key, prefix_of

COPIED_BYTES = 256 << 20  # by one request, which must be answered before it times out
_MOST_PARTS = 5000  # half of S3's limit, as each source of a join may add one
_CONDITIONS = ("IfMatch", "IfNoneMatch")


class S3(Service):
    advice_on_credentials = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.fs = _file_system(loop)

    def _recovers_from(self, error: Exception) -> bool:
        """Public buckets need no credentials, but botocore must be told that."""
        if isinstance(error, NoCredentialsError) and not self.fs.anon:
            self.fs = _file_system(self.loop, anon=True)
            self.advice_on_credentials = f"No credentials were found. {self.advice_on_credentials}"
        return isinstance(error, NoCredentialsError)

    def _version(self, info: dict[str, Any]) -> str:
        return _etag(info)

    async def _read(self, path: Address, entry: Entry, start: int, stop: int) -> bytes:
        bucket, key = bucket_and_key(path)
        await self.fs.set_session()
        client = await self.fs.get_s3(bucket)
        asked = {"Range": f"bytes={start}-{stop - 1}", "IfMatch": f'"{entry.version}"', **self.fs.req_kw}
        try:
            reply = await client.get_object(Bucket=bucket, Key=key, **asked)
        except Exception as error:
            if retries.status_of(error) in (404, 412, 416):
                raise retries.ReplacedError from None
            raise
        try:
            if reply.get("ETag") and self._version(reply) != entry.version:  # a store that ignores the condition
                raise retries.ReplacedError
            require_range(reply.get("ContentRange"), entry, start, stop)
            return await reply["Body"].read()
        finally:
            reply["Body"].close()


def _file_system(loop: asyncio.AbstractEventLoop, **options: Any) -> Any:
    settings = {
        "max_pool_connections": MOST_REQUESTS,
        "read_timeout": retries.SILENT_SECONDS,
        "request_checksum_calculation": "when_required",  # uploads carry an MD5, and many stores refuse botocore's CRC
        "retries": {"total_max_attempts": 1},
        **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
    }
    fs = s3fs.S3FileSystem(
        loop=loop, config_kwargs=settings, use_listings_cache=False, skip_instance_cache=True, **options
    )
    fs.retries = 1
    return fs


class S3Bucket(Bucket):
    def _list(self, folder: PathLike, prefix: str) -> Iterator[tuple[str, Stored]]:
        following: dict[str, str] = {}
        while True:
            page = self._ask("list_objects_v2", folder, Key=None, Prefix=prefix, **following)
            yield from ((item["Key"], Stored(item["Size"], _etag(item))) for item in page.get("Contents", []))
            if not page.get("IsTruncated"):
                return
            following = {"ContinuationToken": page["NextContinuationToken"]}

    def head(self, path: PathLike) -> Stored | None:
        with suppress(FileNotFoundError):
            found = self._ask("head_object", path)
            tags = {name.lower(): value for name, value in found.get("Metadata", {}).items()}
            # Stores that keep real folders answer for those too.
            if "directory" not in found.get("ContentType", "") and found.get("ETag"):
                return Stored(found["ContentLength"], _etag(found), tags.get(MD5_TAG, ""))
        return None

    def read(self, path: PathLike) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._call(path, lambda: self._service.fs.cat_file(self._service.key(path)))
        return None

    def delete(self, path: PathLike) -> None:
        with suppress(FileNotFoundError):
            self._ask("delete_object", path)

    def abandon_uploads(self, folder: PathLike, is_ours: Callable[[str], bool]) -> None:
        prefix = prefix_of(folder)
        with suppress(OutputError, FileNotFoundError):  # it takes permissions that writing does not
            for upload in self._ask("list_multipart_uploads", folder, Key=None, Prefix=prefix).get("Uploads", []):
                if upload["Key"].startswith(prefix) and is_ours(name := upload["Key"][len(prefix) :]):
                    self._ask("abort_multipart_upload", Address.parse(folder) / name, UploadId=upload["UploadId"])

    def _put(self, path: PathLike, file: IO[bytes], size: int, md5: str, over: str | None) -> str:
        condition = {} if over is None else {"IfMatch": f'"{over}"'} if over else {"IfNoneMatch": "*"}
        chunk_bytes = max(uploads.CHUNK_BYTES, -(-size // _MOST_PARTS))
        file.seek(0)
        if size <= chunk_bytes:
            body = _checked(file.read())
            return _etag(self._ask("put_object", path, Metadata={MD5_TAG: md5}, **body, **condition))
        with self._in_parts(path, Metadata={MD5_TAG: md5}) as upload:
            replies = [
                self._ask("upload_part", path, UploadId=upload, PartNumber=number, **_checked(chunk))
                for number, chunk in enumerate(iter(lambda: file.read(chunk_bytes), b""), 1)
            ]
            return self._complete(path, upload, replies, **condition)

    def _join(self, path: PathLike, sources: Sequence[tuple[PathLike, int]]) -> None:
        total = sum(size for _, size in sources)
        if len(sources) == 1 and total <= COPIED_BYTES:
            self._ask("copy_object", path, CopySource=_address(sources[0][0]))
            return
        most = max(COPIED_BYTES, -(-total // _MOST_PARTS))
        spans = [  # S3 refuses a range of a source of 5 MB or less, even one that is all of it
            {"CopySource": _address(source), "CopySourceRange": f"bytes={start}-{stop - 1}" if size > most else None}
            for source, size in sources
            for start, stop in _even_spans(size, most)
        ]
        earlier = self.head(path)
        with self._in_parts(path) as upload:

            def copy(index: int) -> Any:
                reply = self._ask("upload_part_copy", path, UploadId=upload, PartNumber=index + 1, **spans[index])
                return reply["CopyPartResult"]

            replies = at_once(copy, range(len(spans)))
            try:
                self._complete(path, upload, replies)
            except FileNotFoundError:  # either the reply to an earlier try was lost, or the upload was cancelled
                if self.head(path) in (None, earlier):
                    raise

    @contextmanager
    def _in_parts(self, path: PathLike, **given: Any) -> Iterator[str]:
        upload = self._ask("create_multipart_upload", path, **given)["UploadId"]
        try:
            yield upload
        except BaseException:
            with suppress(OutputError, FileNotFoundError):
                # Unguarded: the upload is this process's own, whoever has the output now.
                S3Bucket(self._service)._ask("abort_multipart_upload", path, UploadId=upload)
            raise

    def _complete(self, path: PathLike, upload: str, replies: Sequence[Any], **condition: str) -> str:
        parts = {"Parts": [{"PartNumber": number, "ETag": one["ETag"]} for number, one in enumerate(replies, 1)]}
        reply = self._ask("complete_multipart_upload", path, UploadId=upload, MultipartUpload=parts, **condition)
        return _etag(reply)

    def _ask(self, method: str, path: PathLike, **given: Any) -> Any:
        asked = {name: value for name, value in (_address(path) | given).items() if value is not None}
        seconds = uploads.patience(given.get("Body"))

        def request() -> Any:
            try:
                return self._service.fs.call_s3(method, timeout=seconds, **asked)
            except OSError as error:
                status, conditions = retries.status_of(error), asked.keys() & _CONDITIONS
                if not conditions or status not in (409, 412, 501):
                    raise
            if status == 412:
                raise FileExistsError
            if status == 501:  # a store without conditional writes
                del asked[conditions.pop()]
            raise retries.BrokenReplyError("it conflicts with another write")

        return self._call(path, request)


def _address(path: PathLike) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), bucket_and_key(path), strict=True))


def _etag(reply: dict[str, Any]) -> str:
    return str(reply["ETag"]).strip('"')


def _checked(body: bytes) -> dict[str, Any]:
    """Add a checksum, so that the service refuses a body that was changed on the way."""
    return {"Body": body, "ContentMD5": b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()}


def _even_spans(size: int, most: int) -> Iterator[tuple[int, int]]:
    """Split a size evenly, so that no span is a remainder below S3's least size."""
    count = -(-size // most)
    return pairwise(size * number // max(1, count) for number in range(count + 1))
