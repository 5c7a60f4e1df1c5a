"""Samples equal the items of robomimic's SequenceDataset, bit for bit."""

import numpy as np
import pytest
import write_robomimic
from robomimic.utils import obs_utils
from robomimic.utils.dataset import SequenceDataset
from write_robomimic import CAMERA, STATE

import demoreel as dr

OBSERVATIONS = [*STATE, CAMERA]
OTHERS = ["actions", "rewards", "dones"]


@pytest.fixture(scope="module", params=[None, "gzip"], ids=["contiguous", "gzip"])
def path(request, tmp_path_factory):
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": list(STATE), "rgb": [CAMERA]}})
    path = tmp_path_factory.mktemp("robomimic") / "image.hdf5"
    write_robomimic.write(path, compression=request.param)
    return path


def flatten(item: dict) -> dict[str, np.ndarray]:
    nested = {f"{group}/{name}": item[group][name] for group in ("obs", "next_obs") for name in OBSERVATIONS}
    return nested | {key: item[key] for key in OTHERS}


def assert_same_samples(path, split, frame_stack, seq_length, dtype=None, cache=None):
    theirs = SequenceDataset(
        str(path),
        obs_keys=OBSERVATIONS,
        dataset_keys=OTHERS,
        frame_stack=frame_stack,
        seq_length=seq_length,
        get_pad_mask=True,
        filter_by_attribute=split,
        hdf5_cache_mode=cache,
    )
    offsets = range(1 - frame_stack, seq_length)
    windows = {key: dr.Window(key, offsets, dtype=dtype if key in OTHERS else None) for key in flatten(theirs[0])}
    data = dr.open(path, split=split)
    ours = dr.Samples(data, windows)

    assert [episode.id for episode in data] == theirs.demos
    assert len(ours) == len(theirs)
    batch = ours.take(range(len(ours)))
    for index in range(len(theirs)):
        item = theirs[index]
        for key, values in flatten(item).items():
            np.testing.assert_array_equal(batch[key][index], values, strict=True, err_msg=f"{key} of sample {index}")
            # robomimic's mask is true for real steps.
            np.testing.assert_array_equal(batch[f"{key}_is_pad"][index], ~item["pad_mask"][:, 0], strict=True)
    theirs.close_and_delete_hdf5_handle()


@pytest.mark.parametrize(("frame_stack", "seq_length"), [(1, 1), (1, 10), (2, 3), (10, 1)])
def test_windows(path, frame_stack, seq_length):
    assert_same_samples(path, "train", frame_stack, seq_length)


@pytest.mark.filterwarnings("ignore:These samples span")  # "few" has demos of both the other splits
@pytest.mark.parametrize("split", ["valid", "few"])
def test_filter_keys_are_splits(path, split):
    assert set(dr.open(path).splits) == {"train", "valid", "few"}
    assert_same_samples(path, split, frame_stack=2, seq_length=3)


@pytest.mark.filterwarnings("ignore:.*valid")  # the whole file spans the training and validation splits
def test_no_filter_key_gives_every_demo(path):
    assert_same_samples(path, None, frame_stack=2, seq_length=3)


def test_float32_windows_match_robomimics_cache_which_casts_all_but_observations(path):
    assert_same_samples(path, "train", frame_stack=1, seq_length=4, dtype=np.float32, cache="low_dim")
