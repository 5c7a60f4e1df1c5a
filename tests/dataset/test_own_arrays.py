"""Datasets from arrays, computed fields, joins, and the labels of episodes."""

import copy
import gc
import json
import multiprocessing
import operator
import pickle

import numpy as np
import pytest

import demoreel as dr
from builders import folders
from builders.command_line import run
from demoreel.formats import own_arrays

JOINTS = ["shoulder", "elbow", "wrist"]


def episodes(count=3):
    rng = np.random.default_rng(0)
    return [
        {
            "arm": rng.normal(size=(8 + n, 3)).astype("f4"),
            "grip": rng.random(8 + n).astype("f4"),
            "obs": {"state": rng.normal(size=(8 + n, 2))},
            "camera": np.repeat(np.arange(8 + n, dtype="u1") * 20, 32 * 32 * 3).reshape(-1, 32, 32, 3),
            "success": n > 0,
        }
        for n in range(count)
    ]


def made(**keywords):
    return dr.from_episodes(episodes(), fps=10, task="wipe", **keywords)


def everything():
    return made().derive("speed", lambda episode: episode["arm"][:, 0] * 2).edit(join={"action": ["arm", "grip"]})


@pytest.fixture(params=["in memory", "in a file"])
def held(request, monkeypatch):
    if request.param == "in a file":
        monkeypatch.setattr(own_arrays, "HELD_BYTES", 30_000)


def test_the_values_are_those_at_the_call(held):
    given = episodes()
    data = dr.from_episodes(given, fps=10, task="wipe")
    for episode in given:
        episode["arm"][:] = episode["camera"][:] = 0
    for ours, theirs in zip(data, episodes(), strict=True):
        for key in ("arm", "grip", "camera"):
            np.testing.assert_array_equal(ours[key][:], theirs[key], strict=True)
        assert (ours.task, ours.meta) == ("wipe", {"success": theirs["success"]})
    assert (data.fps, data.roles.state, data.roles.cameras) == (10, ("obs/state",), ("camera",))


def test_a_lazy_sequence_is_read_once_and_may_use_its_buffer_again():
    class Lazy:
        buffer, asked = np.zeros((4, 2)), []

        def __len__(self):
            return 3

        def __getitem__(self, number):
            self.asked.append(number)
            self.buffer[:] = number
            return {"action": self.buffer, "note": ["a", "b", "c", "d"], "reward": [0, 0, 0.5, 1]}

    data = dr.from_episodes(Lazy())
    assert ([episode["action"][0, 0] for episode in data], Lazy.asked) == ([0, 1, 2], [0, 1, 2])
    assert (data[0].task, data[0]["note"][3], data[0]["reward"][2]) == ("", "d", 0.5)
    assert dr.from_episodes({"monday": {"x": [1]}})[0].id == "monday"
    tasks = dr.from_episodes(({"x": [1], **own} for own in ({"task": "a"}, {})), task="b")
    assert [episode.task for episode in tasks] == ["a", "b"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([{"a": [1, 2], "b": [1]}], "'a' has 2.*'b' has 1"),
        ([{"a": [1], "b": [1]}, {"a": [1]}], "'b' of episode episode_1 is missing"),
        ([{"a": [[1]]}, {"a": [[1]]}, {"a": [[1, 2]]}], r"episode_2 is int64 \(2,\)"),
        ([{"a": [[1], [1, 2]]}], "one shape"),
        ([{"a": [1, "x"]}], "one shape and type"),
        ([{"a": [1, None]}], "NoneType"),
        ([{"a": np.ma.masked_equal([1, 2], 2)}], "masked"),
        ([{"a": []}], "no steps"),
        ([{"a": [1], "goal": folders.encoded(0, 0)}], "'goal' of episode episode_0 is a single JPEG"),
        ([{"a": np.array([folders.encoded(0, 0), b""])}], "in only some steps"),
    ],
)
def test_arrays_that_make_no_dataset_are_refused(given, message):
    with pytest.raises(dr.DataError, match=message):
        dr.from_episodes(given)


