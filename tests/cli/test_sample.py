import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

import demoreel as dr
from builders import episodes
from builders.command_line import run
from demoreel.dataset.view import view_of
from demoreel.render import canvas
from demoreel.render.display import colourize
from demoreel.render.sample_picture import picture
from demoreel.tools.sample import one_sample

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def data(tmp_path):
    return episodes.arm(tmp_path, lengths=(9, 6, 12), width=2, task="stack the cups")


def augmented(data):
    windows = {
        "image": dr.Window("image", [-1, 0]),
        "state": dr.Window("state"),
        "action": dr.Window("action", range(4)),
    }
    frames = [dr.RandomCrop("image", (8, 8)), dr.ColorJitter("image", brightness=0.5)]
    numbers = [dr.Relative("action", to="state"), dr.Normalize("action"), dr.Widen("action", 3)]
    return windows, [*frames, *numbers]


def pixels_of(image, colour):
    colour = ImageColor.getrgb(colour) if isinstance(colour, str) else colour
    return {found: count for count, found in image.getcolors(1 << 14)}.get(colour, 0)


def test_with_no_recipe_it_shows_the_starter_windows(data):
    found = run("sample", data.path, "--episode", "demo_1", "--step", -2, "--task", "stack", "--json").json
    keys = found.pop("keys")
    assert found == {"index": 13, "samples": 27, "episode": "demo_1", "step": 4, "episode_steps": 6}
    assert {key: one["shape"] for key, one in keys.items()} == {
        "image": [2, 12, 16, 3],
        "state": [2],
        "action": [8, 2],
        "task": [],
    }
    chunk = data[1]["action"][:][[4, *[5] * 7]]
    assert keys["action"]["values"] == chunk.tolist()
    assert (keys["action"]["min"], keys["action"]["max"]) == (chunk.min(), chunk.max())
    assert keys["action"]["is_pad"] == [False] * 2 + [True] * 6
    assert (keys["task"]["values"], keys["image"]["values"], keys["state"]["is_pad"]) == ("stack", None, None)


def test_the_table_has_padding_ranges_and_safe_text(tmp_path):
    action = np.array([[1.5, np.inf], [-2, 3]], np.float32)
    path = episodes.dataset(tmp_path, [{"action": action}]).path
    lines = [" ".join(line.split()) for line in run("sample", path, "--task", "[red]\x1b[2J").out.splitlines()]
    assert lines[:4] == [
        "Sample 0 of 2: episode demo_0, step 0 of 2",
        "key shape dtype padding range",
        "action 8x2 float32 6 of 8 ..xxxxxx -2 to 3, 1 not finite",
        'task scalar str "[red]\\x1b[2J"',
    ]


def test_a_recipe_gives_what_the_loader_gives(data, tmp_path):
    windows, transforms = augmented(data)
    samples = dr.Samples(data, windows, [*transforms, dr.ToFloat("image")])
    samples.recipe.save(tmp_path / "recipe.json")
    loader = dr.Loader(samples, len(samples), shuffle=False, seed=3)
    loader.set_epoch(2)
    (batch,) = loader
    flags = ["--recipe", tmp_path / "recipe.json", "--index", 7, "--seed", 3, "--epoch", 2, "--json"]
    keys = run("sample", data.path, *flags).json["keys"]
    assert keys["action"]["values"] == batch["action"][7].tolist()
    assert keys["action"]["dim_is_pad"] == [False, False, True]
    assert (keys["image"]["shape"], keys["image"]["dtype"]) == ([2, 3, 8, 8], "float32")
    assert (keys["image"]["min"], keys["image"]["max"]) == (batch["image"][7].min(), batch["image"][7].max())


def test_float_frames_are_shown_in_their_augmented_colours(data):
    windows, transforms = augmented(data)
    last = [dr.ToFloat("image", mean=(0.4, 0.5, 0.6), std=0.2), dr.Rename("image", "pixels")]
    recipe = dr.Samples(data, windows, [*transforms, *last]).recipe
    (entry,) = [entry for entry in one_sample(view_of(data), recipe, 5).entries if entry.key == "pixels"]
    np.testing.assert_array_equal(entry.frames, dr.Samples(data, windows, transforms)[5]["image"], strict=True)


def test_a_camera_that_a_mix_adds_is_black(data):
    seeing = dr.Samples(data, {"image": dr.Window("image", [-1, 0])}, [dr.ToFloat("image")])
    recipe = dr.Mix([seeing, dr.Samples(data, {"state": dr.Window("state")})]).recipes[1]
    (entry,) = [entry for entry in one_sample(view_of(data), recipe).entries if entry.key == "image"]
    np.testing.assert_array_equal(colourize(entry.frames, "image").frames, np.zeros((2, 12, 16, 3)))
    assert entry.is_pad.all()


def test_the_picture_has_the_frames_and_marks_only_padding(tmp_path):
    colours = [(10 + 20 * step, 200, 77) for step in range(10)]
    frames = np.broadcast_to(np.array(colours, np.uint8)[:, None, None], (10, 6, 8, 3))
    path = episodes.dataset(tmp_path, [{"image": frames, "action": np.arange(10.0)[:, None]}]).path
    tinted = []
    for step in (1, 2, 4, 8):  # one file, so each run also replaces the picture before
        assert run("sample", path, "--index", step, "--out", tmp_path / "new/sample.png").status == 0
        with Image.open(tmp_path / "new/sample.png") as image:
            assert [at for at, colour in enumerate(colours) if pixels_of(image, colour) > 10_000] == [step - 1, step]
            tinted.append(pixels_of(image, canvas.PADDING_TINT))
    key, *others = tinted  # the first has the colour only in its key
    assert others[0] == key
    assert (others[2] - key) / (others[1] - key) == pytest.approx(3.1, abs=0.3)  # 6 slots against 2


