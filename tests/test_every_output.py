"""One rule for every output, in a folder or a bucket.

The old one stays whole until the new one is complete. Nothing else is deleted. No file of a source is a target. What
exists nowhere else is replaced only when the user asks.
"""

import errno
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest

import demoreel as dr
from builders.buckets import contents, local_contents
from builders.command_line import run
from builders.lerobot import Built
from builders.packs import frames
from demoreel.dataset.marks import Marks
from demoreel.dataset.view import view_of
from demoreel.formats import opening
from demoreel.output import folder
from demoreel.storage.remote import uploads
from demoreel.viewer.marking import MarksFile


def command(*arguments):
    if (outcome := run(*arguments)).status:
        raise dr.DataError(outcome.err)


def converting(to):
    return lambda data, out, n, force: dr.convert(data[n:], out, to, overwrite=force, progress=False)


def save_marks(data, out, n, force):
    (marks := Marks()).set(data[n].id, len(data[n]), verdict="drop")
    marks.save(out)


def stats_command(data, out, n, force):
    command("stats", data.path, "--out", out, "--layout", ["demoreel", "groot"][n], *["--overwrite"] * force)


# Each writes variant `n` of an output of `data`. `force` asks to overwrite, where that can be asked.
FOLDERS = {
    "pack": lambda data, out, n, force: dr.pack(data[n:], out, overwrite=force, progress=False),
    "features": lambda data, out, n, force: dr.embed(data[n:], out, lambda f: f.mean(axis=(1, 2)), overwrite=force),
    "lerobot": converting("lerobot"),
    "rlds": converting("rlds"),
}
FILES = {
    "out.hdf5": converting("hdf5"),
    "stats.json": stats_command,
    "episode.mp4": lambda data, out, n, force: data[n].export(out, overwrite=force),
    "episode.gif": lambda data, out, n, force: data[n].export(out, overwrite=force),
    "sample.png": lambda data, out, n, force: command("sample", data.path, "--index", n, "--out", out),
    "mix.json": lambda data, out, n, force: dr.Mix([dr.Samples(data, {f"a{n}": dr.Window("actions")})]).save_recipes(
        out
    ),
    "data.index": lambda data, out, n, force: dr.index(data.path, export=out, for_copies=bool(n)),
}
# These are not told of a dataset, so they know their own kind of file instead.
SAVED = {
    "saved.json": lambda data, out, n, force: dr.save_stats(dr.stats(data[n:]), out),
    "recipe.json": lambda data, out, n, force: dr.Samples(data, {f"a{n}": dr.Window("actions")}).recipe.save(out),
    "marks.json": save_marks,
}
GUARDED = {
    **FOLDERS,
    **FILES,
    "repaired": lambda data, out, n, force: dr.repair(data.path, out, "lerobot", progress=False),
    "viewer.json": lambda data, out, n, force: MarksFile(view_of(data), Path(out)),
    "meaning.yaml": lambda data, out, n, force: data.save_description(out),
}
EVERY = FOLDERS | FILES | SAVED


