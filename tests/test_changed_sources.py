"""What an open dataset, its pickle, its pack and a new open give after the files were changed, touched or copied."""

import os
import pickle
import shutil
import time
from contextlib import suppress

import h5py
import numpy as np
import pytest

import demoreel as dr
from builders import hdf5
from builders.every_format import BUILDERS, files_in, readable_values
from demoreel.dataset.view import view_of
from demoreel.storage import snapshot
from demoreel.storage.files import SourceFile
from demoreel.tools.origin import Origin

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="Needs status-change times."),
    pytest.mark.filterwarnings("ignore::demoreel.DataWarning"),
]


def values_of(data):
    """Each field of each episode that can be read."""
    found = {}
    for episode in data:
        for key in episode:
            with suppress(dr.DataError):
                values = episode[key][:]
                found[episode.id, key] = values.tolist() if values.dtype == object else values.tobytes()
    return found


def after_a_tick(file):
    """The kernel's clock for files moves in steps of a few milliseconds."""
    time.sleep(max(0, 0.011 - (time.time_ns() - file.stat().st_ctime_ns) / 1e9))


def overwrite_keeping_times(file, content):
    """As `cp -p` does with a file of equal size and time."""
    after_a_tick(file)
    before = file.stat()
    assert len(content) == before.st_size
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def scrambled(file):
    return bytes(byte ^ 1 for byte in file.read_bytes())


def record(folder, seed=0, count=3):
    for number in range(count):
        hdf5.aloha(folder / f"episode_{number}.hdf5", seed=seed + number)
    return folder


TOUCHES = {
    "chmod": lambda file: file.chmod(0o600),
    "link": lambda file: os.link(file, file.with_name(f".{file.name}.link")),
    "backup": lambda file: os.utime(file, ns=(0, file.stat().st_mtime_ns)),
}


def touch(folder, how):
    for file in files_in(folder):
        after_a_tick(file)
        TOUCHES[how](file)


@pytest.mark.parametrize("name", BUILDERS)
def test_overwritten_files_give_the_old_values_or_an_error(tmp_path, name):
    path = BUILDERS[name](tmp_path / "data")
    read, unread = dr.open(path), dr.open(path)
    old, pickled = values_of(read), pickle.dumps(read)
    for file in files_in(tmp_path / "data"):
        overwrite_keeping_times(file, scrambled(file))
    assert values_of(read).items() <= old.items()
    assert values_of(unread).items() <= old.items()
    for use in (lambda: pickle.loads(pickled), lambda: dr.pack(read, tmp_path / "out")):
        with pytest.raises(dr.DataError):
            use()


