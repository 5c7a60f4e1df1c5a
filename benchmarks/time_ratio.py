"""Time two loaders in short turns in one process, so that the machine's drift has little part in their ratio."""

import argparse
from contextlib import closing
from pathlib import Path
from statistics import median

import timing
from time_demoreel import SAMPLES, loader_of
from workloads import WORKLOADS

import demoreel as dr

TURNS = 4


def speed_of(loader: dr.Loader, batch_size: int, seconds: float) -> float:
    with closing(timing.endless(loader)) as batches:  # so that its threads are gone before the other's turn
        timing.start(batches)
        return timing.speed(batches, batch_size, seconds)["samples_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=SAMPLES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--larger", type=Path, help="compare this dataset with PATH, and not two threads with one")
    parser.add_argument("--seconds", type=float, default=3, help="that each loader is timed in all")
    args = parser.parse_args()
    sides = [(args.path, None), (args.larger, None)] if args.larger else [(args.path, 1), (args.path, 2)]
    loaders = [  # each has its own order, or one would read what the other has just brought into a cache
        loader_of(args.workload, SAMPLES[args.workload](path, False), threads, seed)
        for seed, (path, threads) in enumerate(sides)
    ]
    batch_size, turn = WORKLOADS[args.workload].batch_size, args.seconds / TURNS
    for loader in loaders:  # its first buffers are fresh memory
        speed_of(loader, batch_size, turn / 2)
    pairs = []
    for direction in [1, -1] * (TURNS // 2):  # each goes first as often as the other
        pairs.append([speed_of(loader, batch_size, turn) for loader in loaders[::direction]][::direction])
    first, second = map(median, zip(*pairs, strict=True))
    timing.report({"first_per_s": first, "second_per_s": second, "ratio": median(b / a for a, b in pairs)})


if __name__ == "__main__":
    main()