def maniskill(path, seed=0, episodes=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs["fps"] = 10
        for episode in range(episodes):
            file[f"traj_{episode}/actions"] = np.random.default_rng([seed, episode]).random((3, 2), "f4")
            file[f"traj_{episode}/obs/image"] = frames(3, 16, 16) + 9 * episode
    entries = [{"episode_id": episode, "seed": episode} for episode in range(episodes)]
    path.with_suffix(".json").write_text(json.dumps({"env_info": {}, "episodes": entries}))
    return path


@pytest.fixture
def data(tmp_path):
    return dr.open(maniskill(tmp_path / "in" / "demo.h5"))


class Disk:
    def __init__(self, root):
        self.root = str(root)

    def put(self, name, content):
        (path := Path(self.root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def held(self, name=""):
        return local_contents(Path(self.root, name))

    def fail_to_store(self, patch):
        def full(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

        patch.setattr(os, "fsync", full)


class Bucket:
    def __init__(self, store):
        self.store, self.root = store, store.fresh()

    def put(self, name, content):
        self.store.write(f"{self.root}/{name}", content)

    def held(self, name=""):
        return contents(self.store, f"{self.root}/{name}".rstrip("/"))

    def fail_to_store(self, patch):
        upload = uploads.Bucket.upload

        def full(self, path, content, *more, **keywords):
            if not isinstance(content, bytes):  # locks and receipts still arrive
                raise dr.DataError("No space left in the bucket")
            return upload(self, path, content, *more, **keywords)

        patch.setattr(uploads.Bucket, "upload", full)


@pytest.fixture(params=["local", "bucket"])
def place(request, tmp_path):
    return Disk(tmp_path / "made") if request.param == "local" else Bucket(request.getfixturevalue("s3"))


@pytest.mark.parametrize("name", EVERY)
def test_the_old_output_stays_whole_until_the_new_one_is_complete(data, place, name, monkeypatch):
    write, out = EVERY[name], f"{place.root}/{name}"
    write(data, out, 0, False)
    old = place.held(name)
    with monkeypatch.context() as patch, pytest.raises((dr.DataError, OSError), match="No space left"):
        place.fail_to_store(patch)
        write(data, out, 1, True)
    assert old and place.held(name).items() >= old.items()
    write(data, out, 1, True)
    assert not place.held(name).items() >= old.items()
    assert not [one for one in place.held() if "unfinished" in one or one.endswith(".part")]


@pytest.mark.parametrize("name", EVERY)
def test_what_is_somebody_elses_is_not_replaced(data, place, name):
    place.put(f"{name}/meta/labels.jsonl" if name in FOLDERS else name, b'{"mine": true}')
    before = place.held()
    with pytest.raises(dr.DataError, match="exists"):
        EVERY[name](data, f"{place.root}/{name}", 0, name in FOLDERS)
    assert place.held() == before


@pytest.mark.parametrize("to", ["lerobot", "pack"])
def test_a_repair_is_complete_or_absent_and_replaces_nothing(data, place, to, monkeypatch):
    out = f"{place.root}/repaired"
    with monkeypatch.context() as patch, pytest.raises((dr.DataError, OSError), match="No space left"):
        place.fail_to_store(patch)
        dr.repair(data.path, out, to, progress=False)
    with pytest.raises(dr.DataError):
        dr.open(out)
    assert len(dr.open(dr.repair(data.path, out, to, progress=False))) == 2
    before = place.held()
    monkeypatch.setattr(opening, "salvage", None)  # the slow work
    with pytest.raises(FileExistsError, match="a repair replaces nothing"):
        dr.repair(data.path, out, to, progress=False)
    assert place.held() == before


@pytest.mark.parametrize("name", FOLDERS)
def test_a_file_that_was_added_to_an_output_outlives_overwriting(data, place, name):
    FOLDERS[name](data, f"{place.root}/{name}", 0, False)
    place.put(f"{name}/meta/labels.jsonl", b"mine")
    with suppress(FileExistsError):
        FOLDERS[name](data, f"{place.root}/{name}", 1, True)
    assert place.held(name)["meta/labels.jsonl"] == b"mine"


@pytest.mark.parametrize("name", [*FOLDERS, *FILES, "repaired"])
def test_a_source_in_a_bucket_is_never_a_target(data, s3, name):
    location = s3.put(data.path.parent)
    before = contents(s3, location)
    with pytest.raises(dr.DataError, match="is in the source"):
        GUARDED[name](dr.open(location), f"{location}/{name}", 0, True)
    assert contents(s3, location) == before


@pytest.mark.parametrize("name", GUARDED)
@pytest.mark.parametrize("way", ["inside", "link to it", "hard link", "link from it", "linked folder", "broken link"])
def test_a_source_is_never_a_target(tmp_path, name, way):
    file, out = maniskill(tmp_path / "in" / "demo.h5"), tmp_path / "elsewhere" / name
    out.parent.mkdir()
    source = file if way == "hard link" else file.parent
    if way == "inside":
        out = source / name
    elif way == "link to it":
        out.symlink_to(source if name in FOLDERS else file)
    elif way == "hard link":
        out.hardlink_to(file)
    elif way == "link from it":  # through a second link, as in the Hub's cache
        (target := out / "inner" if name in FOLDERS else out).parent.mkdir(exist_ok=True)
        target.symlink_to(file.rename(tmp_path / "blob"))
        file.symlink_to(target)
    else:
        (source / "link").symlink_to(out.parent if way == "linked folder" else out)
    before = local_contents(tmp_path)
    with pytest.raises(dr.DataError, match="the source"):
        GUARDED[name](dr.open(source), out, 0, True)
    assert local_contents(tmp_path) == before


@pytest.mark.parametrize("name", ["pack", "lerobot", "out.hdf5", "episode.gif", "viewer.json"])
def test_no_source_of_an_edited_merge_is_a_target(data, tmp_path, name):
    other = dr.open(maniskill(tmp_path / "other" / "demo.h5", seed=1).parent)
    view = dr.merge([dr.merge([data, other.edit(flip={"obs/image": "vertical"})]), data[:1]]).edit(resample=5)
    with pytest.raises(dr.DataError, match="is in the source"):
        GUARDED[name](view, other.path / name, 0, True)


@pytest.mark.parametrize("name", ["out.hdf5", "stats.json", "viewer.json", *SAVED])
def test_the_file_that_a_reader_uses_beside_a_source_is_never_a_target(data, name):
    before = local_contents(data.path.parent)
    with pytest.raises(dr.DataError, match=r"is in the source|is not replaced"):
        (GUARDED | SAVED)[name](data, data.path.with_suffix(".json"), 0, True)
    assert local_contents(data.path.parent) == before


def test_a_datasets_own_statistics_are_replaced_only_on_request(data, tmp_path):
    out = dr.convert(data, tmp_path / "out", "lerobot").path
    file, found = out / "meta/stats.json", dr.stats(dr.open(out), ["action"])
    before = file.read_bytes()
    with pytest.raises(FileExistsError, match="part of a dataset"):
        dr.save_stats(found, file, "lerobot")
    assert "is in the source" in run("stats", out, "--out", file, "--overwrite").err
    assert file.read_bytes() == before
    dr.save_stats(found, file, "lerobot", overwrite=True)
    assert list(dr.load_stats(file)) == ["action"]


@pytest.mark.parametrize("name", ["pack", "features"])
def test_a_pack_that_is_the_only_copy_is_replaced_only_on_request(data, place, name):
    FOLDERS[name](data, out := f"{place.root}/{name}", 0, False)
    before, shrunk = place.held(), dr.open(maniskill(data.path, episodes=1))
    with pytest.raises(FileExistsError, match=r"only copy of episode traj_1.*overwrite"):
        FOLDERS[name](shrunk, out, 0, False)
    assert place.held() == before
    FOLDERS[name](shrunk, out, 0, True)
    assert len(dr.open(out)) == 1


def test_a_conversion_that_is_stopped_between_its_two_renames_gets_the_old_one_back(data, tmp_path, monkeypatch):
    old = local_contents(out := dr.convert(data, tmp_path / "out", "rlds").path)
    move = folder.move

    def killed_after_the_first(path, to):
        if to == out:
            raise KeyboardInterrupt
        move(path, to)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folder, "exchange", lambda one, other: False)  # as on NFS
        patch.setattr(folder, "move", killed_after_the_first)
        dr.convert(data[:1], out, "rlds", overwrite=True)
    with pytest.raises(FileExistsError, match="ask to overwrite"):
        dr.convert(data[1:], out, "rlds")
    assert local_contents(out) == old


def test_a_conversion_takes_the_place_of_another_in_one_step(data, tmp_path, monkeypatch):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    if not folder.exchange(tmp_path / "a", tmp_path / "b"):
        pytest.skip("needs a file system that swaps two folders")
    out, move = dr.convert(data, tmp_path / "out", "rlds").path, folder.move

    def watched(path, to):
        move(path, to)
        assert len(dr.open(out))

    monkeypatch.setattr(folder, "move", watched)
    dr.convert(data[:1], out, "rlds", overwrite=True)
    assert (len(dr.open(out)), list(tmp_path.glob(".out*"))) == (1, [])


def test_a_description_replaces_nothing_and_stays_out_of_its_source(data, place):
    data.save_description(out := f"{place.root}/meaning.json")
    before = place.held(), local_contents(data.path.parent)
    with pytest.raises(FileExistsError, match="exists"):
        data.describe(units={"actions": "rad"}).save_description(out)
    for source, name in [(data, "demo.json"), (dr.open(data.path.parent), "meaning.json")]:
        with pytest.raises(FileExistsError, match="is in the source"):
            source.save_description(data.path.with_name(name))
    assert (place.held(), local_contents(data.path.parent)) == before


@pytest.fixture
def refusals(monkeypatch, cache):
    """As on Windows, what this process has open or mapped, or a folder around it, cannot be deleted or renamed."""
    if not Path("/proc/self/maps").exists():
        pytest.skip("needs Linux, to see which files are open")
    refused = []

    def in_use():
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                if not descriptor.is_dir():  # `rmtree` keeps folders open only where that is allowed
                    yield str(descriptor.readlink())
        yield from (line[line.find("/") :] for line in Path("/proc/self/maps").read_text().splitlines())

    def refusing(original):
        def call(*paths, dir_fd=None):
            for path in paths:
                real = os.path.realpath(path if dir_fd is None else f"/proc/self/fd/{dir_fd}/{path}")
                if any(f"{name}/".startswith(f"{real}/") for name in in_use()):
                    refused.append(real)
                    raise PermissionError(errno.EACCES, "The file is being used by another process", real)
            return original(*paths) if dir_fd is None else original(*paths, dir_fd=dir_fd)

        return call

    for name in ("replace", "rename", "unlink", "remove"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    return lambda: [path for path in refused if not path.endswith(".lock")]


@pytest.mark.parametrize("name", EVERY)
def test_no_open_file_is_deleted_or_renamed(data, tmp_path, refusals, name):
    out = tmp_path / "made" / name
    for variant in (0, 1, 0):
        EVERY[name](data, out, variant, True)
        if name in FOLDERS or name == "out.hdf5":
            episode = dr.open(out)[0]
            [episode[key][:] for key in dr.open(out).fields]
    command("cache", "clear")
    assert (refusals(), list(out.parent.iterdir())) == ([], [out])


@pytest.mark.parametrize("to", ["lerobot-v3.0", "lerobot-v2.1"])
def test_no_open_file_is_deleted_or_renamed_when_video_is_copied(tmp_path, refusals, to):
    source = Built(tmp_path / "in", files=((4, 4), (4,))).root
    for _ in range(2):
        command("convert", source, tmp_path / "out", "--to", to, "--overwrite", "--compare-all")
        shutil.copy(source / "meta/info.json", source / "LICENSE")
    assert not refusals()
