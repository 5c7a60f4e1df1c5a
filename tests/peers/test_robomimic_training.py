"""The stand-in gives the batches of robomimic's dataset, and the command gives the losses of its script."""

import json
import re
import subprocess
import sys

import pytest
import torch
import write_robomimic
from robomimic.utils import dataset, obs_utils
from write_robomimic import CAMERA, STATE

import demoreel as dr
from demoreel.trainers.robomimic import SequenceDataset


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    write_robomimic.write(path := tmp_path_factory.mktemp("robomimic") / "image.hdf5", compression=None)
    return path


def test_batches_equal_robomimics(path):
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": list(STATE), "rgb": [CAMERA]}})
    options = {"obs_keys": [*STATE, CAMERA], "dataset_keys": ["actions", "rewards", "dones"], "goal_mode": "last"}
    options |= {"frame_stack": 2, "seq_length": 3, "get_pad_mask": True, "filter_by_attribute": "train"}
    theirs, ours = (
        torch.utils.data.DataLoader(kind(str(path), hdf5_cache_mode="low_dim", **options), 16)
        for kind in (dataset.SequenceDataset, SequenceDataset)
    )

    def as_floats(tree):
        return {key: as_floats(own) for key, own in tree.items()} if isinstance(tree, dict) else tree.float()

    for expected, batch in zip(theirs, ours, strict=True):
        del batch["index"]  # which 0.3.0 does not give
        torch.testing.assert_close(as_floats(batch), as_floats(expected), rtol=0, atol=0)


def test_losses_equal_the_scripts_and_rlds_trains_too(path, tmp_path):
    steps = {"epoch_every_n_steps": 3, "validation_epoch_every_n_steps": 2, "validate": True}
    splits = {"hdf5_filter_key": "train", "hdf5_validation_filter_key": "valid", "hdf5_load_next_obs": False}
    config = {
        "algo_name": "bc",
        "experiment": {"rollout": {"enabled": False}, "logging": {"log_tb": False}, **steps},
        "train": {"output_dir": str(tmp_path), "num_epochs": 2, "batch_size": 4, "num_data_workers": 1, **splits},
        "observation": {"modalities": {"obs": {"low_dim": ["object"]}}},
    }
    (tmp_path / "bc.json").write_text(json.dumps(config))
    dr.convert(path, tmp_path / "copy", "rlds", progress=False)

    def losses(name, data, *command):
        flags = ["--config", tmp_path / "bc.json", "--dataset", data, "--name", name]
        done = subprocess.run([sys.executable, "-m", *command, *flags], capture_output=True, text=True, check=True)
        return re.findall(r'"Loss": (\S+),', done.stdout)

    expected = losses("theirs", path, "robomimic.scripts.train")
    assert len(expected) == 4
    assert losses("ours", path, "demoreel", "train", "robomimic") == expected
    assert len(losses("other", tmp_path / "copy", "demoreel", "train", "robomimic")) == 4
