"""Kill LeRobot's recorder at random moments, and make sure that `repair` recovers exactly what reached the disk.

    python benchmarks/repair_kills.py --kills 20

It needs LeRobot 0.6. The kills go in turn through each way of encoding, and through new recordings, resumed ones, and
ones that were killed before they were resumed. Every value and frame tells its take and step, so the oracle needs
none of demoreel: a take has reached the disk if the bytes that were written for its rows are still in their file, and
PyAV or Pillow finds each of its frames in some file. LeRobot then reads the result, trains on it, and records into it.
"""

import argparse
import hashlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", SVT_LOG="1")
_home = tempfile.TemporaryDirectory()
os.environ["HF_HOME"] = _home.name  # LeRobot copies every table that it reads there
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import av  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from lerobot.datasets.lerobot_dataset import LeRobotDataset  # noqa: E402
from lerobot.policies.act.configuration_act import ACTConfig  # noqa: E402
from lerobot.policies.factory import make_policy, make_pre_post_processors  # noqa: E402
from PIL import Image  # noqa: E402

from builders import takes  # noqa: E402

REPO, TAKES_IN_A_RUN, TRAINING_STEPS = "local/killed", 4, 3
MODES = {
    "stills": {},
    "streaming": {"streaming_encoding": True},
    "threads": {"image_writer_threads": 2},  # as lerobot-record writes its stills
    "batched": {"batch_encoding_size": TAKES_IN_A_RUN + 1},
    "images": {},
}
HISTORIES = ("new", "resumed", "killed, resumed")


def in_child(function, *arguments):
    """Fork, as importing LeRobot takes longer than all that is recorded. The child leads a process group of its own."""
    sys.stdout.flush()
    if child := os.fork():
        return child
    try:
        os.setsid()
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


