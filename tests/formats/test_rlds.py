"""Sound RLDS datasets. test_written_by_their_tools.py compares each kind of feature with what TFDS reads."""

import json
import pickle
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demoreel as dr
from builders.rlds import (
    TEXT,
    TOY_STEPS,
    edit_json,
    group,
    image,
    png,
    sequence,
    tensor,
    toy_episode,
    varint,
    write,
    write_toy,
)
from demoreel.dataset.view import view_of
from demoreel.formats import rlds
from demoreel.formats.rlds import reader
from demoreel.formats.rlds.records import decode_varints


def with_features(folder, steps, *episodes, metadata=None):
    """The toy dataset of three-step episodes, with more features."""
    records = [toy_episode(number) | lists for number, lists in enumerate(episodes)]
    write(folder, TOY_STEPS | steps, {"train": records}, metadata, per_shard=1)
    return dr.open(folder)


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.fixture
def indexed(monkeypatch):
    """The shards that were walked."""
    paths, build = [], reader.build_index
    monkeypatch.setattr(reader, "build_index", lambda file, *rest: paths.append(file.path) or build(file, *rest))
    return paths


def test_a_hugging_face_folder_is_not_rlds(tmp_path):
    (tmp_path / "dataset_info.json").write_text("{}")
    assert not rlds.recognizes(tmp_path)
    (tmp_path / "toy-train.tfrecord-00000").touch()
    assert rlds.recognizes(tmp_path)


def test_only_the_split_is_indexed_and_only_once(tmp_path, indexed):
    train, val = write(tmp_path, TOY_STEPS, {"train": [toy_episode(0)], "val": [toy_episode(1), toy_episode(2)]})
    data = dr.open(tmp_path, split="val")
    assert (data.splits, [episode.id for episode in data]) == (("train", "val"), ["val/0", "val/1"])
    assert [episode["action"][0, 0] for episode in data] == [1, 2]
    assert indexed == [str(val)]
    assert [episode["action"][0, 0] for episode in dr.open(tmp_path)] == [0, 1, 2]
    assert indexed == [str(val), str(train)]
    with pytest.raises(dr.DataError, match="Did you mean 'val'"):
        dr.open(tmp_path, split="valid")


def test_a_rewritten_dataset_is_indexed_again(tmp_path):
    write_toy(tmp_path, 2)
    assert dr.open(tmp_path)[0]["action"][:, 0].tolist() == [0, 0, 0]
    write(tmp_path, TOY_STEPS, {"train": [toy_episode(7, 2), toy_episode(8)]})
    assert dr.open(tmp_path)[0]["action"][:, 0].tolist() == [7, 7]


def test_more_shards_than_open_files(tmp_path):
    write(tmp_path, TOY_STEPS, {"train": [toy_episode(number, 2) for number in range(80)]}, per_shard=1)
    samples = dr.Samples(dr.open(tmp_path), {"a": dr.Window("action"), "i": dr.Window("observation/image")})
    batch = pickle.loads(pickle.dumps(samples)).take(np.random.default_rng(0).permutation(160))
    assert batch["i"][:, 0, 0, 0].tolist() == (batch["a"] @ [10, 1] % 256).tolist()


def test_filepath_template(tmp_path):
    (shard,) = write_toy(tmp_path, 2)
    (tmp_path / "train").mkdir()
    shard.rename(tmp_path / "train" / "00000.00001.tfrecord")
    template = "{SPLIT}/{SHARD_INDEX}.{NUM_SHARDS}.{FILEFORMAT}"
    edit_json(tmp_path / "dataset_info.json", lambda info: info["splits"][0].update(filepathTemplate=template))
    assert len(dr.open(tmp_path)) == 2


def test_undeclared_records_keep_ids_distinct(tmp_path):
    first, _ = write_toy(tmp_path, 4)
    edit_json(tmp_path / "dataset_info.json", lambda info: info["splits"][0].update(shardLengths=["1", "2"]))
    assert [episode.id for episode in dr.open(tmp_path)] == ["train/0", f"train/{first.name}/1", "train/1", "train/2"]


def test_an_episode_without_steps_is_left_out(tmp_path):
    write(tmp_path, TOY_STEPS, {"train": [toy_episode(0, 0), toy_episode(1)]})
    assert [episode.id for episode in dr.open(tmp_path)] == ["train/1"]


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300)))
def test_varints(numbers):
    assert decode_varints(bytearray(b"".join(map(varint, numbers)))).tolist() == numbers


