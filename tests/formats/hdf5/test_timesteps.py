import pickle

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import demoreel as dr
from builders.timesteps import FRAME, GOALS, frame, joints, recorded_step, write_robomme, write_steps, write_values
from demoreel.dataset.view import view_of
from demoreel.formats.hdf5.timesteps import indexing
from demoreel.formats.hdf5.timesteps.reader import holds_timesteps
from demoreel.storage.files import SourceFile


@pytest.fixture
def path(tmp_path):
    return tmp_path / "record_dataset_Pick.h5"


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 1024}, {"track_order": True}])
def test_every_value_is_as_recorded(path, options):
    data = dr.open(write_robomme(path, **options))
    assert (data.format, data.fps) == ("hdf5", None)
    assert [(episode.id, len(episode)) for episode in data] == [("episode_0", 12), ("episode_2", 5), ("episode_10", 3)]
    assert set(data.fields) == {*recorded_step(0, 0), "task", "timestep_number"}
    for episode, number in zip(data, (0, 2, 10), strict=True):
        for step in range(len(episode)):
            for key, value in recorded_step(number, step).items():
                if isinstance(value, bytes | str):
                    assert episode[key][step] == (value.decode() if isinstance(value, bytes) else value)
                else:
                    assert_array_equal(episode[key][step], value, strict=True)
    assert (data.fields["obs/front_rgb"].kind, data.fields["obs/front_depth"].kind) == ("image", "depth")


def test_setup_is_the_episodes_meta_and_gives_its_task(path):
    write_robomme(path)
    with h5py.File(path, "a") as file:
        file["episode_2"].attrs["success"] = True
        file["episode_2/setup/loop"] = h5py.SoftLink("/episode_2/setup")
        file["episode_2/setup/broken"] = h5py.SoftLink("/nowhere")
        del file["episode_10/setup"]
    data = dr.open(path)
    meta = dict(data[1].meta)
    assert_array_equal(meta.pop("front_camera_intrinsic"), np.eye(3))
    assert meta == {"success": True, "seed": 2, "difficulty": "easy", "task_goal": GOALS}
    assert [episode.task for episode in data] == [GOALS[0], GOALS[0], ""]
    assert data[2].meta == {}


def test_gaps_keep_their_numbers_and_duplicates_are_reported_but_not_read(path):
    data = dr.open(write_steps(path, {4: {n: {"x": i} for i, n in enumerate([1, 2, "2_dup1", 10, 11])}}))
    assert data[0]["x"][:].tolist() == [0, 1, 3, 4]
    assert data[0]["timestep_number"][:].tolist() == [1, 2, 10, 11]
    assert data[0].meta["duplicate_steps"] == ["timestep_2_dup1"]
    duplicates, jumps = map(str, view_of(data).source.notes)
    assert "episode_4/timestep_2_dup1" in duplicates and "episode_4 from 2 to 10" in jumps


def test_batches_hold_the_right_frames_and_survive_pickling(path):
    data = pickle.loads(pickle.dumps(dr.open(write_robomme(path))))
    batch = dr.Samples(data, {"rgb": dr.Window("obs/front_rgb", offsets=[-1, 0])}).take([19, 12, 11])
    steps = [[(10, 1), (10, 2)], [(2, 0), (2, 0)], [(0, 10), (0, 11)]]
    assert_array_equal(batch["rgb"], [[frame(*step) for step in window] for window in steps])


@pytest.mark.parametrize("no_value", [None, "None", np.bytes_("None"), np.full(8, np.nan), h5py.Empty("f4")])
def test_absent_floats_are_nan_and_padding(path, no_value):
    data = dr.open(write_values(path, "action/joint_action", [no_value, joints(0, 1), no_value, joints(0, 3)]))
    windows = {"a": dr.Window("action/joint_action", offsets=range(5))}
    with pytest.warns(dr.DataWarning, match="3 of 4 steps"):
        as_action = dr.Samples(data.describe(action="action/joint_action"), windows)
    assert as_action.locate(0)[1] == 3 and np.isfinite(as_action[0]["a"]).all()
    sample = dr.Samples(data.describe(action=[]), windows)[0]
    assert sample["a_is_pad"].tolist() == [True, False, True, False, True]
    assert np.isnan(sample["a"][[0, 2]]).all()
    assert_array_equal(sample["a"][[1, 3]], [joints(0, 1), joints(0, 3)])


def test_a_partly_nan_value_and_the_word_none_among_text_are_values(path):
    data = dr.open(write_steps(path, {0: {0: {"x": [np.nan, 1], "say": "None"}, 1: {"x": [2.0, 3], "say": "go"}}}))
    sample = dr.Samples(data, {key: dr.Window(key, offsets=[0, 1]) for key in ("x", "say")})[0]
    assert sample["say"] == ["None", "go"]
    assert not sample["x_is_pad"].any() and not sample["say_is_pad"].any()


