import copy
import json
import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demoreel as dr
from builders import episodes, hdf5, packs
from builders.packs import ArrayColumn
from demoreel.dataset.column import DecodedColumn, Gap, starts_of
from demoreel.dataset.field import TEXT, Field
from demoreel.dataset.view import view_of
from demoreel.errors import Problem

UNREADABLE = "unreadable"


def ids(data):
    return [episode.id for episode in data]


def plain(data):
    """{id: {key: [(value or UNREADABLE, is absent) for each row]}}, read one row at a time."""

    data = view_of(data)

    def row(episode, key, step):
        column = data.source.column(key)
        absent = column.absent(column.starts[[episode.number]] + step)
        try:
            value = repr(episode[key][step : step + 1].tolist())
        except dr.DataError:
            value = UNREADABLE
        return value, absent is not None and bool(absent[0])

    return {one.id: {key: [row(one, key, step) for step in range(len(one[key]))] for key in one} for one in data}


def taken(fields, steps, extra):
    """These steps of a `plain` episode; `extra` is the row that a longer field ends with."""
    length = len(fields["task"])
    return {key: [rows[step] for step in [*steps, *[extra] * (len(rows) - length)]] for key, rows in fields.items()}


def nearest_steps(length, ratio):
    steps, tick = [], 0
    while (step := min(range(length + 1), key=lambda one: abs(one - tick * ratio))) < length:
        steps.append(step)
        tick += 1
    return steps


def random_dataset(folder, lengths, seed):
    rng, rows = np.random.default_rng(seed), sum(lengths)
    holes = np.flatnonzero(rng.random(rows) < 0.2)
    gaps = {number: Gap(int(rng.integers(lengths[number])), Problem("cut off")) for number in range(0, len(lengths), 2)}
    columns = {
        "action": ArrayColumn(rng.normal(size=(rows, 2)), lengths),
        "obs": ArrayColumn(rng.normal(size=rows + len(lengths)), np.add(lengths, 1)),
        "force": ArrayColumn(np.where(np.isin(np.arange(rows), holes), np.nan, 1.0), lengths, absent=holes),
        "camera": ArrayColumn(rng.integers(256, size=(rows, 2, 2, 3), dtype="u1"), lengths, "image", gaps=gaps),
    }
    return packs.dataset(folder, columns, lengths, fps=30.0)


EDITS = st.one_of(
    st.tuples(st.just("trim"), st.tuples(st.integers(0, 2), st.integers(0, 2))),
    st.tuples(st.just("resample"), st.sampled_from([Fraction(3, 2), Fraction(2), Fraction(7, 3), Fraction(3)])),
    st.tuples(st.just("merge"), st.integers(0, 9)),
    st.tuples(st.just("reverse"), st.none()),
)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.lists(EDITS, min_size=1, max_size=3))
def test_any_chain_of_edits_equals_plain_indexing(tmp_path, lengths, edits):
    data = random_dataset(tmp_path, lengths, 0)
    want = plain(data)
    for kind, value in edits:
        sizes = {name: len(fields["task"]) for name, fields in want.items()}
        if kind == "trim":
            first, last = value
            data = data.edit(drop_episodes=[name for name in want if sizes[name] <= first + last], trim=value)
            spans = {name: range(first, size - last) for name, size in sizes.items()}
            want = {name: taken(want[name], span, span.stop) for name, span in spans.items() if span}
        elif kind == "resample":
            data = data.edit(resample=data.fps / value)
            want = {name: taken(want[name], nearest_steps(size, value), size) for name, size in sizes.items()}
        elif kind == "merge":
            other = random_dataset(tmp_path, [4, 9], value)[1:].edit(resample=data.fps)
            data = dr.merge([other, data])
            want = {f"{n}/{name}": one for n, part in enumerate([plain(other), want]) for name, one in part.items()}
        else:
            data, want = data[::-1], dict(reversed(want.items()))
    assert list(plain(data).items()) == list(want.items())
    assert plain(copy.copy(data)) == want
    gaps = view_of(data).source.column("camera").gaps
    for episode in view_of(data):
        readable = sum(value != UNREADABLE for value, _ in want[episode.id]["camera"])
        assert gaps.get(episode.number, Gap(len(episode), Problem(""))).first_step == readable
        assert len(episode) == len(want[episode.id]["task"])
    if len(data):
        samples = dr.Samples(data, {"obs": dr.Window("obs", offsets=[1]), "force": dr.Window("force", offsets=[0])})
        order = np.random.default_rng(0).permutation(len(samples))
        batch = samples.take(order)
        following = np.array([value for one in want.values() for value, _ in one["obs"][1:]])
        is_absent = np.array([absent for one in want.values() for _, absent in one["force"]])
        assert [repr(value) for value in batch["obs"].tolist()] == following[order].tolist()
        assert batch["force_is_pad"][:, 0].tolist() == is_absent[order].tolist()


