"""Layout files, tables as people save them, pickles of unknown classes, and folders with the rest of demoreel."""

import json
import os
import pickle
import sys
from collections import defaultdict, namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import demoreel as dr
from builders.every_format import readable_values
from builders.folders import (
    LENGTHS,
    TASK,
    action_table,
    actions,
    dump,
    frame,
    frames,
    made,
    steps_shown,
    stills,
    table,
    video,
    write_small,
)
from demoreel.formats.folders import gathering

LAYOUT_V1 = Path(__file__).parents[1] / "fixtures" / "layout_v1.toml"
Pose = namedtuple("Pose", "position grip")


def test_a_layout_of_version_1_means_what_it_meant(tmp_path):
    root, takes = tmp_path / "data", []
    for e, split in enumerate(("train", "val")):
        home, steps = root / f"{split}/take{e}", LENGTHS[e]
        columns = dict(zip("abc", actions(e).T, strict=True))
        table(home / "log.csv", {"clock": range(0, 100 * steps, 100)} | columns)
        arrays = {"sent/grip": [7.0, 9.0], "steps/grip": [1, 4], "measured/grip": np.zeros(steps)}
        dump(home / "arrays.npz", arrays | {"near": np.ones(steps), "far": 2.0 + np.arange(steps)})
        dump(home / "force.pkl", {"readings": {ms: [float(ms)] for ms in (0, 190, 420)}})
        video(home / f"s{e}.mp4", e, steps - e)
        for step in range(steps):
            Image.new("RGB", (4, 2), (255, 255, 255)).save(made(home / f"depth/{step}.png"))
        (home / "log.bak").write_text("old")
        about = {"first": "one", "second": "two", "use": e + 1, "wrist_serial": f"s{e}", "camera": {"rate": 10}}
        takes.append({"take": e, "skills": [{"name": "reach", "from": 1, "to": 2}]} | about)
    dump(tmp_path / "takes.json", takes)
    for data in (dr.open(root, layout=LAYOUT_V1), pickle.loads(pickle.dumps(dr.open(root, layout=LAYOUT_V1)))):
        assert [(episode.id, len(episode), episode["task"][0]) for episode in data] == [
            ("train/take0", 6, "one"),
            ("val/take1", 7, "two"),
        ]
        assert (data.fps, data.roles.action, data.fields["command"].names) == (10, ("command",), ("c", "a"))
        assert "b" not in data.fields
        first = data[0]
        assert first["command"][:].tolist() == actions(0)[:, [2, 0]].tolist()
        assert first["sent/grip"][:].tolist() == [0, 7, 0, 0, 9, 0]
        assert first["force"][:].ravel().tolist() == [0, 0, 190, 190, 190, 420]
        assert first["skill"][:].tolist() == ["", "reach", "reach", "", "", ""]
        assert (first["depth"][:].mean(axis=(1, 2, 3)).tolist(), data.fields["depth"].unit) == ([2, 3, 4, 5, 6, 7], "m")
        assert steps_shown(data[1]["wrist"][:], 1) == list(range(7))
    assert len(dr.open(root, layout=LAYOUT_V1, split="val")) == 1


def test_a_layout_of_version_2_means_what_it_meant(tmp_path):
    for number, rows in enumerate((slice(0, 9), slice(9, None))):
        pictures = np.concatenate([frames(0), frames(1)])[rows]
        dump(tmp_path / f"day/views_{number}.npy", np.stack([pictures, 255 - pictures], axis=1))
    table(tmp_path / "day/keys.csv", {0: range(14)})
    dump(tmp_path / "day/lengths.npy", LENGTHS[:2])
    first, second = dr.open(tmp_path, layout=LAYOUT_V1.with_name("layout_v2.toml"))
    assert (first["action"][:].tolist(), second["action"][:].tolist()) == ([*range(6)], [*range(6, 14)])
    assert steps_shown(second["rgb/0"][:], 1) == steps_shown(255 - second["rgb/1"][:], 1) == [*range(8)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 3", "Upgrade demoreel"),
        ("steps_from", "step_from", "no entry 'step_from'. Did you mean 'steps_from'"),
        ('files = "{folder/}takes', 'file = "{folder/}takes', "stream 7 has no entry 'file'. Did you mean 'files'"),
        ('files = "{folder/}takes.json"', "", "stream 7 lacks the entry 'files'"),
        ('time_unit = "ms"', 'time_unit = "min"', "in stream 1, time_unit has 'min'"),
        ("above = 1", 'above = "1"', "in the layout, above has '1'"),
        ('key = "{camera}"', 'key = "{cam}"', "in stream 5, key has {cam}"),
        ('key = "{camera}"', 'join = "number"', "in stream 5, join has 'number'"),
        ("depth_in_rgb", "rgb", "in stream 6, decode is one of depth_in_rgb"),
        ('depth = "m"', 'depth = "feet"', "units of 'depth' must be one of"),
        ('text = "skills/name"', "", "spans 1 needs key and text"),
        ("{episode}/", "", "no stream has every placeholder of episode"),
    ],
)
def test_a_slip_in_a_layout_names_its_entry(tmp_path, old, new, message):
    (tmp_path / "demoreel-layout.toml").write_text(LAYOUT_V1.read_text().replace(old, new))
    with pytest.raises(dr.DataError) as refusal:
        dr.open(tmp_path)
    assert "demoreel-layout.toml" in str(refusal.value)
    assert message in str(refusal.value)