@pytest.mark.parametrize("value", [True, 7, "text", frame(0, 0)])
def test_nothing_stands_in_for_an_absent_value_that_has_no_nan(path, value):
    episode = dr.open(write_values(path, "obs/x", [value, None, value]))[0]
    assert_array_equal(episode["obs/x"][2], value)
    with pytest.raises(dr.DataError, match=r"Pick\.h5: episode_0/timestep_1/obs/x has no value"):
        episode["obs/x"][:]


def test_an_absent_float_frame_is_nan(path):
    depth = np.ones((24, 20, 1), np.float32)
    values = dr.open(write_values(path, "obs/depth", [depth, None, 2 * depth]))[0]["obs/depth"][:]
    assert_array_equal(values, [depth, depth * np.nan, 2 * depth])


def test_variants_of_shape_and_dtype_are_one_exact_field(path):
    precise = np.arange(8) / 3
    data = dr.open(write_values(path, "action/joint_action", [joints(0, 0)[None], joints(0, 1), precise[None]]))
    assert_array_equal(data[0]["action/joint_action"][:], np.stack([joints(0, 0), joints(0, 1), precise]), strict=True)


def test_single_odd_steps_of_a_long_recording(path):
    steps = {n: {"action/joint_action": np.float32([n]), "x": np.float32(n), "late": "None"} for n in range(300)}
    steps[101].update({"action/joint_action": [0.1], "x": 0.1, "late": 2.5, "action/keypoint_action": np.ones(7)})
    steps[102]["x"] = 0.5
    episode = dr.open(write_steps(path, {0: steps}))[0]
    assert np.flatnonzero(~np.isnan(episode["action/keypoint_action"][:, 0])).tolist() == [101]
    assert (episode["action/joint_action"][101, 0], episode["late"][101], episode["x"][102]) == (0.1, 2.5, 0.5)
    with pytest.raises(dr.DataError, match="timestep_101/x holds float64 values that would change"):
        episode["x"][101]


@pytest.mark.parametrize(
    ("odd", "cause"),
    [(np.ones(3), r"holds float64 \(3,\)"), ("oops", "holds text"), (h5py.SoftLink("/gone"), "cannot be read")],
)
def test_a_value_that_does_not_fit_fails_alone(path, odd, cause):
    episode = dr.open(write_values(path, "x", [np.ones(2), odd, np.zeros(2)]))[0]
    assert episode["x"][[0, 2]].tolist() == [[1, 1], [0, 0]]
    with pytest.raises(dr.DataError, match=f"timestep_1/x {cause}"):
        episode["x"][1]


def test_frames_that_cannot_be_read_by_offset(path, tmp_path):
    write_values(path, "rgb", [frame(0, 0), None, None, None, None, None])
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["rgb"] = frame(0, 3)
    with h5py.File(path, "a") as file:
        file.create_dataset("episode_0/timestep_1/rgb", data=frame(0, 1), compression="gzip")
        file.create_dataset("episode_0/timestep_2/rgb", data=frame(0, 2), dtype=">i2")
        file["episode_0/timestep_3/rgb"] = h5py.ExternalLink("other.h5", "rgb")
        file["episode_0/timestep_4/rgb"] = frame(0, 4)[None]
        file.create_dataset("episode_0/timestep_5/rgb", FRAME, "u1")
    rgb, order = dr.open(path)[0]["rgb"], [3, 1, 0, 1, 4, 2]
    assert_array_equal(rgb[order], np.stack([frame(0, step) for step in order]), strict=True)
    with pytest.raises(dr.DataError, match="timestep_5/rgb was created but never written"):
        rgb[5]


def test_compressed_frames_and_a_virtual_one_whose_source_is_gone(path):
    write_values(path, "rgb", [None, None])
    layout = h5py.VirtualLayout(FRAME, "u1")
    layout[:] = h5py.VirtualSource("gone.h5", "rgb", FRAME)
    with h5py.File(path, "a") as file:
        file.create_dataset("episode_0/timestep_0/rgb", data=frame(0, 0), compression="lzf")
        file.create_virtual_dataset("episode_0/timestep_1/rgb", layout)
    rgb = dr.open(path)[0]["rgb"]
    assert_array_equal(rgb[0], frame(0, 0))
    with pytest.raises(dr.DataError, match="timestep_1/rgb is a virtual dataset"):
        rgb[1]


def test_a_change_behind_an_external_link_is_noticed(path, tmp_path):
    with h5py.File(path, "w") as file:
        file["episode_0"] = h5py.ExternalLink("part.h5", "episode_0")
    for values in ([1, 2], [3, 4, 5]):
        write_values(tmp_path / "part.h5", "x", values)
        assert dr.open(path)[0]["x"][:].tolist() == values


def test_only_fields_that_are_read_are_indexed_and_only_once(path, cache, monkeypatch):
    visited, visit = [], indexing._visit
    monkeypatch.setattr(indexing, "_visit", lambda *given: visited.append(given[1]) or visit(*given))
    write_robomme(path)
    for _ in range(2):
        dr.Samples(dr.open(path), {"a": dr.Window("action/joint_action"), "rgb": dr.Window("obs/front_rgb")})[0]
    assert visited == ["action/joint_action", "obs/front_rgb"]


