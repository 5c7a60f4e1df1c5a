"""Writing to S3. s3fs's own uploads send no checksum of ours, hold 500 MB at once, and repeat whole files."""

import hashlib
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import IO, Any

from demoreel.errors import OutputError
from demoreel.storage.locations import Location
from demoreel.storage.remote import retries, uploads
from demoreel.storage.remote.uploads import MD5_TAG, Bucket, Stored, at_once, bucket_and_key, no_bucket, prefix_of

COPIED_BYTES = 256 << 20  # by one request, which must be answered before it times out
_MOST_PARTS = 5000  # half of S3's limit, as each source of a join may add one
_CONDITIONS = ("IfMatch", "IfNoneMatch")


class S3Bucket(Bucket):
    def objects(self, folder: Location) -> Iterator[tuple[str, Stored]]:
        prefix, following = prefix_of(folder), dict[str, str]()
        while True:
            try:
                page = self._ask("list_objects_v2", folder, Key=None, Prefix=prefix, **following)
            except FileNotFoundError:
                raise no_bucket(folder) from None
            for item in page.get("Contents", []):
                if not item["Key"].endswith("/"):  # which stands for a folder
                    yield item["Key"][len(prefix) :], Stored(item["Size"], _version(item))
            if not page.get("IsTruncated"):
                return
            following = {"ContinuationToken": page["NextContinuationToken"]}

    def head(self, path: Location) -> Stored | None:
        with suppress(FileNotFoundError):
            found = self._ask("head_object", path)
            tags = {name.lower(): value for name, value in found.get("Metadata", {}).items()}
            # Stores that keep real folders answer for those too.
            if "directory" not in found.get("ContentType", "") and found.get("ETag"):
                return Stored(found["ContentLength"], _version(found), tags.get(MD5_TAG, ""))
        return None

    def read(self, path: Location) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._call(path, lambda: self._service.fs.cat_file(self._service.key(path)))
        return None

    def delete(self, path: Location) -> None:
        with suppress(FileNotFoundError):
            self._ask("delete_object", path)

    def abandon_uploads(self, folder: Location, is_ours: Callable[[str], bool]) -> None:
        prefix = prefix_of(folder)
        with suppress(OutputError, FileNotFoundError):  # it takes permissions that writing does not
            for upload in self._ask("list_multipart_uploads", folder, Key=None, Prefix=prefix).get("Uploads", []):
                if upload["Key"].startswith(prefix) and is_ours(name := upload["Key"][len(prefix) :]):
                    self._ask("abort_multipart_upload", folder / name, UploadId=upload["UploadId"])

    def _put(self, path: Location, file: IO[bytes], size: int, md5: str, over: str | None) -> str:
        condition = {} if over is None else {"IfMatch": f'"{over}"'} if over else {"IfNoneMatch": "*"}
        chunk_bytes = max(uploads.CHUNK_BYTES, -(-size // _MOST_PARTS))
        file.seek(0)
        if size <= chunk_bytes:
            body = _checked(file.read())
            return _version(self._ask("put_object", path, Metadata={MD5_TAG: md5}, **body, **condition))
        with self._in_parts(path, Metadata={MD5_TAG: md5}) as upload:
            replies = [
                self._ask("upload_part", path, UploadId=upload, PartNumber=number, **_checked(chunk))
                for number, chunk in enumerate(iter(lambda: file.read(chunk_bytes), b""), 1)
            ]
            return self._complete(path, upload, replies, **condition)

    def _join(self, path: Location, sources: Sequence[tuple[Location, int]]) -> None:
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
    def _in_parts(self, path: Location, **given: Any) -> Iterator[str]:
        upload = self._ask("create_multipart_upload", path, **given)["UploadId"]
        try:
            yield upload
        except BaseException:
            with suppress(OutputError, FileNotFoundError):
                # Unguarded: the upload is this process's own, whoever has the output now.
                S3Bucket(self._service)._ask("abort_multipart_upload", path, UploadId=upload)
            raise

    def _complete(self, path: Location, upload: str, replies: Sequence[Any], **condition: str) -> str:
        parts = {"Parts": [{"PartNumber": number, "ETag": one["ETag"]} for number, one in enumerate(replies, 1)]}
        reply = self._ask("complete_multipart_upload", path, UploadId=upload, MultipartUpload=parts, **condition)
        return _version(reply)

    def _ask(self, method: str, path: Location, **given: Any) -> Any:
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


def _address(path: Location) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), bucket_and_key(path), strict=True))


def _version(reply: dict[str, Any]) -> str:
    return str(reply["ETag"]).strip('"')


def _checked(body: bytes) -> dict[str, Any]:
    """The service refuses a body that does not match."""
    return {"Body": body, "ContentMD5": b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()}


def _even_spans(size: int, most: int) -> Iterator[tuple[int, int]]:
    """Even, so that none is a remainder below S3's least size."""
    count = -(-size // most)
    return pairwise(size * number // max(1, count) for number in range(count + 1))
