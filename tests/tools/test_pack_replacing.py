"""When a pack is written again, and when it is kept since nothing else holds its data."""

import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from filelock import FileLock

import demoreel as dr
from builders import hdf5, packs
from builders.buckets import local_contents
from builders.command_line import run
from builders.packs import ArrayColumn, assert_same_dataset, frames, open_partial
from demoreel.dataset.column import Gap
from demoreel.errors import Problem
from demoreel.formats.images import encode_jpeg
from demoreel.output import folder
from demoreel.tools.pack import PackJob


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
    camera = ArrayColumn(frames(16), kind="image", gaps={2: Gap(step, Problem("cut off"))})
    return packs.dataset(tmp_path, {"camera": camera}, missing=[Problem("cut off")])


def test_a_pack_follows_a_source_that_gains_rows_but_not_one_that_loses_them(tmp_path, out):
    dr.pack(camera_until(tmp_path, 2), out)
    dr.pack(fuller := camera_until(tmp_path, 5), out)
    with pytest.raises(FileExistsError, match=r"only copy of 'camera' of episode run_2.*no longer has all"):
        dr.pack(camera_until(tmp_path, 4), out)
    with pytest.raises(FileExistsError, match="only copy of 'camera'"):
        dr.pack(packs.dataset(tmp_path, {}, missing=[Problem("no videos")]), out)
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


def aloha(folder, numbers, seed=0):
    """Episodes of one length, a file each, with JPEG frames."""
    folder.mkdir(exist_ok=True)
    for number in numbers:
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["action"], file["observations/qpos"] = np.random.default_rng([seed, number]).random((2, 4, 3))
            encoded = [np.frombuffer(encode_jpeg(frame, 90), np.uint8) for frame in frames(4, 16, 16)]
            file.create_dataset("observations/images/top", (4,), h5py.vlen_dtype(np.uint8))[:] = encoded
    return folder


def change(file, key, value):
    with h5py.File(file, "r+") as opened:
        if value is None:
            del opened[key]
        else:
            opened[key][2] = value


def tear_a_frame(source):
    change(source / "episode_1.hdf5", "observations/images/top", np.frombuffer(b"\xff\xd8\xff torn", np.uint8))


def as_release_one_wrote_it(out):
    manifest = json.loads((out / "demoreel-pack.json").read_text())
    del manifest["source"]["files"]
    (out / "demoreel-pack.json").write_text(json.dumps(manifest))


@pytest.fixture(params=["current", "0.1.0"])
def packed(request, tmp_path, out):
    dr.pack(source := aloha(tmp_path / "aloha", range(3)), out)
    if request.param == "0.1.0":
        as_release_one_wrote_it(out)
    return source


def test_a_damaged_source_costs_no_pack(packed, out):
    before = local_contents(out)
    tear_a_frame(packed)
    with pytest.raises(dr.DataError, match="episode_1, step 2"):
        dr.pack(packed, out)
    for data, fields in [(dr.open(packed).select([0, 2]), None), (packed, ["action"])]:
        with pytest.raises(FileExistsError, match=r"only copy of 'observations/images/top' of episode episode_1"):
            dr.pack(data, out, fields=fields)
    assert local_contents(out).items() >= before.items()
    assert len(dr.open(out, checksums=True)[1]["observations/images/top"][:]) == 4


@pytest.mark.parametrize(
    ("loss", "named"),
    [
        (lambda source: [(source / f"episode_{n}.hdf5").unlink() for n in (1, 2)], "episode episode_"),
        (lambda source: aloha(source, [1], seed=1), "episode episode_1, whose id another recording has taken"),
        (lambda source: [change(file, "observations/qpos", None) for file in source.iterdir()], "'observations/qpos'"),
    ],
)
def test_a_pack_loses_what_its_source_has_lost_only_on_request(packed, out, loss, named):
    before = local_contents(out)
    loss(packed)
    with pytest.raises(FileExistsError, match=f"only copy of {named}"):
        dr.pack(packed, out)
    assert run("pack", packed, out).status == 2 and local_contents(out) == before
    assert run("pack", packed, out, "--overwrite").status == 0
    assert_same_dataset(dr.open(out), dr.open(packed))