def test_idle_ends_are_cut_from_every_field_and_a_still_episode_stays(tmp_path):  # F19
    targets = [np.array(own, np.float32)[:, None] for own in ([0, 0, 0, 0, 1, 2, 3, 3, 3], [5, 5, 5])]
    data = episodes.dataset(tmp_path, [{"action": own, "mark": np.arange(len(own))} for own in targets])
    moving, still = data.edit(trim_idle="action")
    assert (moving["action"][:, 0].tolist(), moving["mark"][:].tolist()) == ([0, 1, 2, 3], [3, 4, 5, 6])
    assert len(still) == 3
    assert data.edit(trim_idle="action", idle_tolerance=1)[0]["mark"][:].tolist() == [4, 5]
    samples = dr.Samples(data, {"mark": dr.Window("mark")}, anchors=dr.Anchors(skip_idle="action"))
    assert episodes.everything(samples)["mark"].tolist() == [3, 4, 5, 6]


def timed(folder, times, fps=None):
    columns = {"time": ArrayColumn(np.asarray(times), [len(times)])}
    return packs.dataset(folder, columns, [len(times)], time_key="time", fps=fps)


def test_resampling_follows_the_recorded_times_and_keeps_them(tmp_path):
    times = 1e9 + np.array([0, 0.1, 0.21, 0.29, 0.41, 5, 5.1, 5.2, 5.3])
    slower = timed(tmp_path, times).edit(resample=5)
    assert slower.fps == 5
    np.testing.assert_array_equal(slower[0].timestamps, times[[0, 2, 4, 5, 7]])


def test_rounded_times_resample_evenly(tmp_path):
    times = (np.arange(60_000) / 30).astype(np.float32)
    np.testing.assert_array_equal(timed(tmp_path, times, 30.0).edit(resample=10)[0].timestamps, times[::3])


@pytest.mark.parametrize("times", [[0, 2, 1], [0, np.nan, 2], [1, 1, 1]])
def test_broken_times_are_not_resampled(tmp_path, times):
    broken = timed(tmp_path, np.array(times, float), 30.0)
    with pytest.raises(dr.DataError, match="'time' of episode run_0"):
        broken.edit(resample=10)
    assert len(broken.edit(drop_fields="time", resample=15)[0]) == 2


def test_fields_are_renamed_and_dropped_with_their_roles(tmp_path):
    data = packs.dataset(tmp_path)
    edited = data.edit(drop_fields=["note"], rename={"time": "t", "action": "force", "force": "action"})
    assert list(edited.fields) == ["force", "obs/state", "obs/camera", "obs/depth", "action", "done", "t", "task"]
    assert edited.fields["force"].names == ("x", "y")
    np.testing.assert_array_equal(edited[0].timestamps, data[0].timestamps)
    assert data.edit(drop_fields="time")[0].timestamps is None
    with pytest.raises(KeyError, match="an edit dropped it"):
        edited[0]["note"]


def test_one_camera_is_fixed_and_the_others_are_not(tmp_path):  # F8, F9
    frames = packs.frames(16)
    data = packs.dataset(tmp_path, {key: ArrayColumn(frames, kind="image") for key in ("top", "wrist", "side")})
    fixed = data.edit(channel_order={"top": "bgr", "side": "rgb"}, flip={"top": "vertical", "wrist": "both"})[0]
    np.testing.assert_array_equal(fixed["top"], frames[:5, ::-1, :, ::-1])
    np.testing.assert_array_equal(fixed["wrist"], frames[:5, ::-1, ::-1])
    np.testing.assert_array_equal(fixed["side"], frames[:5])


