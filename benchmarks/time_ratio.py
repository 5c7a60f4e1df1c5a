"""Time two loaders in turns in one process: two threads against one, or a larger dataset against a smaller."""

import argparse
from contextlib import closing
from functools import partial
from pathlib import Path

import timing
from time_demoreel import SAMPLES, loader_of
from workloads import WORKLOADS

import demoreel as dr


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
    batch_size = WORKLOADS[args.workload].batch_size
    timing.report(timing.in_turns([partial(speed_of, loader, batch_size) for loader in loaders], args.seconds))


if __name__ == "__main__":
    main()
