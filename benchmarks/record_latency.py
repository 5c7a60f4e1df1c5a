"""Time `Recorder.add` in a control loop with two cameras. It fails if the 99th percentile is 2 ms or more.

taskset -c 0,1 python benchmarks/record_latency.py
"""

import argparse
import resource
import sys
import tempfile
import time
import warnings

import numpy as np

import demoreel as dr

FPS = 30


def film(height, width):
    """Two seconds of a textured scene that pans, with a sensor's noise, so that the encoder has real work."""
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[:height, : width + 120]
    waves = (
        np.sin(rows * rng.random() / 8 + columns * rng.random() / 8 + rng.random(3)[:, None, None] * 6)
        for _ in range(6)
    )
    scene = (128 + 20 * sum(waves)).transpose(1, 2, 0)
    shifts = [*range(0, 120, 4), *range(120, 0, -4)]
    return [
        (scene[:, x : x + width] + rng.normal(0, 2, (height, width, 3))).clip(0, 255).astype(np.uint8, order="C")
        for x in shifts
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="of recording in all")
    parser.add_argument("--episode-seconds", type=float, default=30)
    arguments = parser.parse_args()
    frames, state, adds, ends = film(480, 640), np.zeros(14, np.float32), [], []
    steps, episodes = (
        round(arguments.episode_seconds * FPS),
        max(1, round(arguments.seconds / arguments.episode_seconds)),
    )
    processor = time.process_time()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", dr.DataWarning)
        with dr.Recorder(folder, FPS) as recorder:
            for _ in range(episodes):
                start = time.perf_counter()
                for step in range(steps):
                    time.sleep(max(0, start + step / FPS - time.perf_counter()))
                    values = {"action": state + step, "observation.state": state - step}
                    values["observation.images.top"] = frames[step % len(frames)]
                    values["observation.images.wrist"] = frames[-step % len(frames)]
                    before = time.perf_counter()
                    recorder.add(values)
                    adds.append(time.perf_counter() - before)
                before = time.perf_counter()
                recorder.end_episode(task="wave")
                ends.append(time.perf_counter() - before)
        processor = time.process_time() - processor
        assert [len(episode) for episode in dr.open(folder)] == [steps] * episodes
    median, p99, most = np.percentile(adds, [50, 99, 100]) * 1000
    print(f"add, {len(adds):,} calls: median {median:.2f} ms, 99th percentile {p99:.2f} ms, most {most:.0f} ms")
    print(f"end_episode: median {np.median(ends):.2f} s, most {max(ends):.2f} s")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"processor: {processor * FPS / len(adds):.2f} cores; peak memory: {peak:.0f} MB")
    print(*(warning.message for warning in warned), sep="\n")
    return int(p99 >= 2 or bool(warned))


if __name__ == "__main__":
    sys.exit(main())
