"""The folders of known recorders, written as their sources write them, open with no option and at any level."""

import sys
import warnings
from datetime import datetime, timedelta
from types import ModuleType

import av
import h5py
import numpy as np
import pytest
from PIL import Image

import demoreel as dr
from builders.folders import (
    LENGTHS,
    TASK,
    actions,
    dump,
    encoded,
    frame,
    made,
    steps_shown,
    stills,
    unix_times,
    video,
)
from demoreel.dataset.view import view_of

EPISODES = (0, 1)


def h5(path, arrays, **attributes):
    with h5py.File(made(path), "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)


def depth_png(path, value):
    Image.fromarray(np.full((16, 32), value, np.uint16)).save(made(path))


def tasks(data):
    return [episode["task"][0] for episode in data]


def recorder_of(data):
    return view_of(data).source.meaning.recorder


def ids(data):
    return [episode.id for episode in data]


def assert_sound(data, recorder, camera):
    """Both episodes are whole, and frame t is step t."""
    assert (recorder_of(data), [len(episode) for episode in data]) == (recorder, list(LENGTHS[:2]))
    assert steps_shown(data[1][camera][:], 1)[: LENGTHS[1]] == list(range(LENGTHS[1]))
    assert [finding.code for finding in dr.check(data).findings if finding.severity == "error"] == []


def test_bridge(tmp_path):
    for e in EPISODES:
        home, steps = tmp_path / f"2023-03-15_14-35-28/raw/traj_group0/traj{e}", LENGTHS[e]
        for camera in ("images0", "images1"):
            stills(home / camera, e, "im_{}.jpg", steps + 1)
        times = [ms / 1000 for ms in unix_times(e, 1000, steps + 1, rate=5)]
        dump(home / "obs_dict.pkl", {"full_state": actions(e, steps + 1, 7) + 0.5, "time_stamp": times})
        rows = actions(e, width=7)
        dump(home / "policy_out.pkl", [{"actions": row, "new_robot_transform": np.eye(4)} for row in rows])
        (home / "lang.txt").write_text(f"{TASK}\nconfidence: 1\n")
    data = dr.open(tmp_path)
    assert_sound(data, "Bridge raw", "images1")
    assert (data.roles.action, data.roles.state, data.fps, tasks(data)) == (("action",), ("full_state",), 5, [TASK] * 2)
    assert data[1]["action"][:].tolist() == rows.tolist()
    assert ids(dr.open(home)) == ["traj1"]
    dump(home / "policy_out.pkl", list(rows))  # as other collections have them
    dump(home / "obs_dict.pkl", {"full_state": actions(1, steps + 1, 7), "time_stamp": times, "env_done": [0] * 9})
    with warnings.catch_warnings():
        warnings.simplefilter("error", dr.DataWarning)
        assert dr.open(tmp_path)[1]["action"][:].tolist() == rows.tolist()
    for picture in (home / "images1").iterdir():
        picture.unlink()
    report = dr.check(tmp_path)
    assert (len(report.sound()), "absent-field" in {one.code for one in report.findings}) == (2, True)
    (home / "policy_out.pkl").unlink()
    with pytest.warns(dr.DataWarning, match="policy_out.pkl is missing"):
        dr.open(tmp_path)


def test_droid_names_its_cameras_and_matches_frames_by_number(tmp_path):
    for e in EPISODES:
        home = tmp_path / f"success/2023-07-07/Fri_Jul__7_09:4{e}:00_2023".replace(":", "_")
        arrays = {"observation/timestamp/control/step_start": unix_times(e, 1000, rate=15)}
        for name, width in (("cartesian_position", 6), ("cartesian_velocity", 6), ("gripper_position", 1)):
            values = actions(e, width=width).squeeze()
            arrays |= {f"action/{name}": values, f"observation/robot_state/{name}": values + 0.5}
        h5(home / "trajectory.h5", arrays, current_task=TASK)
        dump(home / "metadata_lab.json", {"wrist_cam_serial": f"1{e}", "ext1_cam_serial": f"2{e}"})
        for serial in (f"1{e}", f"2{e}"):
            video(home / f"recordings/MP4/{serial}.mp4", e)
    data = dr.open(tmp_path)
    assert_sound(data, "DROID", "wrist")
    assert (sorted(data.roles.cameras), data.fps) == (["ext1", "wrist"], 15)
    assert data.roles.action == ("action/cartesian_position", "action/gripper_position")
    assert sorted(dr.open(home / "trajectory.h5").roles.cameras) == ["ext1", "wrist"]


@pytest.mark.filterwarnings("error::demoreel.DataWarning")
def test_droid_from_several_robots_is_whole_and_converts(tmp_path):
    for e in EPISODES:
        home, times = tmp_path / f"raw/lab{e}/success/2023-07-07/Fri_Jul__7_09_42_23_2023", unix_times(e, 1000, rate=15)
        arrays = {"observation/timestamp/control/step_start": times}
        for name in (
            "action/cartesian_position",
            "action/cartesian_velocity",
            "observation/robot_state/cartesian_position",
        ):
            arrays[name] = actions(e, width=6)
        for kind, serial in enumerate((f"1{e}", f"2{e}")):
            arrays[f"observation/camera_type/{serial}"] = np.full(LENGTHS[e], kind)
            arrays[f"observation/camera_extrinsics/{serial}_left_gripper_offset"] = actions(e, width=6) + kind
            arrays[f"observation/timestamp/cameras/{serial}_read_start"] = times
            for name in (serial, f"{serial}-stereo"):
                video(home / f"recordings/MP4/{name}.mp4", e, LENGTHS[e] - 1)
        for name in ("trajectory.h5", "trajectory_im128.h5"):
            h5(home / name, arrays)
        dump(home / "metadata_lab.json", {"wrist_cam_serial": f"1{e}", "ext1_cam_serial": f"2{e}"})
    data = dr.open(tmp_path / "raw")
    assert steps_shown(data[1]["ext1"][:], 1) == list(range(len(data[1]))) == list(range(LENGTHS[1] - 1))
    assert [episode["observation/camera_extrinsics/ext1_left_gripper_offset"][0][0] for episode in data] == [1, 101]
    assert (data[1]["observation/camera_type/ext1"][0], len(dr.check(data).sound())) == (1, 2)
    assert len(dr.open(dr.convert(data, tmp_path / "out", "hdf5"))) == 2
    (home / "metadata_lab.json").unlink()
    with pytest.warns(dr.DataWarning, match="lab1.* has no metadata with an entry like"):
        data = dr.open(tmp_path / "raw")
    assert (sorted(data.roles.cameras), ids(dr.check(data).sound())) == (["ext1", "wrist"], ids(data)[:1])


def write_agibot(root):
    for task, e in ((327, 0), (327, 1), (352, 2)):
        steps, arrays = LENGTHS[e], {"timestamp": unix_times(e, 10**9, rate=30), "state/robot/position": np.zeros(0)}
        if task == 352:  # in which the robot drives
            arrays["state/robot/position"] = actions(e)
        for part, width in (("joint", 14), ("effector", 2), ("end", 6)):
            arrays[f"state/{part}/position"] = actions(e, width=width) + 0.5
            arrays[f"action/{part}/position"] = actions(e, width=width)
            arrays[f"action/{part}/index"] = np.arange(steps - 2)  # a whole action has an index too
            if e == 1:
                arrays[f"action/{part}/position"] = actions(e, width=width)[[2, 3, 5]]
                arrays[f"action/{part}/index"] = np.zeros(0) if part == "end" else [2, 3, 5]
        h5(root / f"proprio_stats/{task}/{600 + e}/proprio_stats.h5", arrays)
        for camera in ("hand_left", "head", "back_left_fisheye"):
            video(root / f"observations/{task}/{600 + e}/videos/{camera}_color.mp4", e)
        for step in range(steps):
            depth_png(root / f"observations/{task}/{600 + e}/depth/head_depth_{step:06d}.png", 1000 + step)
    skills = {"action_config": [{"start_frame": 1, "end_frame": 3, "action_text": "reach", "skill": "Pick"}]}
    for task, own in ((327, (601, 600)), (352, (602,))):
        about = [{"episode_id": number, "task_name": f"task {task}", "label_info": skills} for number in own]
        dump(root / f"task_info/task_{task}.json", about)


@pytest.mark.parametrize("level", ["observations/327", "proprio_stats/327"])
def test_agibot_gathers_a_task_and_fills_its_sparse_actions(tmp_path, level):
    write_agibot(tmp_path)
    data = dr.open(tmp_path / level)
    assert_sound(data, "AgiBot World", "head_color")
    assert (data.fps, tasks(data), data.roles.cameras[0]) == (30, ["task 327"] * 2, "head_color")
    assert data.roles.action == ("action/joint/position", "action/effector/position")
    whole, sparse = data
    assert whole["action/joint/position"][:].tolist() == actions(0, width=14).tolist()
    for part in ("joint", "end"):
        assert sparse[f"action/{part}/position"][:][:, 0].tolist() == [100.5, 101.5, 102, 103, 104.5, 105, 106.5, 107.5]
    assert sparse["action/effector/position"][:][:, 0].tolist() == [102, 102, 102, 103, 103, 105, 105, 105]
    assert sparse["subtask"][:4].tolist() == ["", "reach", "reach", ""]
    assert (sparse["head_depth"][3].max(), data.fields["head_depth"].unit) == (1003, "mm")


@pytest.mark.filterwarnings("error::demoreel.DataWarning")
def test_agibot_opens_whole_and_by_episode(tmp_path):
    write_agibot(tmp_path)
    assert ids(dr.open(tmp_path)) == ["327/600", "327/601", "352/602"]
    for level in ("observations/352/602", "observations/352/602/videos", "proprio_stats/352/602/proprio_stats.h5"):
        data = dr.open(tmp_path / level)
        assert (tasks(data), len(data.roles.cameras), len(data[0])) == (["task 352"], 3, LENGTHS[2])


def write_robotwin(home):
    for e in EPISODES:
        jpegs = np.array([encoded(e, step) for step in range(LENGTHS[e])])
        arrays = {"joint_action/vector": actions(e, width=14), "observation/head_camera/rgb": jpegs}
        h5(home / f"data/episode{e}.hdf5", arrays)
        dump(home / f"instructions/episode{e}.json", {"seen": [f"{home.parent.name} {e}", "grab"], "unseen": ["lift"]})
        video(home / f"video/episode{e}.mp4", e)
    dump(home / "scene_info.json", {f"episode_{e}": {"texture": e} for e in EPISODES})


def test_robotwin_has_its_instructions_and_the_ids_of_its_files(tmp_path):
    write_robotwin(home := tmp_path / "hammer/demo_clean")
    for path in (tmp_path, home, home / "data"):
        data = dr.open(path)
        assert_sound(data, "RoboTwin 2", "observation/head_camera/rgb")
        assert (tasks(data), ids(data)) == (["hammer 0", "hammer 1"], ["episode0", "episode1"])
    assert (data[1].meta["unseen"], data[1].meta["scene/texture"]) == (["lift"], 1)
    one = dr.open(home / "data/episode1.hdf5")
    assert (tasks(one), ids(one)) == (["hammer 1"], ["episode1"])
    write_robotwin(tmp_path / "stack/demo_clean")
    assert tasks(dr.open(tmp_path)) == ["hammer 0", "hammer 1", "stack 0", "stack 1"]


def write_robomind(home, width=8):
    for e in EPISODES:
        arrays = {f"{arm}/joint_position": actions(e, width=width) for arm in ("master", "puppet")}
        arrays["puppet/end_effector"] = actions(e, width=6)
        arrays["observations/rgb_images/camera_top"] = np.array([encoded(e, step) for step in range(LENGTHS[e])])
        h5(home / f"pick/success_episodes/train/0926_17{e}044/data/trajectory.hdf5", arrays)


@pytest.mark.parametrize("folder", ["", "static/"])
def test_robomind_finds_its_instructions_above_any_level(tmp_path, folder):
    write_robomind(robot := tmp_path / "benchmark1_0/h5_franka_3rgb")
    levels = [tmp_path, robot, robot / "pick", robot / "pick/success_episodes/train", *sorted(robot.rglob("*.hdf5"))]
    without = [ids(dr.open(level)) for level in levels]
    table = made(tmp_path / f"{folder}RoboMIND_v1_2_instr.csv")
    for text in ("old", "pick it, and put it down"):
        table.write_text(f',task,instruction\n0,place,other\n1,pick,"{text}"\n2,pick,"{text}"\n')
        assert [set(tasks(dr.open(level))) for level in levels] == [{text}] * len(levels)
    assert [ids(dr.open(level)) for level in levels] == without
    assert_sound(dr.open(robot), "RoboMIND, Franka", "observations/rgb_images/camera_top")
    write_robomind(tmp_path / "benchmark1_0/h5_ur_1rgb", width=7)
    with pytest.raises(dr.DataError, match="is not one dataset"):
        dr.open(tmp_path)
    table.unlink()
    assert tasks(dr.open(robot)) == ["", ""]


def test_egodex_takes_the_description_of_the_direction_that_was_done(tmp_path):
    for e in EPISODES:
        poses = {
            f"transforms/{name}": np.ones((LENGTHS[e], 4, 4), "f4") for name in ("camera", "leftHand", "rightHand")
        }
        more = {"confidences/leftHand": np.ones(LENGTHS[e])} if e else {}
        about = {"llm_type": "reversible", "llm_description": "open", "llm_description2": "close"}
        arrays = poses | more | {"camera/intrinsic": np.eye(3)}
        h5(tmp_path / f"test/lid/{e}.hdf5", arrays, **about, which_llm_description=e + 1)
        video(tmp_path / f"test/lid/{e}.mp4", e)
    data = dr.open(tmp_path)
    assert (recorder_of(data), steps_shown(data[1]["video"][:3], 1)) == ("EgoDex", [0, 1, 2])
    assert (tasks(data), data.fps, data.roles.action) == (["open", "close"], 30, ())
    assert steps_shown(dr.open(tmp_path / "test/lid/1.hdf5")[0]["video"][:2], 1) == [0, 1]


def test_files_that_are_only_named_like_a_recorders_get_none_of_its_facts(tmp_path):
    for e in EPISODES:
        h5(tmp_path / f"a/{e}.hdf5", {"action": actions(e)})
        video(tmp_path / f"a/{e}.mp4", e)
        for step, row in enumerate(actions(e)):
            dump(tmp_path / f"b/episode_{e}/{step}.pkl", {"action": row, "joint_positions": row})
    for name in "ab":
        data = dr.open(tmp_path / name)
        assert (recorder_of(data), data.fps, data.roles.action) == (None, None, ("action",))


def test_airexo_lines_its_devices_up_with_the_first_camera(tmp_path):
    for e in EPISODES:
        scene, times = tmp_path / f"task_0001/scene_000{e}", unix_times(e, 1000, rate=20)
        for serial, late, depth in (("105422061350", 0, 1000), ("f0172289", 7, 4002)):
            stills(scene / f"cam_{serial}/color", e, "{}.png", number=(np.array(times) + late).item)
            for time in times:
                depth_png(scene / f"cam_{serial}/depth/{time + late}.png", depth)
        fast = np.arange(times[0] - 102, times[-1] + 100, 10)
        h5(scene / "lowdim/robot_left.h5", {"timestamp": fast, "tcp_pose": np.outer(fast - times[0], np.ones(7))})
        width = np.arange(LENGTHS[e], dtype="f4")
        h5(scene / "lowdim/gripper_left.h5", {"timestamp": np.add(times, 11), "width": width, "action": width})
    data = dr.open(tmp_path)
    assert_sound(data, "AirExo-2", "cam_f0172289/color")
    assert (data.fps, data.roles.state, data.roles.action) == (20, ("robot_left/tcp_pose", "gripper_left/width"), ())
    assert data[1]["robot_left/tcp_pose"][:3][:, 0].tolist() == [-2, 48, 98]
    depths = {key: (data[0][key][0].max(), own.unit) for key, own in data.fields.items() if own.kind == "depth"}
    assert depths == {"cam_105422061350/depth": (1000, "mm"), "cam_f0172289/depth": (1000.5, "mm")}
    assert ids(dr.open(scene)) == ["scene_0001"]


def test_calvin_is_cut_into_episodes_with_instructions_for_stretches(tmp_path):
    home, firsts = tmp_path / "task_D_D/training", (358482, 358482 + LENGTHS[0])
    for e in EPISODES:
        for step, row in enumerate(actions(e, width=7)):
            pictures = {"rgb_static": frame(e, step), "depth_static": np.ones((16, 32), "f4")}
            values = {"actions": row, "rel_actions": row / 1000, "robot_obs": np.zeros(15)}
            dump(home / f"episode_{firsts[e] + step:07d}.npz", pictures | values)
    dump(home / "ep_start_end_ids.npy", np.array([(firsts[e], firsts[e] + LENGTHS[e] - 1) for e in (1, 0)]))
    language = {"ann": [TASK], "task": ["lift"], "emb": np.zeros((1, 1, 384), "f4")}
    spans = [(np.int64(firsts[1] + 1), np.int64(firsts[1] + 2))]
    dump(home / "lang_annotations/auto_lang_ann.npy", {"language": language, "info": {"indx": spans}})
    for level in (tmp_path, home):
        data = dr.open(level)
        assert_sound(data, "CALVIN", "rgb_static")
        assert data[1]["task"][:4].tolist() == ["", TASK, TASK, ""]
    assert (data.fps, data.roles.action, data.fields["depth_static"].unit) == (30, ("actions",), "m")


def write_rlbench(home, monkeypatch, e):
    """Pickle objects of classes that are gone when the file is read."""
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "rlbench", module := ModuleType("rlbench"))
        for name in ("Demo", "Observation"):
            setattr(module, name, type(name, (), {"__module__": "rlbench"}))
        demo = module.Demo()
        demo.random_seed, demo._observations = np.random.RandomState(0).get_state(), []
        for step, row in enumerate(actions(e, width=7)):
            misc = {"front_camera_near": 0.5, "front_camera_far": 4.5 + step, "joint_poses": [np.zeros(7)] * 7}
            misc |= {"joint_position_action": np.append(row, 1)} if step else {}
            demo._observations.append(one := module.Observation())
            vars(one).update(front_rgb=None, front_depth=None, joint_positions=row, gripper_open=1.0, misc=misc)
            Image.new("RGB", (32, 16), (64, 0, 0)).save(made(home / f"front_depth/{step}.png"))  # a quarter of the way
            Image.new("RGB", (32, 16), (31, 0, 0)).save(made(home / f"front_mask/{step}.png"))
        dump(home / "low_dim_obs.pkl", demo)
    stills(home / "front_rgb", e, "{}.png")


