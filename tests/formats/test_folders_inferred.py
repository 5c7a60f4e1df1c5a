"""Home-made folders open with no option, and give the right values or say why not."""

import base64
import json
import pickle
import shutil
from collections import deque

import numpy as np
import pytest

import demoreel as dr
from builders.folders import (
    LENGTHS,
    TASK,
    action_table,
    actions,
    dump,
    encoded,
    film,
    frame,
    frames,
    made,
    named,
    steps_shown,
    still,
    stills,
    table,
    unix_times,
    video,
)
from demoreel.dataset.view import view_of

WORDS = ("lift", "push_left", "push_right")
LAYOUTS = {}


def layout(*cameras, action="action"):
    """Register a function that writes one episode."""

    def register(write):
        LAYOUTS[write.__name__] = write, cameras, action
        return write

    return register


def steps_of(e, **more):
    return [{"action": row.tolist()} | {key: own(t) for key, own in more.items()} for t, row in enumerate(actions(e))]


@layout("cam0", "cam1")
def folder_for_each_episode(root, e):
    action_table(root / f"episode_{e}/actions.csv", e)
    stills(root / f"episode_{e}/cam0", e)
    stills(root / f"episode_{e}/cam1", e)


@layout("birdseye", action="actions")
def folder_for_each_stream(root, e):
    dump(root / f"actions/ep{e}.npy", actions(e))
    dump(root / f"states/ep{e}.npy", actions(e) + 0.5)
    stills(root / f"birdseye/ep{e}", e)


@layout("top", "wrist")
def camera_after_the_number(root, e):
    action_table(root / f"demo{e}/data.csv", e)
    stills(root / f"demo{e}", e, "frame_{}_wrist.png", number=lambda step: step + 8)
    stills(root / f"demo{e}", e, "frame_{}_top.png", number=lambda step: step + 8)


@layout("color_0", "color_1")
def camera_number_after_the_step(root, e):
    action_table(root / f"{e:03d}/log.csv", e)
    stills(root / f"{e:03d}/images", e, "{:06d}_color_0.jpg")
    stills(root / f"{e:03d}/images", e, "{:06d}_color_1.jpg")


@layout("camera_0", "camera_1")
def numbered_camera_folders(root, e):
    action_table(root / f"{e}/log.csv", e)
    stills(root / f"{e}/0", e)
    stills(root / f"{e}/1", e)


@layout("image")
def video_beside_csv(root, e):
    action_table(root / f"episode_{e}.csv", e)
    video(root / f"episode_{e}.mp4", e)


@layout("front", "wrist")
def videos_beside_parquet(root, e):
    dump(root / f"episode_{e}.parquet", {"action": actions(e).tolist()})
    video(root / f"episode_{e}_front.mp4", e)
    video(root / f"episode_{e}_wrist.mp4", e)


@layout("cam0", "cam1")
def videos_by_camera(root, e):
    action_table(root / f"data/{e}.csv", e)
    video(root / f"videos/cam0/{e:04d}.mp4", e)
    video(root / f"videos/cam1/{e:04d}.mp4", e)


@layout("video", action="actions")
def kind_before_the_number(root, e):
    dump(root / f"actions_{e}.npy", actions(e))
    dump(root / f"meta_{e}.json", {"success": True})
    video(root / f"video_{e}.mp4", e)


@layout("image")
def episodes_named_by_words(root, e):
    action_table(root / f"{WORDS[e]}.csv", e)
    video(root / f"{WORDS[e]}.mp4", e)


@layout("zed")
def folders_named_by_words(root, e):
    action_table(root / f"2024-05-01/{WORDS[e]}/robot/log.csv", e)
    stills(root / f"2024-05-01/{WORDS[e]}/zed", e)


@layout("rgb")
def folders_named_by_date(root, e):
    action_table(root / f"2024-05-01_10-1{e}-00/robot.csv", e)
    stills(root / f"2024-05-01_10-1{e}-00/rgb", e, number=lambda step: step + 1)


@layout("image")
def files_named_by_date(root, e):
    action_table(root / f"20240501_101{e}00.csv", e)
    video(root / f"20240501_101{e}00.mp4", e)