def test_the_result_is_a_dataset_like_any_other(tmp_path, held):
    data, first = everything(), episodes()[0]
    action = np.c_[first["arm"], first["grip"]]
    sample = dr.Samples(data, {"action": dr.Window("action", range(3)), "camera": dr.Window("camera")})[1]
    np.testing.assert_array_equal(sample["action"], action[1:4])
    assert len(dr.check(data, deep=True).sound()) == len(data)
    assert "speed" in data._repr_html_()
    assert "speed" in data[0]._repr_html_()
    assert len(dr.merge([data, data[:1]])) == 4
    assert dr.diff(data, dr.open(dr.pack(data, tmp_path / "pack"))).same
    for to in ("lerobot", "hdf5", "rlds"):
        output = dr.open(dr.convert(data, tmp_path / to, to).path)
        np.testing.assert_array_equal(output[0][output.roles.action[0]][:], action)
    window = {"action": dr.Window("action", range(2))}
    assert (
        len(next(iter(dr.Loader(dr.Mix([dr.Samples(data, window), dr.Samples(data[:1], window)]), 4)))["action"]) == 4
    )


def test_a_spawned_worker_gets_the_values_of_a_lambda(monkeypatch):
    monkeypatch.setattr(own_arrays, "HELD_BYTES", 0)
    data = everything()
    samples = dr.Samples(data, {key: dr.Window(key) for key in ("speed", "camera")})
    read = operator.methodcaller("take", range(len(samples)))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_equal(pool.apply_async(read, [samples]).get(60), read(samples))
    stored = pickle.dumps(data)
    del data, samples
    gc.collect()
    with pytest.raises(dr.DataError, match="pack or convert"):
        pickle.loads(stored)


def test_a_changed_function_is_never_served_from_what_was_stored(tmp_path):
    source = dr.convert(made(), tmp_path / "source", "hdf5").path
    scale = {}
    key = dr.open(source).roles.state[0]

    def scaled(episode):
        return np.ones(len(episode)) * scale["by"]

    for scale["by"] in (1, 2):
        data = dr.open(source).derive("scaled", scaled)
        assert dr.stats(data, ["scaled", key])["scaled"].mean == scale["by"]
        assert dr.open(dr.pack(data, tmp_path / "pack"))[0]["scaled"][0] == scale["by"]
        output = dr.open(dr.convert(data, tmp_path / "out", "lerobot", overwrite=True).path)
        assert output[0][next(key for key in output.fields if "scaled" in key)][0] == scale["by"]


def test_an_output_of_other_arrays_is_neither_served_nor_lost(tmp_path):
    first, second = (dr.from_episodes([{"action": np.arange(8.0).reshape(4, 2) + n}], fps=10) for n in (0, 1))
    for write in (
        lambda data: dr.pack(data, tmp_path / "pack"),
        lambda data: dr.convert(data, tmp_path / "o", "lerobot"),
    ):
        write(first)
        write(first)
        with pytest.raises(FileExistsError):
            write(second)


def test_derive_works_on_a_selection_and_replaces_a_field():
    data = made()[1:].edit(trim=(1, 0)).derive("arm", lambda episode: -episode["arm"][:]).derive("who", lambda e: e.id)
    np.testing.assert_array_equal(data[0]["arm"][:], -episodes()[1]["arm"][1:])
    assert data[1]["who"][3] == "episode_2"
    assert not [finding for finding in dr.check(data).findings if finding.severity == "error"]
    with pytest.raises(dr.DataError, match="7 rows for episode episode_0, which has 8 steps"):
        made().derive("speed", lambda episode: np.diff(episode["grip"]))
    with pytest.raises(dr.DataError, match="a single float"):
        made().derive("speed", lambda _: 1.0)


def test_meaning_travels_through_a_join_and_a_new_order():
    data = made().describe(
        action=["arm", "grip"],
        names={"arm": JOINTS, "grip": ["jaw"]},
        units={"arm": "rad", "grip": "rad"},
        dimensions={"arm": "3 delta joints", "grip": "position gripper"},
    )
    order = ["jaw", "wrist", "shoulder", "elbow"]
    joined = data.edit(join={"command": ["arm", "grip"]}, reorder={"command": order})
    field, first = joined.fields["command"], episodes()[0]
    assert (joined.roles.action, field.names, field.unit) == (("command",), tuple(order), "rad")
    assert [one.motion for one in field.dimensions] == ["position", "delta", "delta", "delta"]
    np.testing.assert_array_equal(joined[0]["command"][:], np.c_[first["grip"], first["arm"][:, [2, 0, 1]]])
    assert "arm" not in joined.fields
    both = made().edit(join={"action": ["arm", "grip"], "state": ["obs/state", "grip"]})
    assert both.roles[:2] == (("action",), ("state",))


def test_slices_by_position_are_not_declared_for_a_new_order(tmp_path):
    source = dr.convert(everything(), tmp_path / "source", "lerobot").path
    (source / "meta/modality.json").write_text(json.dumps({"action": {"hand": {"start": 3, "end": 4}}}))
    data = dr.open(source)
    data = data.edit(reorder={"action": data.fields["action"].names[::-1]})
    output = dr.open(dr.convert(data, tmp_path / "out", "lerobot", modality=True).path)
    np.testing.assert_array_equal(output[0]["action.hand"][:].ravel(), episodes()[0]["grip"])
    np.testing.assert_array_equal(output[0]["action"][:, 0], episodes()[0]["grip"])


