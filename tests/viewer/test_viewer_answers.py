import io
import json
import sys
from functools import partial

import numpy as np
import pytest
from PIL import Image
from werkzeug.test import Client

import demoreel as dr
from builders import episodes, lerobot
from builders.command_line import run
from builders.video import tag_rotation
from builders.viewer import client, parts_of
from demoreel.dataset.view import view_of
from demoreel.media import video_decoder
from demoreel.tools.stats.compute import action_histograms
from demoreel.viewer.guard import Guard
from demoreel.viewer.marking import MarksFile
from demoreel.viewer.routes import RenewingApplication
from demoreel.viewer.state import ViewerState


def pixels(jpeg):
    return np.asarray(Image.open(io.BytesIO(jpeg))).astype(int)


def number_of(data, key):
    return list(data.fields).index(key)


def frames(viewer, data, key, position, step, count):
    return parts_of(
        viewer.get(f"/api/episode/{position}/frames?field={number_of(data, key)}&step={step}&count={count}")
    )


def test_a_video_with_a_rotation_tag_is_shown_turned(tmp_path):
    tag_rotation(lerobot.Built(tmp_path / "data", files=[[2, 2]]).video(0), 90)
    data = dr.open(tmp_path / "data")
    assert pixels(frames(client(data), data, lerobot.CAMERA, 1, 0, 1)[1][0]).shape == (32, 16, 3)


def test_the_overview_lists_each_episode(tmp_path):
    data = dr.open(lerobot.Built(tmp_path / "data").root)
    found = client(data).get("/api/dataset").json
    assert (found["ids"], found["lengths"]) == ([episode.id for episode in data], [3, 4, 5])
    assert [found["tasks"][number] for number in found["taskNumbers"]] == [episode.task for episode in data]
    assert found["thumbnailField"] == number_of(data, lerobot.CAMERA)


def test_a_run_holds_each_steps_frame_and_passes_the_decoder_once(tmp_path, monkeypatch):
    data = dr.open(lerobot.Built(tmp_path / "data", files=((5, 20),)).root)
    calls, decode = [], video_decoder.decode_frames
    monkeypatch.setattr(video_decoder, "decode_frames", lambda *given: calls.append(given[1]) or decode(*given))
    header, jpegs = frames(client(data), data, lerobot.CAMERA, 1, 6, 30)
    assert header["problems"] == [None] * 14
    np.testing.assert_allclose([pixels(jpeg).mean() for jpeg in jpegs], lerobot.grey(range(11, 25)), atol=2.5)
    assert calls == [list(range(11, 25))]


def test_frames_shrink_to_the_side_asked_for_and_never_grow(tmp_path):
    data = episodes.arm(tmp_path, camera=(48, 64))
    route = f"/api/episode/0/frames?field={number_of(data, 'image')}&step=0&count=1&side="
    shapes = [pixels(parts_of(client(data).get(f"{route}{side}"))[1][0]).shape for side in (32, 640)]
    assert shapes == [(24, 32, 3), (48, 64, 3)]


def test_a_short_field_does_not_borrow_the_next_episodes_rows(tmp_path):
    def own(grey):
        image = np.full((4, 16, 16, 3), grey, np.uint8)
        return {"action": np.zeros((4, 1)), "image": image, "state": np.full((4, 1), grey, np.float32)}

    data = episodes.dataset(tmp_path, [own(50), own(200)])
    for key in ("image", "state"):  # the fourth row now belongs to the next episode
        view_of(data).source.column(key).starts = np.array([0, 3, 8])
    viewer = client(data)
    header, jpegs = frames(viewer, data, "image", 0, 2, 2)
    assert (pixels(jpegs[0]).mean(), jpegs[1], bool(header["problems"][1])) == (50, b"", True)
    _, (part,) = parts_of(viewer.get(f"/api/episode/0/curves?field={number_of(data, 'state')}"))
    np.testing.assert_array_equal(np.frombuffer(part, "<f4"), [50, 50, 50, np.nan])


def test_depth_keeps_one_scale_through_an_episode(tmp_path):
    depth = np.repeat(np.float32([1, 1.5, 2]), 16 * 16).reshape(3, 16, 16)
    data = episodes.dataset(tmp_path, [{"action": np.zeros((3, 1)), "depth": depth}])
    viewer = client(data)
    alone = [frames(viewer, data, "depth", 0, step, 1) for step in range(3)]
    assert {header["legend"] for header, _ in alone} == {"yellow 1, purple 2"}
    colours = [pixels(jpegs[0])[8, 8] for _, jpegs in alone]
    np.testing.assert_allclose(colours, [(253, 231, 80), (35, 150, 140), (75, 30, 110)], atol=3)


