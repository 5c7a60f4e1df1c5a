"""No habit of a home-made recorder moves a row against its frame, or puts a clock or a counter into the action."""

import re
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from PIL import Image

import demoreel as dr
from builders.folders import dump

STEPS, START = 8, 1.7e9
HEADER = "action_0,action_1"
ALL = list(range(STEPS))


def cells(e, t):
    return f"{100 * e + t}.0,0.25"


def picture(path, e, t):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (16, 16), (100 * e + t, 0, 0)).save(path)


def record(root, row, header=None, name=lambda e, t: t, frames=lambda e: ALL, file="actions.csv"):
    """Write three episodes, whose frames and actions both show 100 x episode + step."""
    for e in range(3):
        for t in frames(e):
            picture(root / f"episode_{e}/cam/{name(e, t)}.png", e, t)
        lines = [header, *(row(e, t) for t in ALL)]
        (root / f"episode_{e}" / file).write_text("".join(f"{line}\n" for line in lines if line is not None))
    return root


def shown(data, key=None):
    """Return the steps that the second episode's frames and actions show."""
    values = data[1][key or data.roles.action[0]][:]
    return (data[1]["cam"][:][:, 0, 0, 0] - 100).tolist(), (values.reshape(len(values), -1)[:, 0] - 100).tolist()


def by_time(e, t):
    return f"{START + t / 10:.3f}"


@pytest.mark.parametrize("first", [lambda t: t, lambda t: t + 1, lambda t: START + t / 10, lambda t: 17 * 10**17 + t])
def test_a_counter_or_a_clock_without_a_header_is_not_part_of_the_action(tmp_path, first):
    data = dr.open(record(tmp_path, lambda e, t: f"{first(t)},{cells(e, t)}"))
    assert data.fields["actions"].shape == (2,)
    assert shown(data) == (ALL, ALL)


def test_the_index_of_unnamed_columns_tells_which_row_is_missing(tmp_path):
    data = dr.open(record(tmp_path, lambda e, t: None if (e, t) == (1, 3) else f"{t},{cells(e, t)}", ",0,1"))
    assert shown(data) == ([0, 1, 2, 4, 5, 6, 7],) * 2


@pytest.mark.parametrize(("header", "row"), [("0", "{1}.0"), (",0", "{0},{1}.0")])
def test_the_header_of_one_unnamed_column_is_no_row(tmp_path, header, row):
    assert shown(dr.open(record(tmp_path, lambda e, t: row.format(t, 100 * e + t), header))) == (ALL, ALL)


@pytest.mark.parametrize("empty", [0, 3])
def test_a_row_of_empty_cells_keeps_its_step(tmp_path, empty):
    data = dr.open(record(tmp_path, lambda e, t: "," if (e, t) == (1, empty) else cells(e, t), HEADER))
    np.testing.assert_equal(shown(data), (ALL, [np.nan if t == empty else t for t in ALL]))


@pytest.mark.parametrize(
    ("cell", "shape"),
    [
        ("[np.float64({}.0), np.float32(1e-05)]", (2,)),
        ("[{}.  0.5\n  2. ]", (3,)),
        ("[[{}. 0.]\n [1. 2.]]", (2, 2)),
        ("array([{}., 1.], dtype=float32)", (2,)),
        ("tensor([{}., 1.], device='cuda:0')", (2,)),
    ],
)
def test_arrays_are_read_as_python_prints_them(tmp_path, cell, shape):
    data = dr.open(record(tmp_path, lambda e, t: f'{t},"{cell.format(100 * e + t)}"', "step,action"))
    assert data.fields["action"].shape == shape
    assert shown(data, "action") == (ALL, ALL)


@pytest.mark.parametrize("hours", [2, -7.5])
def test_a_time_zone_is_counted(tmp_path, hours):
    def row(e, t):
        return f"{datetime.fromtimestamp(START + t / 10, timezone(timedelta(hours=hours))).isoformat()},{cells(e, t)}"

    data = dr.open(record(tmp_path, row, f"time,{HEADER}", by_time, lambda e: ALL[::2]))
    assert shown(data) == (ALL[::2], ALL[::2])


