"""Time demoreel on one workload, in place or on its pack, with default settings."""

import argparse
import time
from contextlib import closing
from pathlib import Path

import gil
import timing
import workloads

import demoreel as dr


def scenes(path: Path, transformed: bool):
    return dr.compat.WholeArmDataset(str(path), **workloads.SCENES_OPTIONS)


def timesteps(path: Path, transformed: bool):
    windows = {field: dr.Window(field, offsets) for field, offsets in workloads.TIMESTEPS_OFFSETS.items()}
    return dr.Samples(dr.open(path), windows)


def robomimic(path: Path, transformed: bool, cameras=()):
    vectors = ["actions", *(f"obs/{name}" for name in workloads.ROBOMIMIC_STATE)]
    fields = [*vectors, *(f"obs/{name}" for name in cameras)]
    windows = {field: dr.Window(field, range(workloads.ROBOMIMIC_SEQUENCE)) for field in fields}
    transforms = []
    if transformed:
        transforms.append(dr.Relative("actions", to="obs/robot0_eef_pos", dims=range(3)))
        transforms += [dr.Normalize(field, "quantile") for field in vectors]
    return dr.Samples(dr.open(path), windows, transforms=transforms)


def augmentations(cameras: list[str]) -> list:
    """Each camera gets its own draws. The crop does the resizing."""
    crops = [dr.RandomCrop(key, workloads.SIZE, scale=workloads.CROP_SCALE) for key in cameras]
    return [*crops, *(dr.ColorJitter(key, **workloads.JITTER) for key in cameras)]


def rlds(path: Path, transformed: bool):
    windows = {
        "image": dr.Window("observation/image", workloads.RLDS_HISTORY, size=None if transformed else workloads.SIZE),
        "state": dr.Window("observation/state", workloads.RLDS_HISTORY),
        "action": dr.Window("action", range(workloads.RLDS_CHUNK)),
        "task": dr.Window("task"),
    }
    return dr.Samples(dr.open(path), windows, transforms=augmentations(["image"] if transformed else []))


def lerobot(path: Path, transformed: bool):
    cameras = ["observation.images.top", "observation.images.wrist"]
    windows = {field: dr.Window(field) for field in [*cameras, "observation.state", "task"]}
    windows["action"] = dr.Window("action", range(workloads.LEROBOT_CHUNK))
    return dr.Samples(dr.open(path), windows, transforms=augmentations(cameras if transformed else []))


SAMPLES = {
    "scenes": scenes,
    "timesteps": timesteps,
    "robomimic-state": robomimic,
    "robomimic-image": lambda path, transformed: robomimic(path, transformed, workloads.ROBOMIMIC_CAMERAS),
    "rlds": rlds,
    "lerobot": lerobot,
    "h264-train": lerobot,
    "av1-train": lerobot,
    "rlds-train": rlds,
}


def loader_of(workload: str, samples, threads: int | None, seed: int = 0, pool: str | None = None) -> dr.Loader:
    batch_size = workloads.WORKLOADS[workload].batch_size
    return dr.Loader(samples, batch_size, shuffle=True, seed=seed, drop_last=True, threads=threads, pool=pool)


def first_pass(loader: dr.Loader, batch_size: int, seconds: float) -> dict[str, float]:
    """One epoch, or as much as fits in `seconds`, with no warm-up: a second would come from the page cache."""
    count, read_before, start = 0, timing.megabytes_read(), time.perf_counter()
    with closing(iter(loader)) as batches:
        for _ in batches:
            count += 1
            if (elapsed := time.perf_counter() - start) > seconds:
                break
        read_mb = timing.megabytes_read() - read_before
    return {
        "samples_per_s": count * batch_size / elapsed,
        "read_mb_per_s": read_mb / elapsed,
        "share_of_epoch": count / len(loader),
    }


def whole_epoch(loader: dr.Loader, batch_size: int) -> dict[str, float]:
    """The time includes the filling of the pool, so that no frame is decoded before the clock starts."""
    start, batches = time.perf_counter(), iter(loader)
    figures = timing.start(batches, warm_up=False)
    count = 1 + sum(1 for _ in batches)
    return {**figures, "samples_per_s": count * batch_size / (time.perf_counter() - start)}


def measure(what: str, loader: dr.Loader, batch_size: int, seconds: float) -> dict[str, float]:
    if what == "epoch":
        return whole_epoch(loader, batch_size)
    if what == "first-pass":
        return first_pass(loader, batch_size, seconds)
    with closing(timing.endless(loader)) as batches:
        figures = timing.start(batches, warm_up=what != "first-batch")
        if what == "speed":
            figures |= timing.speed(batches, batch_size, seconds)
        elif what == "gil":
            figures["gil_share"] = gil.share_held(lambda: next(batches), seconds)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=SAMPLES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--measure", choices=["speed", "first-batch", "first-pass", "epoch", "gil"], default="speed")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--transformed", action="store_true", help="add the workload's transforms")
    parser.add_argument("--pool", action="store_true", help="use the workload's pool")
    args = parser.parse_args()
    workload = workloads.WORKLOADS[args.workload]
    samples = SAMPLES[args.workload](args.path, args.transformed or workload.is_augmented)
    loader = loader_of(args.workload, samples, args.threads, pool=workload.pool if args.pool else None)
    timing.report({**measure(args.measure, loader, workload.batch_size, args.seconds), "epoch_samples": len(samples)})


if __name__ == "__main__":
    main()
