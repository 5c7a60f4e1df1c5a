"""Run `check` in a process of its own, where it holds up neither a page nor playback."""

import multiprocessing
import signal
import threading
import warnings
from multiprocessing.connection import Connection
from typing import Any

from demoreel.dataset.dataset import Dataset
from demoreel.errors import DataError
from demoreel.storage.threads import Once

_SHOWN = ("code", "severity", "message", "episode", "step", "cause", "remedy")


class Checking:
    """Starts when it is first asked for."""

    def __init__(self, data: Dataset) -> None:
        self._outcome: dict[str, Any] = {"done": False, "findings": [], "problem": None}
        self._start = Once(lambda: threading.Thread(target=self._wait_for, args=(data,), daemon=True).start())

    def findings(self, episode: str | None = None) -> dict[str, Any]:
        """Whether it is `done`, its `findings` (all, or those of one episode), and the `problem` that ended it."""
        self._start()
        outcome = self._outcome
        return {**outcome, "findings": [one for one in outcome["findings"] if episode in (None, one["episode"])]}

    def _wait_for(self, data: Dataset) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would inherit the locks of the server's threads
        ours, theirs = context.Pipe()
        process = context.Process(target=_check, args=(theirs,), daemon=True)
        try:
            with ours:
                with theirs:
                    process.start()
                ours.send(data)
                outcome = ours.recv()
            process.join()
        except (EOFError, OSError):
            outcome = {"problem": "The check ended early. Run `demoreel check` to see why."}
        self._outcome = {**self._outcome, **outcome, "done": True}


def _check(server: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches both, and the server ends this process
    from demoreel.tools.check.checking import check

    warnings.simplefilter("ignore")
    try:
        found = check(server.recv()).findings
        server.send({"findings": [{name: getattr(one, name) for name in _SHOWN} for one in found]})
    except (DataError, OSError, ValueError, MemoryError) as error:
        server.send({"problem": str(error)})