def test_times_from_the_start_go_with_as_many_unix_times(tmp_path):
    data = dr.open(record(tmp_path, lambda e, t: f"{t / 10},{cells(e, t)}", f"time,{HEADER}", by_time))
    assert shown(data) == (ALL, ALL)


def test_a_bare_list_of_times_is_its_cameras(tmp_path):
    row = lambda e, t: f"{by_time(e, t)},{cells(e, t)}"  # noqa: E731
    record(tmp_path, row, f"time,{HEADER}", lambda e, t: t // 2, lambda e: ALL[::2])
    for e in range(3):
        np.savetxt(tmp_path / f"episode_{e}/cam_timestamps.txt", START + np.array(ALL[::2]) / 10)
    assert shown(dr.open(tmp_path)) == (ALL[::2], ALL[::2])


def test_a_row_lost_in_the_middle_does_not_pass_for_an_extra_frame(tmp_path):
    record(tmp_path, lambda e, t: None if (e, t) == (1, 3) else f"{t / 10},{cells(e, t)}", f"time,{HEADER}")
    with pytest.warns(dr.DataWarning, match="episode_1.*times have a gap"):
        data = dr.open(tmp_path)
    with pytest.raises(dr.DataError, match="could shift"):
        data[1]["cam"][3]


def test_a_lost_frame_does_not_pass_where_other_episodes_have_an_extra_one(tmp_path):
    record(tmp_path, cells, HEADER, lambda e, t: 50 * (e + 1) + t, lambda e: range(e == 1, STEPS + 1))
    with pytest.warns(dr.DataWarning, match="episode_1.*a row less than in other episodes"):
        data = dr.open(tmp_path)
    with pytest.raises(dr.DataError):
        data[1]["cam"][0]


def test_a_table_cut_inside_its_last_number_loses_that_step(tmp_path):
    path = record(tmp_path, cells, HEADER) / "episode_1/actions.csv"
    path.write_text(path.read_text()[:-2])
    with pytest.warns(dr.DataWarning, match="episode_1/actions.csv seems cut off"):
        data = dr.open(tmp_path)
    assert data[1]["action"][STEPS - 2].tolist() == [106, 0.25]
    with pytest.raises(dr.DataError, match="cut off"):
        data[1]["action"][STEPS - 1]


def test_check_names_a_camera_that_dropped_a_timed_frame(tmp_path):
    record(tmp_path, lambda e, t: f"{by_time(e, t)},{cells(e, t)}", f"time,{HEADER}", by_time)
    for e, t in np.ndindex(3, STEPS):
        if (e, t) != (1, 3):
            picture(tmp_path / f"episode_{e}/wrist/{by_time(e, t)}.png", e, t)
    assert "'wrist' lacks a frame at the time of 1 step" in str(dr.check(tmp_path).findings)


def test_json_with_a_dict_for_each_column_is_a_table(tmp_path):
    for e in range(3):
        dump(tmp_path / f"episode_{e}/log.json", {"action_0": {t: 100.0 * e + t for t in ALL}})
        for t in ALL:
            picture(tmp_path / f"episode_{e}/cam/{t}.png", e, t)
    assert shown(dr.open(tmp_path), "action_0") == (ALL, ALL)


def test_a_list_of_tuples_is_a_list_of_steps(tmp_path):
    for e in range(3):
        steps = [({"state": np.zeros(2)}, np.full(2, 100.0 * e + t), False) for t in ALL]
        dump(tmp_path / f"episode_{e}.pkl", steps)
    data = dr.open(tmp_path)
    assert [episode["1"][:, 0].tolist() for episode in data] == [[100 * e + t for t in ALL] for e in range(3)]


def test_frames_are_not_taken_in_order_against_the_numbers_that_a_table_gives(tmp_path):
    record(tmp_path, lambda e, t: f"{50 + t},{cells(e, t)}", f"frame,{HEADER}", lambda e, t: 50 + t + (e == 1))
    with pytest.warns(dr.DataWarning, match="episode_1.*its order and its numbers disagree"):
        data = dr.open(tmp_path)
    assert data[2]["cam"][3][0, 0, 0] == 203
    with pytest.raises(dr.DataError):
        data[1]["cam"][3]


def test_a_text_file_for_each_step_is_one_stream(tmp_path):
    for e, t in np.ndindex(3, STEPS):
        picture(tmp_path / f"episode_{e}/cam/{t}.png", e, t)
        for name, shape in (("action", 3), ("pose", (4, 4))):
            (folder := tmp_path / f"episode_{e}/{name}").mkdir(exist_ok=True)
            np.savetxt(folder / f"{t}.txt", np.full(shape, 100 * e + t))
    data = dr.open(tmp_path)
    assert (data.fields["action"].shape, data.fields["pose"].shape) == ((3,), (4, 4))
    assert shown(data) == shown(data, "pose") == (ALL, ALL)


def test_the_numbers_that_pandas_gives_columns_are_no_row_of_whole_numbers(tmp_path):
    assert shown(dr.open(record(tmp_path, lambda e, t: f"{100 * e + t},7,7", "0,1,2"))) == (ALL, ALL)


@pytest.mark.parametrize(("header", "rest"), [("0", ""), ("0,1", ",7")])
@pytest.mark.parametrize("frames", [STEPS, STEPS + 1])
def test_a_first_row_that_may_be_a_header_is_refused(tmp_path, header, rest, frames):
    with pytest.raises(dr.DataError, match=r"actions\.csv.*header or a row.*names"):
        dr.open(record(tmp_path, lambda e, t: f"{100 * e + t}{rest}", header, frames=lambda e: range(frames)))
    streams = [
        {"files": "{episode}/actions.csv", "key": "actions", "numbered_header": True},
        {"files": "{episode}/cam/{step}.png", "key": "cam"},
    ]
    dump(tmp_path / "demoreel-layout.json", {"stream": streams})
    assert shown(dr.open(tmp_path)) == (list(range(frames)), ALL)


def test_a_flag_that_starts_with_0_is_counted_against_the_actions(tmp_path):
    record(tmp_path, cells, HEADER)
    for e in range(3):
        (tmp_path / f"episode_{e}/grip.csv").write_text("0\n" + "1\n" * (STEPS - 1))
        (tmp_path / f"episode_{e}/contact.csv").write_text("0\n" + "1\n" * STEPS)
    with pytest.warns(dr.DataWarning, match="'contact' is left out.*header or a row"):
        data = dr.open(tmp_path)
    assert ("contact" in data.fields, data[1]["grip"][:].tolist()) == (False, [0] + [1] * (STEPS - 1))


def test_a_bare_0_and_1_above_floats_is_a_row_if_other_episodes_start_otherwise(tmp_path):
    data = dr.open(record(tmp_path, lambda e, t: f"{100 * e + t}.5,0.5" if e or t else "0,1"))
    assert data[0]["actions"][:2].tolist() == [[0, 1], [1.5, 0.5]]


@pytest.mark.parametrize("episode", ["", "episode_1"], ids=["among others", "alone"])
def test_a_row_lost_with_no_times_does_not_pass_for_an_extra_frame(tmp_path, episode):
    record(tmp_path, lambda e, t: None if (e, t) == (1, 3) else cells(e, t), HEADER)
    with pytest.warns(dr.DataWarning, match="(?s)episode_1.*a row more.*extra_rows"):
        data = dr.open(tmp_path / episode)
    with pytest.raises((dr.DataError, KeyError)):
        data[0 if episode else 1]["cam"][3]


def test_an_extra_frame_is_the_last_if_the_rows_are_numbered(tmp_path):
    record(tmp_path, lambda e, t: f"{t},{cells(e, t)}", f"step,{HEADER}", frames=lambda e: range(STEPS + (e == 1)))
    assert shown(dr.open(tmp_path)) == ([*ALL, STEPS], ALL)


def test_a_row_that_was_written_twice_shifts_no_frame(tmp_path):
    path = record(tmp_path, lambda e, t: f"{t},{cells(e, t)}", f"step,{HEADER}") / "episode_1/actions.csv"
    path.write_text(re.sub("(?m)^2,.*\n", r"\g<0>\g<0>", path.read_text()))
    with pytest.warns(dr.DataWarning, match="has a step twice"), pytest.raises(dr.DataError):
        dr.open(tmp_path)[1]["cam"][4]


@pytest.mark.parametrize("order", [[0, 1, 2, 4, 3, 5, 6, 7], [0, 5, 1, 2, 3, 4, 6, 7], [1, 0, 2, 3, 4, 5, 6, 7]])
def test_frames_are_not_matched_with_a_few_rows_that_are_out_of_order(tmp_path, order):
    times = [0, 0.06, 0.2, 0.27, 0.41, 0.5, 0.56, 0.7]
    record(tmp_path, lambda e, t: f"{times[(own := order[t] if e == 1 else t)]},{cells(e, own)}", f"time,{HEADER}")
    with pytest.warns(dr.DataWarning, match="episode_1/actions.csv goes back in time"):
        data = dr.open(tmp_path)
    assert data[2]["cam"][3][0, 0, 0] == 203
    with pytest.raises(dr.DataError, match="out of order"):
        data[1]["cam"][3]


@pytest.mark.parametrize("cell", ["", "nan", "#N/A"])
def test_a_row_with_no_time_keeps_its_frame(tmp_path, cell):
    data = dr.open(
        record(tmp_path, lambda e, t: f"{cell if t == 3 else by_time(e, t)},{cells(e, t)}", f"time,{HEADER}", by_time)
    )
    assert (data.fps, shown(data)) == (10, (ALL, ALL))


def test_a_column_of_durations_sorts_no_row(tmp_path):
    took = [0.05, 0.021, 0.04, 0.02, 0.07, 0.042, 0.031, 0.03]
    assert shown(dr.open(record(tmp_path, lambda e, t: f"{took[t]},{cells(e, t)}", f"loop_time,{HEADER}"))) == (
        ALL,
        ALL,
    )


def test_times_in_whole_seconds_choose_no_frame(tmp_path):
    data = dr.open(record(tmp_path, lambda e, t: f"{int(START + t / 10)},{cells(e, t)}", f"time,{HEADER}", by_time))
    assert shown(data) == (ALL, ALL)


def test_seconds_from_0_without_a_header_are_not_part_of_the_action(tmp_path):
    data = dr.open(record(tmp_path, lambda e, t: f"{t / 10},{100 * e + t}.0,{t % 2}.5"))
    assert (data.fields["actions"].shape, data.fps, shown(data)) == ((2,), 10, (ALL, ALL))


def test_counters_with_names_are_not_part_of_the_action(tmp_path):
    data = dr.open(record(tmp_path, lambda e, t: f"{t},{t * 100},0.1,{cells(e, t)}", "seq,elapsed_ms,dt,x,y"))
    assert (data.fields["actions"].names, data.fps, shown(data)) == (("x", "y"), 10, (ALL, ALL))


def test_an_array_saved_in_two_formats_is_one_action(tmp_path):
    record(tmp_path, cells)
    for e in range(3):
        np.save(tmp_path / f"episode_{e}/actions.npy", [[100.0 * e + t, 0.25] for t in ALL])
    with pytest.warns(dr.DataWarning, match="actions.csv.*copy or a version"):
        data = dr.open(tmp_path)
    assert (data.roles.action, shown(data)) == (("actions",), (ALL, ALL))


def test_arrays_with_a_column_for_each_step_are_refused(tmp_path):
    for e in range(3):
        dump(tmp_path / f"episode_{e}/actions.npy", np.ones((7, 20 + e)))
    with pytest.raises(dr.DataError, match="a column for each step"):
        dr.open(tmp_path)


def test_states_with_a_row_more_in_each_episode_are_not_cut_where_the_actions_are(tmp_path):
    arrays = {"action": np.ones((12, 2)), "state": np.ones((15, 2)), "score": np.array([0.5, 1.5, 2.5])}
    dump(tmp_path / "all.npz", arrays | {"episode_ends": np.array([4, 8, 12])})
    with pytest.warns(dr.DataWarning, match="'state' is left out.*15 rows"):
        data = dr.open(tmp_path)
    assert ("state" in data.fields, [episode.meta["score"] for episode in data]) == (False, [0.5, 1.5, 2.5])


@pytest.mark.parametrize(("number", "cause"), [(0, "is missing"), (1, "is missing"), (1, "is cut off")])
def test_a_lost_or_cut_chunk_shifts_no_row(tmp_path, number, cause):
    for e, n in np.ndindex(3, 3):
        dump(tmp_path / f"episode_{e}/chunk_{n}.jsonl", [{"action": [100.0 * e + 3 * n + t]} for t in range(3)])
    path = tmp_path / f"episode_1/chunk_{number}.jsonl"
    path.unlink() if cause == "is missing" else path.write_text(path.read_text()[:-5])
    with pytest.warns(dr.DataWarning, match=f"episode_1/chunk_{number}.jsonl {cause}, so later rows would shift"):
        data = dr.open(tmp_path)
    assert [episode["action"][:].ravel().tolist() for episode in data] == [[*range(9)], [*range(200, 209)]]


def test_numbered_tables_of_two_arms_are_no_chunks(tmp_path):
    for e, n in np.ndindex(2, 3):
        dump(tmp_path / f"episode_{e}/ur_{n}.jsonl", [{"step": t, "qpos": [n + 0.5]} for t in ALL])
    assert [(len(episode), episode["ur_2/qpos"][0][0]) for episode in dr.open(tmp_path)] == [(STEPS, 2.5)] * 2


@pytest.mark.parametrize("rest", ["", ",1,2"])
def test_a_row_that_only_looks_like_a_header_is_kept(tmp_path, rest):
    data = dr.open(record(tmp_path, lambda e, t: f"{100 * e + t}{rest}"))
    assert (len(data[0]), shown(data)) == (STEPS, (ALL, ALL))


ORDERS = pytest.mark.parametrize("order", [ALL[::-1], [3, 0, 6, 1, 7, 4, 2, 5]], ids=["reversed", "shuffled"])


@ORDERS
@pytest.mark.parametrize(
    ("header", "first"),
    [
        (f"time,{HEADER}", lambda row, t: t / 10),
        (f"step,{HEADER}", lambda row, t: t),
        (f",time,{HEADER}", lambda row, t: f"{row},{t / 10}"),
        (f",time,{HEADER}", lambda row, t: f"{t},{t / 10}"),
        (None, lambda row, t: START + t / 10),
    ],
)
def test_a_table_is_put_in_the_order_of_its_times_or_steps(tmp_path, order, header, first):
    data = dr.open(record(tmp_path, lambda e, t: f"{first(t, order[t])},{cells(e, order[t])}", header))
    assert shown(data) == (ALL, ALL)


@ORDERS
@pytest.mark.parametrize("header", [f",{HEADER}", None])
def test_frames_are_not_matched_with_rows_whose_index_is_out_of_order(tmp_path, order, header):
    record(tmp_path, lambda e, t: f"{order[t]},{cells(e, order[t])}", header)
    with pytest.warns(dr.DataWarning, match="(?s)'cam' is left out.*out of order"):
        assert "cam" not in dr.open(tmp_path).fields


def test_a_clock_that_was_set_back_moves_no_row(tmp_path):
    data = dr.open(record(tmp_path, lambda e, t: f"{START + t / 10 - 0.33 * (t > 4)},{cells(e, t)}", f"time,{HEADER}"))
    assert shown(data) == (ALL, ALL)


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_dropped_timed_frame_shifts_nothing_where_the_counts_are_equal(tmp_path, is_listed):
    kept = [0, 1, 2, 4, 5, 6, 7, 8]
    name = (lambda e, t: kept.index(t)) if is_listed else by_time
    record(tmp_path, lambda e, t: f"{by_time(e, t)},{cells(e, t)}", f"time,{HEADER}", name, lambda e: kept)
    for e in range(3 * is_listed):
        np.savetxt(tmp_path / f"episode_{e}/cam_timestamps.txt", START + np.array(kept) / 10)
    frames, actions = shown(dr.open(tmp_path))
    assert frames[:7] == actions[:7] == kept[:7]


@pytest.mark.parametrize(
    ("name", "episodes"),
    [
        ("a_old", [0, 1, 2]),
        ("a (1)", [1]),
        ("Copy of a", [1]),
        ("a.bak", [1]),
        ("a_v2", [1]),
        ("a_v2", [0, 1, 2]),
        ("a 2", [0, 1, 2]),
        ("a_bob", [0, 1, 2]),
    ],
)
def test_a_copy_beside_a_table_is_named_and_not_read(tmp_path, name, episodes):
    record(tmp_path, cells, HEADER, file="a.csv")
    for e in episodes:
        (tmp_path / f"episode_{e}/{name}.csv").write_text(f"{HEADER}\n" + "9.0,9.0\n" * STEPS)
    with pytest.warns(dr.DataWarning, match=rf"{re.escape(name)}\.csv.* is not read"):
        data = dr.open(tmp_path)
    assert (list(data.roles.action), shown(data)) == (["action"], (ALL, ALL))


@pytest.mark.parametrize(("lost", "tolerance", "step"), [([3], None, None), ([3], 0.05, 3), (range(4, 11), None, 7)])
def test_a_second_camera_takes_a_neighbour_only_within_the_tolerance(tmp_path, lost, tolerance, step):
    for t in range(16):
        for camera in ["cam", "wrist"][: 2 - (t in lost)]:
            picture(tmp_path / f"episode_0/{camera}/{by_time(0, t)}.png", 0, t)
    stream = {"files": "{episode}/{camera}/{time}.png", "key": "{camera}"}
    strict = {"align_tolerance": tolerance} if tolerance else {}
    dump(tmp_path / "demoreel-layout.json", {"version": 1, "steps_from": "cam", "stream": [stream], **strict})
    wrist = dr.open(tmp_path)[0]["wrist"]
    if step is None:
        assert wrist[3][0, 0, 0] in (2, 4)
    else:
        with pytest.raises(dr.DataError, match=f"no 'wrist' for step {step}"):
            wrist[step]


def headerless(root, first, wavy=False, files=("actions.txt",), episodes=3):
    for e in range(episodes):
        for t in ALL:
            picture(root / f"episode_{e}/cam/{t}.png", e, t)
        for name in files:
            np.savetxt(root / f"episode_{e}" / name, [(first(t), 100 * e + t * t, wavy * (t % 3)) for t in ALL])
    return root


def uptime(t):
    return 5000 + t / 10 + t % 2 / 1000


@pytest.mark.parametrize("first", [lambda t: t / 10, lambda t: t / 10 + 0.3, uptime, float])
@pytest.mark.parametrize("proof", [{"wavy": True}, {"files": ("actions.txt", "states.txt")}])
def test_a_clock_of_floats_without_a_header_is_not_part_of_the_action(tmp_path, first, proof):
    data = dr.open(headerless(tmp_path, first, **proof))
    assert data[1]["actions"][:][:, 0].tolist() == [100 + t * t for t in ALL]


@pytest.mark.parametrize(
    ("first", "more"),
    [(lambda t: t / 10, {}), (lambda t: 33 * t, {"wavy": True}), (lambda t: t / 10, {"wavy": True, "episodes": 1})],
)
def test_a_first_column_that_may_be_a_clock_or_a_motion_is_refused(tmp_path, first, more):
    with pytest.raises(dr.DataError, match=r"actions\.txt has no header, and its first column rises") as raised:
        dr.open(headerless(tmp_path, first, **more))
    (tmp_path / "demoreel-layout.toml").write_text(str(raised.value).partition("\n\n")[2])
    assert dr.open(tmp_path)[0]["actions"][:][:, 0].tolist() == list(map(first, ALL))


def test_a_vector_under_a_header_keeps_a_first_number_that_rises(tmp_path):
    data = dr.open(record(tmp_path, lambda e, t: f'"[{t / 10}, {t % 3}]",1', "action,reward"))
    assert data[1]["action"][:].tolist() == [[t / 10, t % 3] for t in ALL]


@pytest.mark.parametrize("is_numbered", [False, True])
def test_a_frame_more_is_said_to_be_assumed_the_last_unless_the_steps_are_numbered(tmp_path, is_numbered):
    header = f"{'step' if is_numbered else 'reward'},{HEADER}"
    data = dr.open(record(tmp_path, lambda e, t: f"{t},{cells(e, t)}", header, frames=lambda e: range(STEPS + 1)))
    said = [one.message for one in dr.check(data).findings if "one more row in cam than in 'action'" in one.message]
    assert len(said) == (not is_numbered)


@pytest.mark.parametrize("extra", [0, 1])
@pytest.mark.parametrize(("first_step", "first_frame"), [(0, 0), (0, 1), (1, 1), (0, 10**6)])
def test_a_lost_first_row_is_told_by_the_steps_of_other_episodes(tmp_path, first_step, first_frame, extra):
    def row(e, t):
        return None if (e, t) == (1, 0) else f"{t + first_step},{cells(e, t)}"

    record(tmp_path, row, f"step,{HEADER}", lambda e, t: t + first_frame, lambda e: range(STEPS + extra))
    assert shown(dr.open(tmp_path)) == (list(range(1, STEPS + extra)), ALL[1:])


ACCIDENTS = {  # of the second episode: the first column, the rows that it has, and the frames after the last action
    "a time twice": ("time", lambda t: t / 10, [0, 1, 2, 2, *ALL[3:]], 0),
    "a step twice": ("step", lambda t: t, [0, 1, 2, 2, *ALL[3:]], 1),
    "no first time": ("time", lambda t: t / 10, ALL[1:], 0),
    "no last of the steps from 1": ("step", lambda t: t + 1, ALL[:-1], 0),
}


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_an_episode_whose_rows_could_shift_loses_its_frames(tmp_path, accident):
    name, first, rows, extra = ACCIDENTS[accident]
    record(
        tmp_path, lambda e, t: f"{first(t)},{cells(e, t)}", f"{name},{HEADER}", frames=lambda e: range(STEPS + extra)
    )
    lines = [f"{name},{HEADER}", *(f"{first(t)},{cells(1, t)}" for t in rows), ""]
    (tmp_path / "episode_1/actions.csv").write_text("\n".join(lines))
    with pytest.warns(dr.DataWarning, match="episode_1.* cannot be lined up"):
        data = dr.open(tmp_path)
    assert [episode.id for episode in dr.check(data).sound()] == ["episode_0", "episode_2"]


def test_a_frame_that_is_numbered_before_the_first_step_is_said_to_be_left_out(tmp_path):
    record(tmp_path, lambda e, t: f"{t},{cells(e, t)}" if t else None, f"frame,{HEADER}")
    assert shown(data := dr.open(tmp_path)) == (ALL[1:], ALL[1:])
    assert any("first row of cam is left out" in one.message for one in dr.check(data).findings)
