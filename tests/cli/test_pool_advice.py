"""info and bench point to the pool where it pays."""

import h5py
import numpy as np
import pytest

from builders.command_line import run
from builders.lerobot import Built

QUICK = ("--seconds", 0.04, "--threads", 1)


def chunked(path, frames):
    with h5py.File(path, "w") as file:
        images = np.zeros((40, 32, 32, 3), np.uint8)
        file.create_dataset("data/demo_0/obs/image", data=images, chunks=(frames, 32, 32, 3), compression="gzip")
        file["data/demo_0/actions"] = np.zeros((40, 2), np.float32)
    return path


@pytest.mark.parametrize(("kind", "pays"), [("video", True), (20, True), (1, False)])
def test_a_pool_is_suggested_and_tried_only_where_it_pays(tmp_path, kind, pays):
    path = Built(tmp_path / "data", [[40]], gop=250).root if kind == "video" else chunked(tmp_path / "a.hdf5", kind)
    code, done = run("info", path, "--json").json["code"], run("bench", path, "--json", *QUICK)
    exec(code, {})
    assert ('pool="2GB"' in code, done.json["pool"] is not None, done.err) == (pays, pays, "")
    if pays:
        gain = done.json["pool"]
        assert gain["speed_up"] == pytest.approx(gain["samples_per_second"] / done.json["samples_per_second"])
        assert "With a pool" in run("bench", path, *QUICK).out
