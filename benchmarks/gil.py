"""The share of the time in which some thread of this process holds the GIL.

py-spy looks from outside, without pausing the process, and records a sample only when the GIL is held. A probe
thread inside could not tell a wait for the GIL from a wait for a core.
"""

import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

LOOKS_PER_SECOND = 500


def py_spy() -> str | None:
    return shutil.which("py-spy", path=Path(sys.executable).parent) or shutil.which("py-spy")


def share_held(work: Callable[[], object], seconds: float) -> float:
    """Repeat `work` while py-spy looks. It needs the right to trace this process."""
    whole_seconds = math.ceil(seconds)
    with tempfile.TemporaryDirectory() as scratch:
        options = f"--gil --idle --nonblocking --format raw --rate {LOOKS_PER_SECOND} --duration {whole_seconds}"
        command = [py_spy(), "record", *options.split(), "--pid", str(os.getpid()), "--output", f"{scratch}/stacks"]
        log = Path(scratch, "log")
        with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as watcher:
            while watcher.poll() is None:
                work()
        said = log.read_text()
    if not (counts := re.search(r"Samples: (\d+) Errors: (\d+)", said)):
        raise RuntimeError(f"py-spy could not watch this process: {said}")
    # A look fails when the stack changes under it, so Python was running: it counts as held.
    return (int(counts[1]) + int(counts[2])) / (LOOKS_PER_SECOND * whole_seconds)
