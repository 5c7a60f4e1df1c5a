"""Record with the installed LeRobot, and keep copies of its folder as a kill would leave it at chosen moments.

Usage: python write_lerobot_killed.py OUT.tar.xz
Each copy is a folder of the archive. tests/tools/repair/test_killed_recordings.py says what each must give.
"""

import os
import shutil
import sys
import tarfile
import tempfile
import traceback
from pathlib import Path

import offline  # noqa: F401
from lerobot.configs.video import RGBEncoderConfig
from lerobot.datasets import dataset_writer
from lerobot.datasets.lerobot_dataset import LeRobotDataset

sys.path.insert(0, str(Path(__file__).parents[1]))

from builders import takes


def session(root, lengths, kill=None, start=None, storage="video", drops=None, finish=False, **options):
    """Record takes of these `lengths`, by take, in a process that ends at the moment `kill` of the last one.

    `start` is a folder to continue. `drops` is a take and a step whose frames the streaming encoder loses. With
    `finish`, the dataset is finalized at that moment, as after Ctrl-C.
    """
    if start:
        shutil.copytree(start, root)
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return root
    try:
        record(root, lengths, kill, storage, drops, finish, options)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def record(root, lengths, kill, storage, drops, finish, options):
    if root.exists():
        dataset = LeRobotDataset.resume("local/killed", root=root, **options)
    else:
        dataset = LeRobotDataset.create("local/killed", takes.FPS, takes.features(storage), root=root, **options)
    for take, length in lengths.items():
        is_last = take == max(lengths)
        for step in range(length):
            if is_last and kill == step:
                os._exit(0)
            if drops == (take, step):
                dataset.writer._streaming_encoder.feed_frame = lambda *_: None
            dataset.add_frame(takes.step_of(take, step))
            if drops == (take, step):
                del dataset.writer._streaming_encoder.feed_frame
        if is_last and kill == length:
            os._exit(0)
        if is_last and isinstance(kill, str) and kill != "saved":
            owner, name = {
                "rows": (dataset.writer, "_save_episode_data"),
                "encoded": (dataset_writer, "_encode_video_worker"),
                "streamed": (dataset.writer._streaming_encoder, "finish_episode"),
                "moved": (dataset.writer, "_save_episode_video"),
            }[kill]
            setattr(owner, name, then_die(getattr(owner, name), dataset.finalize if finish else lambda: None))
        dataset.save_episode(parallel_encoding=False)
    if kill is None:
        dataset.finalize()
    os._exit(0)


def then_die(function, last):
    return lambda *arguments, **keywords: (function(*arguments, **keywords), last(), os._exit(0))


def write(out):
    three, streaming = {0: 6, 1: 6, 2: 6}, {"streaming_encoding": True}
    for kill in (3, "rows", "encoded", "moved", "saved"):
        session(out / f"first-{kill}", three, kill)
    for kill in ("rows", "streamed"):
        session(out / f"streaming-{kill}", three, kill, **streaming)
    session(out / "batched", three, "saved", batch_encoding_size=5)
    session(out / "images", three, "rows", storage="image")
    session(out / "dropped", {0: 6, 1: 7, 2: 5}, "saved", drops=(1, 2), **streaming)
    session(out / "dropped-h264", {0: 6, 1: 7, 2: 5}, "saved", drops=(1, 2), **streaming, **codec("h264"))
    listed = {"drops": (1, 2), "metadata_buffer_size": 2, **streaming, **codec("hevc")}
    session(out / "dropped-listed", {0: 6, 1: 7, 2: 5, 3: 4, 4: 6}, "saved", **listed)
    session(out / "many-files", three, "rows", data_files_size_in_mb=1e-6, video_files_size_in_mb=1e-6)

    finished = session(out / "finished", {0: 6, 1: 6})
    resumed = session(out / "resumed", {2: 6, 3: 9}, 8, finished)
    for kill in ("rows", "encoded", "moved"):
        session(out / f"again-{kill}", {4: 6}, kill, resumed)
    session(out / "again-saved", {4: 6, 5: 6}, "saved", resumed)
    session(out / "again-finished", {4: 6, 5: 6}, None, resumed)
    session(out / "again-streaming", {4: 6}, "rows", resumed, **streaming)
    for kill in ("rows", "encoded"):
        unsaved = session(out / f"resumed-{kill}", {2: 6, 3: 6}, kill, finished)
        session(out / f"retaken-{kill}", {4: 6}, 3, unsaved)
    session(out / "retaken-whole", {4: 6}, 6, out / "resumed-rows")
    session(out / "retaken-equal", {4: 6}, "encoded", out / "resumed-rows")
    recorded = session(out / "resumed-recorded", {2: 6}, 6, finished)
    for kill in ("rows", "saved"):
        session(out / f"switched-{kill}", {3: 6}, kill, recorded, **streaming)
    session(out / "switched-interrupted", {3: 6}, "rows", recorded, finish=True, **streaming)
    for kill in ("rows", "moved"):
        interrupted = session(out / f"interrupted-{kill}", three, kill, finish=True)
        session(out / f"continued-{kill}", {3: 6, 4: 6}, "saved", interrupted)
    session(out / "continued-again", {5: 6}, "saved", out / "continued-moved")


def codec(name):
    return {"rgb_encoder": RGBEncoderConfig(vcodec=name)}


def without_owner(entry):
    """The order of the times is kept, since it tells takes apart."""
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=entry.mtime % 1e6, deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "w:xz") as archive:
        write(Path(folder))
        for state in sorted(Path(folder).iterdir()):
            archive.add(state, state.name, filter=without_owner)
