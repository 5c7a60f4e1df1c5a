"""Time `rank` on a dataset, and on a tenth of its episodes, to show that time grows no faster than their number.

python benchmarks/time_rank.py DATA ...       # such as the `av1` workload
python benchmarks/time_rank.py --numbers 20000  # that many short episodes without cameras, in memory
"""

import argparse
import statistics
import time

import numpy as np

import demoreel as dr

ROUNDS = 3


def random_walks(count, steps=50, joints=7):
    rng = np.random.default_rng(0)
    actions = rng.normal(size=(count, steps + 2, joints)).cumsum(axis=1).astype(np.float32)
    return dr.from_episodes([{"action": own[2:], "state": own[:-2]} for own in actions], fps=20)


def seconds(work):
    """Return the medians of wall time and processor time."""
    rounds = []
    for _ in range(ROUNDS):
        wall, processor = time.perf_counter(), time.process_time()
        work()
        rounds.append((time.perf_counter() - wall, time.process_time() - processor))
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


def report(name, data):
    tenth = data[: max(1, len(data) // 10)]
    few, (wall, processor) = seconds(lambda: dr.rank(tenth)), seconds(lambda: dr.rank(data))
    print(f"{name}: {len(data):,} episodes in {wall:.2f} s ({processor:.2f} s of CPU)")
    print(f"  {len(tenth):,} episodes in {few[0]:.2f} s ({few[1]:.2f} s of CPU)")
    print(f"  {len(data) / len(tenth):.0f} times the episodes take {wall / few[0]:.1f} times as long", end="")
    print(f" ({processor / few[1]:.1f} times the CPU)")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--numbers", type=int, metavar="EPISODES")
    options = parser.parse_args()
    for path in options.paths:
        report(path, dr.open(path))
    if options.numbers:
        report("random walks", random_walks(options.numbers))


if __name__ == "__main__":
    main()
