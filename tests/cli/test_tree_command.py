import math
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demoreel as dr
from builders.command_line import run
from builders.timesteps import write_robomme, write_steps
from demoreel.cli import main
from demoreel.formats.hdf5.outline import _first_elements

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def robomme(tmp_path_factory):
    return write_robomme(tmp_path_factory.mktemp("tree") / "record.h5")


def lines(*arguments):
    outcome = run("tree", *arguments)
    assert outcome.status == 0, outcome.err
    return outcome.out.splitlines()[1:]


def groups(*arguments):
    return [line.strip(" /") for line in lines(*arguments) if line.strip().startswith(("episode_", "timestep_"))]


def test_one_episode_and_one_step_are_shown_and_the_rest_counted(tmp_path):
    steps = {number: {"obs/x": np.float32([0.1, 2]), "say": "é".encode()} for number in (10, 2, "2_dup1", 9)}
    assert lines(write_steps(tmp_path / "a.h5", {10: steps, 3: steps})) == [
        "  episode_3/",
        "    setup/",
        "      difficulty  text ()  = 'easy'",
        "      front_camera_intrinsic  float32 (3, 3)  = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]",
        "      seed  int64 ()  = 3",
        "      task_goal  text (2,)  = ['pick up the red cube', 'lift the red cube']",
        "    timestep_2/",
        "      obs/",
        "        x  float32 (2,)  = [0.1, 2.0]",
        "      say  text ()  = 'é'",
        "    ... 2 more folded (3 in all, timestep_2 to timestep_10)",
        "    ... 1 duplicate folded (timestep_2_dup1)",
        "  ... 1 more folded (2 in all, episode_3 to episode_10)",
    ]


def test_options_choose_which_how_deep_or_all(robomme):
    assert groups(robomme, "-e", "2", "-t", "4") == ["episode_2", "timestep_4"]
    assert groups(robomme, "-e", "episode_10", "--all") == ["episode_10", "timestep_0", "timestep_1", "timestep_2"]
    assert len(groups(robomme, "--all")) == 3 + 20
    assert lines(robomme, "--depth", 1)[0] == "  episode_0/  (13 members)"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-e", "1"], "no episode '1'"), (["-e", "2", "-t", "7"], "no step 7"), (["-d", "-1"], "negative")],
)
def test_mistakes_exit_with_2(robomme, arguments, message):
    outcome = run("tree", robomme, *arguments)
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err


def test_unreadable_files_exit_with_2(robomme, tmp_path):
    (tmp_path / "cut.h5").write_bytes(robomme.read_bytes()[:4000])
    (tmp_path / "text.h5").write_text("hello")
    for name in ("cut.h5", "text.h5", "none.h5"):
        outcome = run("tree", tmp_path / name)
        assert outcome.status == 2 and name in outcome.err


def test_json(robomme):
    episode = run("tree", robomme, "--json").json["root"]["children"][0]
    assert (episode["name"], episode["repeats"]["count"]) == ("episode_0", 3)
    seed = episode["children"][0]["children"][2]
    assert (seed["name"], seed["shape"], seed["dtype"], seed["preview"]) == ("seed", [], "int64", "0")


def test_a_file_that_is_no_dataset(tmp_path):
    with h5py.File(tmp_path / "odd.bin", "w") as file:
        file.attrs.update(note="a\x1b[2J[red]b", empty=h5py.Empty("f4"), long="x" * 300)
        file["camera_0"], file["camera_1"], file["episode_ends"] = 0, 1, [4]
        file.create_dataset("huge", (10**6, 10**6, 3), "u1", chunks=(8, 8, 3), fillvalue=7)
        file.create_dataset("packed", (10**9,), "u1", chunks=(10**9,), compression="gzip")
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("u1"))[0] = [1, 2]
        file["none"], file["zero"], file["type"] = h5py.Empty("f4"), np.zeros((0, 3)), np.dtype("i2")
        file["table"] = np.array([(1, 2.5)], [("a", "i4"), ("b", "f8")])
        file[b"\xff"] = np.bytes_(b"\xfe")
    assert lines(tmp_path / "odd.bin") == [
        "  @empty = (empty)",
        f"  @long = '{'x' * 200}' ... (300 characters)",
        r"  @note = 'a\x1b[2J[red]b'",
        "  camera_0  int64 ()  = 0",
        "  camera_1  int64 ()  = 1",
        "  episode_ends  int64 (1,)  = [4]",
        f"  huge  uint8 (1000000, 1000000, 3)  = {[7] * 20} ... (3,000,000,000,000 in all)",
        "  none  float32  = (empty)",
        "  packed  uint8 (1000000000,)  = (stored in pieces too large to preview)",
        "  ragged  variable-length uint8 (2,)  = [[1, 2], []]",
        "  table  [('a', '<i4'), ('b', '<f8')] (1,)  = [(1, 2.5)]",
        "  type  named type  int16",
        "  zero  float64 (0, 3)  = []",
        r"  \udcff  text[1] ()  = '\udcfe'",
    ]


