import shutil
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders import toy_format
from builders.packs import spy_on_reads
from demoreel.dataset.view import view_of
from demoreel.errors import DamageError
from demoreel.tools.stats import compute as stats_module
from demoreel.tools.stats.compute import stats

installed = toy_format.installed
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.toy"


def rows_read(data, key):
    return spy_on_reads(view_of(data).source.columns[key])


def assert_describes(found, values):
    values = np.asarray(values, np.float64)
    expected = [values.mean(0), values.std(0), values.min(0), values.max(0), *np.quantile(values, [0.01, 0.99], 0)]
    np.testing.assert_allclose([found.mean, found.std, found.min, found.max, found.q01, found.q99], expected, 1e-12)
    assert found.count.shape == values.shape[1:]
    assert (found.count == len(values)).all()


def test_every_numeric_field_is_measured_and_no_frame_is_read(path):
    more = {"done": np.arange(19) % 4 == 0, "pose": np.arange(76).reshape(19, 2, 2), "cloud": np.zeros((19, 1025))}
    arrays = toy_format.write(path, **more, words=np.array(["a"] * 19))
    data = dr.open(path)
    read = rows_read(data, "camera")
    found = stats(data)
    assert list(found) == ["action", "state", "done", "pose"]
    for key, entry in found.items():
        assert_describes(entry, arrays[key])
    assert found["action"].notes == {"episodes": 4, "steps": 19}
    assert read == []
    assert stats(path) == stats(str(path)) == found
    assert_describes(stats(data, "cloud")["cloud"], arrays["cloud"])


def test_a_split_or_selection_is_measured_alone(path, monkeypatch):
    monkeypatch.setattr(stats_module, "_BLOCK_BYTES", 4 * 64)  # blocks that end inside episodes
    action = toy_format.write(path)["action"]
    assert_describes(stats(dr.open(path))["action"], action)
    assert_describes(stats(dr.open(path, split="train"))["action"], action[:15])
    assert_describes(stats(dr.open(path).select([3, 1, 3]))["action"], action[np.r_[15:19, 5:8, 15:19]])
    nothing = stats(dr.open(path).select([]), images=True)
    assert (nothing["action"].count.tolist(), nothing["camera"].count.tolist()) == ([0, 0], [0, 0, 0])


def test_results_are_cached_until_the_data_changes(path, monkeypatch):
    monkeypatch.setattr(toy_format.Toy, "version", "1")
    toy_format.write(path)
    first, again = stats(path, images=True), dr.open(path)
    read = rows_read(again, "action"), rows_read(again, "camera")
    assert stats(again, images=True) == first
    assert read == ([], [])
    assert stats(again, quantiles=False)["action"].q01 is None
    swapped = stats(dr.open(path, channel_order="bgr"), "camera")["camera"]
    assert swapped.mean.tolist() == first["camera"].mean.tolist()[::-1]
    toy_format.write(path, action=np.ones((19, 2)))
    assert stats(path)["action"].mean.tolist() == [1, 1]


def test_uint8_pixels_do_not_overflow(path):
    camera = np.full((4, 6, 8, 3), 16, np.uint8)
    camera[:, 3:] = 240
    toy_format.write(path, [4], camera=camera, bytes=np.uint8([16, 16, 240, 240]))
    found = stats(path, images=True)
    assert (found["bytes"].mean, found["bytes"].std) == (128, 112)
    np.testing.assert_allclose([found["camera"].mean, found["camera"].std], [[0.50196] * 3, [0.43922] * 3], atol=1e-5)
    assert found["camera"].notes == {"frames": 4, "seed": 0, "divisor": 255, "episodes": 1, "steps": 4}


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_are_counted_and_left_out(path, bad):
    toy_format.write(path, [3], action=np.array([[1, 0], [bad, 0], [3, 0]], np.float32))
    found = stats(path)["action"]
    assert [found[name].tolist() for name in ("mean", "max", "count", "skipped")] == [[2, 0], [3, 0], [2, 3], [1, 0]]


