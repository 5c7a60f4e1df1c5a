import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

import demoreel as dr
from builders import episodes, lerobot, toy_format
from builders.command_line import run
from builders.video import tag_rotation, write_video
from demoreel.dataset.view import view_of
from demoreel.render import export
from demoreel.render.display import Chart, NotRecorded, each_frame

installed = toy_format.installed
ROW, LEFT, RIGHT = 200, 200, 900  # a pixel of each of two cameras


def decoded(path):
    with av.open(str(path)) as video:
        frames = list(video.decode(video=0))
        return np.stack([frame.to_ndarray(format="rgb24") for frame in frames]), [frame.time for frame in frames]


def flat(levels, channels=3, dtype=np.uint8):
    return np.broadcast_to(np.array(levels, dtype)[:, None, None, None], (len(levels), 12, 16, channels))


def toy(folder, lengths=(3, 2), cut=(), **fields):
    toy_format.write(folder / "data.toy", list(lengths), cut, **fields)
    return folder / "data.toy"


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return episodes.arm(tmp_path_factory.mktemp("arm"), lengths=(2, 3), width=2)


def test_each_step_has_its_own_frame_at_its_time(tmp_path):
    data = dr.open(lerobot.Built(tmp_path / "data", files=((3, 6),)).root)
    frames, times = decoded(data[1].export(tmp_path / "new" / "out.mp4"))
    assert frames[:, ROW, LEFT, 0].tolist() == pytest.approx(lerobot.grey(range(3, 9)).tolist(), abs=2.5)
    assert times == pytest.approx(np.arange(6) / 30)


def test_a_video_with_a_rotation_tag_is_exported_turned(tmp_path):
    stored = np.zeros((2, 32, 32, 3), np.uint8)
    stored[:, :16] = 200
    tag_rotation(write_video(lerobot.Built(tmp_path / "data", files=[[2]]).video(0), stored), 90)
    row = decoded(dr.open(tmp_path / "data")[0].export(tmp_path / "out.mp4", fields=lerobot.CAMERA))[0][0, ROW, :, 0]
    bright = np.flatnonzero(abs(row - 200.0) < 10)
    assert len(bright) > 50 and bright.max() < len(row) * 0.55  # the top has become the left


def test_cameras_are_side_by_side_and_depth_has_one_scale(tmp_path):
    steps = {"action": np.zeros((3, 1)), "depth": flat([1, 2, 3], 1, np.float32), "image": flat([40, 120, 200])}
    frames, _ = decoded(episodes.dataset(tmp_path, [steps])[0].export(tmp_path / "out.mp4", fps=5))
    np.testing.assert_allclose(frames[:, ROW, LEFT, 1], [40, 120, 200], atol=3)
    np.testing.assert_allclose(frames[:, ROW, RIGHT], [(253, 231, 80), (35, 150, 140), (75, 30, 110)], atol=6)


def test_the_cursor_crosses_the_chart_and_the_task_follows_the_step(tmp_path, monkeypatch):
    texts, draw = [], export.Block.text
    monkeypatch.setattr(export.Block, "text", lambda *a, **k: texts.append(a[2]) or draw(*a, **k))
    episode = view_of(dr.open(toy(tmp_path, [3], task=np.array(["open", "open", "shut"]))))[0]
    chart = Chart("action", ["elbow"], np.zeros((3, 1)))
    pictures = export.StepPictures(episode, [], [chart], np.arange(3) / 2).each(np.arange(3))
    first, middle, last = (picture[130, :, 0].argmin() for picture in pictures)
    assert middle - first == last - middle > 200
    assert [text for text in texts if text in ("open", "shut", "elbow")] == ["elbow", "open", "open", "shut"]
    assert texts[-1].split() == ["step", "2", "/", "2", "1.00", "s"]


def test_lines_keep_spikes_and_break_at_holes():
    values = np.zeros((10_000, 1))
    values[1234], values[5000:6000], values[9000] = 1.7e308, np.inf, -1.7e308
    before, after = Chart("", ["x"], values).lines(0, 100)
    assert len(before) + len(after) == 180
    assert before[before[:, 1].argmin()] == pytest.approx([0.12, 0], abs=1e-3)
    assert after[after[:, 1].argmax()] == pytest.approx([0.9, 1], abs=1e-3)