def test_a_folder_is_one_dataset_and_tells_of_a_cut_off_file(tmp_path):
    write_robomme(tmp_path / "record_dataset_A.h5", {0: range(2)})
    write_robomme(tmp_path / "record_dataset_B.h5", {3: range(3)})
    cut = write_robomme(tmp_path / "record_dataset_C.h5")
    cut.write_bytes(cut.read_bytes()[:5000])
    with pytest.warns(dr.DataWarning, match=r"C\.h5 is cut off"):
        data = dr.open(tmp_path)
    assert [episode.id for episode in data] == ["record_dataset_A/episode_0", "record_dataset_B/episode_3"]
    batch = dr.Samples(data, {"rgb": dr.Window("obs/front_rgb"), "a": dr.Window("action/joint_action")}).take([4, 1, 2])
    assert_array_equal(batch["rgb"], [frame(3, 2), frame(0, 1), frame(3, 0)])
    assert_array_equal(batch["a"], [joints(3, 2), joints(0, 1), joints(3, 0)])


def test_an_empty_episode_and_a_step_that_loops_are_told(path):
    write_steps(path, {0: {}, 1: {n: {"x": float(n)} for n in range(3)}})
    with h5py.File(path, "a") as file:
        file["episode_1/timestep_1/loop"] = h5py.SoftLink("/episode_1/timestep_1")
        file["episode_1/timestep_1/hard"] = file["episode_1/timestep_1"]
    with pytest.warns(dr.DataWarning, match=r"(?s)episode_0 has no timestep_N.*timestep_1 cannot be listed"):
        data = dr.open(path)
    assert data[0]["x"][:].tolist() == [0, 1, 2]


def test_none_in_place_of_a_whole_group(path):
    episode = dr.open(write_steps(path, {0: {n: {"a/b": 2.0} if n % 2 else {"a": "None"} for n in range(4)}}))[0]
    assert_array_equal(episode["a/b"][:], [np.nan, 2, np.nan, 2])


def test_episodes_inside_a_group_for_the_task(path):
    with h5py.File(path, "w") as file:
        file["env_Pick/episode_0/timestep_0/x"] = 5
    assert [(episode.id, episode["x"][0]) for episode in dr.open(path)] == [("env_Pick/episode_0", 5)]


def test_other_layouts_are_not_taken_for_this_one(path):
    with h5py.File(path, "w") as file:
        file["episode_0/actions"] = file["episode_1"] = file["episode_ends"] = np.zeros(3)
    assert not holds_timesteps(SourceFile.at(path))


def test_results_are_remembered_until_a_linked_field_changes(path, tmp_path):
    def remembered(value):
        return view_of(dr.open(path)).remember("result", lambda: {"value": value})["value"]

    write_values(path, "x", [1.0, h5py.ExternalLink("part.h5", "episode_0/timestep_0/x")])
    with pytest.raises(dr.DataError, match="timestep_1/x"):
        dr.open(path)[0]["x"][:]
    assert remembered(0) == 0
    for value in (2.0, 3.0):
        write_values(tmp_path / "part.h5", "x", [value])
        assert [remembered(value), remembered(-1)] == [value, value]
        assert dr.open(path)[0]["x"][:].tolist() == [1, value]


def test_a_few_waypoints_among_many_stand_ins_keep_their_precision(path):
    values = [np.full(7, 0.1) if step == 101 else np.full(7, np.nan, np.float32) for step in range(300)]
    assert dr.open(write_values(path, "action/waypoint_action", values))[0]["action/waypoint_action"][101, 0] == 0.1


def test_negative_numbers_are_steps_and_any_suffix_is_reported(path):
    episode = dr.open(write_steps(path, {0: {-1: {"x": 1}, 0: {"x": 2}, "0_retry": {"x": 3}}}))[0]
    assert (episode["x"][:].tolist(), episode["timestep_number"][:].tolist()) == ([1, 2], [-1, 0])
    assert episode.meta["duplicate_steps"] == ["timestep_0_retry"]


def test_an_unreadable_goal_costs_only_the_task(path):
    with h5py.File(write_robomme(path), "a") as file:
        del file["episode_2/setup/task_goal"]
        file["episode_2/setup/task_goal"] = h5py.SoftLink("/episode_2/setup/task_goal")
    with pytest.warns(dr.DataWarning, match="episode_2/setup/task_goal cannot be read"):
        assert [episode.task for episode in dr.open(path)] == [GOALS[0], "", GOALS[0]]


def test_absent_frames_stay_padding_when_turned(tmp_path):
    frame = np.ones((20, 20, 3), np.float32)
    path = write_values(tmp_path / "record.h5", "obs/front_rgb", [frame, None, frame])
    samples = dr.Samples(dr.open(path, flip="vertical"), {"x": dr.Window("obs/front_rgb", range(3))})
    assert samples[0]["x_is_pad"].tolist() == [False, True, False]
