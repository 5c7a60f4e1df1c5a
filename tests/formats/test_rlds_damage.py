"""Damaged RLDS datasets: what is whole stays readable, and what is not is named."""

import gzip
import json
import warnings
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demoreel as dr
from builders.rlds import (
    TEXT,
    TOY_STEPS,
    edit_json,
    example,
    group,
    image,
    record,
    sequence,
    tensor,
    toy_episode,
    write,
    write_toy,
)

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 99\n"


def open_partial(folder, message, **options):
    with pytest.warns(dr.DataWarning, match=message) as caught:
        data = dr.open(folder, **options)
    assert len(caught) == 1
    return data


def numbers(data):
    """Of the episodes, checked against their ids, actions and frames."""
    found = [int(episode.id.removeprefix("train/")) for episode in data]
    assert [episode["action"][1].tolist() for episode in data] == [[number, 1] for number in found]
    assert [episode["observation/image"][2, 0, 0, 0] for episode in data] == [10 * number + 2 for number in found]
    return found


def test_f5_the_last_shard_is_absent(tmp_path):
    write_toy(tmp_path)[2].unlink()
    assert numbers(open_partial(tmp_path, r"00002-of-00003 is missing.*4 of 6 episodes")) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("damage", "message", "kept"),
    [
        (lambda first, second: first + second[:-1], "is cut off: it ends inside record 1", [2]),
        (lambda first, second: first + second[:5], "is cut off: it ends inside record 1", [2]),
        (lambda first, second: first, "holds 1 of its 2 records", [2]),
        (lambda first, second: b"", "is empty", []),
        (lambda first, second: LFS_POINTER, "is a Git LFS pointer", []),
        (lambda first, second: gzip.compress(first + second), "is compressed", []),
        (lambda first, second: first + bytes(len(second)), "record 1 has a length that fails its checksum", [2]),
        (lambda first, second: first + record(b"", 2**60), "record 1 claims [0-9,]+ bytes, and the limit is", [2]),
        (lambda first, second: record(b"not a protobuf") + second, "record 0 is not a readable episode", [3]),
        (lambda first, second: record(b"") + second, "record 0 is not a readable episode", [3]),
    ],
)
def test_f5_a_damaged_shard_moves_no_id(tmp_path, damage, message, kept):
    write_toy(tmp_path)[1].write_bytes(damage(*(record(example(toy_episode(number))) for number in (2, 3))))
    for _ in ("built", "cached"):
        data = open_partial(tmp_path, f"00001-of-00003:? {message}.*{4 + len(kept)} of 6 episodes")
        assert numbers(data) == [0, 1, *kept, 4, 5]


def test_a_shard_that_arrives_later_is_read(tmp_path):
    write_toy(tmp_path)[0].unlink()
    assert numbers(open_partial(tmp_path, "is missing")) == [2, 3, 4, 5]
    write_toy(tmp_path)
    assert numbers(dr.open(tmp_path)) == [0, 1, 2, 3, 4, 5]


def test_nothing_readable_is_refused(tmp_path):
    for shard in write_toy(tmp_path):
        shard.write_bytes(LFS_POINTER)
    with pytest.raises(dr.DataError, match=r"(?s)no episode with readable steps.*git lfs pull"):
        dr.open(tmp_path)


def test_another_splits_loss_does_not_warn(tmp_path):
    write(tmp_path, TOY_STEPS, {"train": [toy_episode(0)], "val": [toy_episode(1)]})[1].unlink()
    assert numbers(dr.open(tmp_path, split="train")) == [0]


def test_checksums(tmp_path):
    first, _, last = write_toy(tmp_path)
    last.write_bytes(last.read_bytes()[:-9])
    assert len(open_partial(tmp_path, "cut off", checksums=True)) == 5
    first.write_bytes(first.read_bytes().replace(np.float32([1, 2]).tobytes(), np.float32([1, 7]).tobytes()))
    assert len(open_partial(tmp_path, "cut off")) == 5
    with pytest.raises(dr.DataError, match="00000-of-00003: record 1 fails its checksum"):
        dr.open(tmp_path, checksums=True)