@pytest.mark.parametrize("name", BUILDERS)
def test_one_changed_value_is_seen_by_a_new_open_and_refused_by_an_old_pickle(tmp_path, name, monkeypatch):
    path = BUILDERS[name](tmp_path / "data")
    data, old = dr.open(path), readable_values(path)
    for file in sorted(view_of(data).source.files(), key=lambda file: -file.size)[:3]:
        content = bytearray((file := tmp_path / file.path).read_bytes())
        content[len(content) * 2 // 3] ^= 1
        overwrite_keeping_times(file, content)
    with pytest.raises(dr.DataError):
        pickle.loads(pickle.dumps(data))
    cached = readable_values(path)
    monkeypatch.setenv("DEMOREEL_CACHE", str(tmp_path / "empty cache"))
    assert old
    assert cached == readable_values(path)


@pytest.mark.parametrize("name", BUILDERS)
def test_touching_and_copying_change_nothing(tmp_path, name):
    path = BUILDERS[name](folder := tmp_path / "data")
    data = dr.open(path)
    old, pickled = values_of(pickle.loads(pickle.dumps(data))), pickle.dumps(data)
    for how in TOUCHES:
        touch(folder, how)
        assert values_of(data) == old
    assert values_of(pickle.loads(pickled)) == old
    shutil.copytree(folder.rename(tmp_path / "original"), folder, copy_function=shutil.copyfile)
    assert values_of(pickle.loads(pickled)) == old


@pytest.mark.parametrize("keeps_times", [False, True])
@pytest.mark.parametrize("most_blocks", [3, snapshot.MAX_BLOCKS])
def test_an_episode_recorded_again_never_reaches_an_older_view(tmp_path, keeps_times, most_blocks, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_BLOCKS", most_blocks)
    whole = dr.open(folder := record(tmp_path / "data"), fps=10)
    views = [whole, whole[1:], whole.edit(trim=(1, 0)), dr.merge([whole, whole])]
    again = hdf5.aloha(tmp_path / "again.hdf5", seed=9)
    if keeps_times:
        overwrite_keeping_times(folder / "episode_1.hdf5", again.read_bytes())
    else:
        again.replace(folder / "episode_1.hdf5")
    dr.pack(dr.open(folder, fps=10), tmp_path / "of the new")
    for view in views:
        for use, *arguments in [
            (lambda view: pickle.loads(pickle.dumps(view)),),
            (dr.pack, tmp_path / "out"),
            (dr.pack, tmp_path / "of the new"),
            (lambda view: dr.convert(view, tmp_path / "out.hdf5", to="hdf5"),),
        ]:
            with pytest.raises(dr.DataError, match="has changed since"):
                use(view, *arguments)
    assert not list(tmp_path.glob("out*"))


def test_an_edit_between_the_checksums_is_told_by_its_time(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_FILES", 1)
    pickled = pickle.dumps(dr.open(folder := record(tmp_path / "data")))
    with h5py.File(folder / "episode_2.hdf5", "r+") as file:
        file["action"][0, 0] += 1
    with pytest.raises(dr.DataError, match="has changed since"):
        pickle.loads(pickled)


@pytest.mark.parametrize("how", ["chmod", "link"])
def test_a_file_without_a_checksum_is_excused_by_its_attributes_alone(tmp_path, monkeypatch, how):
    monkeypatch.setattr(snapshot, "MAX_FILES", 1)
    data = dr.open(folder := record(tmp_path / "data"))
    old, pickled = values_of(data), pickle.dumps(data)
    touch(folder, how)
    assert values_of(data) == values_of(pickle.loads(pickled)) == old
    pickled = pickle.dumps(dr.open(folder))
    overwrite_keeping_times(folder / "episode_2.hdf5", hdf5.aloha(tmp_path / "again.hdf5", seed=9).read_bytes())
    with pytest.raises(dr.DataError, match=r"was touched .* may hold other data"):
        data[2].meta  # noqa: B018
    with pytest.raises(dr.DataError, match="has changed since"):
        pickle.loads(pickled)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("most_files", [1, snapshot.MAX_FILES])
def test_an_overwrite_that_no_checksum_sees_is_refused_and_indexed_again(tmp_path, name, most_files, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_FILES", most_files)
    monkeypatch.setattr(snapshot, "BLOCK_BYTES", 2)
    monkeypatch.setattr(snapshot, "MAX_BLOCKS", 1)
    path = BUILDERS[name](tmp_path / "data")
    read, unread = dr.open(path), dr.open(path)
    old, pickled = values_of(read), pickle.dumps(read)
    for file in sorted(view_of(read).source.files(), key=lambda file: -file.size)[:3]:
        content = bytearray((file := tmp_path / file.path).read_bytes())
        content[len(content) * 2 // 3] ^= 1
        overwrite_keeping_times(file, content)
    assert values_of(read).items() <= old.items()
    assert values_of(unread).items() <= old.items()
    with pytest.raises(dr.DataError):
        pickle.loads(pickled)
    cached = readable_values(path)
    monkeypatch.setenv("DEMOREEL_CACHE", str(tmp_path / "empty cache"))
    assert cached == readable_values(path)


@pytest.mark.parametrize("how", ["chmod", "link"])
def test_a_large_file_is_excused_by_its_blocks_and_attributes(tmp_path, monkeypatch, how):
    monkeypatch.setattr(snapshot, "BLOCK_BYTES", 2)
    data = dr.open(folder := record(tmp_path / "data"))
    old, pickled = values_of(data), pickle.dumps(data)
    touch(folder, how)
    assert values_of(data) == values_of(pickle.loads(pickled)) == old


def test_an_overwrite_that_brings_another_mode_is_no_chmod(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_FILES", 1)
    data = dr.open(folder := record(tmp_path / "data"))
    overwrite_keeping_times(folder / "episode_2.hdf5", hdf5.aloha(tmp_path / "again.hdf5", seed=9).read_bytes())
    (folder / "episode_2.hdf5").chmod(0o600)
    with pytest.raises(dr.DataError, match="was touched"):
        data[2]["observations/images/cam_high"][0]
    with pytest.raises(dr.DataError, match="has changed since"):
        pickle.loads(pickle.dumps(data))


def test_an_earlier_opening_excuses_no_file_of_a_later_one(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_FILES", 1)
    earlier = dr.open(folder := record(tmp_path / "data"))
    touch(folder, "chmod")
    later = dr.open(folder)
    overwrite_keeping_times(folder / "episode_2.hdf5", hdf5.aloha(tmp_path / "again.hdf5", seed=9).read_bytes())
    with pytest.raises(dr.DataError, match="was touched"):
        later[2]["observations/images/cam_high"][0]
    assert len(earlier)


def test_a_selection_outlasts_added_episodes(tmp_path):
    view = dr.open(folder := record(tmp_path / "data"))[:2]
    after_a_tick(folder / "episode_2.hdf5")
    hdf5.aloha(folder / "episode_3.hdf5", seed=3)
    assert values_of(pickle.loads(pickle.dumps(view))) == values_of(view)


def test_a_touch_does_not_fail_an_output_that_is_being_written(tmp_path):
    origin = Origin(folder := record(tmp_path / "data"))
    touch(folder, "backup")
    origin.require_unchanged()
    overwrite_keeping_times(folder / "episode_2.hdf5", hdf5.aloha(tmp_path / "again.hdf5", seed=9).read_bytes())
    with pytest.raises(dr.DataError, match="changed while"):
        origin.require_unchanged()


def test_metadata_beside_a_file_is_part_of_the_source(tmp_path):
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file["traj_0/actions"] = np.ones((3, 2))
    (sidecar := tmp_path / "run.json").write_text('{"env_info": 1, "episodes": [{"episode_id": 0, "seed": 1}]}')
    data = dr.open(tmp_path / "run.h5")
    overwrite_keeping_times(sidecar, sidecar.read_bytes().replace(b"1}", b"2}"))
    for use in (lambda: data[0].meta, lambda: pickle.loads(pickle.dumps(data))):
        with pytest.raises(dr.DataError, match="has changed since"):
            use()


def test_a_remote_episode_recorded_again_is_refused(tmp_path, web):
    data = dr.open(location := web.put(hdf5.aloha(tmp_path / "episode_0.hdf5")), fps=10)
    web.write(location, hdf5.aloha(tmp_path / "again.hdf5", seed=9).read_bytes())
    for use in (lambda: pickle.loads(pickle.dumps(data)), lambda: dr.pack(data, tmp_path / "out")):
        with pytest.raises(dr.DataError, match="has changed since"):
            use()


@pytest.mark.parametrize("sizes", [[1 << 40], [1 << 30] * 50, [5000] * 100_000, [100] * 20 + [8 << 20]])
def test_checksums_stay_within_their_budget(sizes):
    shares = list(snapshot._share_budget([SourceFile(str(number), size, 0, 0) for number, size in enumerate(sizes)]))
    assert len(shares) == min(len(sizes), snapshot.MAX_FILES)
    assert sum(blocks for _, blocks in shares) <= snapshot.MAX_BLOCKS


def test_the_cache_is_private(tmp_path, cache):
    dr.open(record(tmp_path / "data"))
    assert {folder.stat().st_mode & 0o77 for folder in cache.iterdir()} == {0}


@pytest.mark.parametrize("name", ["lerobot-v3.0", "rlds", "hdf5-file", "robomme", "scenes", "zarr-v2", "ros1", "pack"])
def test_an_option_of_another_format_is_refused(tmp_path, name):
    data = dr.open(path := BUILDERS[name](tmp_path / "data"))
    for option, value, formats in [
        ("absent_chunks", "fill", "zarr"),
        ("episodes", "/", "hdf5"),
        ("length_from", "action", "hdf5"),
        ("align_to", "/camera", "ros"),
        ("align_by", "hold", "ros"),
        ("align_tolerance", 0.0, "ros"),
    ]:
        if data.format not in formats:
            with pytest.raises(ValueError, match=f"{option}=.*is {data.format}"):
                dr.open(path, **{option: value})


def test_checksums_are_verified_in_a_format_whose_reader_leaves_them_to_reads(tmp_path):
    path = hdf5.aloha(tmp_path / "episode_0.hdf5", compression="gzip")
    dr.open(path, checksums=True)
    with h5py.File(path) as file:
        chunk = file["observations/images/cam_high"].id.get_chunk_info(0)
    content = bytearray(path.read_bytes())
    content[chunk.byte_offset + chunk.size - 1] ^= 1
    path.write_bytes(content)
    dr.open(path)
    with pytest.raises(dr.DataError, match="corrupt chunk"):
        dr.open(path, checksums=True)