@given(st.lists(st.integers(1, 25), min_size=1, max_size=3))
def test_a_preview_reads_the_first_elements_and_few_others(shape):
    size = math.prod(shape)
    block = np.arange(size).reshape(shape)[_first_elements(tuple(shape))]
    assert block.flat[:20].tolist() == list(range(min(size, 20))) and block.size < 40


def test_loops_and_broken_links(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a/hard"] = file.create_group("a")
        file["a/root"] = h5py.SoftLink("/")
        file["gone"] = h5py.SoftLink("/nowhere")
        file["itself"] = h5py.SoftLink("/itself")
        file["other"] = h5py.ExternalLink("missing.h5", "/x")
        file["same"] = h5py.ExternalLink("a.h5", "/")
    assert lines(tmp_path / "a.h5", "--all", "--diff")[:7] == [
        "  a/",
        "    hard/  (the same group as /a)",
        "    root/ -> /  (the same group as /)",
        "  gone -> /nowhere  (broken link)",
        "  itself -> /itself  (broken link)",
        "  other -> missing.h5:/x  (broken link)",
        "  same/ -> a.h5:/  (the same group as /)",
    ]


def test_nesting_stops_at_a_stated_limit(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["g/" * 1500 + "x"] = 1
    assert lines(tmp_path / "a.h5")[-1].endswith("(nested past the limit of 32 levels)")


def test_differences_of_folded_siblings(tmp_path):
    usual = {"a": np.zeros(8, np.float32), "b": 1}
    odd = {0: usual, 1: {**usual, "a": "None"}, 2: {"a": usual["a"], "c": 1}, 3: {**usual, "a": usual["a"][None]}}
    path = write_steps(tmp_path / "a.h5", {0: {0: usual, 1: usual}, 1: odd, 2: {7: usual}})
    found = run("tree", path, "--diff", "--json").json["differences"]
    assert [(one["path"].removeprefix("episode_N/"), one["what"], one["examples"]) for one in found] == [
        ("timestep_N", "count is 1 to 4, not 2", ["episode_1", "episode_2"]),
        ("timestep_N/a", "is text, not float32", ["episode_1/timestep_1/a"]),
        ("timestep_N/a", "has shape (), not (8,)", ["episode_1/timestep_1/a"]),
        ("timestep_N/c", "is not in the one shown", ["episode_1/timestep_2/c"]),
        ("timestep_N/b", "is missing", ["episode_1/timestep_2"]),
        ("timestep_N/a", "has shape (1, 8), not (8,)", ["episode_1/timestep_3/a"]),
    ]
    assert lines(path, "--diff")[-1] == "    at episode_1/timestep_3/a"


def test_a_lone_step_stands_for_those_of_other_episodes(tmp_path):
    path = write_steps(tmp_path / "a.h5", {0: {0: {"a": 1}}, 1: {5: {"a": 1}}})
    assert lines(path, "--diff")[-1] == "The folded ones have the same structure as those shown."


def test_a_folder_with_a_file_for_each_episode(tmp_path):
    for number, steps in enumerate((3, 4, 6)):
        with h5py.File(tmp_path / f"episode_{number}.hdf5", "w") as file:
            file["action"] = file["qpos"] = np.full((steps, 1), number)
    assert lines(tmp_path, "-e", "1", "--diff") == [
        "  episode_1.hdf5/",
        "    action  int64 (4, 1)  = [1, 1, 1, 1]",
        "    qpos  int64 (4, 1)  = [1, 1, 1, 1]",
        "  ... 2 more folded (3 in all, episode_0.hdf5 to episode_2.hdf5)",
        "",
        "The folded ones differ:",
        "  episode_N.hdf5/action length is 3 to 6, not 4 (likewise 1 other)",
        "    at episode_0.hdf5/action, episode_2.hdf5/action",
    ]


@pytest.mark.parametrize("name", ["rlds", "lerobot_v21", "lerobot_v30"])
def test_other_formats_show_their_episodes_and_fields(name):
    data = dr.open(FIXTURES / name)
    root = run("tree", FIXTURES / name, "-e", data[2].id, "-t", 1, "--json").json["root"]
    (episode,) = root["children"]
    assert (root["attributes"]["format"], episode["repeats"]["count"]) == (f"'{data.format}'", len(data))
    fields = {child["name"]: child for child in episode["children"]}
    assert {key: tuple(field["shape"]) for key, field in fields.items()} == {key: data[2][key].shape for key in data[2]}
    assert fields["task"]["preview"] == f"step 1: '{data[2]['task'][1]}'"
    assert set(episode["attributes"]) == set(data[2].meta)


def test_in_a_terminal_long_previews_wrap_and_keep_every_digit(tmp_path, monkeypatch, capsys):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["group/x"] = -np.arange(1, 5) / 7
    monkeypatch.setenv("COLUMNS", "70")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with pytest.raises(SystemExit):
        main(["tree", str(tmp_path / "a.h5")])
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "    x  float64 (4,)  = [-0.14285714285714285, -0.2857142857142857,",
        "          -0.42857142857142855, -0.5714285714285714]",
    ]
