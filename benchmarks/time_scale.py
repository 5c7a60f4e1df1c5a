"""Time large generated datasets of small fields: the first open, a later one, the first batch, and memory.

Each figure comes from a new process, and includes its start and imports. Memory is measured on Linux only.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

EPISODES, STEPS, WIDTH, TASKS = 100_000, 300, 14, 1000
EPISODES_IN_FILE = 2500  # about 100 MB, LeRobot's own limit
VECTORS = ("observation.state", "action")
BATCHES_BEFORE_MEMORY = 2000


def make_lerobot(root: Path) -> None:
    """Episodes of 200 to 400 steps, 300 on average."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write(name: str, columns: dict[str, object]) -> None:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), root / name)

    rng, numbers = np.random.default_rng(0), np.arange(EPISODES)
    spread = rng.integers(-100, 101, EPISODES // 2)
    lengths = STEPS + np.stack([spread, -spread], axis=1).reshape(-1)
    starts, texts = np.cumsum(lengths) - lengths, [f"task {number}" for number in range(TASKS)]
    for file, own in enumerate(numbers.reshape(-1, EPISODES_IN_FILE)):
        episodes = own.repeat(lengths[own])
        rows = starts[own[0]] + np.arange(len(episodes))
        steps = rows - starts[episodes]
        vectors = {key: rng.standard_normal(len(rows) * WIDTH, np.float32) for key in VECTORS}
        scalars = {"timestamp": (steps / 30).astype(np.float32), "frame_index": steps, "episode_index": episodes}
        scalars |= {"index": rows, "task_index": episodes % TASKS}
        lists = {key: pa.FixedSizeListArray.from_arrays(values, WIDTH) for key, values in vectors.items()}
        write(f"data/chunk-000/file-{file:03d}.parquet", lists | scalars)
    declared = {"episode_index": numbers, "tasks": [[texts[number % TASKS]] for number in numbers], "length": lengths}
    declared |= {"data/chunk_index": 0 * numbers, "data/file_index": numbers // EPISODES_IN_FILE}
    declared |= {"dataset_from_index": starts, "dataset_to_index": starts + lengths}
    write("meta/episodes/chunk-000/file-000.parquet", declared)
    write("meta/tasks.parquet", {"task_index": np.arange(TASKS), "task": texts})
    features = {key: {"dtype": "float32", "shape": [WIDTH], "names": None} for key in VECTORS}
    features |= {key: {"dtype": values.dtype.name, "shape": [1], "names": None} for key, values in scalars.items()}
    info = {"codebase_version": "v3.0", "fps": 30, "features": features, "chunks_size": 1000, "video_path": None}
    info |= {"total_episodes": EPISODES, "total_frames": EPISODES * STEPS, "total_tasks": TASKS}
    info |= {"data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"}
    (root / "meta" / "info.json").write_text(json.dumps(info))


def make_hdf5(path: Path, demos: int, steps: int, keys: tuple[str, ...], compression: str | None = None) -> None:
    import h5py
    import numpy as np

    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(demos):
            for key in keys:
                values = rng.standard_normal((steps, WIDTH), np.float32)
                file.create_dataset(f"data/demo_{number}/{key}", data=values, compression=compression)
            file[f"data/demo_{number}"].attrs["num_samples"] = steps


def make(folder: Path, name: str) -> Path:
    import demoreel as dr

    path, unfinished = folder / name, folder / f"unfinished-{name}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if name == "lerobot":
            make_lerobot(unfinished)
        elif name == "pack":
            dr.pack(make(folder, "lerobot"), unfinished, progress=False)
        elif name == "rows.hdf5":
            make_hdf5(unfinished, 1000, 10_000, ("actions",))
        else:
            keys = ("actions", "states", "obs/joints", "obs/pose", "obs/object")
            make_hdf5(unfinished, 10_000, 20, keys, "gzip" if name == "gzip.hdf5" else None)
        unfinished.rename(path)
    return path


def memory() -> dict[str, float]:
    """Private memory is what no other rank can share: all but the mapped pages of files."""
    status = Path("/proc/self/status")
    lines = [line.split() for line in status.read_text().splitlines()] if status.exists() else []
    names = {"RssAnon:": "private_mb", "VmHWM:": "peak_with_mapped_mb"}
    return {names[line[0]]: round(int(line[1]) * 1024 / 1e6) for line in lines if line[0] in names}


def work(job: str, path: Path, began: float) -> dict[str, float]:
    import demoreel as dr

    data = dr.open(path)
    figures = {"open_s": round(time.time() - began, 2)}
    if job == "stats":
        dr.stats(data)
        figures["stats_s"] = round(time.time() - began, 2)
    elif job == "train":
        windows = {"state": dr.Window(VECTORS[0], [-1, 0]), "action": dr.Window("action", range(16))}
        loader = dr.Loader(dr.Samples(data, {**windows, "task": dr.Window("task")}), 256, rank=0, world_size=8)
        next(batches := iter(loader))
        figures["first_batch_s"] = round(time.time() - began, 2)
        loader.state_dict()
        for _ in islice(batches, BATCHES_BEFORE_MEMORY):
            pass
    return figures | memory()


JOBS = {"lerobot": "train", "pack": "train", "rows.hdf5": "stats", "episodes.hdf5": "open", "gzip.hdf5": "open"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the datasets and their caches: 20 GB for all")
    parser.add_argument("datasets", nargs="*", help=f"some of {', '.join(JOBS)}; by default all")
    parser.add_argument("--keep-cache", action="store_true", help="leave out the run with an empty cache")
    parser.add_argument("--repeats", type=int, default=3, help="of the run with a filled cache")
    parser.add_argument("--began", type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    for name in args.datasets or JOBS:
        if args.began:
            print(json.dumps(work(JOBS[name], args.folder / name, args.began)))
            continue
        os.environ["DEMOREEL_CACHE"] = cache = str(args.folder / f"cache-{name}")
        make(args.folder, name)
        if not args.keep_cache:
            shutil.rmtree(cache, ignore_errors=True)
        for label in ["empty cache"] * (not args.keep_cache) + ["filled cache"] * args.repeats:
            print(f"{name}, {label}: ", end="", flush=True)
            subprocess.run([sys.executable, __file__, args.folder, name, "--began", str(time.time())], check=True)
