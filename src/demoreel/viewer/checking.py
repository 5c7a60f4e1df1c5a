"""Run `check` in a process of its own, where it holds up neither a page nor playback."""

import os
import pickle
import subprocess
import sys
import threading
from typing import Any

from demoreel.dataset.view import View
from demoreel.errors import DataError
from demoreel.runtime.threads import Once

_SHOWN = ("code", "severity", "message", "episode", "step", "cause", "remedy")
_NICENESS = 5  # behind play, yet not starved on a busy machine
# Not multiprocessing's: its children hold the terminal's streams open, and the server would wait for them at its end.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _check; _check()"


class BackgroundCheck:
    """A check of a dataset, which starts when its findings are first asked for."""

    def __init__(self, data: View) -> None:
        self._outcome: dict[str, Any] = {"done": False, "findings": [], "problem": None}
        self._start = Once(lambda: threading.Thread(target=self._wait_for, args=(data,), daemon=True).start())

    def findings(self, episode: str | None = None) -> dict[str, Any]:
        """Say whether it is `done`, its `findings` (all, or one episode's), and any `problem` that ended it."""
        self._start()
        outcome = self._outcome
        return {**outcome, "findings": [one for one in outcome["findings"] if episode in (None, one["episode"])]}

    def _wait_for(self, data: View) -> None:
        command, pipe = [sys.executable, "-c", _PROGRAM, *sys.path], subprocess.PIPE
        try:
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
                assert process.stdin and process.stdout
                pickle.dump(pickle.dumps(data), process.stdin)
                process.stdin.flush()
                outcome = pickle.load(process.stdout)
        except Exception:  # whatever it is, the pages must not wait for ever
            outcome = {"problem": "The check ended early. Run `demoreel check` to see why."}
        self._outcome = {**self._outcome, **outcome, "done": True}


def _check() -> None:
    """Reads a dataset from its input, and writes the outcome to its output."""
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    with os.fdopen(os.dup(1), "wb") as server:
        os.dup2(2, 1)  # what a library prints is no part of the answer
        pickled = pickle.load(sys.stdin.buffer)  # still as bytes: opening the dataset may take long
        threading.Thread(target=_end_with_input, daemon=True).start()
        from demoreel.tools.check.checking import check

        try:
            found = check(pickle.loads(pickled)).findings
            pickle.dump({"findings": [{name: getattr(one, name) for name in _SHOWN} for one in found]}, server)
        except (DataError, OSError, ValueError, MemoryError) as error:
            pickle.dump({"problem": str(error)}, server)


def _end_with_input() -> None:
    """Exit when the input closes, which it does when the server ends, even by a kill."""
    os.read(0, 1)
    os._exit(0)
