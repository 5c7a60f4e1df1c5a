"""One rule for every service: which failures may pass, how long to keep trying, and what the user is then told."""

import asyncio
import errno
import random
import re
from collections.abc import Iterator, Mapping

from demoreel.errors import DataError, RefusedError, TransientError
from demoreel.storage.remote.address import without_secrets

TRIES = 8
FIRST_PAUSE_SECONDS = 0.1  # doubled at each try, so about 13 s in all
SILENT_SECONDS = 30  # without a byte, after which a request is given up
REQUEST_SECONDS = 600  # for a request that trickles, or that a client keeps repeating by itself
LONGEST_PAUSE_SECONDS = 310  # that a service may ask for. The Hub counts requests over five minutes.

_PASSING_STATUSES = (408, 425, 429, 499)
_PASSING_CODES = ("RequestTimeout", "BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch")  # S3's, with 400
# Four HTTP libraries have no common base for these, and importing them all to name their classes is slow.
_BROKEN_CONNECTION = re.compile(
    r"Connect|Timeout|Payload|Incomplete|Chunked|Transport|Protocol|HTTPClient|ResponseParser"
)
_RATE_LIMIT_RESET = re.compile(r"\br=0;\s*t=([0-9]{1,9})")
_jitter = random.SystemRandom()  # the shared generator is the training script's


class StatusError(Exception):
    """A reply that is not the one asked for."""

    def __init__(self, status: int, reason: str | None = None, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(reason or "")
        self.status, self.headers = status, headers


class BrokenReplyError(ConnectionError):
    """A reply with other bytes than were asked for."""


class ReplacedError(Exception):
    """The object is no longer the version that was listed."""


def pauses() -> Iterator[float]:
    """Give the pause before each further try. They vary, so that ranks do not all come back at once."""
    return (FIRST_PAUSE_SECONDS * 2**number * _jitter.uniform(0.5, 1.5) for number in range(TRIES - 1))


def pause_asked(error: BaseException) -> float:
    """Give the seconds for which a service that limits requests wants to be left alone, or 0."""
    for cause in _causes(error):
        headers = getattr(getattr(cause, "response", cause), "headers", None) or {}
        reset = _RATE_LIMIT_RESET.search(headers.get("RateLimit", ""))
        if (seconds := reset[1] if reset else headers.get("Retry-After", "")).isdecimal():
            return min(float(seconds), LONGEST_PAUSE_SECONDS) + _jitter.uniform(0, 10 * FIRST_PAUSE_SECONDS)
    return 0


def status_of(error: BaseException) -> int | None:
    """Find the HTTP status behind a client's error."""
    for cause in _causes(error):
        if isinstance(cause, StatusError):
            return cause.status
        reply = getattr(cause, "response", None)
        in_reply = reply.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(reply, dict) else None
        for status in (in_reply, getattr(reply, "status_code", None), *map(vars(cause).get, ("status", "code"))):
            if isinstance(status, int) and status >= 300:
                return status
    return None


def may_pass(error: BaseException) -> bool:
    if (status := status_of(error)) is not None:
        codes = " ".join(map(str, _causes(error)))
        return status >= 500 or status in _PASSING_STATUSES or any(code in codes for code in _PASSING_CODES)
    if isinstance(error, OSError) and error.errno in (errno.EBUSY, errno.EIO, getattr(errno, "EREMOTEIO", errno.EIO)):
        return True  # s3fs's words for 503 and 500, where it drops the cause
    kinds = [kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__]
    return any(map(_BROKEN_CONNECTION.search, kinds)) and not any("Certificate" in kind for kind in kinds)


def explain(location: object, error: Exception, advice_on_credentials: str) -> DataError:
    """Turn a client's error into ours. Raise it outside the `except`, or a traceback would show signed addresses."""
    status, kind = status_of(error), TransientError
    said = without_secrets(" ".join(str(error).split()))[:300].rstrip(".") or type(error).__name__
    said = "no reply in time" if isinstance(error, TimeoutError | asyncio.TimeoutError) else said
    said = said if status is None else f"HTTP {status}, {said}"
    if may_pass(error):
        text = f"{location} cannot be reached: {TRIES} tries failed ({said}). Check the address and the network."
    elif status in (401, 403) or isinstance(error, PermissionError) or "Forbidden" in said:
        kind, text = RefusedError, f"{location} is closed to you ({said}). {advice_on_credentials}"
    else:
        text = f"{location} cannot be used: {said}."
    return kind(text, "unreadable-file", file=location)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
