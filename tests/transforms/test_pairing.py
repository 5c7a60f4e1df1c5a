"""Two vectors are paired by the names of their dimensions, wherever that happens."""

import json

import numpy as np
import pytest

import demoreel as dr
from builders.episodes import dataset

WINDOWS = {"action": dr.Window("action"), "state": dr.Window("state")}


def named(path, action, state, **described):
    """The action is 100, 200, ... and the state 1, 2, ..."""
    names = {key: own.split() for key, own in {"action": action, "state": state}.items()}
    values = {
        "action": 100.0 * np.arange(1, len(names["action"]) + 1),
        "state": np.arange(1.0, len(names["state"]) + 1),
    }
    data = dataset(path, [{key: own[None] for key, own in values.items()}])
    return data.describe(names={key: own for key, own in names.items() if "?" not in own}, **described)


@pytest.mark.parametrize(
    ("action", "state", "options", "expected"),
    [
        ("a b c", "c b a", {}, [97, 198, 299]),
        ("a b c", "c b a", {"dims": [0]}, [97, 200, 300]),
        ("a b c", "c b a", {"to_dims": range(3)}, [99, 198, 297]),
        ("a b", "d b c a", {}, [96, 198]),
        ("leader_a.pos leader_b.pos", "b a", {}, [98, 199]),
        ("joint1 joint2", "joint2 joint1", {}, [98, 199]),
        ("action_0 action_1", "state_0 state_1", {}, [99, 198]),
        ("motor_0 motor_1", "pan lift", {}, [99, 198]),
        ("b a", "? ?", {}, [99, 198]),
    ],
)
def test_relative_pairs_by_name(tmp_path, action, state, options, expected):
    samples = dr.Samples(named(tmp_path, action, state), WINDOWS, [dr.Relative("action", "state", **options)])
    assert samples[0]["action"].tolist() == expected
    samples.recipe.save(tmp_path / "recipe.json")
    restored = dr.Recipe.load(tmp_path / "recipe.json").invert(samples[0])
    assert restored["action"].tolist() == [100, 200, 300][: len(expected)]


@pytest.mark.parametrize(
    ("action", "state", "described", "message"),
    [
        ("a b", "c d", {}, r"dimension 0 \(a\) of 'action' would be measured from dimension 0 \(c\) .* to_dims="),
        ("a b", "b c", {}, "would be measured from"),
        ("? ?", "? ?", {"dimensions": {"action": "2 joints", "state": "x, y"}}, r"\(joint\) .* from dimension 0 \(x\)"),
        ("a b", "a b", {"units": {"action": "deg", "state": "rad"}}, "'action' is in deg and 'state' in rad"),
    ],
)
def test_relative_refuses_what_does_not_match(tmp_path, action, state, described, message):
    with pytest.raises(ValueError, match=message):
        dr.Samples(named(tmp_path, action, state, **described), WINDOWS, [dr.Relative("action", "state")])


def test_a_recipe_of_version_1_keeps_its_pairing_by_position(tmp_path):
    data = named(tmp_path, "a b c", "c b a")
    saved = {
        "format": "demoreel-recipe",
        "version": 1,
        "fields": {key: {"shape": [3], "dtype": "float64", "names": data.fields[key].names} for key in WINDOWS},
        "windows": {key: {"field": key} for key in WINDOWS},
        "transforms": [{"type": "Relative", "key": "action", "to": "state"}],
    }
    (tmp_path / "recipe.json").write_text(json.dumps(saved))
    dr.Recipe.load(tmp_path / "recipe.json").save(tmp_path / "again.json")
    for name in ("recipe.json", "again.json"):
        assert dr.Samples(data, dr.Recipe.load(tmp_path / name))[0]["action"].tolist() == [99, 198, 297]


@pytest.mark.parametrize(
    ("described", "transform", "message"),
    [
        ({"units": {"action": "deg"}}, dr.WrapAngles("action"), "is in degrees"),
        ({"units": {"action": "deg"}}, dr.Rotation("action", "euler_xyz", "6d"), "is in degrees"),
        ({"dimensions": {"action": "rotvec"}}, dr.Rotation("action", "euler_xyz", "6d"), "as 'rotvec', not as 'euler"),
        ({"dimensions": {"action": "rotvec"}}, dr.Relative("action", "state", pose="euler_xyz"), "as 'rotvec', not as"),
    ],
)
def test_angles_in_another_unit_or_form_are_refused(tmp_path, described, transform, message):
    with pytest.raises(ValueError, match=message):
        dr.Samples(named(tmp_path, "? ? ?", "? ? ?", **described), WINDOWS, [transform])


def test_merge_and_diff_go_by_name(tmp_path):
    values = np.arange(6.0).reshape(2, 3)
    first = dataset(tmp_path / "a", [{"action": values}], names={"action": ["a", "b", "c"]})
    moved = dataset(tmp_path / "b", [{"action": values[:, [2, 0, 1]]}], names={"action": ["c", "a", "b"]})
    relabelled = dataset(tmp_path / "c", [{"action": values}], names={"action": ["c", "a", "b"]})
    merged = dr.merge([first, moved])
    assert merged.fields["action"].names == ("a", "b", "c")
    np.testing.assert_array_equal(merged[1]["action"][:], values)
    assert dr.diff(first, moved).same
    assert not dr.diff(first, relabelled).same


def test_check_finds_the_lag_of_a_state_in_another_order(tmp_path):
    path = np.sin(np.arange(303)[:, None] / [7, 11, 17])
    names = {"action": ["a", "b", "c"], "state": ["c", "a", "b"]}
    report = dr.check(dataset(tmp_path, [{"action": path[3:], "state": path[:-3, [2, 0, 1]]}], names=names))
    assert "'state' trails it by 3 steps" in str(report.findings)
