"""Compare the cost of a batch from a mix of 50 datasets of small fields with that of a batch from one of them.

The datasets are generated. They differ in their widths and episodes, and each has its own normalization.
"""

import argparse
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import timing

import demoreel as dr

DATASETS, EPISODES = 50, 100
WINDOWS = {"state": dr.Window("obs/state", [-1, 0]), "action": dr.Window("actions", range(16))}
WIDTHS = (7, 8, 10, 14, 6, 12)  # of the actions; the first is that of the single dataset
BATCH_SIZES = (64, 256)


def make_samples(folder: Path, number: int) -> dr.Samples:
    rng, width = np.random.default_rng(number), WIDTHS[number % len(WIDTHS)]
    with h5py.File(path := folder / f"{number}.hdf5", "w") as file:
        for episode, steps in enumerate(rng.integers(100, 300, EPISODES)):
            file[f"data/demo_{episode}/actions"] = rng.standard_normal((steps, width), np.float32) + number
            file[f"data/demo_{episode}/obs/state"] = rng.standard_normal((steps, width + number % 5), np.float32)
    return dr.Samples(dr.open(path), WINDOWS, [dr.Normalize("state"), dr.Normalize("action", "min_max")])


def batches_per_second(loader: dr.Loader, seconds: float) -> float:
    with closing(timing.endless(loader)) as batches:
        return timing.speed(batches, 1, seconds)["samples_per_s"]


def calls_per_second(samples: dr.Samples | dr.Mix, batch_size: int, seconds: float) -> float:
    rng, began, count = np.random.default_rng(0), time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        samples.take(rng.integers(0, len(samples), batch_size))
        count += 1
    return count / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="that each side of a row is timed in all")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        members = [make_samples(Path(folder), number) for number in range(DATASETS)]
        sides = dr.Mix(members), members[0]
        print("| read by | batch | one dataset | mix | ratio |\n| --- | --- | --- | --- | --- |")
        for size in BATCH_SIZES:
            ways = {
                "`Loader`": [partial(batches_per_second, dr.Loader(side, size)) for side in sides],
                "`threads=0`": [partial(batches_per_second, dr.Loader(side, size, threads=0)) for side in sides],
                "`take`": [partial(calls_per_second, side, size) for side in sides],
            }
            for name, timed in ways.items():
                mix, one, ratio = timing.in_turns(timed, args.seconds).values()
                print(f"| {name} | {size} | {1e6 / one:,.0f} µs | {1e6 / mix:,.0f} µs | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
