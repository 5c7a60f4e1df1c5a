"""Let one process at a time write an output in a bucket, which has no locks.

The writer makes an object and keeps rewriting it. A process that sees it stand still for long enough, by its own
clock, takes it over. Each write is conditional, so of two that try at once one fails. A writer that has
not renewed it lately does so before it sends anything else.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from demoreel.errors import DataError, OutputError
from demoreel.output.progress import Report
from demoreel.storage.locations import Location
from demoreel.storage.remote.uploads import ABSENT, bucket_of

SECONDS_BETWEEN_RENEWALS = 5.0
SECONDS_UNTIL_ABANDONED = 30.0
SECONDS_TRUSTED = SECONDS_UNTIL_ABANDONED / 2  # after a renewal. The rest is for requests that are on their way.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0


class Lease:
    """Requests through `bucket` are sent only while it is held."""

    def __init__(self, path: Location, out: Location) -> None:
        self._path, self._out, self._bucket = path, out, bucket_of(path)
        self._token = uuid.uuid4().hex
        self._renewing = threading.RLock()
        self._renewed_at, self._is_lost = 0.0, False
        self.bucket = bucket_of(path, self.require_held)

    @contextmanager
    def held(self, is_needless: Callable[[], bool], report: Report) -> Iterator["Lease | None"]:
        """Yields None, having written nothing, if `is_needless` turns true before this process has its turn."""
        if not self._wait_for(is_needless, report):
            yield None
            return
        stopping = threading.Event()
        renewer = threading.Thread(target=self._renew_until, args=(stopping,), name="lease of demoreel", daemon=True)
        renewer.start()
        try:
            yield self
        except DataError:
            with suppress(OutputError):
                self._is_lost = self._is_lost or self._held_version() is None
            if self._is_lost:  # to another process, whose changes look like damage from here
                raise self._taken_over() from None
            raise
        finally:
            stopping.set()
            renewer.join()
            with suppress(OutputError):  # it is then taken over in time
                if self._held_version() is not None:
                    self._bucket.delete(self._path)

    def require_held(self) -> None:
        """Costs no request while the renewals keep up."""
        if not self._is_trusted():
            with self._renewing:
                if not self._is_trusted():  # another thread may have renewed it
                    self.confirm()

    def confirm(self) -> None:
        """Renew it now. Call it before a step that destroys or publishes."""
        with self._renewing:
            # Twice, as a renewal that was given up may arrive late, and change the version.
            self._is_lost = self._is_lost or not (self._renew() or self._renew())
            if self._is_lost:
                raise self._taken_over()

    def _is_trusted(self) -> bool:
        """It goes by the wall clock, which also runs while the machine sleeps."""
        return not self._is_lost and 0 <= time.time() - self._renewed_at < SECONDS_TRUSTED

    def _taken_over(self) -> OutputError:
        return OutputError(
            f"Another process has taken over writing {self._out}, as this one gave no sign of life. "
            "Run the same call again: it waits for that process."
        )

    def _renew(self) -> bool:
        return (version := self._held_version()) is not None and self._take(version)

    def _wait_for(self, is_needless: Callable[[], bool], report: Report) -> bool:
        seen, since, pause = None, 0.0, _FIRST_PAUSE
        while True:
            if (found := self._bucket.head(self._path)) is None:
                if is_needless():
                    return False
                if self._take(ABSENT):
                    return True
            elif found.version != seen:
                if seen is None:
                    if is_needless():
                        return False
                    report.say(
                        f"Waiting for another process that is writing {self._out}. "
                        f"If it was killed, this one continues in {SECONDS_UNTIL_ABANDONED:g} s."
                    )
                seen, since = found.version, time.monotonic()
            elif time.monotonic() - since >= SECONDS_UNTIL_ABANDONED and self._take(found.version):
                return True
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _take(self, version: str) -> bool:
        began = time.time()
        try:
            self._bucket.upload(self._path, f"{self._token} {uuid.uuid4().hex}".encode(), over=version)
        except FileExistsError:
            return False
        if self._held_version() is None:  # which also catches most races where conditions are ignored
            return False
        self._renewed_at = began
        return True

    def _held_version(self) -> str | None:
        """The version is asked for first, so it cannot be that of a later holder."""
        found = self._bucket.head(self._path)
        content = self._bucket.read(self._path) or b""
        return found.version if found and content.startswith(self._token.encode()) else None

    def _renew_until(self, stopping: threading.Event) -> None:
        while not stopping.wait(SECONDS_BETWEEN_RENEWALS):
            with suppress(OutputError):  # the writer's next `require_held` tells
                self.confirm()