def test_a_missing_video_is_an_error_in_place_of_its_frames(tmp_path):
    built = lerobot.Built(tmp_path / "data")
    built.video(1).unlink()
    with pytest.warns(dr.DataWarning):
        data = dr.open(built.root)
    viewer = client(data)
    header, jpegs = frames(viewer, data, lerobot.CAMERA, 2, 0, 2)
    assert jpegs == [b"", b""]
    assert all(built.video(1).name in problem for problem in header["problems"])
    assert frames(viewer, data, lerobot.CAMERA, 1, 0, 2)[0]["problems"] == [None, None]


@pytest.mark.parametrize("dtype", ["float32", ">f4", "float64", "int32", "uint8", "bool"])
def test_curves_keep_their_values(tmp_path, dtype):
    values = (np.arange(12).reshape(4, 3) + (2**24 + 1) * (dtype in ("float64", "int32"))).astype(dtype)
    data = episodes.dataset(tmp_path, [{"action": values}])
    header, (part,) = parts_of(client(data).get(f"/api/episode/0/curves?field={number_of(data, 'action')}"))
    assert np.frombuffer(part, f"<f{header['bytes']}").reshape(3, 4).T.tolist() == values.tolist()


@pytest.mark.parametrize(
    ("names", "described", "partners"),
    [
        ({"action": ["b", "c"], "state": ["a", "b"]}, {}, [["state", 1], None]),
        ({}, {}, [["state", 0], ["state", 1]]),
        ({}, {"dimensions": {"action": "delta joint, position gripper"}}, [None, ["state", 1]]),
        ({}, {"units": {"action": "deg", "state": "rad"}}, [None, None]),
    ],
)
def test_an_action_is_drawn_with_the_state_only_where_they_mean_the_same(tmp_path, names, described, partners):
    data = episodes.dataset(tmp_path, [dict.fromkeys(("action", "state"), np.eye(2))], names).describe(**described)
    action, state = client(data).get("/api/episode?id=demo_0").json["curves"]
    assert (action["partners"], state["shown"]) == (partners, None in partners)


def test_a_sample_without_a_lost_field_has_the_values_of_the_whole(tmp_path):
    built = lerobot.Built(tmp_path / "data")
    windows = {"image": dr.Window(lerobot.CAMERA), "action": dr.Window("action", range(2))}
    transforms = [dr.Rename("image", "top"), dr.ToFloat("top"), dr.Normalize("action", "min_max")]
    recipe, route = dr.Samples(dr.open(built.root), windows, transforms).recipe, "/api/episode/2/sample?step=1"
    whole = parts_of(client(dr.open(built.root), recipe).get(route))[0]
    built.video(1).unlink()
    with pytest.warns(dr.DataWarning):
        part = parts_of(client(dr.open(built.root), recipe).get(route))[0]
    assert part["entries"] == [entry for entry in whole["entries"] if entry["key"] == "action"]
    assert (part["chunks"], built.video(1).name in part["problem"]) == (whole["chunks"], True)


def test_a_file_that_comes_back_with_more_episodes_ends_the_pages_that_count_the_old_ones(tmp_path):
    built = lerobot.Built(tmp_path / "data", camera=False, version="v2.1")
    away = built.table(0).rename(tmp_path / "away")
    with pytest.warns(dr.DataWarning):
        data = view_of(dr.open(built.root))
    marks, guard = MarksFile(data, tmp_path / "marks.json"), Guard.for_listening("127.0.0.1", "127.0.0.1")
    state = ViewerState(data, str(built.root), {}, marks, open_again=lambda: view_of(dr.open(built.root)))
    viewer = partial(Client(RenewingApplication(state, guard)).get, query_string={"token": guard.token})
    before = viewer("/api/dataset")
    away.rename(built.table(0))
    assert (before.json["ids"], viewer("/api/dataset").json["ids"]) == (["1", "2"], ["0", "1", "2"])
    old_page = {"Demoreel-Server": before.headers["Demoreel-Server"]}
    assert viewer("/api/episode/0/bands", headers=old_page).status_code == 409