@layout("image")
def task_before_the_number(root, e):
    name = ("pick_1", "pick_2", "place_1")[e]
    action_table(root / f"{name}.csv", e)
    video(root / f"{name}.mp4", e)


@layout("image")
def everything_in_one_folder(root, e):
    action_table(root / f"ep{e}.csv", e)
    stills(root, e, f"ep{e}_step{{}}.jpg")


@layout("images")
def numbers_that_run_through_all_episodes(root, e):
    action_table(root / f"traj_{e}/log.csv", e)
    stills(root / f"traj_{e}/images", e, number=lambda step: step + 50 + sum(LENGTHS[:e]))


@layout("cam")
def tasks_and_splits(root, e):
    home = root / ("train/lift/0", "train/push/0", "val/lift/0")[e]
    action_table(home / "log.csv", e)
    stills(home / "cam", e)


@layout("images")
def splits_inside_streams(root, e):
    name = ("train/0", "train/1", "val/0")[e]
    action_table(root / f"labels/{name}.csv", e)
    stills(root / f"images/{name}", e)


def timed(scale, spell=str):
    def write(root, e):
        fast = unix_times(e, scale, 5 * LENGTHS[e], 50)
        values = np.repeat(actions(e), 5, axis=0) + (np.arange(len(fast)) % 5 > 0)[:, None] * 1000
        table(root / f"run{e}/robot.csv", {"timestamp": list(map(spell, fast))} | named(values))
        stills(root / f"run{e}/cam", e, "{}.jpg", number=lambda step: spell(unix_times(e, scale)[step]))

    return write, ("cam",), "action"


LAYOUTS["times_in_seconds"] = timed(1000, lambda ms: f"{ms / 1000:.3f}")
LAYOUTS["times_in_milliseconds"] = timed(1000)
LAYOUTS["times_in_nanoseconds"] = timed(10**9)


@layout("cam")
def number_and_time_in_a_name(root, e):
    action_table(root / f"episode_{e}/log.csv", e)
    stills(root / f"episode_{e}/cam", e, "{}.jpg", number=lambda step: f"{step:04d}_{unix_times(e, 1000)[step]}")


@layout("wrist")
def video_with_a_table_of_times(root, e):
    fast = unix_times(e, 1000, 5 * LENGTHS[e], 50)
    table(root / f"episode_{e}/robot.csv", {"time_ms": fast} | named(np.repeat(actions(e), 5, axis=0)))
    table(root / f"episode_{e}/wrist_timestamps.csv", {"timestamp": unix_times(e, 1000)})
    video(root / f"episode_{e}/wrist.mp4", e)


def file_for_each_step(name):
    def write(root, e):
        for t, row in enumerate(actions(e)):
            dump(root / f"episode_{e}" / name.format(t), {"action": row, "obs_image": frame(e, t), "reward": 0.5})

    return write, ("obs_image",), "action"


LAYOUTS["npz_for_each_step"] = file_for_each_step("step_{:04d}.npz")
LAYOUTS["pickle_for_each_step"] = file_for_each_step("{}.pkl")


@layout("rgb")
def json_for_each_step(root, e):
    for t, step in enumerate(steps_of(e)):
        dump(root / f"{e}/{t:03d}.json", step)
        still(root / f"{e}/{t:03d}_rgb.png", e, t)


@layout("left", "right", action="action")
def folder_for_each_step(root, e):
    for t, row in enumerate(actions(e)):
        dump(root / f"episode_{e}/{t:04d}/action.npy", row)
        still(root / f"episode_{e}/{t:04d}/left.png", e, t)
        still(root / f"episode_{e}/{t:04d}/right.png", e, t)


@layout("images", action="actions")
def npz_for_each_episode(root, e):
    dump(root / f"{e}.npz", {"actions": actions(e), "images": frames(e), "intrinsics": np.eye(3)})


@layout("obs/image")
def pickled_list_of_steps(root, e):
    dump(root / f"demo_{e}.pkl", steps_of(e, obs=lambda t: {"image": frame(e, t)}))


