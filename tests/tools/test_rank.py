"""`rank` finds each kind of bad demonstration, names it, and leaves good ones alone."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import demoreel as dr
from builders import hdf5, rlds
from builders.command_line import run
from builders.demonstrations import dataset, demonstration, demonstrations, film, follow
from builders.every_format import BUILDERS, files_in
from demoreel.dataset.marks import Marks
from demoreel.dataset.view import view_of
from demoreel.tools.rank.ranking import rank
from demoreel.tools.survey.duplicates import nearest

pytestmark = [
    pytest.mark.filterwarnings("ignore::demoreel.DataWarning"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
BAD = "episode_7"
COMPARED = {"other-units", "empty-action", "unfollowed-action", "turned-camera", "swapped-camera", "recoloured-camera"}


def suspects(data):
    return {one.id: {reason.code for reason in one.reasons} for one in dr.rank(data).episodes if one.reasons}


def warned(data):
    return {(one.episode, one.code) for one in dr.check(data).findings if one.code in COMPARED}


def with_fault(change, cameras=False):
    episodes = demonstrations(cameras=cameras)
    episodes[7] |= change(episodes[7])
    return dataset([{key: values.astype(episodes[0][key].dtype) for key, values in one.items()} for one in episodes])


def commanded(change):
    """Change the action, and let the robot follow it."""
    return lambda one: {"action": (action := change(one["action"])), "state": follow(action)}


def during(values, start, stop, new):
    values = values.copy()
    values[start:stop] = new
    return values


def noise(shape):
    return np.random.default_rng(0).normal(size=shape)


def blurred(frames):
    return np.mean([np.roll(frames, (y, x), (1, 2)) for y in (-1, 0, 1) for x in (-1, 0, 1)], axis=0)


# The reason's code, whether `check` warns of it too, and the fault.
FAULTS = {
    "degrees": ("other-units", True, lambda one: {"action": one["action"] * 57.3}),
    "a thousandth": ("other-units", True, lambda one: {"state": one["state"] / 1000}),
    "one joint's units": ("other-units", True, lambda one: {"state": one["state"] * [1, 100, 1, 1]}),
    "offset": ("offset", False, lambda one: {"state": one["state"] + [0, 0.4, 0, 0]}),
    "shaky": ("shaky", False, commanded(lambda action: action + 0.05 * noise(action.shape) * [1, 1, 1, 0])),
    "saturated": ("saturated", False, commanded(lambda action: action.clip([0.6, 0.6, 0.6, 0], 1.4))),
    "empty": ("empty-action", True, lambda one: {"action": one["action"] * 0}),
    "dead state": ("unfollowed-action", True, lambda one: {"state": 1 + 0.01 * noise(one["state"].shape)}),
    "one sign": ("unfollowed-action", False, lambda one: {"action": one["action"] * [1, -1, 1, 1] + [0, 2, 0, 0]}),
    "lag": ("other-lag", False, lambda one: {"state": one["state"][np.arange(-3, 59).clip(0)]}),
    "gripper": ("stuck-gripper", False, commanded(lambda action: action * [1, 1, 1, 0])),
    "frozen": ("frozen-values", False, lambda one: {"state": during(one["state"], 20, 40, one["state"][20])}),
    "late start": ("odd-start", False, lambda one: {key: values[15:] for key, values in one.items()}),
    "early end": ("odd-end", False, lambda one: {key: values[:30] for key, values in one.items()}),
    "slow": ("unusual-length", False, lambda one: {key: values.repeat(2, 0) for key, values in one.items()}),
    "copy": ("duplicate-episode", False, lambda _: demonstration(2)),
    "noisy copy": (
        "near-duplicate",
        False,
        lambda _: {k: v + 0.003 * noise(v.shape) for k, v in demonstration(2).items()},
    ),
    "cut copy": ("near-duplicate", False, lambda _: {key: values[5:] for key, values in demonstration(2).items()}),
}
CAMERA_FAULTS = {
    "half turn": ("turned-camera", True, lambda one: {"top": one["top"][:, ::-1, ::-1]}),
    "mirrored": ("turned-camera", True, lambda one: {"top": one["top"][:, :, ::-1]}),
    "swapped": ("swapped-camera", True, lambda one: {"top": one["side"], "side": one["top"]}),
    "bgr": ("recoloured-camera", True, lambda one: {"top": one["top"][..., ::-1]}),
    "tinted": ("recoloured-camera", False, lambda one: {"top": one["top"] * [0.8, 1, 1]}),
    "blurred": ("blurred-camera", False, lambda one: {"top": blurred(one["top"])}),
    "dark": ("dark-camera", False, lambda one: {"top": one["top"] // 3}),
    "black": ("black-camera", False, lambda one: {"top": one["top"] * 0}),
    "hung": ("frozen-camera", False, lambda one: {"top": one["top"][[0] * len(one["top"])]}),
    "stalled": ("still-camera", False, lambda one: {"top": during(one["top"], 14, 33, one["top"][14])}),
    "backwards": ("mismatched-camera", False, lambda one: {"top": one["top"][::-1]}),
    "another's": ("mismatched-camera", False, lambda _: {"top": demonstration(2, True)["top"]}),
    "shuffled": ("mismatched-camera", False, lambda one: {"top": np.random.default_rng(0).permutation(one["top"])}),
    "another scene": ("odd-view", False, lambda one: {"top": np.roll(one["top"], 8, axis=2)}),
}


def test_good_demonstrations_are_no_suspects():
    data = dataset(demonstrations(cameras=True))
    ranking = dr.rank(data)
    assert not suspects(data) and not warned(data)
    assert len(ranking.without_suspects()) == 10 and "0 suspects in 10 episodes" in repr(ranking)
    scores = [one.score for one in ranking.episodes]
    assert scores == sorted(scores, reverse=True) and 0 < scores[0] < 1


@pytest.mark.parametrize("name", [*FAULTS, *CAMERA_FAULTS])
def test_a_fault_is_ranked_first_and_named(name):
    code, is_certain, change = (FAULTS | CAMERA_FAULTS)[name]
    checked = []
    worst, second, *_ = rank(with_fault(change, name in CAMERA_FAULTS), checked.append).episodes
    assert worst.id == BAD and code in [reason.code for reason in worst.reasons] and not second.reasons
    warnings = {(one.episode, one.code) for one in checked[0].findings if one.code in COMPARED}
    assert warnings == ({(BAD, code)} if is_certain else set())


def reason_for(change, code):
    return next(reason for reason in dr.rank(with_fault(change)).episodes[0].reasons if reason.code == code)


def test_reasons_give_the_figures_and_the_steps():
    assert "as if in degrees and not radians" in reason_for(FAULTS["degrees"][2], "other-units").text
    assert "3 steps (0.15 s) later" in reason_for(FAULTS["lag"][2], "other-lag").text
    assert "(elbow)" in reason_for(FAULTS["offset"][2], "offset").text
    assert "episode episode_2" in reason_for(FAULTS["noisy copy"][2], "near-duplicate").text
    frozen = reason_for(FAULTS["frozen"][2], "frozen-values")
    assert (frozen.field, frozen.step, frozen.stop) == ("state", 20, 40)
    shaky = reason_for(
        commanded(lambda own: during(own, 10, 25, own[10:25] + 0.2 * noise((15, 1)) * [1, 1, 1, 0])), "shaky"
    )
    assert 10 <= shaky.step < 15 and 22 < shaky.stop <= 28


def test_an_episode_that_says_it_failed_is_a_suspect():
    data = dataset(demonstrations()).edit(set_meta={3: {"success": False}, 4: {"success": True}})
    assert suspects(data) == {"episode_3": {"failed"}}
    assert [one.episode for one in dr.check(data).findings if one.code == "failed"] == ["episode_3"]
    assert [one.id for one in dr.rank(data).without_suspects()] == [one.id for one in data if one.id != "episode_3"]
    assert len(dr.rank(data).without_suspects(min_score=50)) == 10


def test_check_finds_the_one_episode_among_many_that_states_an_outcome():
    data = dr.from_episodes([{"action": noise((3, 2)) + number} for number in range(40)])
    findings = dr.check(data.edit(set_meta={1: {"failed": True}})).findings
    assert [one.episode for one in findings if one.code == "failed"] == ["episode_1"]


@pytest.mark.parametrize("witness", [lambda state: np.sin(state[:, :2].cumsum(axis=1) / 3), np.copy])
def test_a_state_must_agree_with_the_fields_that_tell_the_same(witness):
    episodes = [{"state": one["state"], "eef_pos": witness(one["state"])} for one in demonstrations(12)]
    assert not suspects(dataset(episodes))
    episodes[7]["state"][20:40, 1] -= 3 * np.hanning(20)
    worst, second, *_ = dr.rank(dataset(episodes)).episodes
    (reason,) = [reason for reason in worst.reasons if reason.code == "inconsistent-state"]
    assert worst.id == BAD and 20 <= reason.step < 30 < reason.stop <= 40 and not second.reasons


@pytest.mark.parametrize("seed", [0, 5, 10, 15])
def test_five_good_episodes_are_no_suspects_by_chance(seed):
    episodes = [demonstration(seed + number) for number in range(5)]
    for number, one in enumerate(episodes):
        one["target_pos"] = np.full((len(one["state"]), 2), [0.3, 0.3, 0.31, 0.2, 0.4][number])
    assert not suspects(dataset(episodes))


def test_a_gripper_that_stops_on_what_it_holds_follows_its_action():
    episodes = demonstrations()
    for one in episodes:
        one["action"][:, 3] = np.clip(np.arange(len(one["action"])) / 8 - 4, 0, 1)
        one["state"] = follow(one["action"])
    episodes[7]["state"][:, 3] = episodes[7]["state"][:, 3].clip(0, 0.6)
    assert "unfollowed-action" not in suspects(dataset(episodes)).get(BAD, ())


def test_an_arm_that_waits_is_not_saturated():
    waits = with_fault(lambda one: {key: values[np.arange(-30, 62).clip(0)] for key, values in one.items()})
    assert "frozen-values" in suspects(waits)[BAD] and "saturated" not in suspects(waits)[BAD]


def test_a_lag_is_named_only_if_it_explains_the_misfit():
    codes = suspects(with_fault(lambda one: {"state": during(one["state"], 8, 36, one["state"][8])}))[BAD]
    assert "unfollowed-action" in codes and "other-lag" not in codes


def test_what_all_episodes_of_a_rare_task_share_is_no_fault():
    episodes = [one | {"task": "wipe"} for one in demonstrations(14)]
    for one in episodes[11:]:
        one |= commanded(lambda action: np.add(action, [3, 0, 0, 0]))(one) | {"task": "pour"}
    assert not suspects(dataset(episodes))
    episodes[10] |= {"task": "pour"}
    assert set(suspects(dataset(episodes))) == {"episode_11", "episode_12", "episode_13"}


def test_a_few_dropped_steps_make_no_suspect():
    def recorded(lost):
        time = np.delete(np.arange(600 + lost) / 20, np.s_[300 : 300 + lost])
        return {"action": np.sin(np.linspace(0, 5 + lost, 600))[:, None], "timestamp": time}

    data = dr.from_episodes([recorded(2), recorded(40)], fps=20)
    assert [one.code for one in dr.check(data).findings].count("dropped-frames") == 2
    assert suspects(data) == {"episode_1": {"dropped-frames"}}


def test_holes_in_the_state_are_suspect_unless_every_episode_has_them():
    for count, kept in ((6, 4), (10, 10)):
        episodes = demonstrations()
        for one in episodes[:count]:
            one["state"][:, 2] = np.nan
        assert len(dr.rank(dataset(episodes)).without_suspects()) == kept


def test_episodes_are_compared_within_their_task():
    episodes = [demonstration(seed, True) | {"task": "wipe"} for seed in range(14)]
    for seed in range(14, 20):  # another scene, elsewhere, and four times as long
        action = demonstration(seed)["action"]
        action = np.stack(
            [np.interp(np.arange(0, len(action) - 1, 0.25), np.arange(len(action)), own) for own in action.T], 1
        )
        action = np.add(action, [3, 0, 0, 0], dtype=np.float32)
        state = follow(action)
        episodes.append(
            {
                "action": action,
                "state": state,
                "top": film(state - [3, 0, 0, 0], 5),
                "side": film(state, 6),
                "task": "pour",
            }
        )
    assert not suspects(dataset(episodes))
    assert "unusual-length" not in {one.code for one in dr.check(dataset(episodes)).findings}
    episodes[18]["task"] = "wipe"
    assert dr.rank(dataset(episodes)).episodes[0].id == "episode_18"


def test_wrapping_angles_and_flipping_quaternions_are_no_faults():
    episodes = demonstrations()
    for number, one in enumerate(episodes):
        quaternions = Rotation.from_rotvec(one["state"][:, :3] * 0.5).as_quat()
        signs = (
            np.where(np.arange(len(quaternions)) > 30, -1, 1) if number == 3 else np.array([-1 if number == 5 else 1])
        )
        one["eef_quat"] = quaternions * signs[:, None]
        for key in ("action", "state"):  # the wrist passes a half turn in only a few episodes
            one[key][:, 2] = (one[key][:, 2] + 1.1 + np.pi) % (2 * np.pi) - np.pi
    assert 0 < sum(one["action"][:, 2].min() < -3 for one in episodes) < 5
    assert not suspects(dataset(episodes))


def test_a_delta_action_is_followed_too():
    episodes = demonstrations()
    for one in episodes:
        one["action"] = np.diff(one["state"], axis=0, append=one["state"][-1:])
    assert not suspects(dataset(episodes))
    episodes[7]["action"] = episodes[7]["action"][:, [1, 0, 2, 3]]
    assert "unfollowed-action" in suspects(dataset(episodes))[BAD]


def test_a_fault_that_most_episodes_have_does_not_bury_a_rare_one():
    data = with_fault(FAULTS["shaky"][2]).edit(set_meta={number: {"success": False} for number in range(7)})
    ranking = dr.rank(data)
    assert ranking.episodes[0].id == BAD and len(ranking.without_suspects()) == 2


@pytest.mark.parametrize("count", [1, 2, 3, 6])
@pytest.mark.parametrize("keys", [("action",), ("state",), ("top",), ("note",), ("action", "state", "top")])
def test_any_fields_and_any_number_of_episodes(count, keys):
    episodes = [one | {"note": ["hm"] * len(one["state"])} for one in demonstrations(count, cameras=True)]
    data = dataset([{key: one[key] for key in keys} for one in episodes])
    assert sorted(one.id for one in dr.rank(data).episodes) == [one.id for one in data]
    assert dr.rank(data[:0]).episodes == []


def test_values_of_any_kind_are_ranked():
    episodes = [{key: values.astype(float) for key, values in one.items()} for one in demonstrations(14)]
    for one in episodes:
        one["state"][:, 0] = 5  # constant throughout
        one["joint_effort"] = np.full((len(one["state"]), 2), np.nan)
    episodes[1]["action"][9, 1] = np.nan
    episodes[2]["state"][:] = np.nan
    episodes[3]["state"][4:, 1] = np.inf
    episodes[4]["action"] *= 1e300
    episodes[5] = {key: values[:1] for key, values in episodes[5].items()}
    ranking = dr.rank(dataset(episodes))
    assert {one.id for one in ranking.episodes[:5]} == {f"episode_{number}" for number in range(1, 6)}
    assert ranking.episodes[0].reasons[0] == dr.Reason(
        "non-finite-action", ranking.episodes[0].reasons[0].text, 100, "action", 9, 10
    )
    assert all(np.isfinite(one.score) and bool(one.reasons) == (one.score >= 1) for one in ranking.episodes)


@pytest.mark.parametrize("name", BUILDERS)
def test_every_format_is_ranked_whole_and_damaged(name, tmp_path):
    path = BUILDERS[name](tmp_path / "data")
    data = dr.open(path)
    assert {one.id for one in dr.rank(path).episodes} == {one.id for one in data}
    largest = max(files_in(tmp_path / "data"), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2])
    broken = {one.episode for one in dr.check(path).findings if one.severity == "error"} - {None}
    try:
        data = dr.open(path)
    except dr.DataError:
        with pytest.raises(dr.DataError):
            dr.rank(path)
    else:
        assert broken <= {one.id for one in dr.rank(data).episodes if one.score >= 100}


def test_views_are_ranked_by_what_they_show(tmp_path):
    data = with_fault(CAMERA_FAULTS["half turn"][2], cameras=True)
    dr.pack(data, tmp_path / "data.reel")
    assert (
        suspects(tmp_path / "data.reel")
        == suspects(data.edit(trim=(2, 2), rename={"top": "up"}))
        == {BAD: {"turned-camera"}}
    )
    assert dr.rank(data.select([9, 7, 7, 0, 3, 1])).episodes[0].id == BAD
    mended = dr.merge([data.edit(drop_episodes=[7]), data.select([7]).edit(flip={"top": "both"})])
    assert not suspects(mended)


def test_remote_data_is_ranked_as_local_data_is(web, tmp_path):
    rlds.write_toy(tmp_path / "toy")
    assert dr.rank(web.put(tmp_path / "toy")).episodes == dr.rank(tmp_path / "toy").episodes


def test_a_camera_that_is_always_black_makes_no_suspects():
    episodes = [
        {"action": one["action"], "top": np.zeros((len(one["action"]), 8, 8, 3), np.uint8)}
        for one in demonstrations(70)
    ]
    assert not any("black-camera" in codes for codes in suspects(dataset(episodes)).values())


def test_near_copies_are_found_among_many():
    sketches = noise((5000, 96))
    sketches[4000:4100] = sketches[:100] + 0.01 * sketches[200:300]
    others, distances = nearest(sketches)
    assert others[4000:4100].tolist() == list(range(100)) and distances[4000:4100].max() < 0.02


def test_a_note_that_most_episodes_have_is_said_once():
    episodes = demonstrations()
    for one in episodes[:9]:
        one["action"][-6:] = one["action"][-6]
    (note,) = (one for one in dr.check(dataset(episodes)).findings if one.code == "idle")
    assert note.episode is None and note.numbers["episode_ids"] == [f"episode_{number}" for number in range(9)]
    notes = [one for one in dr.check(dataset([episodes[0], *demonstrations()[1:]])).findings if one.code == "idle"]
    assert [(one.episode, one.step) for one in notes] == [("episode_0", 55)]


@pytest.fixture
def path(tmp_path):
    episodes = demonstrations()
    episodes[7]["action"] *= 57.3
    episodes[8]["action"] *= 0
    names = {"action": "actions", "state": "obs/joint_pos"}
    arrays = {f"data/demo_{at}/{names[key]}": own for at, one in enumerate(episodes) for key, own in one.items()}
    return hdf5.write(tmp_path / "demos.hdf5", arrays | {"data/demo_10/actions": np.zeros((0, 4), np.float32)})


def test_the_command_lists_the_suspects(path):
    outcome = run("rank", path)
    assert outcome.status == 0 and "3 suspects in 11 episodes." in outcome.out
    assert "degrees" in outcome.out and "demo_3" not in outcome.out and "demo_3" in run("rank", path, "--all").out
    worst, *rest = run("rank", path, "--json").json["episodes"]
    assert (worst["id"], worst["reasons"][0]["code"], len(rest)) == ("demo_10", "empty-episode", 10)
    assert worst["reasons"][0].keys() == {"code", "text", "score", "field", "step", "stop"}
    assert run("rank", path, "--json", "--min-score", 100).json["suspects"] == ["demo_10"]


def test_the_command_marks_the_suspects_and_keeps_a_users_marks(path, tmp_path):
    file, marks, data = tmp_path / "marks.json", Marks(), dr.open(path)
    marks.set("demo_7", len(data[7]), verdict="keep")
    marks.set("demo_8", len(data[8]), start=5)
    marks.save(file)
    assert "Marked 1 episode as dropped" in run("rank", path, "--marks", file).err
    assert view_of(data.select(file)).ids == [f"demo_{number}" for number in (*range(8), 9)]
    assert Marks.load(file).get("demo_8").start == 5
    file.write_text("my notes")
    assert run("rank", path, "--marks", file).status == 2 and file.read_text() == "my notes"
