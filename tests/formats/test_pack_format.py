"""The stored form of a pack: the old ones open, plain pyarrow reads them, and damage is told."""

import hashlib
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import simplejpeg

import demoreel as dr
from builders import packs
from builders.packs import ArrayColumn, open_partial
from demoreel.formats.pack import reader

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "pack_v1"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy")


def manifest_of(folder):
    return json.loads((folder / "demoreel-pack.json").read_text())


def edit(folder, change):
    manifest = manifest_of(folder)
    change(manifest)
    (folder / "demoreel-pack.json").write_text(json.dumps(manifest))


def shard_of(manifest, key):
    return manifest["fields"][key]["shards"][0]


def file_of(folder, key):
    return folder / "shards" / shard_of(manifest_of(folder), key)["file"]


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def test_a_pack_of_version_1_opens(tmp_path):
    data = open_partial(VERSION_1, checksums=True)

    packs.assert_same_dataset(data, packs.dataset(tmp_path), lossy=["obs/camera"])
    assert data.format == "pack"
    assert data[3]["action"][0].tolist() == [1.625, -13]
    assert data[0]["note"][:3].tolist() == ["pick", "", "café \udcff"]
    assert [episode.id for episode in open_partial(VERSION_1, split="valid")] == ["run_2"]
    assert pickle.loads(pickle.dumps(data[2:]))[1].task == "pour"


def test_plain_pyarrow_reads_every_encoding(tmp_path):
    folder, source = dr.pack(packs.dataset(tmp_path), tmp_path / "pack", frames="jpeg"), packs.columns()
    manifest = manifest_of(folder)

    def values(stored):
        for shard in stored["shards"]:
            assert hashlib.sha256((folder / "shards" / shard["file"]).read_bytes()).hexdigest() == shard["sha256"]
        table = pa.concat_tables(pa.ipc.open_file(folder / "shards" / s["file"]).read_all() for s in stored["shards"])
        table.validate(full=True)
        return table["value"].to_pylist()

    read = {key: values(stored) for key, stored in manifest["fields"].items()}
    for key in ("action", "time", "done"):
        assert read[key] == source[key].values.tolist()
    assert read["obs/state"] == source["obs/state"].values.reshape(-1, 6).tolist()
    assert read["task"][4:7] == [b"lift", b"push", b"lift"]
    assert len(read["obs/camera"]) == 13
    np.testing.assert_allclose(simplejpeg.decode_jpeg(read["obs/camera"][-1]), source["obs/camera"].values[-1], atol=6)
    assert [json.loads(row)["number"] for row in values(manifest["meta"])] == [0, 1, 2, 3]


def test_the_specification_s_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "formats" / "pack.md").read_text()
    shutil.copytree(VERSION_1, tmp_path / "my_pack.reel")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(page.split("```python")[1].split("```")[0], names)
    packs.assert_identical(names["actions"], packs.columns()["action"].values)