def wait_for(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def record(root, mode, lengths, log, started=None):
    """Record takes of these lengths. With `started`, a pipe that is told when that begins, wait to be killed."""
    if root.exists():
        dataset = LeRobotDataset.resume(REPO, root=root, **MODES[mode])
    else:
        features = takes.features("image" if mode == "images" else "video")
        dataset = LeRobotDataset.create(REPO, takes.FPS, features, root=root, **MODES[mode])
    write_rows = dataset.writer._save_episode_data

    def write_rows_and_log(buffer):
        place = write_rows(buffer)
        path = dataset.meta.data_path.format(chunk_index=place["data/chunk_index"], file_index=place["data/file_index"])
        content = (root / path).read_bytes()
        with log.open("a") as file:
            print(json.dumps([int(buffer["action"][0][0]), path, len(content), digest(content)]), file=file)
        return place

    dataset.writer._save_episode_data = write_rows_and_log
    if started is not None:
        os.write(started, b"!")
    for take, length in lengths.items():
        for step in range(length):
            dataset.add_frame(takes.step_of(take, step))
        dataset.save_episode()
    if started is not None:
        os.write(started, b"!")
        signal.pause()
    dataset.finalize()


def is_emptied(path):
    """LeRobot rewrites the files in meta/ in place, so a kill can leave one empty."""
    return path.is_file() and not path.stat().st_size


def digest(content):
    return hashlib.sha256(content).hexdigest()


def record_and_kill(root, mode, lengths, log, seconds=None):
    """Kill the recorder and its encoders after so long, or else once it has saved all. Returns how long it ran."""
    signals, started = os.pipe()
    child = in_child(record, root, mode, lengths, log, started)
    os.close(started)
    has_started, start = os.read(signals, 1), time.monotonic()
    if has_started:
        os.read(signals, 1) if seconds is None else time.sleep(seconds)
        os.killpg(child, signal.SIGKILL)
    elif not any(map(is_emptied, root.glob("meta/*.*"))):  # after which LeRobot cannot resume
        raise RuntimeError("LeRobot did not start to record.")
    wait_for(child)
    while os.read(signals, 1):  # until the encoders, which hold the pipe too, are gone
        pass
    os.close(signals)
    return time.monotonic() - start


def frames_on_disk(root):
    """Return each version of each frame that any file holds, by camera, take and step."""
    found = defaultdict(list)
    for path in [*root.rglob("*.mp4"), *root.rglob("*.png")]:
        camera = next(key for key in takes.CAMERAS if key in str(path))
        with suppress(av.FFmpegError, OSError, SyntaxError, IndexError):
            for frame in decoded(path):
                found[(camera, *takes.spelled_in(frame))].append(frame)
    return found


def decoded(path):
    if path.suffix == ".png":
        yield np.asarray(Image.open(path))
        return
    with av.open(path) as container:
        yield from (frame.to_ndarray(format="rgb24") for frame in container.decode(container.streams.video[0]))


def takes_on_disk(root, mode, lengths, log, frames):
    def is_there(take, path, size, written):
        steps = itertools.product(takes.CAMERAS, [take], range(lengths[take]))
        return digest((root / path).read_bytes()[:size]) == written and (mode == "images" or set(steps) <= set(frames))

    entries = map(json.loads, log.read_text().splitlines()) if log.exists() else ()
    return {entry[0] for entry in entries if is_there(*entry)}


def takes_in(root, mode, lengths, frames, has_tasks):
    """Read a dataset with LeRobot, make sure that every value and pixel is right, and return its takes."""
    dataset, steps = LeRobotDataset(REPO, root=root, video_backend="pyav", return_uint8=True), defaultdict(list)
    for item in map(dataset.__getitem__, range(len(dataset))):
        take, step = int(item["action"][0]), int(item["frame_index"])
        steps[int(item["episode_index"]), take].append(step)
        tasks = [takes.task_of(take)] if has_tasks else [takes.task_of(take), ""]
        assert item["task"] in tasks, f"Take {take} has the task {item['task']!r}."
        for key, value in takes.values_of(take, step).items():
            np.testing.assert_array_equal(item[key].numpy().reshape(-1), value)
        for camera in takes.CAMERAS:
            frame = item[camera].permute(1, 2, 0).numpy()
            frame = frame if frame.dtype == np.uint8 else (frame * 255).round().astype(np.uint8)
            stored = [takes.frame_of(take, step, camera)] if mode == "images" else frames[camera, take, step]
            assert any(np.array_equal(frame, one) for one in stored), f"Take {take} has a wrong frame at {step}."
    assert all(own == list(range(lengths[take])) for (_, take), own in steps.items()), "An episode is not whole."
    return [take for _, take in steps]


def train(root):
    small = {"dim_model": 32, "n_heads": 2, "dim_feedforward": 32, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    config = ACTConfig(device="cpu", chunk_size=4, n_action_steps=4, pretrained_backbone_weights=None, **small)
    dataset = LeRobotDataset(REPO, root=root, delta_timestamps={"action": [n / takes.FPS for n in range(4)]})
    policy = make_policy(config, ds_meta=dataset.meta)
    prepare, _ = make_pre_post_processors(config, dataset_stats=dataset.meta.stats)
    optimizer = torch.optim.SGD(policy.parameters(), 1e-4)
    batches = torch.utils.data.DataLoader(dataset, 2, sampler=range(len(dataset))[::-1])  # the mended steps are last
    for batch in itertools.islice(batches, TRAINING_STEPS):
        loss, _ = policy(prepare(batch))
        assert loss.isfinite()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def judge(folder, mode, lengths, result):
    """Repair the recording in `folder`, and write to `result` which takes were on the disk and which came back."""
    root, out, log = folder / "killed", folder / "repaired", folder / "log"
    frames = frames_on_disk(root)
    wanted, found = takes_on_disk(root, mode, lengths, log, frames), []
    command = [sys.executable, "-m", "demoreel", "repair", root, out, "--json"]
    repaired = subprocess.run(command, capture_output=True, text=True, check=False)
    report = repaired.stderr if repaired.returncode else json.loads(repaired.stdout)["lost"]
    assert repaired.returncode in (0, 2) and "Traceback" not in repaired.stderr, repaired.stderr
    if not repaired.returncode and not any(loss["episode"] is None and loss["field"] for loss in report):
        torch.set_num_threads(1)
        has_tasks = not is_emptied(root / "meta/tasks.parquet")
        found = takes_in(out, mode, lengths, frames, has_tasks)
        train(out)
        record(out, "images" if mode == "images" else "threads", added := {max(lengths) + 1: 5}, folder / "unused")
        assert takes_in(out, mode, lengths | added, frames_on_disk(out), has_tasks) == [*found, *added]
    result.write_text(json.dumps([sorted(wanted), found, report]))


def trial(folder, mode, history, seconds, rng):
    """Return the takes that reached the disk, those that were recovered, and what repair said was lost."""
    root, log, lengths, numbers = folder / "killed", folder / "log", {}, itertools.count()
    is_even = rng.random() < 0.5  # episodes of one length are the hardest to tell apart

    def run_of(count):
        new = {next(numbers): 12 if is_even else rng.randint(6, 18) for _ in range(count)}
        lengths.update(new)
        return new

    if history != "new":  # LeRobot resumes only a dataset that was finished once
        assert not wait_for(in_child(record, root, "images" if mode == "images" else "threads", run_of(2), log))
    if history == "killed, resumed":
        record_and_kill(root, mode, run_of(TAKES_IN_A_RUN), log, rng.uniform(0, seconds))
    record_and_kill(root, mode, run_of(TAKES_IN_A_RUN), log, rng.uniform(0, seconds))
    if wait_for(in_child(judge, folder, mode, lengths, folder / "result")):
        return None
    return json.loads((folder / "result").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="A new folder in which to keep the recordings.")
    arguments, totals, durations = parser.parse_args(), Counter(), {}
    rng = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.keep or Path(scratch)
        for number, mode, history in zip(range(arguments.kills), itertools.cycle(MODES), itertools.cycle(HISTORIES)):
            (folder := work / str(number)).mkdir(parents=True)
            if mode not in durations:
                lengths = dict.fromkeys(range(TAKES_IN_A_RUN), 12)
                durations[mode] = record_and_kill(folder / "timed", mode, lengths, folder / "unused")
            if (outcome := trial(folder, mode, history, durations[mode], rng)) is None:
                totals["failed"] += 1
                print(f"{number:3} {mode:10} {history:16} FAILED")
                continue
            wanted, found, report = outcome
            missed = sorted(set(wanted) - set(found))
            totals.update(on_disk=len(wanted), missed=len(missed))
            print(
                f"{number:3} {mode:10} {history:16} on the disk {wanted}, recovered {found}", *[report] * bool(missed)
            )
    recovered = totals["on_disk"] - totals["missed"]
    print(f"{recovered} of {totals['on_disk']} episodes recovered exactly. {totals['failed']} trials failed.")
    sys.exit(bool(totals["missed"] or totals["failed"]))


if __name__ == "__main__":
    main()