@pytest.mark.parametrize(("fps", "delays"), [(30, [30, 40, 30, 30, 40, 30]), (100, [20, 20, 20]), (0.5, [2000] * 6)])
def test_a_gif_keeps_the_rate(tmp_path, fps, delays):
    levels = [0, 40, 80, 120, 160, 200]
    data = episodes.dataset(tmp_path, [{"action": np.zeros((6, 1)), "image": flat(levels)}], fps=fps)
    with Image.open(data[0].export(tmp_path / "out.GIF")) as gif:
        found = [(one.info["duration"], one.convert("L").getpixel((120, 120))) for one in ImageSequence.Iterator(gif)]
    assert [delay for delay, _ in found] == delays
    assert [level for _, level in found] == pytest.approx(levels[:: 6 // len(delays)], abs=5)


@pytest.mark.parametrize("name", ["out.mp4", "out.gif"])
def test_one_step_without_a_camera_or_a_finite_value(tmp_path, name):
    data = episodes.dataset(tmp_path, [{"action": np.full((1, 9), np.nan), "state": np.ones((1, 1))}])
    assert len(decoded(data[0].export(tmp_path / name, fps=10))[0]) == 1


def test_a_long_gif_is_refused(arm, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_MOST_PIXELS", 800 * 400 * 2)
    with pytest.raises(ValueError, match=r"at most 2 frames, and this episode needs 3\. Write an \.mp4"):
        arm[1].export(tmp_path / "out.gif", fps=10)
    assert not list(tmp_path.iterdir())


def test_recorded_times_give_the_rate(tmp_path):
    episode = dr.open(toy(tmp_path, [3], time=np.array([7, 7.25, 7.5123457])))[0]
    assert decoded(episode.export(tmp_path / "out.mp4"))[1] == pytest.approx([0, 0.25617, 0.51235], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("out.mp4", {"fps": None}, ValueError, "does not record its rate"),
        ("out.mp4", {"fps": 0}, ValueError, "rate must be"),
        ("out.gif", {"fps": np.nan}, ValueError, "rate must be"),
        ("out.avi", {}, ValueError, "must end in"),
        ("out.mp4", {"fields": "imag"}, KeyError, "Did you mean 'image'"),
        ("out.mp4", {"fields": ["task"]}, ValueError, "Only frames"),
        ("out.mp4", {"fields": []}, ValueError, "no cameras or curves"),
    ],
)
def test_bad_arguments(arm, tmp_path, name, options, error, message):
    with pytest.raises(error, match=message):
        arm[0].export(tmp_path / name, **{"fps": 10, **options})
    assert not list(tmp_path.iterdir())


def test_nothing_is_written_in_a_source(tmp_path):
    roots = [lerobot.Built(tmp_path / name).root for name in "ab"]
    (tmp_path / "link").symlink_to(roots[1])
    with pytest.raises(dr.DataError, match="is in the source"):
        dr.merge([dr.open(root) for root in roots])[0].export(tmp_path / "link" / "out.mp4", overwrite=True)


def test_a_file_is_replaced_only_if_asked_and_only_by_a_whole_one(tmp_path):
    with pytest.warns(dr.DataWarning):
        data = dr.open(toy(tmp_path, cut=[0]), fps=10)
    (out := tmp_path / "out.mp4").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        data[1].export(out)
    with pytest.raises(dr.DataError, match=r"'camera' of episode run_0, step 1: .*run_0 is cut off"):
        data[0].export(out, overwrite=True)
    assert out.read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.toy", "out.mp4"]
    assert len(decoded(data[0].export(out, fields="action", overwrite=True))[0]) == 3


def test_a_missing_camera_is_left_out_unless_named(tmp_path):
    built = lerobot.Built(tmp_path / "data")
    built.video(0).unlink()
    with pytest.warns(dr.DataWarning):
        episode = dr.open(built.root)[0]
    with pytest.raises(dr.DataError, match="missing"):
        episode.export(tmp_path / "out.mp4", fields=lerobot.CAMERA)
    with pytest.warns(dr.DataWarning, match=f"leaves out '{lerobot.CAMERA}'") as warned:
        assert len(decoded(episode.export(tmp_path / "out.mp4"))[0]) == 3
    assert warned[0].filename == __file__


def test_a_short_field_does_not_borrow_the_next_episodes_frames(tmp_path):
    data = dr.open(toy(tmp_path))
    episode = view_of(data)[0]
    episode.source.column("camera").starts = np.array([0, 2, 4])
    assert [isinstance(one, NotRecorded) for one in each_frame(episode, "camera", np.arange(3))] == [False, False, True]
    assert decoded(data[0].export(tmp_path / "out.mp4", fps=5))[0][2, ROW, LEFT] == pytest.approx([213, 218, 227], 0.02)


def test_the_command(arm, tmp_path):
    out = tmp_path / "out.mp4"
    asked = run("export", arm.path, out)
    assert (asked.status, "--fps" in asked.err) == (2, True)
    assert "no episode '7'" in run("export", arm.path, out, "--fps", 4, "--episode", 7).err
    assert "episode demo_0, 2 steps" in run("export", arm.path, out, "--fps", 4).err
    assert run("export", arm.path, out, "--fps", 4).status == 2
    assert run("export", arm.path, out, "--fps", 4, "--episode", 1, "--field", "image", "--overwrite").status == 0
    assert decoded(out)[1] == [0, 0.25, 0.5]