def test_a_layout_that_matches_nothing_shows_what_is_there(tmp_path):
    write_small(tmp_path)
    (tmp_path / "demoreel-layout.yaml").write_text("stream:\n- files: '{episode}/logs.csv'\n")
    with pytest.raises(dr.DataError, match=r"No file matches '\{episode\}/logs.csv'.*run_0/log.csv"):
        dr.open(tmp_path)


def test_episodes_are_cut_out_of_files_for_each_step(tmp_path):
    for step in range(10, 20):
        dump(tmp_path / f"step_{step}.npz", {"action": np.array([step]), "image": frame(0, step - 10)})
    dump(tmp_path / "ranges.npy", np.array([[15, 19], [10, 13]]))
    streams = [{"files": "step_{step}.npz"}, {"files": "ranges.npy", "key": "ranges", "per": "episode"}]
    layout = {"episode": "all", "cut": {"ranges": "ranges", "inclusive": True}, "stream": streams}
    dump(tmp_path / "demoreel-layout.json", layout)
    (tmp_path / "step_15.npz").unlink()
    with pytest.warns(dr.DataWarning, match="step_15.npz is missing"):
        first, second = dr.open(tmp_path)
    assert (first["action"][:].ravel().tolist(), steps_shown(second["image"][1:], 0)) == (
        [10, 11, 12, 13],
        [6, 7, 8, 9],
    )


