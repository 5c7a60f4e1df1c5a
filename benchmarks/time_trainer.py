"""Time the batches of the `lerobot` workload where LeRobot's training loop takes them.

    .venv-lerobot/bin/python benchmarks/time_trainer.py DATA/lerobot

This runs `lerobot-train`, `demoreel train lerobot` and the same with `--pack` in turns, each in a fresh process, and
prints a Markdown table. Each stops before its first step, so no model runs. The pack takes 5.5 GB for a while.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import timing
from launch import CORES, figures_of
from workloads import LEROBOT_CHUNK, WORKLOADS, stay_offline

BATCH_SIZE = WORKLOADS["lerobot"].batch_size
POLICY = f"type=act device=cpu push_to_hub=false pretrained_backbone_weights=null chunk_size={LEROBOT_CHUNK} "
POLICY += f"n_action_steps={LEROBOT_CHUNK} dim_model=64 dim_feedforward=64"
TIMEOUT_SECONDS = 900


def time_batches(program: str, seconds: float, flags: list[str]) -> None:
    """Run a trainer up to its loop, and time the very iterator from which that loop takes each batch."""
    from lerobot.scripts import lerobot_train as script

    from demoreel.cli import main

    cycle, workers = script.cycle, int(script.parser.parse_arg("num_workers", flags))

    def timed(loader: object) -> None:
        batches = cycle(loader)
        figures = timing.start(batches)
        timing.speed(batches, BATCH_SIZE, 0.5, max(1, workers))  # what the workers made while they started
        timing.report(figures | timing.speed(batches, BATCH_SIZE, seconds, max(1, workers)))
        sys.exit()

    script.cycle, sys.argv = timed, ["lerobot-train", *flags]
    script.main() if program == "lerobot" else main(["train", "lerobot", *flags])


def compare(data: Path, rounds: int, seconds: float, scratch: Path) -> None:
    flags = [f"--policy.{word}" for word in POLICY.split()]
    flags += ["--dataset.repo_id=local/bench", f"--dataset.root={data}", f"--batch_size={BATCH_SIZE}"]
    theirs = {f"lerobot-train, {count} workers": ["lerobot", f"--num_workers={count}"] for count in (0, CORES)}
    sides = theirs | {
        "demoreel train lerobot": ["demoreel", "--num_workers=0"],
        "demoreel train lerobot --pack": ["demoreel", "--num_workers=0", "--pack", scratch / "pack"],
    }
    speeds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, (program, *own) in sides.items():
            command = [sys.executable, __file__, data, f"--seconds={seconds}", "--only", program, *flags, *own]
            speeds[name].append(figures_of(command, scratch / "cache", TIMEOUT_SECONDS)["samples_per_s"])
            print(f"{name}: {speeds[name][-1]:,.0f}", file=sys.stderr)
    fastest = max(median(speeds[name]) for name in theirs)
    print("| command | samples per second | speed-up |\n| --- | --- | --- |")
    for name, found in speeds.items():
        print(f"| {name} | {median(found):,.0f} | {median(found) / fastest:.2f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the workload's folder, which run.py writes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="length of each timed loop")
    parser.add_argument(
        "--only", nargs=argparse.REMAINDER, help="time just lerobot or demoreel, with the flags after it"
    )
    args = parser.parse_args()
    stay_offline()
    if args.only:
        return time_batches(args.only[0], args.seconds, args.only[1:])
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=args.data.parent) as scratch:
        compare(args.data.absolute(), args.rounds, args.seconds, Path(scratch))


if __name__ == "__main__":
    main()