@layout("image")
def pickles_appended_step_by_step(root, e):
    made(root / f"demo_{e}.pkl").write_bytes(b"".join(map(pickle.dumps, steps_of(e, image=lambda t: encoded(e, t)))))


@layout("wrist")
def json_lines_that_name_images(root, e):
    rows = steps_of(e, wrist=lambda t: f"imgs/{'fedcba98'[t]}.jpg")
    made(root / f"episode_{e}/steps.jsonl").write_text("\n".join(map(json.dumps, rows)))
    stills(root / f"episode_{e}/imgs", e, "{}.jpg", number=lambda step: "fedcba98"[step])


@layout("image_path")
def table_with_paths_of_another_machine(root, e):
    paths = [f"C:\\data\\episode_{e}\\rgb\\{9 - t}.png" for t in range(LENGTHS[e])]
    action_table(root / f"episode_{e}/data.csv", e, image_path=paths)
    stills(root / f"episode_{e}/rgb", e, "{}.png", number=lambda step: 9 - step)


@layout("image")
def parquet_with_image_bytes(root, e):
    images = [{"bytes": encoded(e, t), "path": None} for t in range(LENGTHS[e])]
    dump(root / f"episode_{e}.parquet", {"image": images} | named(actions(e)))


@layout("cam_high", action="actions")
def hdf5_beside_video(root, e):
    dump(root / f"episode_{e}/robot.h5", {"actions": actions(e), "qpos": actions(e) + 0.5})
    video(root / f"episode_{e}/cam_high.mp4", e)


@layout("cam", action="actions")
def text_without_a_header(root, e):
    np.savetxt(made(root / f"trial{e}/actions.txt"), actions(e))
    stills(root / f"trial{e}/cam", e)


@layout("rgb")
def arrays_for_each_stream(root, e):
    for name, values in {"action": actions(e), "rewards": actions(e)[:, 0], "rgb": frames(e), "K": np.eye(3)}.items():
        dump(root / f"stack_cups/demo_{e}_{'ok' if e else 'failed'}/{name}.npy", values)


@layout("image")
def kinds_of_file_for_each_step(root, e):
    for t, row in enumerate(actions(e)):
        dump(root / f"{e}/action_{t:04d}.npy", row)
        dump(root / f"{e}/depth_{t:04d}.npy", np.ones((16, 32), "f4"))
        still(root / f"{e}/img_{t:04d}.png", e, t)


@layout("cam0", "cam1")
def json_of_lists_beside_videos(root, e):
    home = root / f"session_1/{e:02d}"
    dump(home / "data.json", {"action": actions(e), "task": TASK, "joint_names": ["a", "b", "c"]})
    video(home / "cam0.mp4", e)
    video(home / "cam1.mp4", e)


@layout("rgb")
def json_keyed_by_step(root, e):
    dump(root / f"episode{e}/log.json", dict(enumerate(steps_of(e))))
    stills(root / f"episode{e}/rgb", e, "rgb_{}.jpg")


@layout()
def tables_of_unknown_names(root, e):
    action_table(root / f"{WORDS[e]}/spacemouse.csv", e)
    table(root / f"{WORDS[e]}/franka.csv", named(actions(e), ("q1", "q2", "q3")))


@layout()
def streams_of_unknown_names(root, e):
    action_table(root / f"spacemouse/ep{e}.csv", e)
    table(root / f"franka/ep{e}.csv", named(actions(e), ("q1", "q2", "q3")))


@layout()
def tasks_with_the_same_numbers(root, e):
    action_table(root / ("pick/ep0.csv", "pick/ep1.csv", "place/ep0.csv")[e], e)


@layout("kinect", action="actions")
def columns_that_the_file_names(root, e):
    table(root / f"rec{e}/actions.csv", {"frame": range(1, LENGTHS[e] + 1)} | named(actions(e), ("x", "y", "grip")))
    table(root / f"rec{e}/state.csv", {"frame": range(1, LENGTHS[e] + 1)} | named(actions(e) + 1, ("x", "y", "grip")))
    stills(root / f"rec{e}/kinect", e, "{}.png", number=lambda step: step + 1)


class Step:
    def __init__(self, action, image):
        self.action, self.image = action, image