@pytest.mark.parametrize("described", ["variation{e}", "variation{e}/episodes/episode0"], ids=["rlbench", "peract"])
def test_rlbench_gives_depth_in_metres(tmp_path, monkeypatch, described):
    for e in EPISODES:
        write_rlbench(home := tmp_path / f"reach/variation{e}/episodes/episode0", monkeypatch, e)
        dump(tmp_path / "reach" / described.format(e=e) / "variation_descriptions.pkl", [f"reach {e}", "touch"])
    data = dr.open(tmp_path)
    assert_sound(data, "RLBench", "front_rgb")
    assert (tasks(data), data.roles.state) == (["reach 0", "reach 1"], ("joint_positions", "gripper_open"))
    assert (data.roles.action, data.roles.cameras, data.fields["front_depth"].unit) == ((), ("front_rgb",), "m")
    assert np.allclose(data[1]["front_depth"][:3].mean(axis=(1, 2, 3)), [1.5, 1.75, 2])
    assert (ids(dr.open(home)), tasks(dr.open(home))) == (["episode0"], ["reach 1"])


def depth_video(path, millimetres):
    with av.open(str(made(path)), "w") as file:
        stream = file.add_stream("libx264rgb", rate=10, options={"crf": "0"}, width=32, height=32, pix_fmt="rgb24")
        for value in millimetres:
            halves = np.repeat(np.array([value % 256, value // 256], np.uint8), 16 * 32 * 3).reshape(32, 32, 3)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(halves, format="rgb24")))
        file.mux(stream.encode())


@pytest.mark.parametrize("forms", [["videos"], ["stills"], ["videos", "stills"]], ids="+".join)
def test_rh20t_lines_its_cameras_up_by_time(tmp_path, forms):
    for e in EPISODES:
        scene = tmp_path / f"RH20T_cfg1/task_000{e}_user_0001_scene_0001_cfg_0001"
        own = unix_times(e, 1000)
        times = {"036422060215": own, "f0172289": [own[0] - 80, *(time + 20 for time in own)]}
        for serial, stamps in times.items():
            camera, depths = scene / f"cam_{serial}", range(1000, 1000 + len(stamps))
            if "videos" in forms:
                video(camera / "color.mp4", e, len(stamps))
                depth_video(camera / "depth.mp4", depths)
                dump(camera / "timestamps.npy", {"color": stamps, "depth": stamps})
            for time, depth in zip(stamps, depths, strict=True) if "stills" in forms else ():
                depth_png(camera / f"depth/{time}.png", depth * (4 if serial.startswith("f") else 1))
            if "stills" in forms:
                stills(camera / "color", e, "{}.jpg", len(stamps), stamps.__getitem__)
        rows = {serial: {time: np.full(7, time - own[0], float) for time in stamps} for serial, stamps in times.items()}
        poses = {
            serial: [{"timestamp": time, "tcp": row, "robot_ft": np.zeros(6)} for time, row in reversed(one.items())]
            for serial, one in rows.items()
        }
        grips = {
            serial: {
                np.int64(time): {"gripper_command": [80.0, 0, time], "gripper_info": [79.0, 0, time]} for time in one
            }
            for serial, one in times.items()
        }
        for name, value in (("tcp_base", poses), ("tcp", poses), ("joint", rows), ("gripper", grips)):
            dump(scene / f"transformed/{name}.npy", value)
        dump(scene / "metadata.json", {"rating": 8})
    dump(
        tmp_path / "task_description.json",
        {f"task_000{e}": {"task_description_english": "?" if e else TASK} for e in EPISODES},
    )
    data = dr.open(tmp_path / "RH20T_cfg1")
    assert_sound(data, "RH20T", "cam_036422060215/color")
    assert (tasks(data), data.fps, data.roles.state, len(data.roles.cameras)) == ([TASK, ""], 10, ("tcp_base/tcp",), 2)
    assert steps_shown(data[0]["cam_f0172289/color"][:3], 0) == [1, 2, 3]
    for key, wanted in (("tcp_base/tcp", [0, 100]), ("joint", [0, 100]), ("cam_f0172289/tcp", [20, 120])):
        assert data[0][key][:2][:, 0].tolist() == wanted
    assert data[0]["gripper_command"][0][0] == 80
    depths = {key: (data[0][key][2].mean(), own.unit) for key, own in data.fields.items() if own.kind == "depth"}
    assert depths == {"cam_036422060215/depth": (1002, "mm"), "cam_f0172289/depth": (1003, "mm")}
    assert ids(dr.open(scene)) == [scene.name]


def test_unitree_joins_the_parts_that_the_robot_has(tmp_path):
    def parts(row):
        arms = {f"{side}_arm": {"qpos": row, "qvel": []} for side in ("left", "right")}
        return arms | {"left_ee": {"qpos": []}, "right_ee": {"qpos": row[:1]}, "body": {"qpos": []}}

    for e in EPISODES:
        stills(tmp_path / f"episode_000{e}/colors", e, "{:06d}_color_0.jpg")
        steps = [
            {"idx": step, "colors": {"color_0": f"colors/{step:06d}_color_0.jpg"}, "depths": {}, "tactiles": None}
            | {"states": parts(row + 0.5), "actions": parts(row)}
            for step, row in enumerate(actions(e, width=7))
        ]
        about = {"info": {"image": {"fps": 25}}, "text": {"goal": TASK, "desc": "other"}}
        dump(tmp_path / f"episode_000{e}/data.json", about | {"data": steps})
    data = dr.open(tmp_path)
    assert_sound(data, "Unitree xr_teleoperate", "colors/color_0")
    assert data.roles.action == ("actions/left_arm/qpos", "actions/right_arm/qpos", "actions/right_ee/qpos")
    assert (data.fps, tasks(data), "tactiles" in data.fields) == (25, [TASK] * 2, False)
    dump(tmp_path / "episode_0002/data.json", about | {"data": []})
    with pytest.warns(dr.DataWarning, match="episode_0002/data.json has no steps"):
        assert len(dr.open(tmp_path)) == 2


@pytest.mark.parametrize("action", ["control", "actions"])
def test_gello_orders_its_steps_by_the_time_in_their_names(tmp_path, action):
    for e in EPISODES:
        for step, row in enumerate(actions(e, width=7)):
            time = datetime(2024, 3, 5, 14, e, 59, 900000) + timedelta(milliseconds=50 * step)  # one has no fraction
            robot = {"joint_positions": row + 0.5, "joint_velocities": row, "ee_pos_quat": np.zeros(7)}
            robot |= {"gripper_position": np.array(0.5), action: row}
            cameras = {"wrist_rgb": frame(e, step)[:, :, ::-1], "wrist_depth": np.ones((16, 32, 1), np.uint16)}
            name = time.isoformat().replace(":", "_" if sys.platform == "win32" else ":")
            dump(tmp_path / f"gello/0305_140{e}59/{name}.pkl", robot | cameras)
    data = dr.open(tmp_path)
    assert_sound(data, "GELLO", "wrist_rgb")
    assert (data.roles.action, data.roles.state, data.fps) == ((action,), ("joint_positions",), 20)
    assert data[1][action][:].tolist() == actions(1, width=7).tolist()
    assert data.fields["wrist_depth"].kind == "depth"


def test_files_above_the_opened_folder_are_found_in_a_bucket(tmp_path, s3):
    write_agibot(tmp_path / "agibot")
    data = dr.open(s3.put(tmp_path / "agibot") + "/observations/327")
    assert (ids(data), tasks(data)) == (["327/600", "327/601"], ["task 327"] * 2)
    assert data[0]["state/joint/position"][0][0] == 0.5


@pytest.mark.parametrize("is_tagged", [False, True])
def test_grey_depth_video_is_read_exactly_or_left_out(tmp_path, is_tagged):
    with av.open(str(made(tmp_path / "0/depth.mp4")), "w") as file:
        stream = file.add_stream("libx264", rate=10, options={"crf": "0"}, width=32, height=32, pix_fmt="gray")
        stream.codec_context.color_range = 2 * is_tagged
        halves = np.repeat(np.array([1000 % 256, 1000 // 256], np.uint8), 16 * 32).reshape(32, 32)
        file.mux(stream.encode(av.VideoFrame.from_ndarray(halves, format="gray")) + stream.encode())
    streams = [{"files": "{episode}/depth.mp4", "key": "depth", "decode": "depth_in_halves"}]
    dump(tmp_path / "demoreel-layout.json", {"version": 1, "stream": streams})
    if is_tagged:
        assert (dr.open(tmp_path)[0]["depth"][0] == 1000).all()
    else:
        with pytest.raises(dr.DataError, match=r"depth\.mp4.*full range.*h264_metadata"):
            dr.open(tmp_path)