PLAIN = "time_ns,action_0,action_1,gripper\n1700000000000000001,0.5,-1.25,1\n1700000000100000003,1.5,2e-05,0\n"
EUROPEAN = PLAIN.replace(",", ";").replace(".", ",")
SAVED = {
    "plain": PLAIN.encode(),
    "semicolons and decimal commas": EUROPEAN.encode(),
    "tabs and decimal commas in UTF-16": EUROPEAN.replace(";", "\t").encode("utf-16"),
    "quoted decimal commas": "".join(f'"{line}"\n' for line in EUROPEAN.replace(";", '","').splitlines()).encode(),
    "byte order mark and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "spaces": PLAIN.replace(",", "   ").encode(),
    "padded": PLAIN.replace(",", " , ").encode(),
    "header as a comment": ("# made by a script\n# " + PLAIN).encode(),
    "title and empty rows": ("sep=,\nRun of today,,,\n,,,\n" + PLAIN + ",,,\n\n").encode(),
    "index column": "".join(f"{n},{line}\n" for n, line in zip(("", 0, 1), PLAIN.splitlines(), strict=True)).encode(),
    "row of units": PLAIN.replace("gripper\n", "gripper\nns,m,m,\n").encode(),
    "row of dashes for no unit": PLAIN.replace("gripper\n", "gripper\n-,-,-,-\n").encode(),
    "typographic minus": PLAIN.replace(",-", ",\N{MINUS SIGN}").encode(),
    "trailing delimiter": PLAIN.replace("\n", ",\n").encode(),
    "no last line end": PLAIN.strip().encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_however_it_was_saved(tmp_path, form):
    (tmp_path / "episode_0.csv").write_bytes(SAVED[form])
    [episode] = data = dr.open(tmp_path)
    assert episode["action"][:].tolist() == [[0.5, -1.25], [1.5, 2e-05]]
    assert episode["time_ns"][:].tolist() == [1700000000000000001, 1700000000100000003]
    assert (data.fields["action"].names, episode["gripper"][:].tolist()) == (("action_0", "action_1"), [1, 0])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1.234;0,5\n2;1", "'1.234', whose mark"),
        ("1.234,5;1\n2.345,5;1", "'1.234,5'. Save the table without marks"),
        ("1;2\n3;4\n5;oops", "row 3 has 'oops'"),
        ("1;2\n#DIV/0!;4\n5;6", "row 2 has '#DIV/0!'"),
        ("1;2\n3;4;5\n5;6", "2 cells in each row"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, rows, message):
    (tmp_path / "episode_0.csv").write_text(f"action_0;action_1\n{rows}\n")
    with pytest.raises(dr.DataError, match=f"episode_0.csv.*{message}"):
        dr.open(tmp_path)


def test_columns_make_vectors_and_keep_their_names(tmp_path):
    names = ["joint_10", "joint_2", "x", "y", "z", "qx", "qy", "qz", "qw", "action.arm", "action.grip"]
    names += ["j1_vel", "j2_vel", "reward"]
    for e, order in enumerate((names, names[::-1])):
        table(tmp_path / f"episode_{e}.csv", {name: [names.index(name), ""] for name in order} | {"step": [0, 1]})
    data = dr.open(tmp_path)
    assert {key: field.names for key, field in data.fields.items() if field.names} == {
        "joint": ("joint_2", "joint_10"),
        "position": ("x", "y", "z"),
        "orientation": ("qx", "qy", "qz", "qw"),
        "action": ("action.arm", "action.grip"),
        "j_vel": ("j1_vel", "j2_vel"),
    }
    assert [episode["position"][0].tolist() for episode in data] == [[2, 3, 4]] * 2
    assert np.isnan(data[0]["reward"][1])


def test_the_joints_of_a_leader_and_a_follower_are_the_action_and_the_state(tmp_path):
    names = [f"{arm}_{joint}" for arm in ("leader", "follower") for joint in ("elbow", "gripper")]
    table(tmp_path / "episode_0/joints.csv", {name: [place + 0.5] * 3 for place, name in enumerate(names)})
    dump(tmp_path / "episode_0/config.json", {"control_hz": 20, "audio": {"rate": 16000}})
    [episode] = data = dr.open(tmp_path)
    assert [episode[key][0].tolist() for key in (*data.roles.action, *data.roles.state)] == [[0.5, 1.5], [2.5, 3.5]]
    assert (episode["leader_gripper"][0], data.fps) == (1.5, 20)


def test_like_tables_of_two_arms_keep_apart(tmp_path):
    for e in range(2):
        action_table(tmp_path / f"episode_{e}/left_arm.csv", e)
        table(tmp_path / f"episode_{e}/right_arm.csv", {"action_0": -actions(e)[:, 0], "action_1": actions(e)[:, 1]})
    episode = dr.open(tmp_path)[1]
    assert (episode["left_arm/action"][1, 0], episode["right_arm/action"][1, 0]) == (101, -101)


def test_a_table_that_is_cut_inside_a_number_never_serves_it(tmp_path):
    for e in range(3):
        action_table(tmp_path / f"episode_{e}/log.csv", e)
        stills(tmp_path / f"episode_{e}/cam", e)
    file = tmp_path / "episode_1/log.csv"
    for lost in (1, 2):
        action_table(file, 1)
        file.write_text("\n".join(file.read_text().splitlines()[:-lost])[:-2])
        with pytest.warns(dr.DataWarning, match="log.csv seems cut off"):
            episode = dr.open(tmp_path)[1]
        with pytest.raises(dr.DataError):
            episode["action"][len(episode) - 1]


def test_json_that_is_cut_off_gives_its_whole_steps(tmp_path):
    steps = [{"action": row.tolist(), "parts": [{"a": 1}], "say": 'a "}]'} for row in actions(0)]
    text = json.dumps({"task": TASK, "data": steps})
    for end, count in ((-2, 6), (-12, 5), (-25, 5)):
        (tmp_path / "episode_0.json").write_text(text[:end])
        with pytest.warns(dr.DataWarning, match="is cut off"):
            [episode] = dr.open(tmp_path)
        assert (episode["action"][:].tolist(), episode["task"][0]) == (actions(0)[:count].tolist(), TASK)


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_an_unknown_class_is_a_record_and_no_code_runs(tmp_path, protocol):
    def step(row):
        extra = defaultdict(list, speed=row[0])
        return SimpleNamespace(action=row, extra=extra, pose=Pose(row, 1), trap=Runs(str(tmp_path / "ran")))

    data = pickle.dumps(list(map(step, actions(0))), protocol).replace(b"types\n", b"antigravity\n")
    made(tmp_path / "data/episode_0.pkl").write_bytes(data)
    [episode] = dr.open(tmp_path / "data")
    assert episode["action"][:].tolist() == actions(0).tolist()
    assert episode["extra/speed"][:].tolist() == list(range(6))
    assert not (tmp_path / "ran").exists()
    assert "antigravity" not in sys.modules


def test_a_later_open_reads_no_table(tmp_path, monkeypatch):
    values = readable_values(write_small(tmp_path / "data"))
    monkeypatch.delattr(gathering.Gatherer, "gather")
    monkeypatch.delattr("demoreel.formats.folders.inference.infer")
    assert values and readable_values(tmp_path / "data") == values


@pytest.mark.parametrize("target", ["pack", "lerobot", "hdf5"])
def test_it_packs_and_converts(tmp_path, target):
    data = dr.open(write_small(tmp_path / "data"), fps=10)
    dr.pack(data, tmp_path / "out") if target == "pack" else dr.convert(data, tmp_path / "out", target)
    copy = dr.open(tmp_path / "out")
    assert copy[2][copy.roles.action[0]][:].tolist() == actions(2, 4).tolist()
    assert [steps_shown(copy[1][key][:], 1) for key in copy.roles.cameras] == [[0, 1, 2, 3]] * 2


def test_a_shuffled_batch_keeps_frames_with_their_actions(tmp_path):
    windows = {key: dr.Window(key) for key in ("action", "wrist", "top")}
    for batch in dr.Loader(dr.Samples(dr.open(write_small(tmp_path)), windows), 4, shuffle=True):
        for action, *pictures in zip(*(np.asarray(batch[key]) for key in windows), strict=True):
            episode, step = divmod(int(action[0]), 100)
            assert steps_shown(np.stack(pictures), episode) == [step, step]
