"""Time a bare loop on one workload: an estimate of the ceiling for a loader.

A loop does only the heavy part of a batch, on one thread for each core, and drops the result. It checks nothing, and
keeps no order. It maps HDF5 files, and has encoded frames, and those of a pack, in the process's own memory.
"""

import argparse
import io
import pickletools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import av
import cv2
import h5py
import numpy as np
import simplejpeg
import timing
import workloads
from launch import CORES
from results import IN_PLACE, forms_of
from workloads import DATASETS, SIZE, WORKLOADS

import demoreel as dr
from demoreel.media.resize import resize_bilinear

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
SCENE_FRAME, VIDEO_FRAME = (720, 1280, 3), (480, 640, 3)
local = threading.local()


def normalized(frames):
    out = np.empty((len(frames), 3, *SIZE), np.float32)
    for frame, planes in zip(frames, out, strict=True):
        for plane, into, mean, std in zip(cv2.split(frame), planes, MEAN.tolist(), STD.tolist(), strict=True):
            cv2.addWeighted(plane, 1 / 255 / std, plane, 0, -mean / std, into, cv2.CV_32F)
    return out


def prepared(count, shape):
    """Takes frames from so many that are ready in memory. What they show does not matter to a copy."""
    frames = np.ones((count, *shape), np.uint8)
    return lambda random, size: frames[random.integers(count, size=size)]


def scenes(path, form):
    files, size = sorted(path.glob("*/*.npy")), np.prod(SCENE_FRAME)
    if form != IN_PLACE:
        take = prepared(len(files), (*SIZE, 3))
        return lambda random, samples: normalized(take(random, 2 * samples))
    pickled = io.BytesIO(files[0].read_bytes())
    pickled.seek(128)  # past the .npy header
    at = next(at + 5 for _, value, at in pickletools.genops(pickled) if isinstance(value, bytes) and len(value) == size)

    def batch(random, samples):
        chosen = (files[number] for number in random.integers(len(files), size=2 * samples))
        frames = (np.fromfile(file, np.uint8, size, offset=at).reshape(SCENE_FRAME) for file in chosen)
        return normalized(np.stack([resize_bilinear(frame, SIZE) for frame in frames]))

    return batch


def copied(path, offsets, size):
    """Copies stretches of `size` bytes out of a mapped file."""
    mapped = np.memmap(path, np.uint8, "r").view(np.ndarray)

    def copy(rows):
        starts = offsets[rows].ravel().tolist()
        out = np.empty((len(starts), size), np.uint8)
        for slot, start in enumerate(starts):
            out[slot] = mapped[start : start + size]

    return copy


def timesteps(path, form):
    with h5py.File(path) as file:
        steps = [episode[f"timestep_{n}"] for episode in file.values() for n in range(DATASETS["timesteps"][1])]
        offsets = np.array([[step[f"obs/{name}_rgb"].id.get_offset() for name in ("front", "wrist")] for step in steps])
    copy = copied(path, offsets, 256 * 256 * 3)
    return lambda random, samples: copy(random.integers(1, len(offsets), (samples, 1)) - np.arange(2))


