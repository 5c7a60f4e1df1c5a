import json
import pickle
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import yaml

pytest.importorskip("rosbags")

import demoreel as dr
from builders import ros
from builders.command_line import run
from demoreel.dataset.view import view_of
from demoreel.formats.ros import containers

SPECIMENS = Path(__file__).parents[4] / "shared" / "specimens"


@pytest.mark.parametrize("kind", ros.KINDS)
def test_every_container_gives_the_same_episode(tmp_path, kind):
    path = ros.write(tmp_path / "démo 1", kind, ros.demonstration())
    before = sorted(tmp_path.rglob("*"))
    data = dr.open(path)
    assert (data.format, data.fps, len(data), data[0].id, len(data[0])) == ("ros", 10, 1, "démo 1", 20)
    assert list(data.fields) == ["joint_states/position", "top", "wrist/compressed", "timestamp", "task"]
    assert data[0].meta["start_time_ns"] == ros.START_NS
    assert data[0].meta["topics"]["/joint_states"] == {"type": "sensor_msgs/msg/JointState", "count": 100}
    ros.assert_demonstration(data[0])
    ros.assert_demonstration(pickle.loads(pickle.dumps(data))[0])
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("kind", ["bag", "bag lz4", "db3", "mcap", "mcap storage"])
def test_frames_come_in_any_order_on_many_threads_without_a_pass_each(tmp_path, kind, monkeypatch):
    frames = dr.open(ros.write(tmp_path / "x", kind, ros.demonstration()))[0]["top"]
    passes, messages = [], containers.messages
    monkeypatch.setattr(containers, "messages", lambda file, found: passes.append(file) or messages(file, found))
    orders = np.random.default_rng(0).integers(0, 20, (16, 6))
    with ThreadPoolExecutor(4) as pool:
        for order, found in zip(orders, pool.map(frames.__getitem__, orders), strict=True):
            np.testing.assert_array_equal(found, [ros.frame(step) for step in order])
    assert len(passes) == (" " in kind)  # only what is compressed is copied to the cache


def test_a_cache_that_is_cleared_or_cannot_be_written_costs_only_time(tmp_path, cache, monkeypatch):
    path = ros.write(tmp_path / "x", "bag lz4", ros.demonstration(4))
    ros.assert_demonstration(episode := dr.open(path)[0])
    shutil.rmtree(cache)
    ros.assert_demonstration(episode)
    monkeypatch.setenv("DEMOREEL_CACHE", str(path / "cache"))
    ros.assert_demonstration(dr.open(path)[0])


def test_a_folder_of_bags_is_a_dataset(tmp_path):
    for number, kind in [(10, "bag"), (2, "db3"), (1, "mcap")]:
        ros.write(tmp_path / "task" / f"run_{number}", kind, ros.demonstration(3 + number, first=number))
    (tmp_path / "task" / "run_10.bag").rename(tmp_path / "task" / "run_10.BAG")
    for stray in (".DS_Store", "._run_10.bag", "run_10.orig.bag", "notes.txt"):
        (tmp_path / "task" / stray).write_text("x")
    data = dr.open(tmp_path)
    assert [(episode.id, len(episode)) for episode in data] == [("run_1", 4), ("run_2", 5), ("run_10", 13)]
    for episode, first in zip(data, (1, 2, 10), strict=True):
        ros.assert_demonstration(episode, first)
    batch = dr.Samples(data, {"image": dr.Window("top", offsets=[-1, 0])}).take([21, 0, 5])
    np.testing.assert_array_equal(batch["image"], [[ros.frame(a), ros.frame(b)] for a, b in [(21, 22), (1, 1), (2, 3)]])


def test_a_storage_file_opens_alone(tmp_path):
    ros.assert_demonstration(dr.open(ros.write(tmp_path / "x", "mcap", ros.demonstration(3)) / "x.mcap")[0])