def test_a_pack_follows_a_source_that_grows_or_is_corrected_and_any_choice_from_it(packed, out):
    change(aloha(packed, [3]) / "episode_0.hdf5", "action", np.zeros(3))
    assert_same_dataset(dr.open(dr.pack(dr.open(packed)[1:], out)), dr.open(packed)[1:])
    aloha(packed, [4])
    for name in ("first", "second"):
        assert name in dr.open(dr.pack(dr.open(packed).edit(rename={"action": name}), out)).fields


def test_metadata_that_the_source_has_lost_keeps_the_pack(source, out):
    source.with_suffix(".json").write_text(json.dumps({"env_info": {}, "episodes": [{"episode_id": 0, "seed": 7}]}))
    dr.pack(source, out)
    source.with_suffix(".json").unlink()
    with pytest.raises(FileExistsError, match=r"only copy of the metadata .*'seed' of episode traj_0"):
        dr.pack(source, out)


def test_shards_whose_manifest_is_damaged_are_not_replaced_by_other_data(source, out):
    (dr.pack(source, out) / "demoreel-pack.json").write_text("{")
    with pytest.raises(FileExistsError, match="manifest cannot be read"):
        dr.pack(dr.open(source)[:1], out)
    assert len(dr.open(dr.pack(dr.open(source)[:1], out, overwrite=True))) == 1


def test_the_pack_of_the_first_release_is_known_for_the_only_copy(source, out):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "pack_v1", out)
    with pytest.raises(FileExistsError, match="only copy of episode run_0"):
        dr.pack(source, out)
    assert_same_dataset(dr.open(dr.pack(source, out, overwrite=True)), dr.open(source))
    assert len(list((out / "shards").iterdir())) == 4


def record(file, motion, frames):
    values = np.random.default_rng(motion).random((8, 14), "f4") * (motion is not None)
    pixels = np.random.default_rng(frames).integers(0, 256, (8, 16, 24, 3), "u1")
    hdf5.write(file, {"action": values, "observations/qpos": values, "observations/images/cam_high": pixels})
    return dr.open(file.parent, fps=10)


@pytest.mark.parametrize("motion", [0, None])
@pytest.mark.parametrize("options", [{}, {"size": (8, 8)}, {"frames": "jpeg", "quality": 50}])
def test_an_episode_recorded_again_with_other_frames_alone_keeps_the_pack(tmp_path, out, motion, options):
    file = tmp_path / "in" / "episode_0.hdf5"
    dr.pack(record(file, motion, 0), out, **options)
    dr.pack(record(file, motion, 0).edit(flip={"observations/images/cam_high": "both"}), out, **options)
    dr.pack(record(file, motion, 0), out, **options)
    before = local_contents(out)
    with pytest.raises(FileExistsError, match="cam_high' of episode episode_0, whose frames are others"):
        dr.pack(record(file, motion, 1), out, **options)
    assert local_contents(out) == before


@pytest.mark.parametrize("edit", [{"trim": (2, 1)}, {"resample": 5}])
def test_a_pack_of_fewer_steps_is_found_in_a_source_that_was_written_again(tmp_path, out, edit):
    file = tmp_path / "in" / "episode_0.hdf5"
    dr.pack(record(file, 0, 0).edit(**edit), out)
    for other in [(1, 0), (0, 1)]:
        with pytest.raises(FileExistsError, match="only copy"):
            dr.pack(record(file, *other), out)
    assert len(dr.open(dr.pack(record(file, 0, 0).edit(trim=(5, 0)), out))[0]) == 3


def test_added_files_free_a_pack_of_any_edit(tmp_path, out):
    dr.pack(record(tmp_path / "in" / "episode_0.hdf5", 0, 0).edit(rename={"action": "command"}), out)
    time.sleep(0.011)  # the kernel's clock for files moves in steps
    assert len(dr.open(dr.pack(record(tmp_path / "in" / "episode_1.hdf5", 1, 1), out))) == 2
