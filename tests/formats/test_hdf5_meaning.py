"""Arrays are served as what they are, and none is passed over in silence."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import demoreel as dr
from builders import hdf5, rlds, timesteps


def write_rows(path, key, rows):
    with h5py.File(hdf5.write(path, {"action": hdf5.vectors(len(rows))}), "a") as file:
        array = file.create_dataset(key, (len(rows),), h5py.vlen_dtype(np.uint8))
        for step, row in enumerate(rows):
            array[step] = np.frombuffer(row, np.uint8)
    return path


@pytest.mark.parametrize("encoded", [False, True])
@pytest.mark.parametrize(
    ("key", "dtype", "kind"),
    [
        ("observations/depth_images/camera_top", "u2", "depth"),
        ("observations/depth_images/camera_top", "u1", "depth"),
        ("depth_sensor/image", "u2", "depth"),
        ("segmentation/cam_high", "u1", "segmentation"),
    ],
)
def test_depth_and_segmentation_are_never_blended(tmp_path, key, dtype, kind, encoded):
    frame = (np.indices((8, 12)).sum(axis=0) % 2 * 200).astype(dtype)
    if encoded:
        path = write_rows(tmp_path / "d.h5", key, [rlds.png(frame)] * 2)
    else:
        path = hdf5.write(tmp_path / "d.h5", {"action": hdf5.vectors(2), key: [frame] * 2})
    data = dr.open(path)
    assert data.fields[key].kind == kind
    assert set(np.unique(dr.Samples(data, {"x": dr.Window(key, size=(5, 7))})[0]["x"])) <= {0, 200}


def test_a_channels_first_frame_of_a_timestep_is_an_image(tmp_path):
    frames = hdf5.frames(3)
    data = dr.open(timesteps.write_values(tmp_path / "d.h5", "obs/front_rgb", frames.transpose(0, 3, 1, 2)))
    assert data.fields["obs/front_rgb"].kind == "image"
    assert_array_equal(data[0]["obs/front_rgb"][:], frames)


def test_rows_of_raw_pixels_are_frames_like_the_files_beside_them(tmp_path):
    key, red = "observations/rgb_images/camera_top", np.full((480, 640, 3), (255, 0, 0), np.uint8)
    data = dr.open(write_rows(tmp_path / "d.h5", key, [red[..., ::-1].tobytes(), rlds.png(red), bytes(red.size)]))
    assert_array_equal(data[0][key][:], [red, red, 0 * red])


@pytest.mark.parametrize(
    ("array", "is_found"),
    [
        (lambda steps: hdf5.frames(steps + 3), True),
        (lambda steps: hdf5.vectors(steps + 3), True),
        (lambda steps: np.zeros(steps, np.complex64), True),
        (lambda steps: np.eye(3), False),
    ],
)
def test_an_array_that_is_neither_a_field_nor_a_setting_is_a_finding(tmp_path, array, is_found):
    odd = {f"data/demo_{number}/odd": array(steps) for number, steps in enumerate((5, 7))}
    findings = dr.check(hdf5.write(tmp_path / "d.h5", hdf5.demos((5, 7)) | odd)).findings
    assert [one.field for one in findings if one.code == "unread-field"] == ["odd"] * is_found


def test_the_action_beside_a_trials_final_observation_is_no_step(tmp_path):
    actions = np.vstack([hdf5.vectors(4), np.full((1, 3), np.nan, np.float32)])
    arrays = {f"Trial{n}/actions": actions + n for n in range(2)} | {f"Trial{n}/q": hdf5.vectors(5) for n in range(2)}
    data = dr.check(hdf5.write(tmp_path / "d.h5", arrays)).sound()
    assert [len(episode) for episode in data] == [4, 4]
    assert_array_equal(data[0]["q"][4], hdf5.vectors(5)[4])
    last = dr.Samples(data, {"a": dr.Window("actions", offsets=range(2))})[3]
    assert_array_equal(last["a"], actions[[3, 3]])
    assert last["a_is_pad"].tolist() == [False, True]


def test_a_second_open_reads_no_trials_last_action(tmp_path, monkeypatch):
    path = hdf5.write(tmp_path / "d.h5", {"Trial0/actions": np.float32([[1], [2], [np.nan]])})
    assert len(dr.open(path)[0]) == 2
    monkeypatch.delattr("demoreel.formats.hdf5.episodes._ends_with_nan")
    assert len(dr.open(path)[0]) == 2


def test_numbered_arrays_of_one_length_are_episodes_unless_they_share_one(tmp_path):
    arrays = {f"{key}_{number}": hdf5.vectors(4) for key in ("actions", "states") for number in range(3)}
    assert [len(episode) for episode in dr.open(hdf5.write(tmp_path / "a.h5", arrays))] == [4, 4, 4]
    with pytest.raises(dr.DataError, match="may or may not be episodes"):
        dr.open(hdf5.write(tmp_path / "b.h5", arrays | {"camera": hdf5.frames(4)}))
