"""Amazon S3 and the stores that imitate it, through s3fs."""

from typing import Any

import fsspec
import s3fs
from botocore.exceptions import NoCredentialsError

from demoreel.storage.remote import retries
from demoreel.storage.remote.http_client import require_range
from demoreel.storage.remote.path import RemotePath
from demoreel.storage.remote.services import MOST_REQUESTS, Entry, Service, event_loop


class S3(Service):
    advice_on_credentials = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."

    def __init__(self) -> None:
        super().__init__()
        self.fs = _file_system()

    def _recovers_from(self, error: Exception) -> bool:
        """Public buckets need no credentials, but botocore must be told that."""
        if isinstance(error, NoCredentialsError) and not self.fs.anon:
            self.fs = _file_system(anon=True)
            self.advice_on_credentials = f"No credentials were found. {self.advice_on_credentials}"
        return isinstance(error, NoCredentialsError)

    def _version(self, info: dict[str, Any]) -> str:
        return str(info["ETag"]).strip('"')

    async def _read(self, path: RemotePath, entry: Entry, start: int, stop: int) -> bytes:
        """Not `cat_file`, which would read whatever version is there now."""
        bucket, _, key = self.key(path).partition("/")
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


def _file_system(**options: Any) -> Any:
    settings = {
        "max_pool_connections": MOST_REQUESTS,
        "read_timeout": retries.SILENT_SECONDS,
        "request_checksum_calculation": "when_required",  # uploads carry an MD5, and many stores refuse botocore's CRC
        "retries": {"total_max_attempts": 1},
        **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
    }
    fs = s3fs.S3FileSystem(
        loop=event_loop(), config_kwargs=settings, use_listings_cache=False, skip_instance_cache=True, **options
    )
    fs.retries = 1
    return fs