@layout("image")
def pickled_objects(root, e):
    dump(root / f"traj_{e}.pkl", deque(Step(row, frame(e, t)) for t, row in enumerate(actions(e))))


@layout()
def several_files_of_episodes(root, e):
    if not e:
        dump(root / "part_a.pkl", [{"action": actions(0)}, {"action": actions(1)}])
        dump(root / "part_b.pkl", [{"action": actions(2)}])


def pieces(e):
    return enumerate([slice(0, 3), slice(3, 6), slice(6, 9)][: 2 + bool(e)])


def in_pieces(name):
    def write(root, e):
        for number, rows in pieces(e):
            own = {"action": actions(e)[rows], "image": frames(e)[rows], "step": np.arange(LENGTHS[e])[rows]}
            dump(root / name.format(e=e, n=number, a=rows.start, b=rows.stop), own | {"K": np.eye(4)})

    return write, ("image",), "action"


LAYOUTS["chunks_of_arrays"] = in_pieces("episode_{e}/chunk_{n:03d}.npz")
LAYOUTS["chunks_of_hdf5"] = in_pieces("episode_{e}/part_{n}.h5")
LAYOUTS["chunks_with_no_label"] = in_pieces("episode_{e}_data_{n}.pkl")
LAYOUTS["chunks_named_by_their_steps"] = in_pieces("episode_{e}/steps_{a}_{b}.npz")


@layout("top", "wrist")
def folder_for_each_chunk(root, e):
    for number, rows in pieces(e):
        table((home := root / f"episode_{e}/chunk_{number}") / "log.csv", named(actions(e)[rows]))
        film(home / "top.avi", frames(e)[rows])
        for place, step in enumerate(range(LENGTHS[e])[rows]):
            still(home / f"wrist/{place}.png", e, step)


@layout("obs_image")
def hdf5_for_each_step(root, e):
    file_for_each_step("{:04d}.h5")[0](root, e)


@layout("cam0_jpg", "cam1")
def stills_and_a_video_of_them(root, e):
    folder_for_each_episode(root, e)
    video(root / f"episode_{e}/cam0.mp4", e)


@layout("image")
def folders_named_by_uuid(root, e):
    home = root / f"{e}f2a9c1e-77b0-4c1d-9e{e}5-0a1b2c3d4f5{'a1b'[e]}"
    action_table(home / "steps.csv", e)
    stills(home / "frames", e)


@layout("image")
def feather_beside_matroska(root, e):
    dump(root / f"episode_{e}.feather", named(actions(e)))
    video(root / f"episode_{e}.mkv", e)


@layout("image")
def gzipped_pickles_of_encoded_arrays(root, e):
    dump(root / f"demo_{e}.pkl.gz", steps_of(e, image=lambda t: np.frombuffer(encoded(e, t), np.uint8)[:, None]))


@layout("image")
def json_lines_of_base64_under_a_heading(root, e):
    rows = steps_of(e, image=lambda t: base64.b64encode(encoded(e, t)).decode())
    dump(root / f"episode_{e}.jsonl", [{"task": TASK}, *rows, {"success": True}])


@layout("top/rgb")
def arrays_with_lists_of_times(root, e):
    dump(root / f"ep{e}/action.npy", actions(e).repeat(5, 0))
    dump(root / f"ep{e}/action_timestamps.npy", unix_times(e, 1000, 5 * LENGTHS[e], 50))
    video(root / f"ep{e}/top/rgb.mp4", e)
    dump(root / f"ep{e}/top/timestamps.json", unix_times(e, 1000))


@layout("cam")
def seconds_and_nanoseconds(root, e):
    whole, rest = np.divmod(unix_times(e, 10**9, 5 * LENGTHS[e], 50), 10**9)
    table(root / f"run{e}/robot.csv", {"sec": whole, "nanosec": rest} | named(actions(e).repeat(5, 0)))
    stills(root / f"run{e}/cam", e, "{}.jpg", number=unix_times(e, 1000).__getitem__)


@layout("cam", "images")
def one_table_beside_all_frames_in_turn(root, e):
    table(root / "log.csv", long_table())
    stills(root / "images", e, number=lambda step: step + sum(LENGTHS[:e]))
    film(root / "cam.mp4", np.concatenate([*map(frames, range(3))]))


