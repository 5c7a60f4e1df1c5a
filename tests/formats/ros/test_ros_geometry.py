"""Poses from /tf, point clouds, and Bayer frames."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

pytest.importorskip("rosbags")

import demoreel as dr
from builders import ros


def random_pose(seed):
    random = np.random.default_rng(seed)
    return np.concatenate([random.normal(size=3), Rotation.from_rotvec(random.normal(size=3)).as_quat()])


def matrix(pose):
    out = np.eye(4)
    out[:3, :3], out[:3, 3] = Rotation.from_quat(pose[3:]).as_matrix(), pose[:3]
    return out


def steps(count=5):
    return [ros.joints(step / 10, ["a"], [step]) for step in range(count)]


def arm():
    """A base on wheels with a fixed mount, a tool on that, and a camera on the base. Transforms arrive late."""
    messages = [*steps(), ros.transforms("/tf_static", 0.25, [("base", "mount", random_pose(9))], made=-100)]
    for step in range(5):
        links = [("/odom", "/base", random_pose(step)), ("base", "camera", random_pose(10 + step))]
        messages.append(ros.transforms("/tf", step / 10 + 0.02, links, made=step / 10))
        messages.append(ros.transforms("/tf", step / 10 + 0.03, [("mount", "tool", random_pose(20 + step))], step / 10))
    return ros.in_order(messages)


@pytest.mark.parametrize("kind", ["bag", "db3", "mcap storage"])
def test_poses_are_chained_from_the_root_or_from_a_chosen_frame(tmp_path, kind):
    path = ros.write(tmp_path / "x", kind, arm())
    from_root, from_camera = dr.open(path), dr.open(path, base_frame="camera")
    assert [key for key in from_root.fields if "tf" in key] == [
        f"tf/odom/{n}" for n in ("base", "camera", "mount", "tool")
    ]
    field = from_root.fields["tf/odom/tool"]
    assert (field.unit, [one.part for one in field.dimensions]) == ("m", [*"xyz", *["quat_xyzw"] * 4])
    for step in range(5):
        base, camera, mount, tool = (matrix(random_pose(seed)) for seed in (step, 10 + step, 9, 20 + step))
        assert_array_equal(from_root[0]["tf/odom/base"][step], random_pose(step))
        assert_allclose(matrix(from_root[0]["tf/odom/tool"][step]), base @ mount @ tool, atol=1e-12)
        assert_allclose(
            matrix(from_camera[0]["tf/camera/tool"][step]), np.linalg.inv(camera) @ mount @ tool, atol=1e-12
        )
        assert_allclose(matrix(from_camera[0]["tf/camera/odom"][step]), np.linalg.inv(base @ camera), atol=1e-12)
    with pytest.raises(dr.DataError, match="camera"):
        dr.open(path, base_frame="camra")


def test_each_link_is_interpolated_before_the_chain_is_made(tmp_path):
    turns = [[0, 0, 0, *Rotation.from_euler("z", degrees, degrees=True).as_quat()] for degrees in (0, 90)]
    messages = [ros.transforms("/tf", n / 5, [("a", "b", pose)]) for n, pose in enumerate(turns)]
    messages += [ros.transforms("/tf_static", 0, [("b", "c", [1, 0, 0, 0, 0, 0, 1])]), *steps(3)]
    data = dr.open(ros.write(tmp_path / "x", "db3", ros.in_order(messages)), align_by="interpolate")
    assert_allclose(data[0]["tf/a/c"][1][:3], [0.5**0.5, 0.5**0.5, 0])


def test_a_pose_is_absent_where_a_link_is_and_cuts_no_steps(tmp_path):
    messages = [ros.transforms("/tf", n / 10, [("a", "b", random_pose(n))]) for n in (2, 3, 4)]
    messages += [ros.transforms("/tf", 0.5, [("a", "b", np.zeros(7))]), *steps(12)]
    [episode] = dr.open(ros.write(tmp_path / "x", "db3", ros.in_order(messages)))
    assert (len(episode), np.flatnonzero(~np.isnan(episode["tf/a/b"][:]).all(axis=1)).tolist()) == (12, [2, 3, 4])


def test_a_frame_with_two_parents_or_in_a_loop_is_not_read(tmp_path):
    links = [(*pair, random_pose(0)) for pair in ("ab", "ac", "bc", "cd", "xy", "yx")]
    data = dr.open(ros.write(tmp_path / "x", "db3", [ros.transforms("/tf", n / 10, links) for n in range(3)]))
    assert [key for key in data.fields if "tf" in key] == ["tf/a/b"]
    with pytest.raises(dr.DataError, match="more than one parent"):
        data.fields["tf/d"]


def test_foxglove_s_transforms_in_ros(tmp_path):
    link = {"parent_frame_id": "a", "child_frame_id": "b", "translation": {"x": 2.0}, "rotation": {"w": 1.0}}
    messages = [ros.Sent("/one", 0, "foxglove_msgs/FrameTransform", link), *steps()]
    others = {"transforms": [link | {"parent_frame_id": "b", "child_frame_id": "c"}]}
    messages.insert(0, ros.Sent("/many", 0, "foxglove_msgs/FrameTransforms", others))
    assert dr.open(ros.write(tmp_path / "x", "mcap", messages))[0]["tf/a/c"][4].tolist() == [4, 0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize("kind", ["bag", "db3", "mcap storage"])
def test_clouds_are_filled_with_nan_up_to_the_largest_in_any_bag(tmp_path, kind):
    counts = [(2, 3, 0), (4, 1, 2)]
    for bag, own in enumerate(counts):
        clouds = [ros.cloud("/lidar", step / 10, ros.points(count)) for step, count in enumerate(own)]
        ros.write(tmp_path / str(bag), kind, ros.in_order(clouds + steps(3)))
    data = dr.open(tmp_path)
    assert (data.fields["lidar/points"].shape, data.fields["lidar/points"].unit) == ((4, 3), "m")
    for episode, own in zip(data, counts, strict=True):
        for step, count in enumerate(own):
            true = ros.points(count)
            expected = {"points": np.stack([true[axis] for axis in "xyz"], 1), "ring": true["ring"]}
            for name, values in (expected | {"rgb": np.tile([255, 128, 1], (count, 1))}).items():
                assert_array_equal(episode[f"lidar/{name}"][step][:count], values)
                assert np.isnan(episode[f"lidar/{name}"][step][count:]).all()
    assert not [finding for finding in dr.check(data, deep=True).findings if finding.severity == "error"]


def test_a_cloud_with_padded_rows_in_big_endian(tmp_path):
    true = ros.points(6)
    swapped = true.astype(true.dtype.newbyteorder(">")).reshape(2, 3)
    [episode] = dr.open(ros.write(tmp_path / "x", "db3", [ros.cloud("/lidar", 0, swapped, padding=5)]))
    assert_array_equal(episode["lidar/points"][0][:, 1], true["y"])
    assert episode["lidar/rgb"][0][0].tolist() == [255, 128, 1]


def mosaic(colour, pattern):
    out = np.empty(colour.shape[:2], colour.dtype)
    for site, letter in enumerate(pattern):
        out[site // 2 :: 2, site % 2 :: 2] = colour[site // 2 :: 2, site % 2 :: 2, "rgb".index(letter)]
    return out


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_bayer_frames_come_in_true_colour(tmp_path, pattern):
    rows, columns = np.mgrid[:7, :10]
    colour = np.uint8([200 + 2 * rows, 100 + 4 * columns, 2 * rows + 2 * columns]).transpose(
        1, 2, 0
    )  # planes are exact
    stored = mosaic(colour, pattern)
    messages = [
        ros.image("/raw", 0, stored, f"bayer_{pattern}8", padding=3),
        ros.image("/deep", 0, (stored * np.uint16(256)).astype(">u2"), f"bayer_{pattern}16"),
        ros.compressed("/png", 0, ros.encoded(stored), f"bayer_{pattern}8; png compressed "),
    ]
    [episode] = dr.open(ros.write(tmp_path / "x", "db3", messages))
    for key, scale in {"raw": 1, "deep": 256, "png": 1}.items():
        assert_array_equal(episode[key][0][1:-1, 1:-1] / scale, colour[1:-1, 1:-1])
        assert_allclose(episode[key][0] / scale, colour, atol=4)
