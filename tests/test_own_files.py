"""A slip in one of demoreel's own files is refused with its true cause."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest

import demoreel as dr
from builders import episodes

FIXTURES = Path(__file__).with_name("fixtures")
SYNTAX = "no comments or trailing commas"
SLIPS = [
    (SYNTAX, lambda text: re.sub(r"\s*}\s*$", ",\n}", text)),
    ("'1'. A version is a whole number", lambda text: re.sub(r'"version": ?\d+', '"version": "1"', text, count=1)),
    ("True. A version is a whole number", lambda text: re.sub(r'"version": ?\d+', '"version": true', text, count=1)),
    (SYNTAX, lambda text: text.replace("{", "{ // mine\n", 1)),
    ("cut off", lambda text: text.rstrip()[:-1]),
]


def marks(folder, slip):
    (folder / "marks.json").write_text(slip((FIXTURES / "marks_v1.json").read_text()))
    episodes.counting(folder, [3]).select(folder / "marks.json")


def statistics(folder, slip):
    (folder / "stats.json").write_text(slip((FIXTURES / "stats_v1.json").read_text()))
    dr.load_stats(folder / "stats.json")


def recipe(folder, slip):
    dr.Samples(episodes.counting(folder, [3]), {"obs": dr.Window("obs")}).recipe.save(file := folder / "recipe.json")
    file.write_text(slip(file.read_text()))
    dr.Recipe.load(file)


def pack(folder, slip):
    manifest = shutil.copytree(FIXTURES / "pack_v1", folder / "pack") / "demoreel-pack.json"
    manifest.write_text(slip(manifest.read_text()))
    dr.open(manifest.parent)


def index(folder, slip):
    with zipfile.ZipFile(FIXTURES / "index_v1.index") as old, zipfile.ZipFile(folder / "my.index", "w") as new:
        for name in old.namelist():
            new.writestr(name, slip(old.read(name).decode()) if "/" not in name else old.read(name))
    dr.index(episodes.counting(folder, [3]).path, import_from=folder / "my.index")


@pytest.mark.parametrize(("cause", "slip"), SLIPS)
@pytest.mark.parametrize("load", [marks, statistics, recipe, pack, index])
def test_a_slip_is_named(tmp_path, load, cause, slip):
    with pytest.raises(dr.DataError) as refused:
        load(tmp_path, slip)
    assert str(tmp_path) in (message := str(refused.value))
    assert [named for named in (*dict(SLIPS), "Upgrade") if named in message] == [cause]


@pytest.mark.parametrize("load", [statistics, recipe])
def test_a_version_may_have_a_decimal_point(tmp_path, load):
    load(tmp_path, lambda text: re.sub(r'"version": ?(\d+)', r'"version": \1.0', text, count=1))
