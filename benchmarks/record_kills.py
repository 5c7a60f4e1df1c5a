"""Kill a recorder at random moments, and make sure that every ended episode is there, with the right values.

    python benchmarks/record_kills.py --kills 100 --lerobot

Each run continues the dataset that the last one left, and every tenth begins a new one. With --lerobot, which needs
LeRobot to be installed, that reads the dataset after each kill too.
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import demoreel as dr

FPS, KILLS_IN_A_DATASET = 30, 10
CAMERAS, DEPTH = ("observation.images.top", "observation.images.wrist"), "observation.images.depth"


def length_of(episode):
    return 3 + episode * 5 % 7


def task_of(episode):
    return f"task {episode // 2}"


def step_of(episode, step, size):
    level = (episode * 37 + step * 16) % 200 + 20
    frames = {key: np.full((*size, 3), level + 9 * n, np.uint8) for n, key in enumerate(CAMERAS)}
    depth = np.full((*size, 1), 1000 + episode * 10 + step, np.uint16)
    return {"action": np.array([episode, step], np.float32), "note": f"{episode}/{step}", DEPTH: depth, **frames}


def record(folder, size):
    """Record until killed, and print the number of episodes whenever one has ended."""
    recorder_class = dr.Recorder  # imported before the parent's clock starts
    print("started", flush=True)
    with recorder_class(folder, FPS, units={DEPTH: "mm"}) as recorder:
        for episode in itertools.count(len(dr.open(folder)) if (folder / "meta/info.json").exists() else 0):
            for step in range(length_of(episode)):
                recorder.add(step_of(episode, step, size))
            recorder.end_episode(task=task_of(episode))
            print(episode + 1, flush=True)


def require_step(found, episode, step, size):
    wanted = step_of(episode, step, size)
    assert (found["task"], found["note"]) == (task_of(episode), wanted["note"])
    for key in ("action", DEPTH):
        np.testing.assert_array_equal(found[key], wanted[key])
    for key in CAMERAS:
        np.testing.assert_allclose(np.asarray(found[key], float), wanted[key], atol=4)


def read_with_demoreel(folder, ended, size):
    with warnings.catch_warnings():
        warnings.simplefilter("error", dr.DataWarning)
        data = dr.open(folder)
    assert len(data) >= ended
    for number, episode in enumerate(data):
        assert len(episode) == length_of(number)
        values = {key: episode[key][:] for key in episode}
        for step in range(len(episode)):
            require_step({key: own[step] for key, own in values.items()}, number, step, size)


def read_with_lerobot(folder, ended, size):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    data = LeRobotDataset("local/killed", root=folder)
    assert data.num_episodes >= ended
    assert len(data) == sum(map(length_of, range(data.num_episodes)))
    for episode, stop in enumerate(itertools.accumulate(map(length_of, range(data.num_episodes)))):
        item = data[stop - 1]
        item |= {key: item[key].permute(1, 2, 0).numpy() * (1 if key == DEPTH else 255) for key in (*CAMERAS, DEPTH)}
        require_step(item, episode, length_of(episode) - 1, size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, nargs=2, default=(48, 64), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--lerobot", action="store_true")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.record:
        record(arguments.record, arguments.size)
    draw, ended, in_commit = random.Random(arguments.seed), {}, 0
    with tempfile.TemporaryDirectory() as root:
        os.environ |= {"HF_HOME": f"{root}/hf", "HF_HUB_OFFLINE": "1", "DEMOREEL_CACHE": f"{root}/cache"}
        period = 0.3  # from one episode to the next, as last seen
        for kill in range(arguments.kills):
            folder = Path(root, str(kill // KILLS_IN_A_DATASET))
            command = [sys.executable, __file__, "--record", folder, "--size", *map(str, arguments.size)]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
                try:
                    lines, times = [], []
                    for _ in range(draw.choice((1, 2, 3, 3))):  # while it starts, or after one or two episodes
                        lines.append(child.stdout.readline())
                        times.append(time.monotonic())
                    period = times[2] - times[1] if times[2:] else period
                    time.sleep(draw.random() * 2 * period)
                    assert child.poll() is None, "The recorder ended by itself."
                finally:
                    child.kill()
                counts = [int(line) for line in [*lines, *child.stdout][1:]]
            ended[folder] = max([ended.get(folder, 0), *counts])
            in_commit += any((folder / ".recording" / name).exists() for name in ("staged", "ready"))
            if ended[folder]:
                read_with_demoreel(folder, ended[folder], arguments.size)
                if arguments.lerobot:
                    read_with_lerobot(folder, ended[folder], arguments.size)
    print(f"{arguments.kills} kills, {in_commit} during a commit. All {sum(ended.values())} ended episodes are whole.")


if __name__ == "__main__":
    main()