def test_encoded_frames_are_the_stored_bytes(tmp_path):
    depth = {"steps/depth": [png(np.zeros((4, 6, 4), np.uint8))] * 3}
    columns = view_of(with_features(tmp_path, {"depth": image(4, 6, 1, dtype="float32")}, depth, depth)).source.columns
    frames = [frame for number in range(2) for frame in toy_episode(number)["steps/observation/image"]]
    assert list(columns["observation/image"].encoded(np.array([4, 0, 4]))) == [frames[4], frames[0], frames[4]]
    assert not columns["depth"].is_encoded  # its PNGs hold the bytes of floats, not colours


def test_frames_of_mixed_sizes_need_a_window_size(tmp_path):
    frames = [png(np.full((size, size, 3), size, np.uint8)) for size in (8, 12, 8)]
    data = with_features(tmp_path, {"wrist": image(-1, -1, -1)}, {"steps/wrist": frames})
    assert data.fields["wrist"].shape == (8, 8, 3)
    with pytest.raises(dr.DataError, match=r"step 1.*Window\(size="):
        data[0]["wrist"][:]
    batch = dr.Samples(data, {"w": dr.Window("wrist", size=(4, 4))}).take([0, 1])
    assert batch["w"][:, 0, 0, 0].tolist() == [8, 12]


@pytest.mark.parametrize(("dtype", "width"), [("float32", 2), ("float32", 300), ("int32", 2), ("int32", 300)])
def test_an_unknown_dimension_is_counted(tmp_path, dtype, width):
    values = (np.arange(3 * width * 3) * 37 - 99).reshape(3, width, 3).astype(dtype)
    data = with_features(tmp_path, {"points": tensor(dtype, -1, 3)}, {"steps/points": values})
    assert_same(data[0]["points"][::-1], values[::-1])


def test_nested_sequences(tmp_path):
    lists = {
        "steps/grid/ragged_flat_values": np.arange(18),
        "steps/grid/ragged_row_lengths_0": np.full(3, 2),
        "steps/grid/ragged_row_lengths_1": np.full(6, 3),
        "steps/words/ragged_flat_values": list("abcdef"),
        "steps/words/ragged_row_lengths_0": np.full(3, 2),
        "steps/views/ragged_flat_values": [png(np.full((2, 2, 3), level, np.uint8)) for level in range(6)],
        "steps/views/ragged_row_lengths_0": np.full(3, 2),
        "steps/none/ragged_flat_values": np.zeros(0),
        "steps/none/ragged_row_lengths_0": np.full(3, 0),
    }
    steps = {"grid": sequence(tensor("int64")), "words": TEXT, "views": image(2, 2, 3), "none": tensor("float32", 3)}
    (episode,) = with_features(tmp_path, {name: sequence(feature) for name, feature in steps.items()}, lists)
    assert_same(episode["grid"][:], np.arange(18).reshape(3, 2, 3))
    assert episode["words"][1].tolist() == ["c", "d"]
    assert episode["views"][2, :, 0, 0, 0].tolist() == [4, 5]
    assert episode["none"][:].shape == (3, 0, 3)


@pytest.mark.parametrize("lengths", [[[1, 3, 2]], [[2, 2, 2], [1, 1, 1]]], ids=["steps differ", "episodes differ"])
def test_an_uneven_sequence_is_not_a_field(tmp_path, lengths):
    episodes = [
        {"steps/boxes/ragged_flat_values": np.zeros(sum(each)), "steps/boxes/ragged_row_lengths_0": np.array(each)}
        for each in lengths
    ]
    data = with_features(tmp_path, {"boxes": sequence(tensor())}, *episodes)
    with pytest.raises(dr.DataError, match="'boxes' is not read as a field, because its shape is not the same"):
        data[0]["boxes"]


def test_stored_shapes_that_differ_are_not_reshaped(tmp_path):
    lists = {"steps/map/value": [bytes(6)] * 3, "steps/map/shape": np.array([2, 3, 3, 2, 2, 3])}
    assert "map" not in with_features(tmp_path, {"map": tensor("uint8", -1, -1, encoding="bytes")}, lists).fields


@pytest.mark.parametrize("unit", [1, 1000], ids=["small", "large"])
def test_an_encoded_tensor_of_another_size_raises(tmp_path, unit):
    episodes = [{"steps/x": [zlib.compress(bytes(n * unit)) for n in sizes]} for sizes in ([2, 2, 2], [1, 3, 2])]
    data = with_features(tmp_path, {"x": tensor("uint8", -1, encoding="zlib")}, *episodes)
    assert data[0]["x"][:].shape == (3, 2 * unit)
    for step in (0, 1):
        with pytest.raises(dr.DataError, match="Its shape varies"):
            data[1]["x"][step]


