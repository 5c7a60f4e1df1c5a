import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from demoreel.tools.stats.compute import stats
from demoreel.tools.stats.files import load_stats, save_stats
from demoreel.transforms.statistics import Stats, arrays_of, measure, with_notes

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPECIMENS = Path(__file__).parents[3] / "shared" / "specimens"
VALUES = np.random.default_rng(0).normal(size=(50, 3))
MEASURED = with_notes(measure(lambda: [VALUES], (3,)), episodes=2, steps=50)
MOMENTS = {"mean": [1.0, 2.0], "std": [3.0, 4.0]}
SIX = ("mean", "std", "min", "max", "q01", "q99")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "stats.json"


def loaded(file, tree, **options):
    file.write_text(json.dumps(tree))
    return load_stats(file, **options)


def test_version_1_is_read_and_written_unchanged(file):
    found = load_stats(FIXTURES / "stats_v1.json")
    assert found["action"] == measure(lambda: [np.c_[10:15, [np.nan] * 5]], (2,))
    assert (found["reward"], found["camera"].notes["frames"]) == (Stats(mean=0.5, std=np.inf), 5)
    save_stats(found, file)
    assert json.loads(file.read_text()) == json.loads((FIXTURES / "stats_v1.json").read_text())


@pytest.mark.parametrize(
    ("layout", "keys", "kept"),
    [
        ("demoreel", ["a/b"], list(arrays_of(MEASURED))),
        ("lerobot", ["observation.state", "action"], ["count", *SIX, "q10", "q50", "q90"]),
        ("groot", ["action"], SIX),
        ("openvla", ["action", "proprio"], ["count", *SIX]),
        ("octo", ["action"], ["count", *SIX]),
        ("openpi", ["state", "actions"], ["mean", "std", "q01", "q99"]),
        ("act", ["action", "qpos"], ["mean", "std"]),
        ("airexo", ["obs/robot_state_reduced", "action/robot_reduced"], ["mean", "std"]),
    ],
)
def test_each_layout_is_detected_and_comes_back(tmp_path, layout, keys, kept):
    save_stats(dict.fromkeys(keys, MEASURED), tmp_path / "new" / "file", layout)
    expected = Stats(**{name: MEASURED[name].astype(np.float32 if layout == "act" else float) for name in kept})
    assert load_stats(tmp_path / "new" / "file") == dict.fromkeys(keys, expected)
    assert [child.name for child in (tmp_path / "new").iterdir()] == ["file"]


@pytest.mark.parametrize(("layout", "tails"), [("openvla", ["q01", "q99"]), ("octo", ["p01", "p99"])])
def test_openvla_and_octo_get_their_names_totals_and_mask(file, layout, tails):
    save_stats({"action": MEASURED}, file, layout, dataset="bridge", mask={"action": [True, True, False]})
    action = {theirs: MEASURED[ours].tolist() for ours, theirs in zip(SIX, [*SIX[:4], *tails], strict=True)}
    tree = {"action": {**action, "mask": [True, True, False]}, "num_transitions": 50, "num_trajectories": 2}
    assert json.loads(file.read_text()) == {"bridge": tree}
    save_stats(load_stats(file), file, layout)
    assert json.loads(file.read_text()) == tree


def test_one_of_several_datasets_is_chosen_by_name(file):
    tree = {"bridge": {"action": MOMENTS}, "taco": {"action": {"mean": [7], "mask": [False]}, "num_transitions": 9}}
    for stored in (tree, {"norm_stats": tree, "model_type": "openvla"}):
        found = loaded(file, stored, dataset="taco")["action"]
        assert (found, found.notes) == (Stats(mean=[7], count=9), {"mask": [False], "steps": 9})
    with pytest.raises(dr.DataError, match="several datasets: bridge, taco"):
        load_stats(file)
    with pytest.raises(dr.DataError, match="Did you mean 'taco'"):
        load_stats(file, dataset="tako")


def test_null_quantiles_nested_keys_and_a_row_per_slot(file):
    assert loaded(file, {"norm_stats": {"state": {**MOMENTS, "q01": None}}}) == {"state": Stats(**MOMENTS)}
    slots = {"mean": [[1, 2], [3, 4], [5, 6]]}
    assert loaded(file, {"relative": {"arm": slots}, "hash": "f0"}) == {"relative/arm": Stats(**slots)}


def test_pickles_are_what_act_and_airexo_load(tmp_path):
    constant = Stats(mean=[1, 2], std=[0, 4])
    save_stats({"action": constant, "qpos": constant}, tmp_path / "dataset_stats.pkl", "act")
    content = (tmp_path / "dataset_stats.pkl").read_bytes()
    expected = {"action_mean": [1, 2], "action_std": [0.01, 4], "qpos_mean": [1, 2], "qpos_std": [0.01, 4]}
    np.testing.assert_equal(pickle.loads(content), {key: np.float32(value) for key, value in expected.items()})
    assert b"numpy._core" not in content  # which NumPy 1.25 cannot import
    save_stats({"action/robot": constant}, tmp_path / "norm_stats.npy", "airexo")
    stored = np.load(tmp_path / "norm_stats.npy", allow_pickle=True).item()
    np.testing.assert_equal(stored, {"action/robot": {"mean": np.array([1, 2]), "std": np.array([0.01, 4])}})