def test_a_shard_that_shrinks_after_opening(tmp_path):
    shard = write_toy(tmp_path)[0]
    episode = dr.open(tmp_path)[1]
    shard.write_bytes(shard.read_bytes()[:50])
    for key in ("action", "observation/image"):
        with pytest.raises(dr.DataError, match="has changed since the dataset was opened"):
            episode[key][0]


@pytest.mark.parametrize("empty", [[1], [1, 2], [0, 1, 2]])
def test_empty_frames(tmp_path, empty):
    episodes = [toy_episode(0), toy_episode(1)]
    for step in empty:
        episodes[0]["steps/observation/image"][step] = b""
    write(tmp_path, TOY_STEPS | {"observation": group({"image": image(-1, -1, 3)})}, {"train": episodes})
    frames = open_partial(tmp_path, f"'observation/image' has {len(empty)} empty frames? in 1 episode")[0]
    for step in range(3):
        if step in empty:
            with pytest.raises(dr.DataError, match=f"train/0, step {step}: .* holds an empty frame"):
                frames["observation/image"][step]
        else:
            assert frames["observation/image"][step].tolist() == np.full((4, 6, 3), step).tolist()


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({}, "it is not in the record"),
        ({"steps/x": np.arange(2)}, "it holds 2 values where 3 belong"),
        ({"steps/x": np.zeros(3)}, "it is stored as another type"),
    ],
)
def test_a_feature_that_disagrees_is_lost_only_there(tmp_path, stored, cause):
    episodes = [toy_episode(0) | stored, toy_episode(1) | {"steps/x": np.arange(3)}]
    write(tmp_path, TOY_STEPS | {"x": tensor("int64")}, {"train": episodes})
    data = open_partial(tmp_path, f"record 0: 'x' cannot be read, as {cause}")
    assert (numbers(data), data[1]["x"][:].tolist()) == ([0, 1], [0, 1, 2])
    with pytest.raises(dr.DataError, match=cause):
        data[0]["x"][0]


@pytest.mark.parametrize("stored", [zlib.compress(bytes(1 << 20)), zlib.compress(bytes(8))[:-2], b"junk"], ids=len)
def test_a_bad_zlib_stream(tmp_path, stored):
    steps = TOY_STEPS | {"x": tensor("float32", 2, encoding="zlib")}
    write(tmp_path, steps, {"train": [toy_episode(0) | {"steps/x": [stored] * 3}]})
    with pytest.raises(dr.DataError, match=r"00000-of-00001: 'steps/x' does not hold float32 values"):
        dr.open(tmp_path)[0]["x"][0]


def test_a_broken_task_in_metadata_is_lost_only_there(tmp_path):
    episodes = [toy_episode(0) | {"episode_metadata/task": stored} for stored in (np.zeros(1), ["wipe"])]
    write(tmp_path, TOY_STEPS, {"train": episodes}, {"task": TEXT})
    broken, whole = dr.open(tmp_path)
    assert whole.task == "wipe"
    with pytest.raises(dr.DataError, match="stored as another type"):
        broken["task"][0]


def nested(levels):
    return json.dumps(tensor()).join(['{"featuresDict": {"features": {"a": ' * levels, "}}}" * levels])


