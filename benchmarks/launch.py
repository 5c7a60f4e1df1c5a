"""Run the other scripts, each in a fresh process of the right Python."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class LaunchError(Exception):
    """A process failed, or took too long."""


def call(command: list, env: dict[str, str] | None = None, timeout: float | None = None) -> str:
    """Return what a command prints. The peers are noisy, so their stderr is shown only if they fail."""
    words = list(map(str, command))
    # Files, since a worker that outlives its loader would hold a pipe open.
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        try:
            subprocess.run(words, stdout=out, stderr=err, env=env, timeout=timeout, check=True)
        except (subprocess.SubprocessError, OSError) as error:
            err.seek(0)
            raise LaunchError(f"{error}\n{err.read()[-2000:]}") from None
        out.seek(0)
        return out.read()


def figures_of(command: list, cache: Path, timeout: float) -> dict[str, float]:
    """Run one of the `time_` scripts with this folder as demoreel's cache, and return what it reports."""
    env = {**os.environ, "DEMOREEL_CACHE": str(cache)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start would be timed compiling its imports
    launched = time.time()
    printed = call(command, env, timeout)
    lines = [line for line in printed.splitlines() if line.startswith('{"')]
    if not lines:
        raise LaunchError(f"{command[1]} reported nothing:\n{printed[-2000:]}")
    figures = json.loads(lines[-1])
    if "first_batch_at" in figures:
        figures["first_batch_s"] = figures.pop("first_batch_at") - launched
    return figures
