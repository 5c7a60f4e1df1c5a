import json
import os
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import demoreel as dr
from builders import hdf5, lerobot, rlds
from builders.command_line import run
from builders.every_format import BUILDERS, readable_values
from demoreel.storage import cache as cache_module
from demoreel.tools import index as indexing

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def new_machine(tmp_path_factory, monkeypatch, cache):
    """Each call gives an empty cache."""
    return lambda: monkeypatch.setenv("DEMOREEL_CACHE", str(tmp_path_factory.mktemp("cache")))


def entries():
    """Of the cache, but for copies of frames."""
    caches = [cache_module.Cache(cache_module.as_path(one.source)) for one in cache_module.cached_datasets()]
    return {path: path.stat().st_mtime_ns for one in caches for path in one.entry_files()}


def large(path):
    """More than the blocks that are sampled."""
    return hdf5.write(path, {f"data/demo_{number}/actions": np.full((4000, 16), number, "f8") for number in range(2)})


def change_in_place(path):
    """One value, with the size and the modification time kept."""
    before = path.stat()
    with h5py.File(path) as file:
        offset = file["data/demo_0/actions"].id.get_offset() + 40_000
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(np.float64(7).tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("kind", BUILDERS)
def test_an_import_builds_nothing_and_gives_the_same_values_in_place_and_for_a_copy(tmp_path, new_machine, kind):
    path, exported = BUILDERS[kind](tmp_path / "first"), tmp_path / "data.index"
    made = dr.index(path, export=exported)
    before, expected = entries(), readable_values(path)
    assert (made.built, entries()) == (made.entries, before)
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copy)
    for place in (path, tmp_path / "copy" / path.relative_to(tmp_path / "first")):
        new_machine()
        taken = dr.index(place, import_from=exported)
        assert (taken.imported > 0, taken.compared_bytes > 0) == (made.entries > 0, place != path)
        assert taken.built == (place != path and kind.startswith("zarr") and place.is_dir())  # its table of chunks
        before = entries()
        assert readable_values(place) == expected
        assert entries() == before
        shutil.rmtree(tmp_path / "first", ignore_errors=True)


def test_a_disk_that_is_mounted_elsewhere_needs_no_checksums_but_a_copy_does(tmp_path, new_machine):
    path = lerobot.Built(tmp_path / "disk" / "data").root
    dr.index(path, export=tmp_path / "a.index", for_copies=False)
    moved = (tmp_path / "disk").rename(tmp_path / "mounted") / "data"
    (moved / "README.md").write_text("Added since.")
    shutil.copy(tmp_path / "a.index", moved)
    new_machine()
    taken = dr.index(moved, import_from=moved / "a.index")
    assert (taken.built, taken.compared_bytes) == (0, 0)
    with pytest.raises(dr.DataError, match=r"changed or copied.*for_copies=True"):
        dr.index(shutil.copytree(moved, tmp_path / "copy"), import_from=tmp_path / "a.index")
    assert "that --for-copies adds" in run("index", tmp_path / "copy", "--import", tmp_path / "a.index").err


def test_a_misplaced_option_is_named_as_the_caller_spells_it(tmp_path):
    with pytest.raises(ValueError, match="for_copies=True goes with an export, and trust_copy=True with an import"):
        dr.index(tmp_path, trust_copy=True)
    refused = run("index", tmp_path, "--trust-copy")
    assert "--for-copies goes with an export, and --trust-copy with an import" in refused.err


def test_one_changed_value_is_refused_though_size_and_time_are_kept(tmp_path, new_machine):
    path = large(tmp_path / "a.hdf5")
    dr.index(path, export=tmp_path / "a.index")
    copy = Path(shutil.copy2(path, tmp_path / "b.hdf5"))
    for changed in (copy, path):
        change_in_place(changed)
        new_machine()
        with pytest.raises(dr.DataError, match="the file is different in content"):
            dr.index(changed, import_from=tmp_path / "a.index")
        assert dr.open(changed)[0]["actions"][:].max() == 7