def test_depth_is_coloured_by_distance_and_black_without_a_reading():
    depth = np.array([1e-8, np.nan, *np.linspace(0.5, 2, 98)]).reshape(1, 1, 100, 1)
    colours, legend = colourize(depth, "depth")
    lightness = colours[0, 0] @ [0.3, 0.6, 0.1]
    assert (lightness[:2] == 0).all() and lightness[-1] > 30 and (np.diff(lightness[2::8]) < 0).all()
    assert legend == "yellow 0.515, purple 1.985, black no reading"
    assert colourize(np.zeros((1, 2, 2, 1), np.uint16), "depth").legend == "no readings"


@pytest.mark.parametrize(("black", "white"), [(0, 1), (0, 255), (-1, 1)])
def test_float_colour_is_shown_on_its_usual_scale(black, white):
    grey = np.array([51, 102, 204], np.uint8).reshape(1, 1, 3, 1)
    colours, legend = colourize(black + (white - black) * (grey / 255), "image")
    np.testing.assert_array_equal(colours, grey.repeat(3, axis=-1))
    assert legend == f"black {black}, white {white}"


def test_labels_get_different_colours():
    colours, _ = colourize(np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1), "segmentation")
    assert len(np.unique(colours.reshape(-1, 3), axis=0)) == 256


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_every_kind_of_key_is_drawn_at_a_bounded_size(tmp_path):
    steps = np.arange(3)
    stored = {
        "action": np.array([[np.nan, 1e308, 0], [np.nan, -1e308, np.inf], [np.nan, 0, 1]]),
        "wide": np.ones((3, 40, 50), np.float16),
        "done": steps == 2,
        "depth": np.ones((3, 2, 900), np.uint16),
    }
    data = episodes.dataset(tmp_path, [stored], task="把杯子\n" + "long " * 5000)
    windows = {
        "action": dr.Window("action", range(3), shift=[-1, 0]),
        "long": dr.Window("done", range(5000)),
        "one": dr.Window("wide", [0]),
        "flat": dr.Window("wide"),
        "depth": dr.Window("depth", range(100)),
        "task": dr.Window("task", [-1, 0]),
    }
    image = picture(one_sample(view_of(data), dr.Samples(data, windows).recipe))
    assert image.height < 5000
    assert pixels_of(image, canvas.REAL) > 0


def test_frames_are_drawn_in_a_colour_terminal(data, monkeypatch):
    assert "\u2580" not in run("sample", data.path).out
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    assert "\u2580" in run("sample", data.path).out


def test_it_starts_at_an_episode_that_has_the_fields(tmp_path):
    numbers = np.ones((4, 2), np.float32)
    whole = {"action": numbers, "state": numbers}
    with pytest.warns(dr.DataWarning):
        path = episodes.dataset(tmp_path, [{"action": numbers}, whole, whole]).path
    found = run("sample", path, "--json").json
    assert (found["index"], list(found["keys"])[:2]) == (4, ["state", "action"])
    assert "state" not in run("sample", path, "--index", 0, "--json").json["keys"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--index", 27], "27 samples"),
        (["--index", 0, "--episode", "demo_0"], "not both ways"),
        (["--step", 1], "Name it with --episode"),
        (["--episode", "demo1"], "Did you mean 'demo_1'?"),
        (["--episode", "demo_1", "--step", 6], "has 6 steps"),
        (["--out", "sample.jpg"], "must end in .png"),
        (["--recipe", "nowhere.json"], "nowhere.json"),
    ],
)
def test_mistakes_are_explained(data, flags, message):
    outcome = run("sample", data.path, *flags)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


def test_a_recipe_for_other_data_is_refused(data, tmp_path):
    dr.Samples(data, {"action": dr.Window("action")}).recipe.save(tmp_path / "recipe.json")
    outcome = run("sample", FIXTURES / "lerobot_v30", "--recipe", tmp_path / "recipe.json")
    assert outcome.status == 2
    assert "The recipe was made for 'action'" in outcome.err


def test_it_never_writes_in_the_source_nor_over_another_picture(tmp_path):
    source = shutil.copytree(FIXTURES / "lerobot_v30", tmp_path / "source")
    (tmp_path / "link").symlink_to(source)
    Image.new("RGB", (2, 2)).save(tmp_path / "frame.png")
    before = (tmp_path / "frame.png").read_bytes()
    for out, message in {"source/a.png": "in the source", "link/a.png": "in the source", "frame.png": "exists"}.items():
        outcome = run("sample", source, "--out", tmp_path / out)
        assert outcome.status == 2
        assert message in outcome.err
    assert not (source / "a.png").exists()
    assert (tmp_path / "frame.png").read_bytes() == before


def test_it_warns_of_another_rate_but_not_of_mixed_splits(tmp_path):
    slow = dr.open(FIXTURES / "rlds", split="train", fps=5)
    dr.Samples(slow, {"state": dr.Window("observation/state", [-1, 0])}).recipe.save(tmp_path / "recipe.json")
    command = ["sample", FIXTURES / "rlds", "--recipe", tmp_path / "recipe.json", "--fps"]
    assert run(*command, 5).err == ""
    assert "counts steps at 5 fps" in run(*command, 30).err