def test_a_shuffled_rotation_loses_its_form():
    data = dr.from_episodes([{"q": np.ones((2, 4))}]).describe(names={"q": list("xyzw")}, dimensions={"q": "quat_xyzw"})
    assert {one.part for one in data.edit(reorder={"q": list("wxyz")}).fields["q"].dimensions} == {"rotation"}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"join": {"action": ["arm", "camera"]}}, "'camera' is image"),
        ({"join": {"action": ["arm", "grib"]}}, "grip"),
        ({"join": {"grip": ["arm"]}}, "already has"),
        ({"join": {"action": "arm"}}, "list of names"),
        ({"reorder": {"grip": ["jaw"]}}, "no names"),
        ({"reorder": {"arm": JOINTS[:2]}}, "each of them once"),
        ({"set_task": {"episode_9": "x"}}, "episode_9"),
        ({"set_meta": {0: {"x": object()}}}, "cannot hold"),
    ],
)
def test_an_edit_that_does_not_fit_is_refused(edit, message):
    with pytest.raises((dr.DataError, ValueError, TypeError), match=message):
        made().describe(names={"arm": JOINTS}).edit(**edit)


def test_the_flags_join_and_reorder(tmp_path):
    source = dr.pack(made().describe(names={"arm": JOINTS, "grip": ["jaw"]}), tmp_path / "source")
    flags = ["--join", "action=arm,grip", "--reorder", "action=jaw,shoulder,elbow,wrist"]
    run("convert", source, tmp_path / "out", "--to", "lerobot", *flags)
    output, first = dr.open(tmp_path / "out"), episodes()[0]
    np.testing.assert_array_equal(output[0]["action"][:], np.c_[first["grip"], first["arm"]])
    assert output.fields["action"].names == ("jaw", *JOINTS)


def test_the_task_and_the_metadata_of_one_episode_are_set(tmp_path):
    source = dr.open(dr.convert(everything(), tmp_path / "source", "lerobot").path)
    data = source.edit(drop_episodes=[0], set_task={1: "dry"}, set_meta=lambda episode: {"by": [episode.id]})
    for one in (data, pickle.loads(pickle.dumps(data)), dr.open(dr.pack(data, tmp_path / "pack"))):
        assert [(e.task, e["task_index"][0], e.meta["tasks"], e.meta["by"]) for e in one] == [
            ("dry", 1, ["dry"], ["1"]),
            ("wipe", 0, ["wipe"], ["2"]),
        ]
    assert [e.task for e in dr.open(dr.convert(data, tmp_path / "out", "lerobot").path)] == ["dry", "wipe"]


def test_a_write_to_meta_is_refused_at_any_depth():
    plain = {"success": False, "scene": {"objects": ["cup"]}}
    meta = made().edit(set_meta={0: plain})[0].meta
    assert meta == dict(meta) == json.loads(json.dumps(meta)) == plain
    for write in (
        lambda: meta.update(a=1),
        lambda: meta["scene"].pop("objects"),
        lambda: meta["scene"]["objects"].clear(),
    ):
        with pytest.raises(TypeError, match="set_meta"):
            write()
    for own in (copy.deepcopy(meta), pickle.loads(pickle.dumps(meta))):
        own["scene"]["objects"].append("plate")
    with pytest.raises(ValueError, match="read-only"):
        made().edit(set_meta={0: {"pose": np.zeros(3)}})[0].meta["pose"][0] = 1


@pytest.mark.parametrize("holder", [list, np.array])
def test_frames_may_be_the_bytes_of_image_files(holder):
    data = dr.from_episodes([{"top": holder([folders.encoded(0, step) for step in range(4)])}])
    assert (data.fields["top"].kind, folders.steps_shown(data[0]["top"][:], 0)) == ("image", [0, 1, 2, 3])


def test_a_join_never_rounds_an_integer():
    data = dr.from_episodes([{"ticks": [2**53, -(2**53) - 1, 2**60], "arm": np.zeros(3, "f4")}])
    joined = data.edit(join={"state": ["ticks", "arm"]})[0]["state"]
    assert joined[::2][:, 0].tolist() == [2**53, 2**60]
    with pytest.raises(dr.DataError, match="step 1: it joins the integer -9007199254740993 "):
        joined[:]
