"""What Ray costs: the same jobs on threads and on a Ray that is started on this machine, in turns."""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

SHARDS = 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--episodes", type=int, help="use only the first so many")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DEMOREEL_CACHE"] = f"{folder}/cache"
        measure(arguments.dataset, arguments.episodes, arguments.rounds, Path(folder))


def measure(path: Path, episodes: int | None, rounds: int, folder: Path) -> None:
    import demoreel as dr
    from demoreel.cluster.connecting import connect
    from demoreel.runtime.executors import map_shards

    data = dr.open(path)[:episodes]
    jobs = {
        f"{SHARDS:,} empty shards": lambda _: map_shards(abs, range(SHARDS), "Nothing"),
        "pack, JPEG 224x224": lambda out: dr.pack(data, out, (224, 224), "jpeg", progress=False),
        "check --deep": lambda _: dr.check(data, deep=True),
    }
    print(data)
    began = time.perf_counter()
    connect("local")
    print(f"Starting Ray: {time.perf_counter() - began:.1f} s")
    seconds = defaultdict(list)
    for number in range(1 + rounds):  # the first starts the workers, and fills the caches
        for name, job in jobs.items():
            for where, block in (("threads", nullcontext), ("Ray", dr.on_ray)):
                began = time.perf_counter()
                with block():
                    job(folder / f"{where}-{number}")
                seconds[name, where].append(time.perf_counter() - began)
    for (name, where), (first, *later) in seconds.items():
        print(f"{name}, on {where}: {statistics.median(later):.2f} s ({first:.2f} s the first time)")
    manifests = {file.read_bytes() for file in folder.glob("*/demoreel-pack.json")}  # which hold the shards' checksums
    print("The packs are identical." if len(manifests) == 1 else "THE PACKS DIFFER.")


if __name__ == "__main__":
    main()