def test_task_text_is_rewritten_wherever_it_is_repeated(tmp_path):
    texts = np.array(["pick", "pick", "", "drop"], TEXT)
    columns = {key: ArrayColumn(texts, [4], "text") for key in ("task", "instruction")}
    data = packs.dataset(tmp_path, columns, [4], meta=lambda episode: {"tasks": ["pick", "drop"], "note": ""})
    episode = data.edit(tasks={"pick": "drop", "drop": "place", "": "wait"})[0]
    assert episode["task"][:].tolist() == ["drop", "drop", "wait", "place"]
    assert episode["instruction"][:].tolist() == ["drop", "drop", "", "place"]
    assert episode.meta == {"tasks": ["drop", "place"], "note": ""}


@pytest.mark.parametrize("target", [None, "pack", "rlds", "hdf5"])  # LeRobot holds no such metadata
def test_task_text_is_rewritten_inside_json(tmp_path, target):
    stored = {
        "ep_meta": json.dumps({"lang": "pick the café", "layout": 3}),
        "problem_info": json.dumps({"language_instruction": '"pick the café"'}),
        "env_args": '{"name":  "pick the café up", "limit": NaN}',
        "broken": '{"lang": ',
    }
    path = hdf5.write(tmp_path / "in.hdf5", {"data/demo_0/actions": np.zeros((3, 2))}, {"data/demo_0": stored})
    data = dr.open(path, fps=10).edit(tasks={"pick the café": "lift"})
    if target is not None:
        out = tmp_path / ("out.hdf5" if target == "hdf5" else "out")
        data = dr.open(dr.pack(data, out) if target == "pack" else dr.convert(data, out, target))
    meta = data[0].meta
    assert json.loads(meta["ep_meta"]) == {"lang": "lift", "layout": 3}
    assert json.loads(meta["problem_info"]) == {"language_instruction": '"lift"'}
    assert (meta["env_args"], meta["broken"]) == (stored["env_args"], stored["broken"])


@pytest.mark.parametrize("dtype", [TEXT, "U4"])
def test_task_text_is_rewritten_in_arrays_of_metadata(tmp_path, dtype):
    columns = {"task": ArrayColumn(np.array(["pick"], TEXT), [1], "text")}
    data = packs.dataset(tmp_path, columns, [1], meta=lambda episode: {"goals": np.array(["pick", "drop"], dtype)})
    assert data.edit(tasks={"pick": "pick it up"})[0].meta["goals"].tolist() == ["pick it up", "drop"]


def test_metadata_and_splits_stay_true(tmp_path):
    stored = {"length": 5, "num_samples": np.int32(5), "seed": 5, "stats/action/max": [3], "success": True}
    edited = packs.dataset(tmp_path, meta=lambda episode: dict(stored)).select([2, 0]).edit(trim=(1, 1))
    packs.assert_identical(edited[1].meta, {"length": 3, "num_samples": np.int32(3), "seed": 5, "success": True})
    out = dr.pack(edited, tmp_path / "out", progress=False)
    assert ids(packs.open_partial(out, split="valid")) == ["run_2"]
    packs.assert_same_dataset(packs.open_partial(out), edited)


def test_episodes_are_chosen_by_id_position_or_function(tmp_path):
    data = packs.dataset(tmp_path)
    assert ids(data.select(["run_3", "run_0"])) == ids(data.select(np.array(["run_3", "run_0"]))) == ["run_3", "run_0"]
    for which in (["run_1", "run_3"], [1, -1], {"run_1", "run_3"}, lambda episode: len(episode) < 4):
        assert ids(data.edit(drop_episodes=which)) == ["run_0", "run_2"]


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        ({"drop_episodes": [14]}, IndexError, "no episode 14"),  # F24
        ({"drop_episodes": ["run_14"]}, dr.DataError, "no episode 'run_14'"),
        ({"drop_episodes": "run_1"}, TypeError, "in a list"),
        ({"drop_episodes": ["run_1", 2]}, TypeError, "not both"),
        ({"trim": (1, 0)}, ValueError, "nothing of 1 episode.*run_1"),
        ({"trim": (0, -1)}, ValueError, "how many steps"),
        ({"trim": 3}, ValueError, "how many steps"),
        ({"trim_idle": "note"}, ValueError, "field of numbers"),
        ({"trim_idle": True}, TypeError, "names a field"),
        ({"trim_idle": "action", "idle_tolerance": float("nan")}, ValueError, "0 or more"),
        ({"resample": 60}, ValueError, "never recorded"),
        ({"resample": 0}, ValueError, "positive"),
        ({"drop_fields": ["acton"]}, dr.DataError, "Did you mean 'action'"),
        ({"drop_fields": ["task"]}, ValueError, "it stays"),
        ({"rename": {"force": "action"}}, ValueError, "would be named 'action'"),
        ({"rename": {"force": ""}}, ValueError, "empty"),
        ({"tasks": {"lif": "raise"}}, dr.DataError, "Did you mean 'lift'"),
        ({"tasks": lambda text: None}, TypeError, "strings to strings"),
        ({"flip": "vertical"}, TypeError, "takes a dict"),
        ({"flip": {"action": "both"}}, ValueError, "Only frames"),
        ({"flip": {"obs/camera": "up"}}, ValueError, "'vertical'"),
        ({"channel_order": {"obs/depth": "bgr"}}, ValueError, "Only colour"),
        ({"channel_order": {"obs/camera": "gbr"}}, ValueError, "'rgb' or 'bgr'"),
    ],
)
def test_mistakes_are_refused_at_once(tmp_path, edit, error, message):
    with pytest.raises(error, match=message):
        packs.dataset(tmp_path).edit(**edit)


