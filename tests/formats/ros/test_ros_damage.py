import os
import shutil
import sqlite3
import struct
import warnings
import zlib
from contextlib import closing, suppress

import numpy as np
import pytest

pytest.importorskip("rosbags")

import demoreel as dr
from builders import ros
from builders.command_line import run

LARGE = (48, 64, 3)  # several pages of SQLite, and several blocks of zstd in a bag


def storage_file(path):
    return path if path.is_file() else next(file for file in path.iterdir() if file.name != "metadata.yaml")


@pytest.mark.parametrize("kind", ros.KINDS)
def test_a_cut_off_bag_gives_what_is_whole(tmp_path, kind):
    path = ros.write(tmp_path / "x", kind, ros.demonstration(30, shape=LARGE))
    file = storage_file(path)
    os.truncate(file, int(file.stat().st_size * 0.7))
    with pytest.warns(dr.DataWarning, match=f"{file.name} is cut off"):
        (episode,) = dr.open(path)
    assert 5 < len(episode) < 30
    ros.assert_demonstration(episode, shape=LARGE)


@pytest.mark.parametrize("kind", ["bag", "db3", "mcap"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "is cut off"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/", "LFS"),
        (b"x" * 99, "not a sound"),
    ],
)
def test_a_bag_with_nothing_readable_is_named(tmp_path, kind, content, cause):
    path = ros.write(tmp_path / "bad", kind, ros.demonstration(2))
    file = storage_file(path)
    file.write_bytes(file.read_bytes()[:40] if content is None else content)
    with pytest.raises(dr.DataError, match=f"{file.name} .*{cause}"):
        dr.open(path)
    ros.write(tmp_path / "good", kind, ros.demonstration(2))
    with pytest.warns(dr.DataWarning, match=f"{file.name} .*{cause}"):
        assert [episode.id for episode in dr.open(tmp_path)] == ["good"]


@pytest.mark.parametrize("share", [None, 0, 0.5])
def test_a_bag_is_read_without_its_metadata(tmp_path, share):
    metadata = ros.write(tmp_path / "x", "db3", ros.demonstration(2)) / "metadata.yaml"
    metadata.unlink() if share is None else os.truncate(metadata, int(metadata.stat().st_size * share))
    with pytest.warns(dr.DataWarning, match="metadata.yaml is"):
        ros.assert_demonstration(dr.open(metadata.parent)[0])