@pytest.mark.parametrize(
    ("feature", "reason"),
    [
        ({"pythonClassName": "tensorflow_datasets.core.features.audio_feature.Audio", "audio": {}}, "Audio feature"),
        (tensor("bfloat16", 2), "bfloat16"),
        (tensor("float32", 2, encoding="lz4"), "lz4"),
        (tensor("float32", -1, -1), "several unknown dimensions"),
    ],
)
def test_unsupported_features_say_why(tmp_path, feature, reason):
    data = with_features(tmp_path, {"odd": feature}, {})
    assert set(data.fields) == {"action", "observation/image", "task"}
    with pytest.raises(dr.DataError, match=reason):
        data[0]["odd"]


def test_an_optional_feature_may_be_absent(tmp_path):
    data = with_features(tmp_path, {"reward": tensor(optional=True)}, {"steps/reward": np.ones(3)}, {})
    assert data[0]["reward"][:].tolist() == [1, 1, 1]
    with pytest.raises(dr.DataError, match="not in the record"):
        data[1]["reward"][0]


def test_metadata(tmp_path):
    declared = {"id": tensor("int32"), "tags": sequence(TEXT), "goal": image(2, 2, 3), "note": tensor(optional=True)}
    goal = np.full((2, 2, 3), 9, np.uint8)
    stored = {"id": np.array([-5]), "tags": ["a", "b"], "goal": [png(goal)]}
    lists = {f"episode_metadata/{key}": values for key, values in stored.items()}
    meta = dict(with_features(tmp_path, {}, lists, metadata=declared)[0].meta)
    assert_same(meta.pop("goal"), goal)
    assert json.dumps(meta) == '{"id": -5, "note": null, "tags": ["a", "b"]}'


@pytest.mark.parametrize(
    ("steps", "metadata", "lists", "tasks"),
    [
        ({"language_instruction": TEXT}, {}, {"steps/language_instruction": ["a", "b", "a"]}, ["a", "b", "a"]),
        (
            {"extra": group({"natural_language_instruction": tensor("string")}), "task": tensor("int64")},
            {},
            {"steps/extra/natural_language_instruction": ["é"] * 3, "steps/task": np.arange(3)},
            ["é"] * 3,
        ),
        ({}, {"task_description": TEXT}, {"episode_metadata/task_description": ["stack"]}, ["stack"] * 3),
        (
            {"observation": group({"instruction": tensor("int32", 512)})},
            {},
            {"steps/observation/instruction": np.array([list("püsh".encode().ljust(512, b"\0"))] * 3)},
            ["püsh"] * 3,
        ),
        ({}, {}, {}, [""] * 3),
    ],
    ids=["steps", "nested, beside a task id", "metadata", "Language Table", "none"],
)
def test_task(tmp_path, steps, metadata, lists, tasks):
    (episode,) = with_features(tmp_path, steps, lists, metadata=metadata)
    assert episode["task"][:].tolist() == tasks
    assert ("stored/task" in episode) == ("task" in steps)


@pytest.mark.parametrize("content", ["plain", "proto", "proto as text"])
def test_the_old_layout_of_features_json(tmp_path, content):
    def node(name, settings):
        return {"type": f"tensorflow_datasets.core.features.{name}", "content": settings}

    action = node("feature.Tensor", {"shape": [2], "dtype": "float32"})
    if content != "plain":
        proto = tensor("float32", 2)["tensor"]
        action |= {"proto_cls": "tensorflow_datasets.TensorFeature"}
        action["content"] = proto if content == "proto" else json.dumps(proto)
    frames = node("image_feature.Image", {"shape": [None, None, 3], "dtype": "uint8", "encoding_format": "png"})
    step = node("FeaturesDict", {"action": action, "observation": node("FeaturesDict", {"image": frames})})
    steps = node("dataset_feature.Dataset", {"feature": step, "length": None})
    write_toy(tmp_path)
    (tmp_path / "features.json").write_text(json.dumps(node("features_dict.FeaturesDict", {"steps": steps})))
    episode = dr.open(tmp_path)[3]
    assert episode["action"][2].tolist() == [3, 2]
    assert_same(episode["observation/image"][2], np.full((4, 6, 3), 32, np.uint8))
