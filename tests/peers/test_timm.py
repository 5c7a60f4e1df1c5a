"""`embed` with real pretrained weights gives what timm and torchvision give."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from torchvision import transforms

import demoreel as dr
from builders import packs
from demoreel.tools.demo.recording import record

CAMERA = "obs/camera_image"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "demo.hdf5"
    record(path, episodes=1)
    return path


@pytest.fixture(scope="module", autouse=True)
def summary(source):
    """The command, as a user first runs it. It downloads the weights, which this offline process then finds."""
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    command = [sys.executable, "-c", "from demoreel.cli import main; main()", "embed", source, source.parent / "out"]
    done = subprocess.run([*command, "--json"], env=online, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def reference(frames, size):
    prepare = transforms.Compose(
        [
            transforms.ToTensor(),
            transforms.Resize(size),
            transforms.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]),
        ]
    )
    with torch.no_grad():
        model = timm.create_model("resnet18", pretrained=True, num_classes=0).eval()
        return model(torch.stack([prepare(frame) for frame in frames])).numpy()


def test_features_are_those_of_the_usual_preprocessing(source, summary):
    data, steps = dr.open(source), [0, 7, -1]
    features = dr.open(summary["path"])[0][CAMERA]
    assert (features.shape, features.dtype) == ((len(data[0]), 512), np.float32)

    resized = dr.Samples(data, {"x": dr.Window(CAMERA, size=(224, 224))}).take(steps)["x"]
    np.testing.assert_allclose(features[steps], reference(resized, (224, 224)), atol=1e-3)
    # torchvision resizes floats, so its pixels are not rounded to 8 bits.
    theirs = reference(data[0][CAMERA][steps], (224, 224))
    assert (torch.cosine_similarity(torch.from_numpy(features[steps]), torch.from_numpy(theirs)) > 0.99).all()


def test_the_encoder_and_its_preprocessing_are_recorded(summary):
    assert summary["fields"][CAMERA]["encoder"] == {
        "name": "resnet18",
        "library": f"timm {timm.__version__}",
        "weights": "timm/resnet18.a1_in1k",
        "size": [224, 224],
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    }


def test_a_second_call_loads_no_model(source, summary, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert str(dr.embed(source, summary["path"])) == summary["path"]


def test_other_weights_in_a_models_folder_are_noticed(tmp_path):
    data = packs.dataset(tmp_path, {"camera": packs.ArrayColumn(packs.frames(3, 32, 32), [3], "image")}, [3])
    features = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path / "model", safe_serialization=True)
        out = dr.embed(data, tmp_path / "out", f"local-dir:{tmp_path / 'model'}", size=(32, 32), device="cpu")
        features.append(dr.open(out)[0]["camera"][:])
    assert not np.array_equal(*features)


@pytest.mark.parametrize("channels", [(), (1,), (4,)], ids=["flat", "grey", "alpha"])
def test_grey_is_spread_and_alpha_dropped(tmp_path, channels):
    frames = packs.frames(3, 32, 48, channels)
    data = packs.dataset(tmp_path, {"camera": packs.ArrayColumn(frames, [3], "image")}, [3])
    out = dr.embed(data, tmp_path / "out", size=(32, 48), batch_size=2, device="cpu")
    colour = frames[..., :3] if channels == (4,) else frames.reshape(3, 32, 48, 1).repeat(3, axis=-1)
    np.testing.assert_allclose(dr.open(out)[0]["camera"][:], reference(colour, (32, 48)), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"encoder": "resnet-18"}, ValueError, "Did you mean 'resnet18'"),
        ({"encoder": "resnet10t"}, dr.DataError, "downloaded on first use"),
        ({"device": "abacus"}, ValueError, "'abacus' cannot be used"),
    ],
)
def test_mistakes_are_explained(source, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        dr.embed(source, tmp_path / "out", **options)