@layout("rgb")
def text_for_each_step_in_a_numbered_folder(root, e):
    stills(root / f"{e:03d}", e, "rgb_{}.png")
    for t, row in enumerate(actions(e)):
        np.savetxt(root / f"{e:03d}/action_{t}.txt", row)


@layout(action="actions")
def printed_vectors(root, e):
    made(root / f"ep{e}/actions.txt").write_text("".join(f"{row}\n" for row in actions(e)))


@layout("cam")
def one_log_of_several_kinds_of_message(root, e):
    times = unix_times(e, 1000)
    rows = [({"t": ms, "grip": 1}, {"t": ms + 2} | step) for ms, step in zip(times, steps_of(e), strict=True)]
    dump(root / f"ep{e}/log.jsonl", [row for both in rows for row in both])
    stills(root / f"ep{e}/cam", e, "{}.jpg", number=times.__getitem__)


def end_to_end(**marks):
    def write(root, e):
        dump(root / "all.npz", {"action": np.concatenate([*map(actions, range(3))])} | marks)
        stills(root / "images", e, number=lambda step: 1 + step + sum(LENGTHS[:e]))

    return write, ("images",), "action"


COUNTED = np.concatenate([*map(np.arange, LENGTHS)])
LAYOUTS["end_to_end_with_lengths"] = end_to_end(traj_lengths=np.array(LENGTHS))
LAYOUTS["end_to_end_with_first_steps"] = end_to_end(episode_starts=COUNTED == 0)
LAYOUTS["end_to_end_with_last_steps"] = end_to_end(dones=np.roll(COUNTED == 0, -1))


@layout("image")
def one_table_whose_steps_start_over(root, e):
    paths = [f"img/{own}_{t}.png" for own in range(3) for t in range(LENGTHS[own])]
    table(root / "log.csv", {"step": COUNTED, "image": paths} | named(np.concatenate([*map(actions, range(3))])))
    stills(root / "img", e, f"{e}_{{}}.png")


def all_in_one(name, whole):
    def write(root, e):
        if not e:
            dump(root / name, whole())

    return write


def episodes():
    return [{"action": actions(e), "image": frames(e), "task": TASK} for e in range(3)]


def long_table():
    return {"episode_id": np.repeat(range(3), LENGTHS)} | named(np.concatenate(list(map(actions, range(3)))))


for name, file, whole, cameras in [
    ("pickled_list_of_episodes", "demos.pkl", episodes, ("image",)),
    ("npy_list_of_episodes", "demos.npy", lambda: np.array(episodes(), object), ("image",)),
    ("json_list_of_episodes", "demos.json", lambda: {"episodes": [{"steps": steps_of(e)} for e in range(3)]}, ()),
    ("list_of_lists_of_steps", "demos.pkl", lambda: [steps_of(e) for e in range(3)], ()),
    ("dict_of_episodes", "all.pkl", lambda: {f"demo_{e}": one for e, one in enumerate(episodes())}, ("image",)),
    (
        "lists_of_arrays",
        "all.pkl",
        lambda: {"action": [*map(actions, range(3))], "rgb": [*map(frames, range(3))]},
        ("rgb",),
    ),
    ("parquet_with_an_episode_column", "log.parquet", long_table, ()),
    (
        "flat_arrays_with_ends",
        "buffer.npz",
        lambda: {"action": np.concatenate([*map(actions, range(3))]), "episode_ends": np.cumsum(LENGTHS)},
        (),
    ),
]:
    LAYOUTS[name] = all_in_one(file, whole), cameras, "action"


@layout("images")
def one_table_beside_folders_of_frames(root, e):
    table(root / "log.csv", long_table())
    stills(root / f"images/episode_{e:03d}", e)


@layout("image")
def one_table_that_names_all_frames(root, e):
    table(root / "log.csv", long_table() | {"image": [f"{row}.jpg" for row in range(sum(LENGTHS))]})
    stills(root / "images", e, "{}.jpg", number=lambda step: step + sum(LENGTHS[:e]))


