"""Run `check` and `rank` in a process of their own, where they hold up neither a page nor playback."""

import os
import pickle
import subprocess
import sys
import threading
from typing import Any

from demoreel.dataset.view import View
from demoreel.errors import DataError
from demoreel.runtime.threads import Once
from demoreel.viewer.review import concerns, describe_findings, describe_ranking

_NICENESS = 5  # behind play, yet not starved on a busy machine
# Not multiprocessing's: its children hold the terminal's streams open, and the server would wait for them at its end.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _check; _check()"


class BackgroundCheck:
    """A check of a dataset and then its ranking, which start when either is first asked for.

    Each answer says whether that part is `done`, and gives any `problem` that ended it.
    """

    def __init__(self, data: View) -> None:
        self._answers: dict[str, dict[str, Any]] = {
            "check": {"done": False, "problem": None, "findings": [], "unchecked": []},
            "rank": {"done": False, "problem": None, "ranking": [], "count": 0},
        }
        self._start = Once(lambda: threading.Thread(target=self._wait_for, args=(data,), daemon=True).start())

    def findings(self, episode: str | None = None) -> dict[str, Any]:
        """Give all `findings`, or those that concern one episode, and what stays `unchecked`."""
        self._start()
        answer = self._answers["check"]
        return {**answer, "findings": [one for one in answer["findings"] if episode is None or concerns(one, episode)]}

    def ranking(self, episode: str | None = None) -> dict[str, Any]:
        """Give the `ranking` from the worst, or one episode's entry in it, and the `count` of episodes."""
        self._start()
        answer = self._answers["rank"]
        return {**answer, "ranking": [one for one in answer["ranking"] if episode in (None, one["episode"])]}

    def _wait_for(self, data: View) -> None:
        command, pipe = [sys.executable, "-c", _PROGRAM, *sys.path], subprocess.PIPE
        waiting, problem = list(self._answers), None
        try:
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
                assert process.stdin and process.stdout
                pickle.dump(pickle.dumps(data), process.stdin)
                process.stdin.flush()
                while waiting and not problem:
                    answer = pickle.load(process.stdout)
                    problem = answer.get("problem")
                    self._finish(waiting.pop(0), answer)
        except Exception:  # whatever it is, the pages must not wait for ever
            problem = f"It ended early. Run `demoreel {(waiting or ['rank'])[0]}` to see why."
        for part in waiting:
            self._finish(part, {"problem": problem})

    def _finish(self, part: str, answer: dict[str, Any]) -> None:
        self._answers[part] = {**self._answers[part], **answer, "done": True}


def _check() -> None:
    """Read a dataset from the input, and write the findings and then the ranking to the output."""
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    with os.fdopen(os.dup(1), "wb") as server:
        os.dup2(2, 1)  # what a library prints is no part of the answer
        pickled = pickle.load(sys.stdin.buffer)  # still as bytes: opening the dataset may take long
        threading.Thread(target=_end_with_input, daemon=True).start()
        from demoreel.tools.rank.ranking import rank

        def send(answer: dict[str, Any]) -> None:
            pickle.dump(answer, server)
            server.flush()

        try:
            data = pickle.loads(pickled)
            ranked = rank(data, on_checked=lambda report: send(describe_findings(data, report)))
            send(describe_ranking(data, ranked))
        except (DataError, OSError, ValueError, MemoryError) as error:
            send({"problem": str(error)})


def _end_with_input() -> None:
    """Exit when the input closes, which it does when the server ends, even by a kill."""
    os.read(0, 1)
    os._exit(0)