def test_bands_start_where_values_change(tmp_path):
    own = {"action": np.arange(9.0)[:, None], "gripper": np.arange(9) // 3 % 2, "never": np.zeros(9, bool)}
    found = client(episodes.dataset(tmp_path, [own])).get("/api/episode/0/bands").json
    assert found == [{"label": "gripper", "starts": [0, 3, 6], "texts": ["0", "1", "0"], "stop": 9}]


def test_bands_add_the_flags_that_robommes_timeline_leaves_out(tmp_path):
    own = {"action": np.zeros((8, 1)), "info/is_video_demo": np.arange(8) < 2, "is_gripper_close": np.arange(8) > 4}
    found = client(episodes.dataset(tmp_path, [own])).get("/api/episode/0/bands").json
    assert {lane["label"]: lane["starts"] for lane in found} == {
        "info/is_video_demo": [0, 2],
        "is_gripper_close": [0, 5],
    }


def test_the_clock_is_the_recorded_one_unless_a_rate_is_given(tmp_path):
    built = lerobot.Built(tmp_path / "data", camera=False)
    built.set_column(1, "timestamp", np.float32([1, 1.25, 1.5, 2, 4]))
    data = dr.open(built.root)
    route = f"/api/episode?id={data[2].id}"
    assert client(data).get(route).json["times"] == [0, 0.25, 0.5, 1, 3]
    given = client(dr.open(built.root, fps=5), fps=5).get(route).json
    assert (given["times"], given["fps"]) == (None, 5)


@pytest.mark.parametrize(
    ("window", "steps", "values", "padded"),
    [
        ({"offsets": range(4)}, [4, 5, 6, 7], [114, 115, 115, 115], 2),
        ({"offsets": range(3), "stride": 2, "fill": "zero"}, [4, 6, 8], [114, 0, 0], 2),
        ({"offsets": [-2, 0], "latency": 0.5}, [2.5, 4.5], [112.5, 114.5], 0),
        ({"offsets": [0, 1], "shift": [-3, -1]}, [3, 4], [113, 114], 0),
        ({"seconds": [-0.2, 0.1, 0.5]}, [2, 5, 9], [112, 115, 115], 1),
        ({"offsets": [-3, 0, 1], "rate": 5}, [-2, 4, 6], [110, 114, 115], 2),
        ({"offsets": [2, 3, 4]}, [6, 7, 8], [115, 115, 115], 3),
        ({"offsets": [-6, -5], "fill": "zero"}, [-2, -1], [0, 0], 2),
        ({"offsets": [0, 1], "shift": 3}, [7, 8], [115, 115], 2),
        ({"offsets": [-1, 0], "shift": -9}, [-1, 0], [110, 110], 1),
        ({"offsets": [0, 1], "origin": "goal"}, [5, 6], [115, 115], 1),
        ({"offsets": [1, 2], "latency": 1.5}, [6.5, 7.5], [115, 115], 2),
    ],
)
def test_a_chunk_lies_on_its_steps_in_the_curves_units(tmp_path, window, steps, values, padded):
    data = episodes.counting(tmp_path, [3, 6], fps=10)
    samples = dr.Samples(data, {"a": dr.Window("action", **window)}, [dr.Normalize("a", "min_max")])
    header, _ = parts_of(client(data, samples.recipe).get("/api/episode/1/sample?step=4"))
    (chunk,), (entry,) = header["chunks"], header["entries"]
    assert (chunk["steps"], chunk["values"], sum(chunk["isPad"])) == (steps, [values], padded)
    assert entry["isPad"] == samples[7]["a_is_pad"].reshape(-1).tolist()
    assert entry["values"].endswith(f"{samples[7]['a'].max():.4g}")


def test_a_chunk_in_seconds_follows_uneven_times_and_goes_on_past_the_end(tmp_path):
    built = lerobot.Built(tmp_path / "data", camera=False)
    built.set_column(1, "timestamp", np.float32([0, 0.1, 0.2, 0.6, 0.7]))
    data = dr.open(built.root)
    recipe = dr.Samples(data, {"a": dr.Window("action", seconds=[-0.3, 0.5, 1])}).recipe
    (chunk,) = parts_of(client(data, recipe).get("/api/episode/2/sample?step=1"))[0]["chunks"]
    assert (chunk["steps"], chunk["isPad"]) == ([-2, 3, 11], [True, False, True])


def test_a_samples_frames_are_its_history_with_padding_named(tmp_path):
    data = dr.open(lerobot.Built(tmp_path / "data").root)
    recipe = dr.Samples(data, {"image": dr.Window(lerobot.CAMERA, [-2, -1, 0], size=(8, 8))}).recipe
    header, jpegs = parts_of(client(data, recipe).get("/api/episode/1/sample?step=1"))
    assert [frame["isPad"] for frame in header["entries"][0]["frames"]] == [True, False, False]
    assert pixels(jpegs[0]).shape == (8, 8, 3)
    np.testing.assert_allclose([pixels(jpeg).mean() for jpeg in jpegs], lerobot.grey([3, 3, 4]), atol=2.5)


def test_histograms_count_the_finite_values(tmp_path):
    spread = np.random.default_rng(0).normal(size=500)
    action = np.stack([spread, np.full(500, 2.0), np.full(500, np.nan)], axis=1)
    action[7, 0] = np.inf
    data = episodes.dataset(tmp_path, [{"action": action[:200]}, {"action": action[200:]}], {"action": list("xyz")})
    ((varied, constant, empty),) = [found.dimensions for found in action_histograms(view_of(data))]
    finite = np.delete(spread, 7)
    assert (varied.label, varied.low, varied.high) == ("x", finite.min(), finite.max())
    assert varied.counts == np.histogram(finite, 40)[0].tolist()
    assert (constant.low, constant.high, sum(constant.counts), empty.low) == (2, 2, 500, None)


def test_marks_add_up_and_select_takes_them(tmp_path):
    data, file = episodes.counting(tmp_path, [3, 6, 4]), tmp_path / "marks.json"
    viewer = client(data)

    def mark(position, change, **others):
        seen = viewer.get(f"/api/episode/{position}/mark").json
        given = {"file": str(file), "id": data[position].id, "seen": seen, "change": change, **others}
        return viewer.put(f"/api/episode/{position}/mark", json=given)

    mark(0, {"verdict": "drop"})
    mark(1, {"start": 2})
    unlabelled = {"task": None, "success": None, "subtasks": []}
    assert mark(1, {"stop": 5}).json["mark"] == {"verdict": None, "start": 2, "stop": 5, **unlabelled}
    before = file.read_text()
    refused = [{"start": 5}, {"stop": 7}, {"verdict": "maybe"}, {"start": "1"}, {"length": 1}]
    assert {mark(1, change).status_code for change in refused} == {422}
    assert mark(2, {"verdict": "drop"}, file="the marks of an earlier viewer").status_code == 409
    assert "must come before its stop" in mark(1, {"start": 5}).text
    stale = mark(0, {"verdict": "keep"}, seen=viewer.get("/api/episode/2/mark").json).json
    assert (stale["isChanged"], stale["mark"]["verdict"]) == (False, "drop")
    assert file.read_text() == before
    assert [episode["obs"][:, 0].tolist() for episode in data.select(file)] == [[102, 103, 104], [200, 201, 202, 203]]


@pytest.mark.parametrize(
    "route",
    [
        "episode?id=demo_9",
        "episode",
        "episode/9/bands",
        "episode/0/curves?field=99",
        "episode/0/frames?field=0&step=0&count=1",
        "episode/0/frames?field=0&step=0&count=1000",
        "episode/0/sample?step=-1",
        "episode/0/sample?step=x",
    ],
)
def test_a_wrong_request_is_explained(tmp_path, route):
    response = client(episodes.counting(tmp_path, [3])).get(f"/api/{route}")
    assert (response.status_code in (400, 422), response.mimetype) == (True, "text/plain")


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "waitress", None)
    monkeypatch.delitem(sys.modules, "demoreel.viewer.server", raising=False)
    outcome = run("view", tmp_path)
    assert (outcome.status, outcome.err) == (2, "error: The viewer needs waitress: pip install 'demoreel[view]'\n")


def test_the_command_refuses_before_it_listens(tmp_path):
    root = lerobot.Built(tmp_path / "data", camera=False).root
    (other := tmp_path / "notes.json").write_text(json.dumps({"mine": 1}))
    dr.Samples(episodes.counting(tmp_path, [3]), {"obs": dr.Window("obs")}).recipe.save(tmp_path / "recipe.json")
    for flag, path, cause in [
        ("--marks", root / "marks.json", "never written to"),
        ("--marks", "s3://bucket/marks.json", "not at s3://bucket/marks.json"),
        ("--marks", other, "not a marks file"),
        ("--recipe", tmp_path / "recipe.json", "has no field 'obs'"),
    ]:
        outcome = run("view", root, flag, path)
        assert (outcome.status, cause in outcome.err) == (2, True), outcome.err
