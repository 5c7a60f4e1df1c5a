"""Each value of a JSON file in turn is left out or given another type. That is refused or read, but no crash."""

import json
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

import pytest

import demoreel as dr
from demoreel.formats.lerobot import metadata as lerobot
from demoreel.formats.rlds import metadata as rlds
from demoreel.formats.zarr.metadata import UnsupportedError, parse_array
from demoreel.storage.decoding import blaming

FIXTURES = Path(__file__).with_name("fixtures")
WRONG = [None, -1, 1.5, "x", [], [None], {}, {"x": []}]


def variants(value, seen, place=()):
    """Copies with one part changed. Of the parts with the same last two keys, only the first is."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        here = (*place, key)
        if here[-2:] not in seen:
            seen.add(here[-2:])
            del (without := value.copy())[key]
            yield here, without
            yield from (((*here, wrong), changed(value, key, wrong)) for wrong in WRONG)
        yield from ((where, changed(value, key, one)) for where, one in variants(value[key], seen, here))


def changed(value, key, part):
    copy = value.copy()
    copy[key] = part
    return copy


def zarr_array(file):
    with suppress(UnsupportedError), blaming(file):
        parse_array(json.loads(file.read_text()), str(file))


def lerobot_episodes(file):
    info = lerobot.read_info(file.parent.parent)
    lerobot.declared_episodes(info, files := lerobot.DatasetFiles.of_metadata(info), [])
    lerobot.declared_tasks(info, files, [])


FILES = {
    "pack_v1/demoreel-pack.json": lambda file: dr.open(file.parent),
    "meaning_v1/rlds/**/demoreel-meaning.json": lambda file: dr.open(file.parent),
    "stats_v2.json": dr.load_stats,
    "recipe_v1/*.json": dr.Recipe.load,
    "recipe_v2.json": dr.Recipe.load,
    "mix_recipes_v1.json": lambda file: dr.Recipe.load(file, dataset=0),
    "lerobot_v21/meta/info.json": lambda file: lerobot.read_info(file.parent.parent),
    "lerobot_v21/meta/episodes.jsonl": lerobot_episodes,
    "lerobot_v21/meta/tasks.jsonl": lerobot_episodes,
    "lerobot_v21/meta/episodes_stats.jsonl": dr.load_stats,
    "rlds/**/dataset_info.json": rlds.read_splits,
    "rlds/**/features.json": rlds.read_schema,
    "zarr2_v2/**/.zarray": zarr_array,
    "zarr3_v3/**/data/*/zarr.json": zarr_array,
}


@pytest.mark.parametrize("pattern", FILES)
def test_a_value_of_another_type_is_no_crash(tmp_path, pattern):
    top = pattern.partition("/")[0]
    (shutil.copytree if (FIXTURES / top).is_dir() else shutil.copy)(FIXTURES / top, tmp_path / top)
    for archive in tmp_path.glob("*/*.zip"):
        shutil.unpack_archive(archive, archive.parent)
    seen, crashes, files = set(), [], sorted(tmp_path.glob(pattern))
    assert files
    for file in files:
        text = file.read_text()
        for place, variant in variants(json.loads(text.splitlines()[0] if file.suffix == ".jsonl" else text), seen):
            file.write_text(json.dumps(variant))
            try:
                with warnings.catch_warnings(), suppress(dr.DataError):
                    warnings.simplefilter("ignore")
                    FILES[pattern](file)
            except Exception as error:
                crashes.append(f"{place}: {error!r}")
    assert not crashes, "\n".join(crashes)
