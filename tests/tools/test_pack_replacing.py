"""When a pack is written again, and when it is kept since nothing else holds its data."""

import json
import shutil
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from filelock import FileLock

import demoreel as dr
from builders import packs
from builders.packs import ArrayColumn, assert_same_dataset, frames, open_partial
from demoreel.dataset.column import Gap
from demoreel.tools.pack.job import PackJob
from demoreel.tools.writing import folder


def write_source(path, lengths=(3, 3)):
    with h5py.File(path, "w") as file:
        for episode, length in enumerate(lengths):
            file[f"traj_{episode}/actions"] = np.full((length, 2), float(episode))
            file[f"traj_{episode}/obs/image"] = frames(length, 32, 32)
    return path


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "demo.h5")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "pack"


@pytest.mark.parametrize("lengths", [(3,), (3, 2), (3, 4)])
def test_a_pack_whose_source_is_gone_is_not_replaced_by_other_data(source, out, tmp_path, lengths):
    dr.pack(source, out)
    source.unlink()
    with pytest.raises(FileExistsError, match=r"only copy of episode traj_1: its source, .*demo\.h5, is gone"):
        dr.pack(write_source(tmp_path / "other.h5", lengths), out)
    assert len(dr.open(out, checksums=True)[1]["obs/image"][:]) == 3


def test_a_source_that_has_moved_or_is_still_there_does_not_keep_its_pack(source, out, tmp_path):
    dr.pack(source, out)
    moved = source.rename(tmp_path / "moved.h5")
    assert dr.open(dr.pack(moved, out, size=(8, 8))).fields["obs/image"].shape == (8, 8, 3)
    assert len(dr.open(dr.pack(write_source(tmp_path / "other.h5", [2]), out))) == 1


def camera_until(tmp_path, step):
    """The state of a download, or of a source whose videos are being deleted."""
    (tmp_path / "source.bin").write_bytes(bytes(step))
    camera = ArrayColumn(frames(16), kind="image", gaps={2: Gap(step, "cut off")})
    return packs.dataset(tmp_path, {"camera": camera}, missing=["cut off"])


def test_a_pack_follows_a_source_that_gains_rows_but_not_one_that_loses_them(tmp_path, out):
    dr.pack(camera_until(tmp_path, 2), out)
    dr.pack(fuller := camera_until(tmp_path, 5), out)
    with pytest.raises(FileExistsError, match=r"only copy of 'camera' of episode run_2.*no longer has all"):
        dr.pack(camera_until(tmp_path, 4), out)
    with pytest.raises(FileExistsError, match="only copy of 'camera'"):
        dr.pack(packs.dataset(tmp_path, {}, missing=["no videos"]), out)
    assert_same_dataset(open_partial(out), fuller)


def test_a_change_to_the_json_beside_a_file_is_noticed(source, out):
    assert "seed" not in dr.open(dr.pack(source, out))[0].meta
    for seed in (1, 22):
        sidecar = {"env_info": {}, "episodes": [{"episode_id": 0, "seed": seed}]}
        source.with_suffix(".json").write_text(json.dumps(sidecar))
        assert dr.open(dr.pack(source, out))[0].meta["seed"] == seed


def test_a_manifest_that_parses_but_does_not_open_is_made_again(source, out):
    manifest = dr.pack(source, out) / "demoreel-pack.json"
    manifest.write_text(manifest.read_text().replace('"lengths": [3, 3]', '"lengths": [3, 4]'))
    assert_same_dataset(dr.open(dr.pack(source, out)), dr.open(source))


def test_a_frame_rate_is_the_same_however_it_is_typed(source, out, monkeypatch):
    assert dr.open(dr.pack(dr.open(source, fps=np.int64(30)), out)).fps == 30
    monkeypatch.setattr(PackJob, "plan", lambda _: pytest.fail("planned"))
    dr.pack(dr.open(source, fps=30.0), out)


def test_a_refused_first_call_leaves_nothing(source, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    for target in ("empty", "empty/deep/pack"):
        with pytest.raises(OSError, match="needs about"):
            dr.pack(source, tmp_path / target)
        assert list((tmp_path / "empty").iterdir()) == []


def test_a_waiting_rank_goes_on_when_the_holder_takes_the_folder_back(source, out, monkeypatch):
    out.mkdir()
    holder = FileLock(out / ".demoreel.lock")
    holder.acquire()

    def give_up(_seconds):
        holder.release()
        shutil.rmtree(out)

    monkeypatch.setattr(folder, "time", SimpleNamespace(sleep=give_up))
    assert_same_dataset(dr.open(dr.pack(source, out)), dr.open(source))


def test_a_path_through_a_missing_folder_does_not_hide_a_strangers(source, out, tmp_path):
    out.mkdir()
    (out / "mine").touch()
    with pytest.raises(FileExistsError, match="did not make it"):
        dr.pack(source, tmp_path / "new" / ".." / "pack")


@pytest.mark.parametrize("options", [{"flip": "vertical"}, {"channel_order": "bgr"}])
def test_what_was_done_to_the_frames_is_not_silently_undone(source, out, tmp_path, options):
    assert_same_dataset(dr.open(dr.pack(source, out), **options), dr.open(source, **options))
    dr.pack(dr.open(source, **options), out)
    for packed in (out, dr.pack(out, tmp_path / "again")):
        with pytest.raises(dr.DataError, match="a second time would undo it"):
            dr.open(packed, **options)
