"""Let one process at a time write an output in a bucket, which has no locks.

The writer makes an object and keeps rewriting it. A process that sees it stand still for long enough, by its own
clock, takes it over. Each write is conditional, so of two that try at once one fails.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from demoreel.errors import OutputError
from demoreel.storage.remote.uploads import ABSENT, bucket_of
from demoreel.tools.writing.progress import Report

SECONDS_BETWEEN_RENEWALS = 5.0
SECONDS_UNTIL_ABANDONED = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0


class Lease:
    def __init__(self, path: Path, out: Path) -> None:
        self._path, self._out, self._bucket = path, out, bucket_of(path)
        self._token = uuid.uuid4().hex
        self._renewing = threading.Lock()

    def confirm(self) -> None:
        """Call it before a step that only the holder may take."""
        with self._renewing:
            if (version := self._held_version()) is None or not self._take(version):
                raise OutputError(
                    f"Another process has taken over writing {self._out}, as this one gave no sign of life. "
                    "Run the same call again: it waits for that process."
                )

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
        try:
            self._bucket.upload(self._path, f"{self._token} {uuid.uuid4().hex}".encode(), over=version)
        except FileExistsError:
            return False
        return self._held_version() is not None  # which also catches most races where conditions are ignored

    def _held_version(self) -> str | None:
        """The version is asked for first, so it cannot be that of a later holder."""
        found = self._bucket.head(self._path)
        content = self._bucket.read(self._path) or b""
        return found.version if found and content.startswith(self._token.encode()) else None

    def _renew_until(self, stopping: threading.Event) -> None:
        while not stopping.wait(SECONDS_BETWEEN_RENEWALS):
            with suppress(OutputError):  # the next `confirm` on the writer's own thread tells
                self.confirm()

    def _release(self) -> None:
        with suppress(OutputError):  # it is then taken over in time
            if self._held_version() is not None:
                self._bucket.delete(self._path)


@contextmanager
def leased(path: Path, out: Path, is_needless: Callable[[], bool], report: Report) -> Iterator[Lease | None]:
    """Yields None, without having written anything, if `is_needless` turns true before this process has its turn."""
    lease, stopping = Lease(path, out), threading.Event()
    if not lease._wait_for(is_needless, report):
        yield None
        return
    renewer = threading.Thread(target=lease._renew_until, args=(stopping,), name="lease of demoreel", daemon=True)
    renewer.start()
    try:
        yield lease
    finally:
        stopping.set()
        renewer.join()
        lease._release()