def split_bag(tmp_path):
    bag = tmp_path / "split"
    bag.mkdir()
    for number in range(3):
        part = ros.write(tmp_path / f"part{number}", "mcap", ros.demonstration(4, first=4 * number))
        (part / f"{part.name}.mcap").rename(bag / f"split_{number}.mcap")
    metadata = yaml.safe_load((part / "metadata.yaml").read_text())
    files = [f"split/split_{number}.mcap" for number in range(3)]
    metadata["rosbag2_bagfile_information"] |= {"relative_file_paths": files, "custom_data": {"operator": "Ada"}}
    (bag / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    return bag


def test_the_files_of_a_split_bag_are_one_episode(tmp_path):
    (episode,) = dr.open(split_bag(tmp_path))
    assert (len(episode), episode.meta["operator"]) == (12, "Ada")
    ros.assert_demonstration(episode)


@pytest.mark.parametrize(("lost", "first", "length"), [(0, 4, 8), (1, 0, 4), (2, 0, 8)])
def test_steps_are_never_joined_across_a_lost_file(tmp_path, lost, first, length):
    (split_bag(tmp_path) / f"split_{lost}.mcap").unlink()
    with pytest.warns(dr.DataWarning, match=f"split_{lost}.mcap is missing"):
        (episode,) = dr.open(tmp_path / "split")
    assert len(episode) == length
    ros.assert_demonstration(episode, first)


def test_an_old_sqlite_bag_has_only_the_standard_types(tmp_path):
    path = ros.write(tmp_path / "x", "db3", [*ros.demonstration(3), ros.Sent("/own", 0, "lab/Part", {"id": 1})])
    with closing(sqlite3.connect(path / "x.db3")) as database:
        database.execute("DROP TABLE message_definitions")
    data = dr.open(path)
    ros.assert_demonstration(data[0])
    with pytest.raises(dr.DataError, match="the bag has no definition of lab/msg/Part"):
        data.fields["own"]


def test_a_changed_bag_is_noticed(tmp_path):
    path = ros.write(tmp_path / "x", "bag", ros.demonstration(3))
    before = dr.open(path)
    ros.assert_demonstration(before[0])
    path.unlink()
    after = dr.open(ros.write(tmp_path / "x", "bag", ros.demonstration(4, first=5)))
    ros.assert_demonstration(after[0], 5)
    assert view_of(after).source.version != view_of(before).source.version


def test_info_states_the_alignment_and_takes_its_flags(tmp_path):
    path = ros.write(tmp_path / "x", "mcap", ros.demonstration())
    told = " ".join(run("info", path).out.split())
    assert "Steps are the messages of /top" in told and "--align-by hold" in told and "usual gaps" in told
    assert 'dr.Window("joint_states/position")' in told
    flags = ["--align-to", "/joint_states", "--align-by", "nearest", "--align-tolerance", "0.5"]
    about = run("info", path, *flags, "--json").json
    assert (about["steps"], about["fps"]) == (100, 50)
    assert "nearest message" in about["assumed"][1] and "past 0.5 s" in about["assumed"][2]


@pytest.mark.parametrize(
    ("kind", "package"),
    [("bag", "rosbags"), ("bag lz4", "lz4"), ("mcap storage", "zstandard"), ("db3 file", "zstandard")],
)
def test_a_missing_package_is_named_with_its_install_command(tmp_path, kind, package):
    path = ros.write(tmp_path / "x", kind, ros.demonstration(1))
    script = f"import sys; sys.modules[{package!r}] = None; from demoreel.cli import main; main(sys.argv[1:])"
    done = subprocess.run([sys.executable, "-c", script, "info", path], capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert f"needs {package}: pip install 'demoreel[ros]'" in " ".join(done.stderr.split())


def test_a_bag_needs_no_package_for_a_compression_that_it_does_not_use(tmp_path, monkeypatch):
    path = ros.write(tmp_path / "x", "bag bz2", ros.demonstration(2))
    for package in ("zstandard", "lz4", "lz4.frame"):
        monkeypatch.setitem(sys.modules, package, None)
    ros.assert_demonstration(dr.open(path)[0])


@pytest.mark.skipif(not SPECIMENS.is_dir(), reason="needs the shared specimens")
def test_real_bags_hold_the_messages_that_their_own_tools_count():
    specimens = json.loads((SPECIMENS / "manifest.json").read_text())["specimens"]
    bags = [specimen for specimen in specimens if specimen["format"] == "rosbag" and "topics" in specimen["truth"]]
    assert bags
    for specimen in bags:
        topics = {name: topic for name, topic in specimen["truth"]["topics"].items() if topic["count"]}
        assert dr.open(SPECIMENS / specimen["open"])[0].meta["topics"] == topics


@pytest.mark.skipif(not SPECIMENS.is_dir(), reason="needs the shared specimens")
def test_every_frame_of_a_real_realsense_bag_is_read():
    specimens = json.loads((SPECIMENS / "manifest.json").read_text())["specimens"]
    ((path, truth),) = [(SPECIMENS / one["open"], one["truth"]) for one in specimens if "realsense" in one["path"]]
    colour, key = dr.open(path)[0]["device_0/sensor_1/Color_0/image/data"][:], "device_0/sensor_0/Depth_0/image/data"
    depth = dr.open(path, align_to=key)[0][key][:]
    assert (len(colour), len(depth)) == (truth["colour_frames"], truth["depth_frames"])
    np.testing.assert_allclose(colour[2].mean((0, 1)), truth["third_colour_frame_mean_rgb"], atol=1e-3)
    np.testing.assert_allclose(depth[2].mean(), truth["third_depth_frame_mean"], atol=1e-3)