def test_a_trusted_copy_is_only_sampled_while_its_time_is_kept(tmp_path, new_machine):
    path = large(tmp_path / "a.hdf5")
    dr.index(path, export=tmp_path / "a.index")
    copy = Path(shutil.copy2(path, tmp_path / "b.hdf5"))
    assert dr.index(copy, import_from=tmp_path / "a.index", trust_copy=True).compared_bytes == 256 << 10
    os.utime(copy, (5, 5))
    assert dr.index(copy, import_from=tmp_path / "a.index", trust_copy=True).compared_bytes == path.stat().st_size
    with h5py.File(copy, "r+") as file:
        file["data/demo_1/actions"][:] = 3
    shutil.copystat(path, copy)
    with pytest.raises(dr.DataError, match="different in content"):
        dr.index(copy, import_from=tmp_path / "a.index", trust_copy=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "episode_1.hdf5").unlink(), "episode_1.hdf5 is missing here"),
        (lambda folder: hdf5.aloha(folder / "episode_7.hdf5"), "episode_7.hdf5 is not in the index"),
        (lambda folder: hdf5.aloha(folder / "episode_1.hdf5", steps=50), "episode_1.hdf5 is of another size"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, new_machine, change, message):
    folder = BUILDERS["hdf5-folder"](tmp_path / "data")
    assert run("index", folder, "--export", tmp_path / "a.index").status == 0
    change(folder)
    new_machine()
    refused = run("index", folder, "--import", tmp_path / "a.index")
    assert (refused.status, entries()) == (2, {})
    assert message in " ".join(refused.err.split())


def test_hidden_files_count_unless_they_are_litter(tmp_path, new_machine):
    path = BUILDERS["zarr-v2"](tmp_path / "data")
    dr.index(path, export=tmp_path / "a.index")
    (path / ".DS_Store").write_text("litter")
    new_machine()
    assert dr.index(path, import_from=tmp_path / "a.index").built == 0
    described = next(file for file in path.rglob(".zarray") if "<f4" in file.read_text())
    described.write_text(described.read_text().replace("<f4", "<i4"))
    with pytest.raises(dr.DataError, match=r"\.zarray is different in content"):
        dr.index(path, import_from=tmp_path / "a.index")


def test_the_log_beside_a_sqlite_bag_counts(tmp_path, new_machine):
    bag = next(BUILDERS["ros2-sqlite"](tmp_path / "data").rglob("*.db3"))
    dr.index(bag, export=tmp_path / "a.index")
    Path(f"{bag}-wal").write_bytes(b"more messages")
    with pytest.raises(dr.DataError, match="-wal is not in the index"):
        dr.index(bag, import_from=tmp_path / "a.index")


def test_a_recorded_text_that_holds_the_old_path_is_kept(tmp_path, new_machine):
    text = f"{tmp_path / 'first' / 'a.hdf5'} was recorded here"
    path = hdf5.write(tmp_path / "first" / "a.hdf5", {"actions": np.ones((2, 3)), "note": np.array([text] * 2, "S")})
    dr.index(path, export=tmp_path / "a.index")
    copy = shutil.copy(path, tmp_path / "b.hdf5")
    assert dr.index(copy, import_from=tmp_path / "a.index").built == 1
    assert dr.open(copy)[0]["note"][0] == text


def test_an_index_with_links_holds_only_while_their_targets_do(tmp_path, new_machine):
    target = hdf5.write(tmp_path / "target.hdf5", {"actions": np.ones((3, 2))})
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        file["data/demo_0"] = h5py.ExternalLink(str(target), "/")
    dr.index(path, export=tmp_path / "a.index")
    new_machine()
    assert dr.index(path, import_from=tmp_path / "a.index").built == 0
    hdf5.write(target, {"actions": np.zeros((300, 2))})
    with pytest.raises(dr.DataError, match="has a link to"):
        dr.index(path, import_from=tmp_path / "a.index")


def test_data_that_changes_during_an_import_leaves_no_entry(tmp_path, new_machine, monkeypatch):
    path, build = large(tmp_path / "a.hdf5"), indexing._build
    dr.index(path, export=tmp_path / "a.index")
    new_machine()
    monkeypatch.setattr(indexing, "_build", lambda *arguments: (change_in_place(path), build(*arguments))[1])
    with pytest.raises(dr.DataError, match="changed while"):
        dr.index(path, import_from=tmp_path / "a.index")
    assert dr.open(path)[0]["actions"][:].max() == 7


def test_an_export_of_another_release_is_reported_and_rebuilt(tmp_path, new_machine, monkeypatch):
    path = hdf5.robomimic(tmp_path / "a.hdf5")
    for name, place, value in [("VERSION", indexing, 2), ("_environment", indexing, lambda _: ["a decoder"])]:
        with monkeypatch.context() as patch:
            patch.setattr(place, name, value)
            dr.index(path, export=tmp_path / f"{name}.index")
    for file in (FIXTURES / "index_v1.index", tmp_path / "VERSION.index", tmp_path / "_environment.index"):
        new_machine()
        with pytest.warns(dr.DataWarning, match="was exported (by demoreel|with a decoder).*built from the data"):
            taken = dr.index(path, import_from=file)
        assert (taken.imported, taken.built) == (0, taken.entries)


