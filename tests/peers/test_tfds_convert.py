"""TFDS iterates what `convert` writes, and gives the source's values."""

import numpy as np
import pytest
import tensorflow_datasets as tfds
import write_rlds
from tensorflow_datasets.core import read_only_builder

import demoreel as dr
from builders import conversions
from builders.conversions import assert_same_values
from demoreel.formats.rlds import writer


def records(builder, split):
    in_shard_order = tfds.ReadConfig(interleave_cycle_length=1)
    found = tfds.as_numpy(builder.as_dataset(split=split, read_config=in_shard_order))
    return [{**record, "steps": list(record["steps"])} for record in found]


def stacked(record, key):
    def value(step):
        for part in key.split("/"):
            step = step[part]
        return np.asarray(step, object if isinstance(step, bytes) else None)

    return np.stack([value(step) for step in record["steps"]])


@pytest.mark.parametrize("codec", ["jpeg", "png"])
def test_every_kind_of_field(tmp_path, codec, monkeypatch):
    monkeypatch.setattr(writer, "_LEAST_SHARD_BYTES", 1)
    data = conversions.every_kind(tmp_path)
    result = dr.convert(data, tmp_path / "out", "rlds", codec=codec)
    builder = tfds.builder_from_directory(str(result.path))
    assert builder.info.splits["train"].num_shards == 3
    for split, numbers in conversions.SPLITS.items():
        for record, episode in zip(records(builder, split), data.select(numbers), strict=True):
            for mapped in result.fields:
                assert_same_values(stacked(record, mapped.key), episode[mapped.source][:], mapped.lossy)
            assert np.flatnonzero(stacked(record, "is_first")).tolist() == [0]
            assert np.flatnonzero(stacked(record, "is_last")).tolist() == [len(episode) - 1]
            for key in ("seed", "gain", "success", "start"):
                assert np.array_equal(record["episode_metadata"][key], episode.meta[key])


def test_a_dataset_that_tfds_wrote_comes_back_bit_for_bit(tmp_path):
    write_rlds.write(tmp_path / "1.0.0")
    dr.convert(tmp_path / "1.0.0", tmp_path / "out", "rlds")
    before, after = write_rlds.read(tmp_path / "1.0.0"), write_rlds.read(tmp_path / "out")
    assert list(after) == list(before)
    for episode, fields in before.items():
        for key, values in fields.items():
            np.testing.assert_array_equal(after[episode][key], values, err_msg=key)


def test_it_is_found_by_name_and_can_be_sliced(tmp_path):
    dr.convert(conversions.every_kind(tmp_path), tmp_path / "datasets" / "my_arm" / "1.2.0", "rlds")
    builder = read_only_builder.builder_from_files("my_arm", data_dir=str(tmp_path / "datasets"))
    found = records(builder, "train[1:]")
    assert [int(record["episode_metadata"]["seed"]) for record in found] == [1, 3]
