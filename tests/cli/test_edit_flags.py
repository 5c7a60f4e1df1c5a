import shlex

import numpy as np
import pytest

import demoreel as dr
from builders import episodes
from builders.command_line import run
from demoreel.dataset.marks import Marks


@pytest.fixture
def data(tmp_path):
    return episodes.arm(tmp_path / "a", fps=30, task="x=1")


def pack(tmp_path, *sources, flags=""):
    paths = (source.path for source in sources)
    return run("pack", *paths, tmp_path / "out", "--fps", 30, "--task", "x=1", *shlex.split(flags))


@pytest.mark.parametrize(
    ("flags", "edit"),
    [
        ("--keep demo_0,2", {"drop_episodes": [1]}),
        ("--drop 0 --drop demo_2", {"drop_episodes": [0, 2]}),
        ("--trim 2,1 --resample 15", {"trim": (2, 1), "resample": 15}),
        ("--trim-idle state --idle-tolerance 2", {"trim_idle": "state", "idle_tolerance": 2}),
        ("--drop-field image --rename state=joints", {"drop_fields": "image", "rename": {"state": "joints"}}),
        ("--retask x=1=y=2", {"tasks": {"x=1": "y=2"}}),
        (
            "--swap-channels image --flip-camera image=both",
            {"channel_order": {"image": "bgr"}, "flip": {"image": "both"}},
        ),
    ],
)
def test_flags_do_what_the_keywords_do(tmp_path, data, flags, edit):
    assert pack(tmp_path, data, flags=flags).status == 0
    assert dr.diff(data.edit(**edit), tmp_path / "out", min_psnr=np.inf).differences == []
    assert not dr.diff(data, tmp_path / "out").same


def test_sources_are_edited_until_they_agree_and_then_merged(tmp_path, data):
    other = episodes.dataset(tmp_path / "b", [{"joints": one["state"][:], "action": one["action"][:]} for one in data])
    marks = Marks()
    marks.save(tmp_path / "a.json")
    marks.set("demo_0", 9, stop=4)
    marks.save(tmp_path / "b.json")
    refused = pack(tmp_path, data, other)
    assert (refused.status, "only the second has 'joints'" in refused.err) == (2, True)
    assert "could be any of the episodes 0/demo_1, 1/demo_1" in pack(tmp_path, data, other, flags="--drop 1").err
    flags = "--drop-field image --rename joints=state --trim-idle state --drop 0/demo_1,1/demo_2"
    assert pack(tmp_path, data, other, flags=f"{flags} --marks {tmp_path}/a.json --marks {tmp_path}/b.json").status == 0
    packed = [(one.id, len(one)) for one in dr.open(tmp_path / "out")]
    assert packed == [("0/demo_0", 9), ("0/demo_2", 12), ("1/demo_0", 4), ("1/demo_1", 6)]


def test_leaving_out_broken_episodes_repairs_a_dataset(tmp_path):
    actions = [np.arange(6, dtype="f4")[:, None] + shift for shift in range(3)]
    actions[1][2] = np.nan
    outcome = pack(tmp_path, episodes.dataset(tmp_path / "a", [{"action": own} for own in actions]), flags="--sound")
    assert (outcome.status, "with errors: demo_1" in outcome.err) == (0, True)
    assert [one.id for one in dr.open(tmp_path / "out")] == ["demo_0", "demo_2"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--drop 14", "no episode '14'"),  # F24
        ("--keep 0,14", "no episode '14'"),
        ("--keep ''", "no episode ''"),
        ("--keep 0 --drop 0", "leave no episode"),
        ("--trim 5", "such as 5,0"),
        ("--trim 3,3", "nothing of 1 episode"),
        ("--idle-tolerance 1", "goes with --trim-idle"),
        ("--resample 60", "never recorded"),
        ("--rename state", "takes OLD=NEW"),
        ("--rename state=a --rename state=b", "twice"),
        ("--drop-field stat", "Did you mean 'state'"),
        ("--retask pick=place", "no task 'pick'"),
        ("--marks a.json --marks b.json", "once for each source"),
        ("--marks nothing.json", "no marks file"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, data, flags, message):
    outcome = pack(tmp_path, data, flags=flags)
    assert (outcome.status, (tmp_path / "out").exists()) == (2, False)
    assert message in outcome.err


def test_diff_tells_by_its_status_whether_datasets_differ(tmp_path, data):
    pack(tmp_path, data, flags="--retask 'x=1=\x1b[2J' --rename state=joints")
    out = tmp_path / "out"
    same = run("diff", data.path, out, "--field", "state=joints", "--field", "image", "--frames", "all")
    assert (same.status, same.out.splitlines()[-1]) == (0, "No difference was found.")
    different = run("diff", data.path, out)
    assert (different.status, "\x1b" in different.out) == (1, False)
    assert "field task, episode demo_0, step 0: '' against" in different.out
    found = run("diff", data.path, out, "--json", "--frames", 5).json
    assert (found["same"], found["psnr"], found["fields"]["image"]["compared"]) == (False, {"image": None}, 5)
    assert {one["field"] for one in found["differences"]} == {"state", "joints", "task"}
    assert run("diff", data.path, out, "--frames", "some").status == run("diff", data.path, tmp_path / "no").status == 2
