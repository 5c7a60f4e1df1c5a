"""Overwriting spares what is not an earlier output, and what an edit made stale or a writer turned does not pass."""

import h5py
import numpy as np
import pytest

import demoreel as dr
from builders import episodes


@pytest.fixture
def data(tmp_path):
    return episodes.counting(tmp_path / "source.hdf5", (4, 6), fps=10)


def test_a_file_that_the_source_links_to_is_not_replaced(data, tmp_path):
    real = dr.convert(data, tmp_path / "real.hdf5", "hdf5").path
    with h5py.File(tmp_path / "links.hdf5", "w") as file:
        for name in ("data/demo_0", "data/demo_1"):
            file[name] = h5py.ExternalLink(real.name, name)
    with pytest.raises(FileExistsError, match=r"is in the source, .*real\.hdf5"):
        dr.convert(dr.open(tmp_path / "links.hdf5")[:1], real, "hdf5", overwrite=True)
    assert len(dr.open(real)) == 2


def test_a_folder_that_the_source_links_to_is_not_replaced(data, tmp_path):
    real = dr.convert(data, tmp_path / "real", "lerobot").path
    (tmp_path / "links").mkdir()
    for child in real.iterdir():
        (tmp_path / "links" / child.name).symlink_to(child)
    with pytest.raises(FileExistsError, match="the source links to"):
        dr.convert(dr.open(tmp_path / "links")[:1], real, "lerobot", overwrite=True)
    assert len(dr.open(real)) == 2


def test_hdf5_that_holds_no_demos_is_not_replaced(data, tmp_path):
    with h5py.File(tmp_path / "weights.h5", "w") as file:
        file["layer/kernel"] = np.ones(3)
    with pytest.raises(FileExistsError, match="never replaced"):
        dr.convert(data, tmp_path / "weights.h5", "hdf5", overwrite=True)


@pytest.mark.parametrize("to", ["lerobot", "lerobot-v2.1", "rlds"])
@pytest.mark.parametrize(
    "name",
    [
        *("data/raw.bag", "data/mine.parquet", "videos/overlay.mp4", "old/a.tfrecord-0", "a.tfrecord-00000-of-00001"),
        *("meta/notes.md", "meta/labels.jsonl", "meta/modality.json"),
    ],
)
def test_an_extra_file_deep_in_a_dataset_is_not_destroyed(data, tmp_path, to, name):
    out = dr.convert(data, tmp_path / "out", to).path
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("mine")
    with pytest.raises(FileExistsError, match=name):
        dr.convert(data[:1], out, to, overwrite=True)
    (out / name).unlink()
    assert len(dr.open(dr.convert(data[:1], out, to, overwrite=True))) == 1


def test_the_rate_in_metadata_follows_resampling(data, tmp_path):
    slower = dr.open(dr.convert(data, tmp_path / "ten.hdf5", "hdf5")).edit(resample=5)
    assert dr.open(dr.convert(slower, tmp_path / "out", "rlds"))[0].meta["fps"] == 5


def test_a_mirrored_frame_differs_even_in_a_drab_scene(tmp_path):
    frames = np.full((3, 96, 96, 3), 120, np.uint8)
    frames[:, 40:48, 4:12] = (220, 30, 30)
    data = episodes.dataset(tmp_path, [{"action": np.zeros((3, 2)), "image": frames}])
    found = dr.diff(data, data.edit(flip={"image": "horizontal"}))
    assert found.psnr["image"] > 25
    assert "looks flipped (horizontal)" in found.differences[0].message