def test_reading_imports_no_arrow_library():
    code = (
        "import sys, demoreel as dr; episode = dr.open(sys.argv[1])[3]; [episode[key][:] for key in episode];"
        "episode.meta; print({'pyarrow', 'h5py', 'av'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code, VERSION_1], capture_output=True, text=True, check=True)
    assert done.stdout == "set()\n"


def test_a_newer_version_is_refused_by_name(copy):
    (copy / "demoreel-pack.json").write_text('{"version": 2}')
    with pytest.raises(dr.DataError, match=r"format version 2.*up to version 1.*Upgrade"):
        dr.open(copy)


def test_entries_that_a_later_release_adds_are_ignored(copy):
    edit(copy, lambda manifest: [part.update(later=1) for part in (manifest, shard_of(manifest, "action"))])
    assert open_partial(copy)[1]["action"][0, 1] == -5


DAMAGE = {
    "no ids": lambda m: m.pop("ids"),
    "too few lengths": lambda m: m["lengths"].pop(),
    "other lengths": lambda m: m.update(lengths=[5, 1, 7, 4]),
    "absurd length": lambda m: m.update(lengths=[5, 1, 7, 10**12]),
    "negative length": lambda m: m.update(lengths=[5, -1, 9, 3]),
    "split out of range": lambda m: m["splits"]["valid"].append(4),
    "unknown time key": lambda m: m.update(time_key="clock"),
    "text as the time key": lambda m: m.update(time_key="task"),
    "no frame rate": lambda m: m.update(fps=0),
    "a split out of order": lambda m: m["splits"]["train"].reverse(),
    "absent rows past the end": lambda m: shard_of(m, "force")["absent"].append([16, 17]),
    "an encoder that is a name": lambda m: m["fields"]["action"].update(encoder="resnet18"),
    "object dtype": lambda m: m["fields"]["time"].update(dtype="|O"),
    "unknown dtype": lambda m: m["fields"]["time"].update(dtype="<q9"),
    "absurd shape": lambda m: m["fields"]["obs/camera"].update(shape=[60_000, 60_000, 3]),
    "rows past the file": lambda m: m["fields"]["action"].update(shape=[200]),
    "depth as jpeg": lambda m: m["fields"]["obs/depth"].update(encoding="jpeg"),
    "numbers as text": lambda m: m["fields"]["time"].update(encoding="text"),
    "metadata as raw": lambda m: m["meta"].update(encoding="raw"),
    "no words": lambda m: shard_of(m, "task").pop("words"),
    "a lost block": lambda m: shard_of(m, "obs/camera")["blocks"].pop(),
    "blocks out of order": lambda m: shard_of(m, "obs/camera")["blocks"].reverse(),
    "a lost gap": lambda m: m["fields"]["obs/camera"].pop("gaps"),
    "a path for a name": lambda m: shard_of(m, "action").update(file="../demoreel-pack.json"),
}


@pytest.mark.parametrize("change", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_manifest_is_named(copy, change):
    edit(copy, change)
    with pytest.raises(dr.DataError, match=r"demoreel-pack\.json"):
        dr.open(copy)


@pytest.mark.parametrize("key", ["action", "task", "obs/depth", "obs/camera"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_lost_or_cut_shard_warns_and_raises_only_for_its_rows(copy, key, harm):
    file = file_of(copy, key)
    harm(file)
    with pytest.warns(dr.DataWarning, match=file.name):
        episode = dr.open(copy)[3]
    with pytest.raises(dr.DataError, match=file.name):
        episode[key][0]
    assert episode["done"][:].tolist() == [False, False, True]


def test_the_rows_of_other_shards_outlive_a_lost_one(tmp_path, monkeypatch):
    monkeypatch.setattr("demoreel.tools.pack.MIN_SHARD_BYTES", 64)
    data = packs.dataset(tmp_path, {"x": ArrayColumn(np.arange(16))})
    folder = dr.pack(data, tmp_path / "pack")
    file_of(folder, "x").unlink()
    packed = open_partial(folder)
    assert packed[3]["x"][:].tolist() == [13, 14, 15]
    with pytest.raises(dr.DataError, match="is missing"):
        packed[1]["x"][0]


def test_checksums_find_a_changed_byte(copy):
    file = file_of(copy, "action")
    overwrite(file, shard_of(manifest_of(copy), "action")["blocks"][0][2], b"\x01")
    with pytest.raises(dr.DataError, match=f"{file.name} is corrupt: its checksum"):
        dr.open(copy, checksums=True)


MISLEADING = {
    "dtype": lambda m: m["fields"]["action"].update(dtype="<i4"),
    "shape": lambda m: m["fields"]["action"].update(shape=[1]),
    "offset": lambda m: shard_of(m, "action").update(blocks=[[0, 16, 368, None]]),
    "words": lambda m: shard_of(m, "task")["words"].__setitem__(2, 8),
}


@pytest.mark.parametrize("change", MISLEADING.values(), ids=MISLEADING)
def test_checksums_find_a_manifest_that_misdescribes_a_shard(copy, change):
    edit(copy, change)
    with pytest.raises(dr.DataError, match=r"demoreel-pack\.json is corrupt: .* is not laid out as it says"):
        dr.open(copy, checksums=True)


@pytest.mark.parametrize(("key", "buffer"), [("obs/camera", 2), ("obs/camera", 3), ("task", 2)])
def test_corrupt_bytes_that_cannot_be_values_are_named(copy, key, buffer):
    file = file_of(copy, key)
    overwrite(file, shard_of(manifest_of(copy), key)["blocks"][0][buffer], b"\x7f" * 8)
    with pytest.raises(dr.DataError, match=file.name):
        open_partial(copy)[0][key][0]


def test_a_shard_that_shrinks_after_opening_raises(copy):
    depth = open_partial(copy)[3]["obs/depth"]
    depth[0]
    file_of(copy, "obs/depth").write_bytes(b"")
    with pytest.raises(dr.DataError, match="has changed since"):
        depth[0]


def test_long_fields_come_through_the_cache(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(reader, "MAPPED_PAST_BYTES", 0)
    for _ in range(2):
        packs.assert_same_dataset(open_partial(VERSION_1), packs.dataset(tmp_path), lossy=["obs/camera"])
    assert len(list(cache.glob("*/*.entry"))) == 7