def written(root, name):
    for episode in range(3):
        LAYOUTS[name][0](root, episode)
    return root


def require_right(data, cameras, action):
    assert [len(episode) for episode in data] == list(LENGTHS)
    assert (data.roles.action, sorted(data.roles.cameras)) == ((action,), sorted(cameras))
    for number, episode in enumerate(data):
        assert episode[action][:].tolist() == actions(number).tolist()
        for key in cameras:
            assert steps_shown(episode[key][:], number) == list(range(LENGTHS[number]))


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_worked_out(tmp_path, name):
    root = written(tmp_path / "data", name)
    for data in (dr.open(root), dr.open(root)):  # the second comes from the cache
        assert data.format == "folders"
        require_right(data, *LAYOUTS[name][1:])


@pytest.mark.parametrize("name", ["pickled_list_of_episodes", "one_table_that_names_all_frames"])
def test_a_single_file_opens(tmp_path, name):
    root = written(tmp_path / "data", name)
    if "table" in name:
        (root / "log.csv").rename(root / "images/log.csv")
    [file] = [*root.glob("*.pkl"), *root.glob("*/*.csv")]
    for data in (dr.open(file), dr.open(file)):
        require_right(data, *LAYOUTS[name][1:])


def test_one_episode_opens_alone(tmp_path):
    data = dr.open(written(tmp_path, "folder_for_each_episode") / "episode_1")
    assert [episode.id for episode in data] == ["episode_1"]
    assert steps_shown(data[0]["cam1"][:], 1) == list(range(8))


def test_tasks_splits_and_metadata(tmp_path):
    root = written(tmp_path, "tasks_and_splits")
    (root / "train/lift/task.txt").write_text("lift it\n")
    (root / "train/push/0/task.txt").write_text("push it\n")
    dump(root / "val/lift/0/meta.json", {"instruction": "raise it", "joint_names": ["a", "b"], "size": [640, 480]})
    dump(root / "info.json", {"fps": 15})
    data = dr.open(root)
    assert [episode["task"][0] for episode in data] == ["lift it", "push it", "raise it"]
    assert (data.fps, data[2].meta["size"]) == (15, [640, 480])
    assert [episode.id for episode in dr.open(root, split="val")] == ["val/lift/0"]


def test_a_table_of_episodes_gives_their_tasks(tmp_path):
    root = written(tmp_path, "video_beside_csv")
    table(root / "episodes.csv", {"episode": [2, 0, 1], "instruction": ["c", "a", "b"]})
    assert [episode["task"][0] for episode in dr.open(root)] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("catalogue", "tasks"),
    [
        ({"episode_2": "c", "episode_0": "a", "episode_1": "b"}, "abc"),
        ({"episode_7": {"task": "x"}, "episode_0": {"task": "a"}, "episode_2": {"task": "c"}}, ["a", "", "c"]),
        ({"tasks": {"0": {"instruction": "a"}, "1": {"instruction": "b"}, "2": {"instruction": "c"}}}, "abc"),
        ({"episodes": [{"episode_id": e, "task": "abc"[e]} for e in (2, 0, 1)]}, "abc"),
        ([{"file": f"episode_{e}.csv", "prompt": "abc"[e]} for e in (2, 0, 1)], "abc"),
        ({"task": ["a", "b", "c"]}, ["", "", ""]),
    ],
)
def test_no_episode_takes_the_task_of_another(tmp_path, catalogue, tasks):
    for e in range(3):
        action_table(tmp_path / f"episode_{e}.csv", e)
    dump(tmp_path / "annotations.json", catalogue)
    assert [episode["task"][0] for episode in dr.open(tmp_path)] == list(tasks)


def test_a_table_that_merges_all_episodes_is_no_part_of_their_actions(tmp_path):
    table(written(tmp_path, "folder_for_each_episode") / "all.csv", long_table())
    with pytest.warns(dr.DataWarning, match="all.csv is not read"):
        require_right(dr.open(tmp_path), ["cam0", "cam1"], "action")


