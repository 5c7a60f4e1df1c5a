"""Time folders of JPEG files and CSV tables: shuffled batches against a plain torch Dataset, and opening.

The batches have two frames, the state and 16 actions for each sample. Torch gets the better of no workers and one for
each core. Each time of an `open` comes from a new process, and includes its start and imports.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image
from timing import endless, speed, start

CAMERAS, WIDTH, HORIZON, BATCH = ("front", "wrist"), 7, 16, 64
STEPS = 100
# The number of episodes, and the height and width of a frame. The largest has 100,000 frames.
DATASETS = {"batches": (20, 480, 640), "small": (50, 48, 64), "large": (500, 48, 64)}


def jpeg(rng: np.random.Generator, height: int, width: int) -> bytes:
    """Smooth colours with a little noise, which pack about as a camera's frames do."""
    coarse = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    pixels = (np.asarray(coarse) + rng.normal(0, 3, (height, width, 1))).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(out := io.BytesIO(), "JPEG", quality=90)
    return out.getvalue()


def make(folder: Path, name: str) -> Path:
    path, unfinished = folder / name, folder / f"unfinished-{name}"
    if not path.exists():
        rng, (episodes, *size) = np.random.default_rng(0), DATASETS[name]
        frames = [jpeg(rng, *size) for _ in range(32)]
        header = ",".join(f"{key}_{number}" for key in ("action", "state") for number in range(WIDTH))
        for episode in range(episodes):
            for camera in CAMERAS:
                (home := unfinished / f"episode_{episode}" / camera).mkdir(parents=True, exist_ok=True)
                for step in range(STEPS):
                    (home / f"{step:06d}.jpg").write_bytes(frames[rng.integers(len(frames))])
            values = rng.standard_normal((STEPS, 2 * WIDTH))
            np.savetxt(home.parent / "log.csv", values, "%.6f", ",", header=header, comments="")
        unfinished.rename(path)
    return path


class PlainDataset:
    """What a lab writes: the tables are loaded once, and Pillow opens each frame."""

    def __init__(self, root: Path, size: tuple[int, int] | None) -> None:
        self.homes, self.size = sorted(root.iterdir()), size
        self.tables = [np.loadtxt(home / "log.csv", delimiter=",", skiprows=1) for home in self.homes]

    def __len__(self) -> int:
        return len(self.homes) * STEPS

    def __getitem__(self, number: int) -> dict[str, np.ndarray]:
        episode, step = divmod(number, STEPS)
        table, rows = self.tables[episode], np.arange(step, step + HORIZON).clip(max=STEPS - 1)
        sample = {"state": table[step, WIDTH:], "action": table[rows, :WIDTH]}
        for camera in CAMERAS:
            image = Image.open(self.homes[episode] / camera / f"{step:06d}.jpg").convert("RGB")
            sample[camera] = np.array(image.resize(self.size[::-1], Image.BILINEAR) if self.size else image)
        return sample


def time_batches(root: Path, size: tuple[int, int] | None, seconds: float) -> str:
    from torch.utils.data import DataLoader

    import demoreel as dr

    windows = {"state": dr.Window("state"), "action": dr.Window("action", range(HORIZON))}
    windows |= {camera: dr.Window(camera, size=size) for camera in CAMERAS}

    def rate(loader: Iterable[object], together: int = 1) -> float:
        """Each loader is closed before the next is timed, as its workers would go on reading ahead."""
        with closing(endless(loader)) as batches:
            start(batches)
            return speed(batches, BATCH, seconds, together)["samples_per_s"]

    plain = PlainDataset(root, size)
    theirs = max(rate(DataLoader(plain, BATCH, shuffle=True, num_workers=n), max(1, n)) for n in (0, os.cpu_count()))
    ours = rate(dr.Loader(dr.Samples(dr.open(root), windows), BATCH, shuffle=True))
    return f"torch {theirs:,.0f}, demoreel {ours:,.0f} samples/s: {ours / theirs:.1f}x"


def time_open(root: Path) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import sys, demoreel; demoreel.open(sys.argv[1])", root], check=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the datasets and their cache: under 1 GB")
    parser.add_argument("--only", choices=["batches", "open"])
    parser.add_argument("--seconds", type=float, default=4, help="for each side of a comparison")
    args = parser.parse_args()
    os.environ["DEMOREEL_CACHE"] = cache = str(args.folder / "cache")
    for size in (None, (224, 224)) if args.only != "open" else ():
        figures = time_batches(make(args.folder, "batches"), size, args.seconds)
        print(f"480x640 frames, {'resized to 224x224' if size else 'as stored'}: {figures}", flush=True)
    for name in ("small", "large") if args.only != "batches" else ():
        root = make(args.folder, name)
        shutil.rmtree(cache, ignore_errors=True)
        first, later = time_open(root), min(time_open(root) for _ in range(3))
        files = DATASETS[name][0] * (len(CAMERAS) * STEPS + 1)
        print(f"{files:,} files: first open {first:.2f} s, later {later:.2f} s", flush=True)
