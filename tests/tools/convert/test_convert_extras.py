"""What a source holds besides its episodes is carried over where it is still true, and else named as left out."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import demoreel as dr
from builders.lerobot import Built

TOOLS = [{"type": "function", "function": {"name": "say"}}]
CARD = "---\nlicense: cc-by-4.0\n---\n```json\n{}\n```\nCite us.\n"


def documented(root, licence="CC BY"):
    built = Built(root, camera=False)
    built.set_column(0, "subtask_index", [0, 0, 1, 1, 1, 0, 0])
    built.set_column(1, "subtask_index", [1] * 5)
    info = json.loads((root / "meta/info.json").read_text()) | {"tools": TOOLS, "good_episodes": [2]}
    info["features"]["subtask_index"] = {"dtype": "int64", "shape": [1]}
    (root / "meta/info.json").write_text(text := json.dumps({"codebase_version": "v3.0"} | info, indent=4))
    (root / "README.md").write_text(CARD.format(text))
    (root / "LICENSE").write_text(licence)
    (root / "calibration.npz").write_text("elsewhere")
    (root / "meta/labels.jsonl").write_text('{"episode_index": 2, "good": true}\n')
    pq.write_table(pa.table({"subtask_index": [0, 1], "subtask": ["reach", "grasp"]}), root / "meta/subtasks.parquet")
    return root


@pytest.fixture
def source(tmp_path):
    return documented(tmp_path / "in")


def left_out(conversion):
    return " ".join(item.what for item in conversion.left_out)


@pytest.mark.parametrize("to", ["lerobot-v3.0", "lerobot-v2.1"])
def test_a_whole_copy_carries_everything_under_meta(source, tmp_path, to):
    done = dr.convert(source, out := tmp_path / "out", to)
    info = (out / "meta/info.json").read_text()
    assert (json.loads(info)["tools"], json.loads(info)["good_episodes"]) == (TOOLS, [2])
    assert (out / "README.source.md").read_bytes() == (source / "README.md").read_bytes()
    for name in ("LICENSE", "meta/labels.jsonl"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert pq.read_table(out / "meta/subtasks.parquet")["subtask"].to_pylist() == ["reach", "grasp"]
    assert "calibration.npz" in left_out(done) and "labels" not in left_out(done)


@pytest.mark.parametrize("view", [lambda data: data[1:], lambda data: data[::-1], lambda data: data.edit(resample=15)])
def test_what_may_refer_to_episodes_or_steps_is_named_once_those_change(source, tmp_path, view):
    done = dr.convert(view(dr.open(source)), out := tmp_path / "out", "lerobot")
    info = json.loads((out / "meta/info.json").read_text())
    assert (info["tools"], "good_episodes" in info, (out / "meta/labels.jsonl").exists()) == (TOOLS, False, False)
    assert "meta/labels.jsonl" in left_out(done) and "good_episodes" in left_out(done)
    assert "license: cc-by-4.0" in (out / "README.md").read_text() and (out / "meta/subtasks.parquet").exists()


def test_a_merge_carries_licences_that_differ_under_other_names(source, tmp_path):
    done = dr.convert(
        dr.merge([dr.open(source), dr.open(documented(tmp_path / "b", "MIT"))]), tmp_path / "out", "lerobot"
    )
    licences = {path.name: path.read_text() for path in done.path.glob("LICENSE*")}
    assert licences == {"LICENSE.source": "CC BY", "LICENSE.source-2": "MIT"} and "LICENSE" not in left_out(done)


@pytest.mark.parametrize("to", ["rlds", "hdf5"])
def test_other_formats_name_it_all(source, tmp_path, to):
    said = left_out(dr.convert(source, tmp_path / "out", to, dry_run=True))
    assert all(name in said for name in ("README.md", "LICENSE", "meta/labels.jsonl", "'tools'"))


def test_overwriting_deletes_a_carried_file_only_while_the_source_has_the_same(source, tmp_path):
    dr.convert(source, out := tmp_path / "out", "lerobot")
    dr.convert(dr.open(source)[1:], out, "lerobot", overwrite=True)
    (out / "README.md").write_text("Rewritten by hand.")
    with pytest.raises(FileExistsError, match=r"holds README\.md"):
        dr.convert(source, out, "lerobot", overwrite=True)
