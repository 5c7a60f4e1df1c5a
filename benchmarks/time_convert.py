"""Time HDF5 to LeRobot v3.0: demoreel's `convert` against LeRobot's own `add_frame` and `save_episode`.

Run it with LeRobot's Python. Both write the same features with LeRobot's default video settings (AV1, CRF 30, a key
frame in every two, preset 12), each in a fresh process. demoreel's time includes its imports, indexing the source and
reading the output back. LeRobot's includes none of these.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import disk
import h5py
from workloads import stay_offline

import demoreel as dr

WRITERS = ["demoreel", "lerobot", "lerobot-streaming"]


def with_demoreel(args: argparse.Namespace) -> Callable[[], object]:
    return lambda: dr.convert(dr.open(args.source)[: args.episodes], args.out, "lerobot-v3.0", progress=False)


def with_lerobot(args: argparse.Namespace) -> Callable[[], object]:
    """With the four image-writing threads a camera that LeRobot's recorder uses, or with its streaming encoder."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    data = dr.open(args.source)[: args.episodes]
    plan = dr.convert(data, args.out, "lerobot-v3.0", dry_run=True, progress=False)
    fields = [field for field in plan.fields if field.name != "task"]
    features = {
        one.name: {"dtype": "video" if one.lossy else one.field.dtype.name, "shape": one.field.shape or (1,)}
        | {"names": ["height", "width", "channels"] if one.lossy else None}
        for one in fields
    }
    if args.writer == "lerobot":
        options = {"image_writer_threads": 4 * sum(field.lossy for field in fields)}
    else:  # with a shorter queue it drops frames
        options = {"streaming_encoding": True, "encoder_queue_maxsize": max(map(len, data))}

    def write() -> None:
        dataset = LeRobotDataset.create("local/bench", int(data.fps), features, root=args.out, **options)
        with h5py.File(args.source) as file:
            for episode in data:
                arrays = {field.name: file[f"data/{episode.id}/{field.source}"][:] for field in fields}
                for step in range(len(episode)):
                    frame = {name: values[step].reshape(features[name]["shape"]) for name, values in arrays.items()}
                    dataset.add_frame(frame | {"task": "bench"})
                dataset.save_episode()
        dataset.finalize()

    return write


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def time_one(args: argparse.Namespace) -> None:
    write = with_demoreel(args) if args.writer == "demoreel" else with_lerobot(args)
    began, cpu_before = time.perf_counter(), cpu_seconds()
    write()
    figures = {"seconds": time.perf_counter() - began, "cpu": cpu_seconds() - cpu_before}
    print(json.dumps(figures | {"mb": disk.megabytes(args.out)}))


def time_all(writers: list[str]) -> None:
    results = {}
    for writer in writers:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, *sys.argv, "--writer", writer, "--out", f"{folder}/out"]
            env = os.environ | {"DEMOREEL_CACHE": f"{folder}/cache", "HF_HOME": f"{folder}/hub", "SVT_LOG": "1"}
            done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        results[writer] = own = json.loads(done.stdout.splitlines()[-1])
        print(f"{writer:18}{own['seconds']:8.1f} s{own['cpu']:8.1f} s of CPU{own['mb']:8.1f} MB", flush=True)
    ours = results.pop("demoreel")
    for writer, theirs in results.items():
        wall, cpu = (theirs[key] / ours[key] for key in ("seconds", "cpu"))
        print(f"demoreel is {wall:.1f}x as fast as {writer}, and {cpu:.1f}x by CPU time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a robomimic-style file with a rate, as make_data.py writes")
    parser.add_argument("--episodes", type=int, help="convert only the first so many")
    parser.add_argument("--writer", choices=WRITERS, help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    stay_offline()
    if args.writer:
        time_one(args)
    else:
        time_all(WRITERS)