def robomimic(path, form, cameras=()):
    length, slots, frame_bytes = DATASETS["robomimic"][1], workloads.ROBOMIMIC_SEQUENCE, 84 * 84 * 3
    with h5py.File(path) as file:
        demos, keys = list(file["data"].values()), ["actions", *(f"obs/{name}" for name in workloads.ROBOMIMIC_STATE)]
        columns = [np.concatenate([demo[key][()] for demo in demos]) for key in keys]
        starts = [np.array([[demo[f"obs/{name}"].id.get_offset()] for demo in demos]) for name in cameras]
    within = np.minimum(np.arange(length), length - slots) * frame_bytes
    copies = [copied(path, (start + within).ravel(), slots * frame_bytes) for start in starts]

    def batch(random, samples):
        anchors = random.integers(len(columns[0]), size=samples)
        wanted, last = anchors[:, None] + np.arange(slots), (anchors // length * length + length - 1)[:, None]
        rows = np.minimum(wanted, last)
        return wanted > last, [column.take(rows, 0) for column in columns], [copy(anchors) for copy in copies]

    return batch


def rlds(path, form):
    column = dr.open(path).source.column("observation/image")
    count = column.starts[-1]
    if form != IN_PLACE:
        take = prepared(count, (*SIZE, 3))
        return lambda random, samples: take(random, 2 * samples)
    jpegs = list(column.encoded(np.arange(count)))
    return lambda random, samples: np.stack(
        [resize_bilinear(simplejpeg.decode_jpeg(jpegs[row]), SIZE) for row in random.integers(count, size=2 * samples)]
    )


def decoded(video, number):
    """`video` is packets, of which every second is a key frame."""
    if not hasattr(local, "codec"):
        local.codec, local.scaler = av.CodecContext.create("libdav1d", "r"), av.video.reformatter.VideoReformatter()
        local.codec.thread_count, local.codec.options = 1, {"max_frame_delay": "1"}
    for data, _ in video[number if video[number][1] else number - 1 : number + 1]:
        pictures = local.codec.decode(av.Packet(data))
    return local.scaler.reformat(pictures[-1], format="rgb24", threads=1).to_ndarray()


def lerobot(path, form):
    if form == "raw pack":
        take = prepared(1200, VIDEO_FRAME)
        return lambda random, samples: take(random, 2 * samples)
    videos = []
    for camera in sorted(path.glob("videos/*")):
        with av.open(str(min(camera.glob("*/*.mp4")))) as file:
            videos.append([(bytes(packet), packet.is_keyframe) for packet in file.demux(video=0) if packet.size])
    if form == IN_PLACE:
        return lambda random, samples: [
            np.stack([decoded(video, number) for number in random.integers(len(video), size=samples)])
            for video in videos
        ]
    frames = (np.ascontiguousarray(decoded(video, number)) for video in videos for number in range(0, 600, 7))
    jpegs = [simplejpeg.encode_jpeg(frame, 95, colorsubsampling="420") for frame in frames]

    def batch(random, samples):
        for slot in np.empty((2 * samples, *VIDEO_FRAME), np.uint8):
            simplejpeg.decode_jpeg(jpegs[random.integers(len(jpegs))], buffer=slot)

    return batch


LOOPS = {
    "scenes": scenes,
    "timesteps": timesteps,
    "robomimic-state": robomimic,
    "robomimic-image": lambda path, form: robomimic(path, form, workloads.ROBOMIMIC_CAMERAS),
    "rlds": rlds,
    "lerobot": lerobot,
}


def samples_per_second(batch, batch_size: int, threads: int, seconds: float) -> float:
    def loop(seed: int) -> int:
        random, count = np.random.default_rng(seed), 0
        while time.perf_counter() < began + seconds:
            batch(random, batch_size)
            count += batch_size
        return count

    batch(np.random.default_rng(threads), batch_size)
    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(loop, range(threads))) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=LOOPS)
    parser.add_argument("path", type=Path, help="the dataset, never its pack")
    parser.add_argument("--form", default=IN_PLACE, help='"in place", "raw pack" or "jpeg pack"')
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--ratio", action="store_true", help="compare two threads with one")
    args = parser.parse_args()
    if args.form not in forms_of(args.workload):
        parser.error(f"--form is one of {forms_of(args.workload)}")
    cv2.setNumThreads(0)
    np.empty(30 << 20, np.uint8)  # once glibc has seen this freed, it stops handing smaller blocks back to the system
    workload, batch = WORKLOADS[args.workload], LOOPS[args.workload](args.path, args.form)
    threads = CORES if workload.has_frames else 1  # small arrays hold the GIL
    speed = partial(samples_per_second, batch, workload.batch_size)
    if args.ratio:
        timing.report(timing.in_turns([partial(speed, 1), partial(speed, 2)], args.seconds))
    else:
        timing.report({"samples_per_s": speed(threads, args.seconds)})


if __name__ == "__main__":
    main()