def test_a_file_of_version_1_is_read():
    with (FIXTURES / "index_v1.index").open("rb") as file:
        stored = indexing.Archive(file)
        assert (stored.version, stored.header().options, len(stored.header().entries)) == (1, {"format": "hdf5"}, 3)
        assert (stored.draft(1).meta, stored.draft(2).arrays["values"].tolist()) == ({"holds": False}, [[1, 1], [1, 1]])


def test_a_damaged_export_is_refused_and_leaves_no_wrong_value(tmp_path, new_machine, monkeypatch):
    monkeypatch.setattr(indexing, "_BLOCK_BYTES", 64)  # so that arrays are read in pieces
    path, file = BUILDERS["lerobot-v3.0"](tmp_path / "data"), tmp_path / "a.index"
    dr.index(path, export=file)
    whole, expected = file.read_bytes(), readable_values(path)
    with zipfile.ZipFile(file) as opened:
        places = [
            one.header_offset + 60 + one.compress_size // 2 for one in opened.infolist() if one.compress_size > 90
        ]
        assert json.loads(opened.read("index.json"))["version"] == 1
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for content in (whole[:-30], b"no index", *flipped):
        file.write_bytes(content)
        new_machine()
        with pytest.raises(dr.DataError, match=r"a\.index is not a readable index"):
            dr.index(path, import_from=file)
        assert readable_values(path) == expected
    new_machine()
    file.write_bytes(whole)
    assert (dr.index(path, import_from=file).built, readable_values(path)) == (0, expected)


def test_options_travel_with_the_export_and_each_rlds_split_is_in_it(tmp_path, new_machine):
    flat = hdf5.write(tmp_path / "flat.hdf5", {"actions": np.ones((6, 2)), "stop": np.arange(6) % 2})
    dr.index(flat, export=tmp_path / "flat.index", episodes="stop")
    splits = {"train": [rlds.toy_episode(0), rlds.toy_episode(1)], "val": [rlds.toy_episode(2)]}
    rlds.write(tmp_path / "rlds", rlds.TOY_STEPS, splits)
    dr.index(tmp_path / "rlds", export=tmp_path / "rlds.index")
    new_machine()
    taken = run("index", flat, "--import", tmp_path / "flat.index", "--json").json
    assert (taken["episodes"], taken["built"]) == (3, 0)
    with pytest.raises(dr.DataError, match="exported with episodes='stop'"):
        dr.index(flat, import_from=tmp_path / "flat.index", episodes="/")
    dr.index(tmp_path / "rlds", import_from=tmp_path / "rlds.index")
    assert dr.index(tmp_path / "rlds", split="val").built == 0


def test_an_export_goes_nowhere_that_it_could_do_harm(tmp_path, monkeypatch):
    folder = BUILDERS["hdf5-folder"](tmp_path / "data")
    with pytest.raises(ValueError, match=r"ends in \.index"):
        dr.index(folder, export=tmp_path / "other.hdf5")
    with pytest.raises(dr.DataError, match="never written to"):
        dr.index(folder, export=folder / "a.index")
    monkeypatch.setenv("DEMOREEL_CACHE", str(folder / "episode_0.hdf5" / "cache"))
    with pytest.raises(dr.DataError, match="cannot be written"):
        dr.index(folder, export=tmp_path / "a.index")
    assert not (tmp_path / "a.index").exists()


@pytest.mark.parametrize("kind", ["rlds", "lerobot-v3.0"])
def test_a_remote_dataset_is_imported_without_reading_its_data(tmp_path, new_machine, web, kind):
    path = BUILDERS[kind](tmp_path / "data")
    location, expected = web.put(path), readable_values(path)
    dr.index(location, export=tmp_path / "a.index")
    new_machine()
    exported = web.put(tmp_path / "a.index")
    web.traffic.forget()
    assert dr.index(location, import_from=exported).built == 0
    of_data = [
        one for one in web.traffic.requests if any(part in one.target for part in ("tfrecord", ".parquet", ".mp4"))
    ]
    of_data = [one for one in of_data if one.status != 404]  # the page for an optional file that is not there
    assert sum(one.bytes for one in of_data) <= len(of_data)  # a web server tells a file's size with its first byte
    assert readable_values(location) == expected
    name = next(file for file in path.rglob("*") if "tfrecord" in file.name or file.suffix == ".mp4")
    web.write(f"{location}/{name.relative_to(path).as_posix()}", name.read_bytes()[::-1])
    with pytest.raises(dr.DataError, match="changed or copied"):
        dr.index(location, import_from=exported)
