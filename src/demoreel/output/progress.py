"""Tell the user, on stderr, what is being written and how far it is."""

import sys
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from demoreel.runtime.executors import Advance
from demoreel.runtime.progress import has_terminal, progress_bar

_SECONDS_BETWEEN_LINES = 30


@dataclass(frozen=True)
class Report:
    label: str
    quiet: bool = False

    def say(self, message: str) -> None:
        if not self.quiet and sys.stderr:
            shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in message)
            print(shown, file=sys.stderr, flush=True)

    def progress(self, total: int) -> AbstractContextManager[Advance]:
        """A bar on a terminal, and a line now and then in a log. Any thread may advance it."""
        if self.quiet or not has_terminal():
            return nullcontext(self._in_lines(total))
        return progress_bar(self.label, total)

    def _in_lines(self, total: int) -> Advance:
        done, said_at, lock = 0, time.monotonic(), threading.Lock()

        def advance(amount: int) -> None:
            nonlocal done, said_at
            with lock:
                done += amount
                if time.monotonic() - said_at >= _SECONDS_BETWEEN_LINES:
                    said_at = time.monotonic()
                    self.say(f"{self.label}: {done / total:.0%}")

        return advance