def test_acts_pickle_is_found_in_a_checkpoint_and_its_example_is_left_out(tmp_path):
    stored = {"qpos_mean": np.ones(2), "qpos_std": np.ones(2), "example_qpos": np.zeros((9, 2))}
    (tmp_path / "dataset_stats.pkl").write_bytes(pickle.dumps(stored))
    assert load_stats(tmp_path) == {"qpos": Stats(mean=[1, 1], std=[1, 1])}


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "dataset_stats.pkl").write_bytes(pickle.dumps({"qpos_mean": MakesAFolder()}))
    with pytest.raises(dr.DataError, match="mkdir"):
        load_stats(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("dataset", "place"), [("lerobot_v21", ""), ("lerobot_v30", ""), ("lerobot_v30", "meta/episodes")]
)
def test_lerobots_own_files_agree_with_what_is_measured(dataset, place):
    stored, measured = load_stats(FIXTURES / dataset / place), stats(FIXTURES / dataset, images=True)
    for key in ("action", "observation.state", "next.reward", "observation.images.wrist"):
        # LeRobot 0.6 squares uint8 pixels, so its std of a camera is no guide.
        for name in ("mean", "min", "max") if "images" in key else ("count", "mean", "std", "min", "max"):
            np.testing.assert_allclose(stored[key][name], measured[key][name], rtol=1e-5, atol=1e-6)
    assert stored["observation.images.wrist"].notes == {"frames": 29}
    assert (stored["action"].q01 is None) == (dataset == "lerobot_v21" or place != "")  # they cannot be pooled


def test_lerobots_file_is_written_back_as_it_was(file):
    original = FIXTURES / "lerobot_v30" / "meta" / "stats.json"
    save_stats(load_stats(original), file, "lerobot")
    assert json.loads(file.read_text()) == json.loads(original.read_text())


def test_measured_cameras_and_scalars_take_lerobots_shapes(file):
    save_stats(stats(FIXTURES / "lerobot_v30", ["next.reward", "observation.images.top"], frames=7), file, "lerobot")
    reward, camera = json.loads(file.read_text()).values()
    assert (np.shape(reward["q50"]), reward["count"]) == ((1,), [29])
    assert (np.shape(camera["mean"]), camera["count"]) == ((3, 1, 1), [7])


@pytest.mark.skipif(not SPECIMENS.is_dir(), reason="needs the shared specimens")
@pytest.mark.parametrize(
    ("place", "key", "width"),
    [
        ("airexo/gather_balls_norm_stats", "action/robot_reduced", 8),
        ("lerobot/groot_pick_place_v20", "action", 44),
        ("lerobot/so101_v30", "observation.images.wrist", 3),
        ("lerobot/so101_v30/meta/episodes", "action", 6),
    ],
)
def test_real_files(place, key, width):
    found = load_stats(SPECIMENS / place)[key]
    assert found.mean.shape == found.std.shape == (width,)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("stats.json", "", "is empty"),
        ("stats.json", '{"action": {"mean": [1', "not valid JSON"),
        ("stats.json", '{"fps": 30}', "no statistics"),
        ("stats.json", '{"action": {"mean": [1, 2], "std": [1]}}', "one shape"),
        ("stats.json", '{"action": {"mean": "high"}}', "array of numbers"),
        ("stats.json", '{"a":' * 50 + "1" + "}" * 50, "nesting"),
        ("stats.json", '{"format": "demoreel-stats", "version": 3}', "Upgrade"),
        ("stats.json", '{"format": "demoreel-stats", "version": 1}', "lacks the entry 'fields'"),
        ("episodes_stats.jsonl", '{"episode_index": 0}', "lacks the entry 'stats'"),
        ("file-000.parquet", "PAR1 and no more", "Parquet"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(dr.DataError, match=f"{name}.*{message}"):
        load_stats(tmp_path / name)


def test_a_path_without_statistics_is_explained(tmp_path):
    with pytest.raises(FileNotFoundError):
        load_stats(tmp_path / "absent.json")
    with pytest.raises(dr.DataError, match="holds none of"):
        load_stats(tmp_path)


@pytest.mark.parametrize(
    ("found", "options", "message"),
    [
        ({"action": MEASURED}, {"layout": "gr00t"}, "Did you mean 'groot'"),
        ({"action": MEASURED}, {"layout": "openpi"}, "Rename one to 'actions'"),
        ({"action": Stats(**MOMENTS)}, {"layout": "octo"}, "needs min, max, q01, q99 of 'action'"),
        ({"action": Stats(mean=[np.nan], std=[1])}, {"layout": "airexo"}, "no finite statistics"),
        ({"action": MEASURED}, {"dataset": "bridge"}, "Only the openvla and octo"),
        ({"action": MEASURED}, {"mask": {"action": [True] * 3}}, "Only the openvla and octo"),
        ({"action": MEASURED}, {"layout": "octo", "mask": {"action": [0, 1, 2]}}, "True or False"),
        ({"action": MEASURED}, {"layout": "octo", "mask": {"proprio": [True]}}, "the keys are action"),
        ({"action": MOMENTS}, {}, "is a dict"),
    ],
)
def test_a_file_that_its_tool_could_not_use_is_not_written(file, found, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        save_stats(found, file, **options)
    assert not file.exists()