def test_no_rate_is_taken_from_a_video_and_times_give_one(tmp_path):
    assert dr.open(written(tmp_path / "a", "video_beside_csv")).fps is None
    data = dr.open(written(tmp_path / "b", "times_in_nanoseconds"))
    assert data.fps == 10
    assert data[1]["timestamp"][:].tolist() == unix_times(1, 10**9)


@pytest.mark.parametrize("lost", [0, 3, 7])
def test_a_lost_frame_costs_only_its_step(tmp_path, lost):
    root = written(tmp_path, "folder_for_each_episode")
    (root / f"episode_1/cam0/{lost:06d}.jpg").unlink()
    with pytest.warns(dr.DataWarning, match=f"cam0/{lost:06d}.jpg is missing"):
        camera = dr.open(root)[1]["cam0"]
    kept = [step for step in range(8) if step != lost]
    assert steps_shown(np.stack([camera[step] for step in kept]), 1) == kept
    with pytest.raises(dr.DataError, match="is missing"):
        camera[lost]


def test_a_lost_step_file_moves_no_other(tmp_path):
    root = written(tmp_path, "npz_for_each_step")
    (root / "episode_1/step_0003.npz").unlink()
    with pytest.warns(dr.DataWarning, match=r"step_0003.npz is missing"):
        episode = dr.open(root)[1]
    assert episode["action"][4].tolist() == actions(1)[4].tolist()
    with pytest.raises(dr.DataError):
        episode["action"][3]


def test_a_gap_that_could_shift_rows_leaves_the_stream_out(tmp_path):
    for e in range(3):
        action_table(tmp_path / f"episode_{e}/actions.csv", e)
        stills(tmp_path / f"episode_{e}/cam", e, number=lambda step: step + (step > 2))
    with pytest.warns(dr.DataWarning, match=r"(?s)\[\[stream\]\].*gap in their numbers"):
        data = dr.open(tmp_path)
    assert "cam" not in data.fields
    assert data[2]["action"][:].tolist() == actions(2).tolist()


def test_numbers_that_run_on_do_not_tell_a_lost_first_frame_from_a_lost_last(tmp_path):
    root = written(tmp_path, "numbers_that_run_through_all_episodes")
    for number in (56, 59):
        (root / f"traj_1/images/{number:06d}.jpg").unlink()
    with pytest.warns(dr.DataWarning, match="rows could shift"), pytest.raises(dr.DataError):
        dr.open(root)[1]["images"][1]


def test_with_a_frame_for_each_row_the_table_gives_the_steps(tmp_path):
    for e in range(3):
        times = unix_times(e, 1000)
        action_table(tmp_path / f"episode_{e}/log.csv", e, time=[ms + 7 for ms in times], Task=[TASK] * len(times))
        stills(tmp_path / f"episode_{e}/cam", e, "{}.jpg", number=times.__getitem__)
    require_right(data := dr.open(tmp_path), ["cam"], "action")
    (tmp_path / f"episode_2/cam/{times[3]}.jpg").unlink()
    assert (dr.open(tmp_path)[2]["action"][:].tolist(), data[0]["task"][0]) == (actions(2).tolist(), TASK)


def test_one_more_frame_than_rows_is_the_last(tmp_path):
    for e in range(3):
        action_table(tmp_path / f"episode_{e}/actions.csv", e)
        stills(tmp_path / f"episode_{e}/cam", e, steps=LENGTHS[e] + 1, number=lambda step: step + 1)
    data = dr.open(tmp_path)
    assert (len(data[0]), steps_shown(data[0]["cam"][:], 0)) == (6, list(range(7)))


def test_a_short_video_is_not_lined_up(tmp_path):
    root = written(tmp_path, "video_beside_csv")
    video(root / "episode_1.mp4", 1, 7)
    with pytest.warns(dr.DataWarning, match=r"episode_1.mp4 cannot be lined up"):
        data = dr.open(root)
    assert steps_shown(data[2]["image"][:], 2) == list(range(7))
    with pytest.raises(dr.DataError, match="7 rows"):
        data[1]["image"][0]


