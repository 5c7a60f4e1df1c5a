import shutil
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders import toy_format
from builders.toy_format import LENGTHS

installed = toy_format.installed
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "robot.toy"


@pytest.fixture
def written(path):
    return toy_format.write(path)


def test_a_format_added_through_the_entry_point_serves_batches(path, written):
    assert dr.open(path).format == dr.open(str(path), format="toy").format == "toy"
    samples = dr.Samples(dr.open(path, split="train"), {"action": dr.Window("action")})
    (batch,) = dr.Loader(samples, batch_size=100, shuffle=False)
    np.testing.assert_array_equal(batch["action"], written["action"][: sum(LENGTHS[:3])], strict=True)


def test_a_wrong_path_suggests_its_neighbour(path, written):
    with pytest.raises(dr.DataError, match=r"robto\.toy does not exist\. Did you mean 'robot\.toy'") as raised:
        dr.open(path.with_name("robto.toy"))
    assert isinstance(raised.value, FileNotFoundError)


@pytest.mark.parametrize("name", ["no/such/folder", "robot.toy/below", "a\0b", "x" * 5000], ids=lambda name: name[:9])
def test_impossible_paths_are_data_errors(tmp_path, written, name):
    with pytest.raises(dr.DataError, match=r"does not exist|cannot be opened"):
        dr.open(tmp_path / name)


def test_what_is_no_dataset_is_refused_with_what_was_looked_for(tmp_path):
    (tmp_path / "notes.txt").write_text("Some notes.")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(dr.DataError, match=r"not a dataset.*LeRobot.*HDF5"):
            dr.open(path)


@pytest.mark.parametrize("name", ["demo.hdf5", "demo.bin", "meta/info.json"])
def test_a_git_lfs_pointer_says_how_to_get_the_data(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 99\n")
    with pytest.raises(dr.DataError, match="git lfs pull"):
        dr.open(tmp_path if name.endswith(".json") else tmp_path / name)


def test_the_only_dataset_below_a_folder_is_found_and_two_are_listed(tmp_path):
    def add(name):
        (tmp_path / name / "1.0").mkdir(parents=True)
        shutil.copytree(FIXTURES / "lerobot_v30", tmp_path / name / "1.0", dirs_exist_ok=True)

    add("first")
    assert dr.open(tmp_path).path == tmp_path / "first" / "1.0"
    assert dr.open(tmp_path / "first" / "1.0" / "meta").path == tmp_path / "first" / "1.0"
    with pytest.raises(dr.DataError, match="part of a dataset"):
        dr.open(tmp_path / "first" / "1.0" / "meta" / "episodes")
    add("second")
    with pytest.raises(dr.DataError, match=r"not one dataset.*first.*second"):
        dr.open(tmp_path)


def test_unknown_names_suggest_the_nearest(path, written):
    data = dr.open(path)
    for mistake, near in [
        (lambda: data[0]["actions"], "action"),
        (lambda: data.fields["camrea"], "camera"),
        (lambda: dr.Samples(data, {"state": dr.Window("obs/state")}), "state"),
        (lambda: dr.open(path, split="valid"), "val"),
        (lambda: dr.open(path, format="hdf"), "hdf5"),
    ]:
        with pytest.raises(dr.DataError, match=f"Did you mean '{near}'"):
            mistake()
    with pytest.raises(KeyError, match="'blob' is not read as a field, because it is not an array"):
        data[0]["blob"]


@pytest.mark.parametrize(
    "options", [{"fps": 0}, {"fps": float("nan")}, {"flip": "up"}, {"channel_order": "grb"}, {"task": 3}], ids=str
)
def test_bad_options_are_named(path, written, options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))} must be"):
        dr.open(path, **options)


@pytest.mark.parametrize(("flip", "axes"), [("vertical", 1), ("horizontal", 2), ("both", (1, 2))])
def test_options_supply_what_the_files_do_not_say(path, written, flip, axes):
    data = dr.open(path, fps=12, task="stack", channel_order="bgr", flip=flip)
    assert (data.fps, data[1].task, data[1]["task"][:].tolist()) == (12, "stack", ["stack"] * 3)
    np.testing.assert_array_equal(data[0]["camera"], np.flip(written["camera"][:5, ..., ::-1], axes))
    np.testing.assert_array_equal(data[0]["state"], written["state"][:5])


def test_a_stored_task_that_is_not_text_is_kept_under_another_name(path):
    toy_format.write(path, task=np.arange(19))
    episode = dr.open(path)[1]
    assert (episode.task, episode["stored/task"][0]) == ("", 5)


def test_a_partial_dataset_opens_with_one_warning(path):
    toy_format.write(path, cut=[0, 2])
    with pytest.warns(dr.DataWarning, match=r"(?s)partly there.*run_0 is cut off.*run_2 is cut off") as warned:
        assert len(dr.open(path)) == 4
    assert [warning.filename for warning in warned] == [__file__]


def test_an_empty_split_is_refused(path):
    toy_format.write(path, [4])
    with pytest.raises(dr.DataError, match="no episode of the split 'train'"):
        dr.open(path, split="train")
