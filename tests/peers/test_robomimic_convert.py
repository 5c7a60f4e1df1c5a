"""robomimic reads what `convert` writes, and gives the source's values."""

from pathlib import Path

import numpy as np
import pytest
from robomimic.utils import obs_utils
from robomimic.utils.dataset import SequenceDataset

import demoreel as dr
from builders import conversions


def assert_items_are_the_sources(result, data, split=None, cache=None):
    observed = {mapped.name.removeprefix("obs/"): mapped for mapped in result.fields if mapped.name.startswith("obs/")}
    cameras = [name for name, mapped in observed.items() if mapped.field.kind == "image"]
    low_dim = [name for name in observed if name not in cameras]
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": low_dim, "rgb": cameras}})
    theirs = SequenceDataset(
        str(result.path),
        obs_keys=list(observed),
        dataset_keys=["actions"],
        filter_by_attribute=split,
        hdf5_cache_mode=cache,
        load_next_obs=False,
    )
    steps = [(episode, step) for episode in data for step in range(len(episode))]
    assert len(theirs) == len(steps)
    for index, (episode, step) in enumerate(steps):
        item = theirs[index]
        np.testing.assert_array_equal(item["actions"][0], episode["action"][step], strict=True)
        for name, mapped in observed.items():
            np.testing.assert_array_equal(item["obs"][name][0], episode[mapped.source][step], strict=True)
    theirs.close_and_delete_hdf5_handle()


@pytest.mark.parametrize("cache", [None, "all"])
@pytest.mark.parametrize("split", conversions.SPLITS)
def test_every_kind_of_observation(tmp_path, split, cache):
    data = conversions.every_kind(tmp_path)
    result = dr.convert(data, tmp_path / "out.hdf5", "hdf5")
    assert_items_are_the_sources(result, data.select(conversions.SPLITS[split]), split, cache)


def test_a_dataset_that_lerobot_wrote(tmp_path):
    data = dr.open(Path(__file__).parents[1] / "fixtures" / "lerobot_v30")
    assert_items_are_the_sources(dr.convert(data, tmp_path / "out.hdf5", "hdf5"), data)