def test_a_row_that_the_table_skips_skips_its_frame(tmp_path):
    kept = [0, 1, 3, 4, 5]
    for e in range(2):
        table(tmp_path / f"episode_{e}/log.csv", {"frame": kept} | named(actions(e)[kept]))
        stills(tmp_path / f"episode_{e}/cam", e, steps=6)
        video(tmp_path / f"episode_{e}/top.mp4", e, 6)
    episode = dr.open(tmp_path)[1]
    assert steps_shown(episode["cam"][:], 1) == steps_shown(episode["top"][:], 1) == kept


def test_the_proposed_layout_opens_once_it_has_the_unit(tmp_path):
    for e in range(3):
        table(tmp_path / f"run_{e}/log.csv", {"t": range(0, 100 * LENGTHS[e], 20)} | named(actions(e).repeat(5, 0)))
        stills(tmp_path / f"run_{e}/cam", e, "{}.jpg", number=lambda step: 100 * step + 1)
    with pytest.warns(dr.DataWarning, match="'cam' is left out") as caught:
        assert dr.open(tmp_path).fps is None
    text = str(caught[0].message)
    proposal = text[text.index("version = 2") : text.index("\n\n  ")].replace("{step}", "{time}")
    (tmp_path / "demoreel-layout.toml").write_text(proposal.replace("[[stream]]", '[[stream]]\ntime_unit = "ms"'))
    require_right(dr.open(tmp_path), ["cam"], "action")


def test_flat_arrays_that_may_hold_many_episodes_are_refused(tmp_path):
    dump(tmp_path / "buffer.npz", {"actions": actions(0), "dones": np.array([0, 0, 1, 0, 0, 0])})
    with pytest.raises(dr.DataError, match=r"(?s)may hold several episodes.*\[\[stream\]\]"):
        dr.open(tmp_path)


def test_no_file_is_ignored_in_silence(tmp_path):
    root = written(tmp_path, "folder_for_each_episode")
    for e in range(3):
        (root / f"episode_{e}/audio.wav").write_bytes(b"RIFF")
        (root / f"episode_{e}/side.h264").write_bytes(b"RIFF")
        still(root / f"episode_{e}/goal.png", e, 0)
    with pytest.warns(dr.DataWarning, match=r"side.h264.*ffmpeg"):
        source = view_of(dr.open(root)).source
    assert sorted(name.split()[0] for name in source.unread) == [
        f"episode_0/{name}" for name in ("audio.wav", "goal.png", "side.h264")
    ]
    assert "episode_{number}/cam0/{step}.jpg gives cam0, by row" in str(source.notes[0])


def test_hdf5_files_with_cameras_stay_with_their_reader(tmp_path):
    for e in range(3):
        dump(tmp_path / f"episode_{e}.h5", {"action": actions(e), "images/top": frames(e)})
        video(tmp_path / f"episode_{e}_video.mp4", e)
    data = dr.open(tmp_path)
    assert data.format == "hdf5"
    assert "episode_0_video.mp4" in str(view_of(data).source.notes)


@pytest.mark.parametrize("extra", [None, "labels", "code"])
def test_what_is_no_dataset_is_refused(tmp_path, extra):
    stills(tmp_path / "holiday", 0, "IMG_{:04d}.jpg")
    if extra == "labels":
        table(tmp_path / "labels.csv", {"file": [f"holiday/IMG_{n:04d}.jpg" for n in range(6)], "label": "abcdef"})
    if extra == "code":
        dump(tmp_path / "project/package.json", {"name": "x", "files": ["a", "b"]})
        table(tmp_path / "budget.csv", {"month": range(6), "rent": range(6)})
    with pytest.raises(dr.DataError, match="is not a dataset"):
        dr.open(tmp_path)


def test_two_unlike_datasets_are_not_taken_for_one(tmp_path):
    for name in ("npz_for_each_episode", "video_beside_csv", "folder_for_each_stream"):
        written(tmp_path / name, name)
    with pytest.raises(dr.DataError, match=r"not (one|a) dataset"):
        dr.open(tmp_path)


def test_a_folder_that_grows_is_indexed_again(tmp_path):
    root = written(tmp_path / "data", "folder_for_each_episode")
    assert len(dr.open(root)) == 3
    shutil.copytree(root / "episode_0", root / "episode_3")
    assert len(dr.open(root)) == 4