@pytest.mark.parametrize("kind", ["bag lz4", "db3", "mcap"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_check_names_the_damaged_file_and_keeps_the_sound_episode(tmp_path, kind, share):
    paths = [ros.write(tmp_path / f"run{number}", kind, ros.demonstration(9, number, LARGE)) for number in range(2)]
    assert run("check", tmp_path).status == 0
    os.truncate(file := storage_file(paths[0]), int(file.stat().st_size * share))
    outcome = run("check", tmp_path, "--json")
    errors = [finding["message"] for finding in outcome.json["findings"] if finding["severity"] == "error"]
    assert outcome.status == 1 and any(file.name in message for message in errors)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dr.DataWarning)
        assert [episode.id for episode in dr.check(tmp_path).sound()] == ["run1"]


def test_no_earlier_message_stands_in_for_one_that_is_cut_off(tmp_path):
    messages = [ros.number(topic, step / 10, step + 0.25) for step in range(4) for topic in ("/a", "/b")]
    file = storage_file(ros.write(tmp_path / "x", "mcap", messages))
    os.truncate(file, file.read_bytes().rindex(struct.pack("<d", 3.25)))
    with pytest.warns(dr.DataWarning, match="cut off"):
        (episode,) = dr.open(file)
    assert episode["a/data"][:].tolist() == episode["b/data"][:].tolist() == [0.25, 1.25, 2.25]


def test_a_recording_that_was_never_closed(tmp_path):
    """Its header points to no index, and its last chunk declares no size."""
    path = ros.write(tmp_path / "x", "bag", [ros.number("/x", time, float(time)) for time in range(3)])
    data = bytearray(path.read_bytes())
    size_at = data.index(b"size=") + 5
    (size,) = struct.unpack_from("<I", data, size_at)
    records_at = data.index(struct.pack("<I", size), size_at + 4) + 4
    for at, width in [(data.index(b"index_pos=") + 10, 8), (size_at, 4), (records_at - 4, 4)]:
        data[at : at + width] = bytes(width)
    (active := tmp_path / "y.bag.active").write_bytes(data[: records_at + size])
    with pytest.warns(dr.DataWarning, match="y.bag.active is cut off"):
        assert dr.open(active)[0]["x/data"][:].tolist() == [0, 1, 2]


def test_messages_in_a_write_ahead_log_are_read(tmp_path):
    path = ros.write(tmp_path / "x", "db3", ros.demonstration(3))
    with closing(sqlite3.connect(path / "x.db3", isolation_level=None)) as database:
        rows = database.execute("SELECT * FROM messages").fetchall()
        database.executescript("DELETE FROM messages; PRAGMA journal_mode = WAL")
        database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
        killed = shutil.copytree(path, tmp_path / "killed", ignore=shutil.ignore_patterns("*-shm"))
    before = {file: file.read_bytes() for file in killed.iterdir()}
    (episode,) = dr.open(killed)
    assert len(episode) == 3
    ros.assert_demonstration(episode)
    assert {file: file.read_bytes() for file in killed.iterdir()} == before


def test_the_checksum_of_an_mcap_chunk_is_verified(tmp_path):
    file = storage_file(ros.write(tmp_path / "x", "mcap", [ros.number("/x", 0, 1.25)]))
    data = bytearray(file.read_bytes())
    chunk = 17 + struct.unpack_from("<Q", data, 9)[0] + 9
    (size,) = struct.unpack_from("<Q", data, chunk + 16)
    struct.pack_into("<I", data, chunk + 24, zlib.crc32(data[chunk + 40 : chunk + 40 + size]))
    file.write_bytes(data)
    assert dr.open(file)[0]["x/data"][0] == 1.25
    file.write_bytes(data.replace(struct.pack("<d", 1.25), struct.pack("<d", 1.5)))
    with pytest.raises(dr.DataError, match=r"x.mcap .*checksum"):
        dr.open(file)


@pytest.mark.parametrize(
    ("good", "bad", "key"),
    [
        (ros.number("/x", 0, 1.0), b"\0\1\0\0\1", "x/data"),
        (ros.compressed("/x", 0, ros.encoded(ros.frame(0)), "png"), {"format": "png"}, "x"),
        (ros.image("/x", 0, ros.frame(0)), ros.image("/x", 0, ros.frame(0)).values | {"height": 13}, "x"),
    ],
)
def test_no_neighbour_stands_in_for_a_damaged_message(tmp_path, good, bad, key):
    path = ros.write(tmp_path / "x", "mcap", [good, good._replace(seconds=1, values=bad), good._replace(seconds=2)])
    with pytest.warns(dr.DataWarning, match="1 of 3 messages of /x cannot be read"):
        values = dr.open(path)[0][key]
    np.testing.assert_array_equal(values[0], values[2])
    with pytest.raises(dr.DataError, match=r"step 1: .* is damaged"):
        values[1]


@pytest.mark.parametrize("kind", ["bag", "bag bz2", "db3", "mcap", "mcap storage"])
def test_mutated_bytes_raise_only_data_errors(tmp_path, kind):
    file = storage_file(ros.write(tmp_path / "x", kind, ros.demonstration(2, shape=(2, 2, 3))))
    sound, random = np.frombuffer(file.read_bytes(), np.uint8), np.random.default_rng(0)
    used = np.flatnonzero((sound != 0) & (sound != ord(" ")))  # not padding
    read = 0
    for number in range(12):
        data = sound.copy()
        data[random.choice(used, 2)] = random.choice([0, 1, 127, 255], 2)
        (mutant := tmp_path / f"{number}{file.suffix}").write_bytes(data.tobytes())
        with warnings.catch_warnings(), suppress(dr.DataError):
            warnings.simplefilter("ignore", dr.DataWarning)
            (episode,) = dr.open(mutant)
            for key in episode:
                with suppress(dr.DataError):
                    read += len(episode[key][:]) == len(episode)
    assert read or " " in kind  # compression has checksums of its own


def test_check_names_the_step_of_a_damaged_frame(tmp_path):
    frames = [ros.image("/eye", step / 10, ros.frame(step)) for step in range(12)]
    topic, time, kind, values, *_ = frames[7]
    frames[7] = ros.Sent(topic, time, kind, {**values, "data": values["data"][:0]})
    report = dr.check(ros.write(tmp_path / "x", next(iter(ros.KINDS)), frames))
    assert [one.step for one in report.findings if (one.code, one.field) == ("corrupt-file", "eye")] == [7]
