import pytest

import demoreel as dr
from builders import hdf5
from builders.command_line import run


@pytest.fixture
def source(tmp_path):
    return hdf5.robomimic(tmp_path / "demo.hdf5", lengths=[4] * 13)


def test_the_mapping_and_the_comparison_are_printed(source, tmp_path):
    status, out, err = run("convert", source, tmp_path / "out", "--to", "rlds", "--map", "obs/state=")
    assert (status, len(dr.open(tmp_path / "out"))) == (0, 13)
    assert ["actions", "->", "steps/action", "float32", "7"] in [line.split() for line in out.splitlines()]
    assert all(words in out for words in ("obs/state: as asked", "the rate, 20 per second", "PSNR"))
    assert "to write" in err


def test_a_dry_run_as_json(source, tmp_path):
    result = run("convert", source, tmp_path / "out", "--to", "hdf5", "--dry-run", "--json", "--map", "actions=a").json
    assert (result["episodes"], result["written"], result["fields"]["actions"]["name"]) == (13, False, "a")
    assert result["expected_bytes"] > 0
    assert result["left_out"] == [{"what": "task", "why": "it is empty in every episode"}]
    assert list(tmp_path.iterdir()) == [source]


def test_sources_are_edited_and_merged(source, tmp_path):
    other = hdf5.robomimic(tmp_path / "other.hdf5", lengths=[6])
    assert run("convert", source, other, tmp_path / "out", "--to", "hdf5", "--trim", "1,0").status == 0
    assert [len(episode) for episode in dr.open(tmp_path / "out")] == [3] * 13 + [5]
    assert "in the source" in run("convert", source, other, other, "--to", "hdf5", "--overwrite").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--drop", "14"], "no episode '14'"),
        (["--keep", "14"], "no episode '14'"),
        (["--map", "actions"], "KEY=NAME"),
        (["--map", "actions=a", "--map", "actions=b"], "twice"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(source, tmp_path, flags, message):
    status, _, err = run("convert", source, tmp_path / "out", "--to", "rlds", *flags)
    assert (status, list(tmp_path.iterdir())) == (2, [source])
    assert message in err


def test_a_missing_rate_is_asked_for_as_a_flag(tmp_path):
    status, _, err = run("convert", hdf5.aloha(tmp_path / "episode_0.hdf5"), tmp_path / "out", "--to", "lerobot")
    assert status == 2
    assert "--fps" in err


def test_names_stay_text(tmp_path):
    source = hdf5.write(tmp_path / "demo.hdf5", {"action": hdf5.vectors(3), "[red]\x1b[2J": hdf5.vectors(3)})
    status, out, _ = run("convert", source, tmp_path / "out", "--to", "hdf5")
    assert (status, "\x1b" in out, "[red]\\x1b[2J" in out) == (0, False, True)
