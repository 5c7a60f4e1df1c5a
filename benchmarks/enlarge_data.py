"""Write a benchmark dataset again with its episodes repeated. Every copy has bytes of its own on the disk."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import h5py
from workloads import ROBOMIMIC_FILE

import demoreel as dr


def robomimic(source: Path, out: Path, times: int) -> None:
    with h5py.File(source / ROBOMIMIC_FILE) as small, h5py.File(out / ROBOMIMIC_FILE, "w") as large:
        demos, data = small["data"], large.create_group("data")
        data.attrs.update({**demos.attrs, "total": demos.attrs["total"] * times})
        for number in range(len(demos) * times):
            small.copy(demos[f"demo_{number % len(demos)}"], data, f"demo_{number}")


def rlds(source: Path, out: Path, times: int) -> None:
    for number, shard in enumerate(sorted(source.glob("*.tfrecord-*")) * times):
        shutil.copyfile(shard, out / f"bench-train.tfrecord-{number:05}")
    shutil.copyfile(source / "features.json", out / "features.json")
    info = json.loads((source / "dataset_info.json").read_text())
    (split,) = info["splits"]
    split.update(shardLengths=split["shardLengths"] * times, numBytes=str(int(split["numBytes"]) * times))
    (out / "dataset_info.json").write_text(json.dumps(info, indent=2))


def av1(source: Path, out: Path, times: int) -> None:
    dr.convert(dr.merge([dr.open(source)] * times), out, "lerobot")


def h264(source: Path, out: Path, times: int) -> None:
    """With a key frame every 250 frames, which is FFmpeg's default."""
    with tempfile.TemporaryDirectory() as scratch:
        once = dr.convert(source, Path(scratch, "once"), "lerobot", codec="h264", quality=54, keyframe_interval=250)
        av1(once.path, out, times)


if __name__ == "__main__":
    writers = {"robomimic10": robomimic, "rlds10": rlds, "av1": av1, "h264": h264}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=writers)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--times", type=int, default=10)
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    writers[args.name](args.source, args.out, args.times)
