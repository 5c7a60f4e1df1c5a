"""Fused transforms and partial reads give exactly what one transform after another gives on whole frames."""

import numpy as np
import pytest

import demoreel as dr
from builders.episodes import assert_same_batch
from builders.lerobot import CAMERA, Built
from builders.video import write_video
from demoreel.kernels import library
from demoreel.sampling import gather
from demoreel.storage import scattered
from demoreel.transforms.draws import Draws
from demoreel.transforms.pipeline import Pipeline
from demoreel.transforms.schema import Spec

WINDOWS = {"a": dr.Window(CAMERA, [-1, 0], fill="zero"), "b": dr.Window(CAMERA, [0, 0, 2])}
JITTER = {"brightness": 0.3, "contrast": 0.3, "saturation": 0.3, "hue": 0.2}
INTERLEAVED = [
    dr.RandomCrop("a", (21, 35), scale=(0.05, 1), ratio=(0.5, 2)),
    dr.RandomCrop("b", (40, 9), scale=0.1),
    dr.ColorJitter("a", **JITTER),
    dr.RandomFlip(["a", "b"]),
    dr.ColorJitter("b", **JITTER),
    dr.ToFloat(["a", "b"], mean=0.4, std=(0.1, 0.2, 0.3)),
]
AWKWARD = [
    dr.RandomFlip("a", "vertical"),
    dr.RandomCrop(["a", "b"], (30, 20), scale=0.3),
    dr.Letterbox(["a", "b"], (33, 33), fill=(9, 99, 199)),
    dr.ColorJitter("a", **JITTER),
    dr.ColorJitter("a", contrast=0.5),
    dr.ToFloat("b"),
]
FORMS = {
    "video": lambda data, _: data,
    "trimmed": lambda data, _: data.edit(trim=(1, 1)),
    "merged": lambda data, _: dr.merge({"one": data, "two": data}),
    "flipped": lambda data, _: dr.open(data.path, flip="both"),
    "raw pack": lambda data, folder: dr.open(dr.pack(data, folder / "pack", frames="raw")),
    "jpeg pack": lambda data, folder: dr.open(dr.pack(data, folder / "pack", frames="jpeg")),
}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    built = Built(tmp_path_factory.mktemp("video"), files=[[5, 7]])
    write_video(built.video(0), np.random.default_rng(0).integers(256, size=(12, 64, 64, 3), dtype=np.uint8), gop=4)
    return built.root


@pytest.mark.parametrize("transforms", [INTERLEAVED, AWKWARD], ids=["interleaved", "awkward"])
@pytest.mark.parametrize("form", FORMS)
def test_the_values_do_not_depend_on_the_path(video, tmp_path, monkeypatch, form, transforms):
    monkeypatch.setattr(gather, "_GROUP_BYTES", 100_000)
    data = FORMS[form](dr.open(video), tmp_path)
    plain = dr.Samples(data, WINDOWS)
    order = np.random.default_rng(0).permutation(len(plain))
    pipeline = Pipeline({key: Spec(data.fields[CAMERA], (len(window.offsets),)) for key, window in WINDOWS.items()})
    for transform in transforms:
        pipeline = pipeline.then(transform)
    expected = pipeline.forward(plain.take(order), Draws(0, 0, order), done_early=False)
    assert_same_batch(dr.Samples(data, WINDOWS, transforms).take(order), expected)


def test_each_camera_takes_one_call_for_a_batch(video, monkeypatch):
    samples, calls, edit = dr.Samples(dr.open(video), WINDOWS, INTERLEAVED), [], library().edit_frames
    monkeypatch.setattr(library(), "edit_frames", lambda *given: calls.append(given) or edit(*given))
    samples.take(range(12))
    assert len(calls) == 2


def test_only_the_lines_of_the_crop_are_read_from_a_raw_pack(video, tmp_path, monkeypatch):
    data = FORMS["raw pack"](dr.open(video), tmp_path)
    samples = dr.Samples(data, {"a": dr.Window(CAMERA)}, [dr.RandomCrop("a", scale=1 / 16)])
    sizes, read = [], scattered._read_cached

    def counting(descriptors, stretches, out):
        sizes.extend(stretches[:, 3] - stretches[:, 2])
        return read(descriptors, stretches, out)

    monkeypatch.setattr(scattered, "_read_cached", counting)
    samples.take(range(12))
    assert sizes == [16 * 64 * 3] * 12