def test_statistics_are_the_same_without_the_video_files(tmp_path):
    copy = shutil.copytree(FIXTURES / "lerobot_v30", tmp_path / "copy")
    for video in copy.rglob("*.mp4"):
        video.unlink()
    with pytest.warns(dr.DataWarning):
        data = dr.open(copy)
    assert stats(data) == stats(FIXTURES / "lerobot_v30")


def test_pictures_are_measured_per_channel_on_a_seeded_sample(path):
    depth = np.random.default_rng(1).integers(0, 5000, (19, 6, 8), np.uint16)
    arrays = toy_format.write(path, depth=depth)
    data = dr.open(path)
    read = rows_read(data, "camera")
    found = stats(data, ["action"], images=True, frames=5, seed=3)
    drawn = list(read)
    assert (list(found), len(set(drawn))) == (["action", "camera", "depth"], 5)
    assert_describes(found["camera"], arrays["camera"][drawn].reshape(-1, 3) / 255)
    assert_describes(found["depth"], depth[drawn].reshape(-1, 1))
    assert stats(data, "camera", frames=5, seed=4)["camera"] != found["camera"]


def test_steps_that_are_missing_are_left_out_with_a_warning(path):
    values = np.arange(19.0)
    toy_format.write(path, cut=[0, 2], camera=values)
    with pytest.warns(dr.DataWarning):
        data = dr.open(path)
    for _ in range(2):  # measured, then cached
        with pytest.warns(dr.DataWarning, match=r"'camera' leave out 10 unreadable steps.*run_0 is cut off"):
            found = stats(data)["camera"]
        assert_describes(found, values[np.r_[0, 5:9, 15:19]])
        assert found.skipped == 10
    assert stats(data.select([1]))["camera"].skipped == 0


@pytest.mark.parametrize("key", ["action", "camera"])
def test_a_failed_read_names_the_field_episode_and_step(path, key):
    toy_format.write(path)
    data = dr.open(path)
    column = view_of(data).source.columns[key]

    real = column.read

    def read(rows, out):
        if 10 in rows:
            raise DamageError("bad block")
        real(rows, out)

    def each(rows, real=column.each):
        for row, frame in zip(rows, real(rows), strict=True):
            if row == 10:
                raise DamageError("bad block")
            yield frame

    column.read, column.each = (read, column.each) if column.in_memory else (column.read, each)
    with pytest.raises(dr.DataError, match=f"'{key}' of episode run_2, step 2: bad block"):
        stats(data, key)


def test_samples_are_measured_as_the_model_gets_them(path):
    steps = np.arange(5.0)[:, None]
    toy_format.write(path, [5], action=steps**2, state=steps)
    windows = {"action": dr.Window("action", range(3)), "state": dr.Window("state"), "camera": dr.Window("camera")}
    samples = dr.Samples(dr.open(path), windows, transforms=[dr.Relative("action", to="state")])
    found = stats(samples)
    assert list(found) == ["action", "state"]
    assert_describes(found["action"], [[later**2 - now] for now in range(5) for later in range(now, min(now + 3, 5))])
    with pytest.raises(dr.DataError, match="no numeric key 'camera'"):
        stats(samples, "camera")
    with pytest.raises(ValueError, match="Pass the dataset"):
        stats(samples, images=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fields": "actions"}, dr.DataError, "Did you mean 'action'"),
        ({"fields": ["task"]}, ValueError, "holds text"),
        ({"frames": 0}, ValueError, "frames must be"),
        ({"seed": 0.5}, ValueError, "seed must be"),
        ({"data": [1, 2]}, TypeError, "not list"),
    ],
)
def test_mistakes_are_explained(path, options, error, message):
    toy_format.write(path)
    with pytest.raises(error, match=message):
        stats(**{"data": path, **options})
