"""Samples equal LeRobotDataset's items, bit for bit, on datasets that LeRobot writes."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import write_lerobot
from lerobot.datasets.depth_utils import dequantize_depth
from write_lerobot import FPS, IMAGE, VIDEO

import demoreel as dr
from builders.video import tag_rotation
from demoreel.media.video_depth import DepthScale

PLAIN = ["observation.pose", "next.reward", "next.done", "note", "task", "timestamp", "frame_index", "index"]
OFFSETS = {
    "single steps": {},
    "act": {"action": range(8)},
    "diffusion": {VIDEO: [-1, 0], IMAGE: [-1, 0], "observation.state": [-1, 0], "action": range(-1, 15)},
    "strided and unordered": {VIDEO: [4, -5, 0, 2], IMAGE: [-3, 3], "observation.pose": [0, 2], "next.reward": [1, 0]},
}


# FFmpeg converts colour by another route when the width is not a multiple of its vector size.
@pytest.fixture(scope="module", params=[(64, 96), (90, 122)], ids=["64x96", "90x122"])
def size(request):
    return request.param


@pytest.fixture(scope="module", params=write_lerobot.ENCODERS)
def folder(request, size, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lerobot") / request.param
    write_lerobot.write(folder, request.param, size)
    return folder


@pytest.mark.parametrize("offsets", OFFSETS.values(), ids=OFFSETS)
def test_samples_equal_lerobots_items(folder, offsets):
    seconds = {key: [step / FPS for step in steps] for key, steps in offsets.items()}
    theirs = write_lerobot.load(folder, delta_timestamps=seconds or None)
    keys = [VIDEO, IMAGE, "observation.state", "action", *PLAIN]
    ours = dr.Samples(dr.open(folder), {key: dr.Window(key, offsets=offsets.get(key, 0)) for key in keys})

    assert len(ours) == len(theirs)
    for index in np.random.default_rng(0).permutation(len(theirs)).tolist():
        sample, item = ours[index], write_lerobot.as_numpy(theirs[index])
        assert set(sample) == {*keys, *(key for key in item if key.endswith("_is_pad"))}
        assert ours.locate(index) == (str(item["episode_index"]), item["frame_index"])
        for key, value in sample.items():
            np.testing.assert_array_equal(value, item[key], strict=True, err_msg=f"{key} of sample {index}")


def test_an_epoch_of_the_loader_holds_each_of_lerobots_frames_once(folder):
    frames = np.concatenate([episode[VIDEO] for episode in write_lerobot.read(folder).values()])
    samples = dr.Samples(dr.open(folder), {"frame": dr.Window(VIDEO), "index": dr.Window("index")})
    batches = list(dr.Loader(samples, batch_size=4, shuffle=True, seed=0))

    indices = np.concatenate([batch["index"] for batch in batches])
    assert sorted(indices) == list(range(len(frames)))
    np.testing.assert_array_equal(np.concatenate([batch["frame"] for batch in batches]), frames[indices])


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_rotation_tag_turns_frames_as_in_lerobot_and_opencv(tmp_path, degrees):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "lerobot_v30_h264", root := tmp_path / "source")
    for path in (videos := sorted(root.rglob("*.mp4"))):
        tag_rotation(path, degrees)
    ours = dr.open(root)[0][VIDEO][0]
    for folder in (root, dr.convert(dr.open(root), tmp_path / "copy", "lerobot").path):
        np.testing.assert_array_equal(ours, write_lerobot.as_numpy(write_lerobot.load(folder)[0])[VIDEO])
    np.testing.assert_allclose(ours, cv2.VideoCapture(str(videos[0])).read()[1][..., ::-1].astype(int), atol=3)


@pytest.mark.parametrize("unit", ["m", "mm"])
@pytest.mark.parametrize("scale", [(0.01, 10.0, 3.5, True), (0.2, 3.0, 0.0, True), (0.0, 80.0, 3.5, False)])
def test_every_depth_code_gives_lerobots_distance(scale, unit):
    codes = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    theirs = dequantize_depth(torch.from_numpy(codes), *scale, output_unit=unit, output_channel_last=True)
    np.testing.assert_allclose(DepthScale(*scale, unit=unit).distances(codes), theirs, rtol=0, atol=2e-6)