def test_a_rate_is_not_guessed(tmp_path):
    with pytest.raises(ValueError, match="neither timestamps nor a rate"):
        episodes.counting(tmp_path, [4]).edit(resample=10)


def test_a_view_pickles_without_its_values_or_functions(tmp_path):
    data = episodes.arm(tmp_path, [400] * 20, camera=None, fps=30, task="pick")
    view = dr.merge([data[3:].edit(trim_idle="state", resample=10), data[:2].edit(resample=10)])
    view = view.edit(trim=(2, 1), tasks=lambda text: text.upper())[::2]
    pickled = pickle.dumps(view)
    assert len(pickled) < 2500
    assert dr.diff(view, pickle.loads(pickled)).same
    assert pickle.loads(pickled)[0].task == "PICK"


def test_cached_statistics_and_packs_notice_an_edit_that_keeps_the_lengths(tmp_path):
    data = episodes.counting(tmp_path / "in", [5])
    for trim, least in [((1, 0), 1), ((0, 1), 0), ((1, 0), 1)]:
        view = data.edit(trim=trim)
        assert dr.stats(view)["obs"].min == [least]
        assert dr.open(dr.pack(view, tmp_path / "out", progress=False))[0]["obs"][0] == [least]


class Encoded(DecodedColumn):
    """Frame `n` is `n` + 1 pixels high, and is stored as the byte `n`."""

    is_encoded = True

    def __init__(self, lengths):
        super().__init__(Field((1, 2, 3), np.dtype("u1"), "image"), starts_of(lengths))

    def each(self, rows):
        assert (np.diff(rows) > 0).all()
        return (np.full((row + 1, 2, 3), row, "u1") for row in rows.tolist())

    def encoded(self, rows):
        return (bytes([row]) for row in rows.tolist())


def test_unchanged_frames_can_still_be_copied_or_resized(tmp_path):
    camera = Encoded([4, 3])
    data = packs.dataset(tmp_path, {"camera": camera}, [4, 3])
    view = dr.merge([data[:1].edit(trim=(1, 1)), data[1:]]).edit(rename={"camera": "top"})
    column = view_of(view).source.column("top")
    rows = np.concatenate([column.starts[one.number] + np.arange(len(one)) for one in view_of(view)])
    assert b"".join(column.encoded(rows)) == bytes([1, 2, 4, 5, 6])
    assert [column.origin(one.number) for one in view_of(view)] == [None, (camera, 1)]
    frames = episodes.everything(dr.Samples(view, {"top": dr.Window("top", size=(1, 2))}))["top"]
    assert frames[:, 0, 0, 0].tolist() == [1, 2, 4, 5, 6]
    turned = data.edit(flip={"camera": "both"}).edit(trim=(0, 0))
    for changed in (turned, dr.merge([data, turned])):
        assert not view_of(changed).source.column("camera").is_encoded
        assert view_of(changed).source.column("camera").origin(view_of(changed)[-1].number)[0] is not camera


def test_a_gap_that_only_loading_reveals_is_passed_on(tmp_path):
    class Late(ArrayColumn):
        def prepare(self):
            self.gaps = {1: Gap(2, Problem("torn"))}

    data = packs.dataset(tmp_path, {"x": Late(np.arange(8), [4, 4])}, [4, 4])
    column = view_of(dr.merge([data.edit(trim=(1, 0))] * 2)).source.column("x")
    column.prepare()
    assert column.gaps == {1: Gap(1, Problem("torn")), 3: Gap(1, Problem("torn"))}
