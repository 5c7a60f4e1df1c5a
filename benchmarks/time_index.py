"""Time the building, export and import of a dataset's index, or count what a remote look at the dataset moves.

Times are medians within one process, so they leave out Python's start and its imports. Each run has an empty cache.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import disk
import launch

import demoreel as dr

sys.path.append(str(launch.HERE.parent / "tests"))
from builders.servers.isolation import isolated_environment
from builders.servers.web import web_server

ROUNDS = 3
LOOK = "import sys, demoreel as dr; episode = dr.open(sys.argv[1])[5]; [episode[key][0] for key in episode]"


@contextmanager
def empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DEMOREEL_CACHE"] = cache
        yield


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        with empty_cache():
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_local(folder: Path, file: Path) -> None:
    disk.read_through(folder)
    with empty_cache():
        made = dr.index(folder, export=file)
    print(
        f"{folder.name}: {disk.megabytes(folder):,.0f} MB, {made.steps:,} steps, "
        f"index {seconds(lambda: dr.index(folder)):.3f} s, "
        f"with export {seconds(lambda: dr.index(folder, export=file)):.3f} s, "
        f"import {seconds(lambda: dr.index(folder, import_from=file)):.3f} s, {file.stat().st_size / 1e6:.2f} MB"
    )


def count_remote(folder: Path, file: Path) -> None:
    """In new processes, which hold no block in memory."""
    with tempfile.TemporaryDirectory() as served, web_server(Path(served)) as store:
        location, whole = store.put(folder), disk.megabytes(folder)
        for name, arguments in {
            "info": ["-m", "demoreel", "info", location],
            "a step of episode 5": ["-c", LOOK, location],
            "index": ["-m", "demoreel", "index", location, "--export", file],
            "import": ["-m", "demoreel", "index", location, "--import", file],
        }.items():
            store.traffic.reset()
            with empty_cache():
                launch.call([sys.executable, *arguments], timeout=600)
            moved, requests = store.traffic.bytes / 1e6, len(store.traffic.requests)
            print(f"{folder.name}, {name}: {moved:.2f} of {whole:,.0f} MB ({moved / whole:.1%}), {requests} requests")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="of workloads")
    parser.add_argument("--remote", action="store_true", help="count bytes from a web server on loopback")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        isolated = isolated_environment(Path(scratch))
        os.environ.clear()
        os.environ.update(isolated)
        for folder in args.folders:
            (count_remote if args.remote else time_local)(folder, Path(scratch, "shared.index"))