def steps_of(features):
    return json.dumps(group({"steps": sequence(group(features))}))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("dataset_info.json", '{"name": "toy", "spl', "is not valid JSON"),
        ("dataset_info.json", '{"name": "toy"}', "lists no splits"),
        ("dataset_info.json", '{"name": "toy", "splits": [{}]}', "lacks the entry 'name'"),
        ("dataset_info.json", '{"name": "toy", "splits": [7]}', "unexpected value"),
        ("dataset_info.json", '{"fileFormat": "array_record"}', "array_record format, and only tfrecord is read"),
        ("features.json", None, "is missing"),
        ("features.json", LFS_POINTER.decode(), "is a Git LFS pointer"),
        ("features.json", "[]", "JSON list where an object belongs"),
        ("features.json", '{"featuresDict": {"features": {"steps": 7}}}', "unexpected value"),
        ("features.json", json.dumps(group({"label": TEXT})), "declares no sequence named 'steps'"),
        ("features.json", nested(50), "levels of nesting, and the limit is 32"),
        ("features.json", nested(50_000), "nested past the limit"),
        ("features.json", steps_of({"x": tensor("float32", 10**9, 10**9)}), "bytes per step, and the limit is"),
        ("features.json", steps_of({"x": tensor("float32", -7)}), "a dimension of -7"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_metadata(tmp_path, name, text, message):
    write_toy(tmp_path, 1)
    (tmp_path / name).unlink()
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(dr.DataError, match=f"{name}.*{message}"):
        dr.open(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"filepathTemplate": "../{SHARD_INDEX}"}, "outside the dataset's folder"),
        ({"filepathTemplate": "{SPLIT}"}, "gives its shards one name"),
        ({"shardLengths": ["2", "-2"]}, "a shard of -2 episodes"),
    ],
)
def test_bad_split(tmp_path, change, message):
    write_toy(tmp_path)
    edit_json(tmp_path / "dataset_info.json", lambda info: info["splits"][0].update(change))
    with pytest.raises(dr.DataError, match=message):
        dr.open(tmp_path)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"\7" + data[1:]], ids=["cut", "changed"])
def test_a_corrupt_cache_is_rebuilt(tmp_path, cache, damage):
    write_toy(tmp_path)
    numbers(dr.open(tmp_path))
    entries = list(cache.rglob("*.entry"))
    assert len(entries) == 5  # three shards, the actions and the recorder
    for entry in entries:
        entry.write_bytes(damage(entry.read_bytes()))
    assert numbers(dr.open(tmp_path)) == [0, 1, 2, 3, 4, 5]


def test_an_unwritable_cache_is_done_without(tmp_path, monkeypatch):
    write_toy(tmp_path)
    monkeypatch.setenv("DEMOREEL_CACHE", str(tmp_path / "features.json"))
    assert numbers(dr.open(tmp_path)) == [0, 1, 2, 3, 4, 5]


@given(changes=st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), min_size=1, max_size=3))
def test_any_changed_byte_gives_data_or_a_data_error(tmp_path_factory, changes):
    steps = {"action": tensor("int32", 2), "language_instruction": TEXT, "rows": sequence(tensor("int64", -1))}
    steps["map"] = tensor("uint8", -1, -1, encoding="zlib")
    lists = {
        "steps/action": np.array([1, -2, 300, 4]),
        "steps/language_instruction": ["go", "stop"],
        "steps/rows/ragged_flat_values": np.arange(8),
        "steps/rows/ragged_row_lengths_0": np.array([2, 2]),
        "steps/map/value": [zlib.compress(bytes(6))] * 2,
        "steps/map/shape": np.array([2, 3, 2, 3]),
        "episode_metadata/id": np.array([5]),
    }
    data = bytearray(example(lists))
    for position, byte in changes:
        data[position % len(data)] = byte
    folder = tmp_path_factory.mktemp("changed")
    write(folder, steps, {"train": [bytes(data), lists]}, {"id": tensor("int64")})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dr.DataWarning)
        *damaged, whole = dr.open(folder)
    assert (whole.id, whole["action"][:].tolist(), whole.meta) == ("train/1", [[1, -2], [300, 4]], {"id": 5})
    for episode in damaged:
        with suppress(dr.DataError):
            assert set(episode.meta) == {"id"}
        for key in episode:
            with suppress(dr.DataError):
                assert len(episode[key][:]) == len(episode)
