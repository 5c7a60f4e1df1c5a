"""LeRobot trains ACT on a converted ROS 2 bag, and goes on recording into a trimmed dataset."""

import numpy as np
import pytest
import torch
from lerobot.configs.types import FeatureType
from lerobot.datasets.factory import resolve_delta_timestamps
from lerobot.datasets.lerobot_dataset import LeRobotDataset, LeRobotDatasetMetadata
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.act.processor_act import make_act_pre_post_processors
from lerobot.utils.feature_utils import dataset_to_policy_features
from synthetic import frames

import demoreel as dr
from builders import episodes, ros
from builders.command_line import run

JOINTS = ["shoulder", "elbow", "wrist"]


def bag(path, first_command, has_gripper):
    """Four seconds: a camera at 10 Hz, and joints and their commands at 50 Hz."""
    pictures = frames(np.random.default_rng(0), 40, 64, 64)
    messages = [ros.image("/camera/image_raw", step / 10, picture) for step, picture in enumerate(pictures)]
    for time in np.arange(200) / 50:
        messages.append(ros.joints(time, JOINTS, np.sin(time + np.arange(3))))
        if time >= first_command:
            target = {"data": np.sin(time + 0.1 + np.arange(3))}
            messages.append(ros.Sent("/arm_controller/commands", time, "std_msgs/Float64MultiArray", target))
            messages += [ros.number("/gripper/command", time, float(time > 3))] * has_gripper
    return ros.write(path, "mcap", ros.in_order(messages))


@pytest.mark.parametrize(("first_command", "has_gripper"), [(0, False), (1.5, False), (1.5, True)])
def test_act_trains_on_a_bag_that_is_converted_with_only_a_task(tmp_path, first_command, has_gripper):
    root = dr.convert(
        dr.open(bag(tmp_path / "bag", first_command, has_gripper), task="wave"), tmp_path / "out", "lerobot"
    )
    assert not root.lacking
    train_act(root.path, 3 + has_gripper)


def test_act_trains_on_a_bag_whose_arm_and_gripper_are_joined_by_one_command(tmp_path):
    source, parts = bag(tmp_path / "bag", 0, has_gripper=True), ["gripper/command/data", "arm_controller/commands/data"]
    flags = ["--to", "lerobot", "--task", "wave", "--join", "action=" + ",".join(parts)]
    assert run("convert", source, tmp_path / "out", *flags).status == 0
    recorded = dr.open(source)[0]
    actions = [step["action"] for step in LeRobotDataset("local/bag", root=tmp_path / "out")]
    np.testing.assert_allclose(actions, np.c_[recorded[parts[0]][:], recorded[parts[1]][:]], atol=1e-6)
    train_act(tmp_path / "out", 4)


def train_act(root, action_width):
    meta = LeRobotDatasetMetadata("local/bag", root=root)
    features = dataset_to_policy_features(meta.features)
    config = ACTConfig(
        input_features={key: one for key, one in features.items() if one.type is not FeatureType.ACTION},
        output_features={key: one for key, one in features.items() if one.type is FeatureType.ACTION},
        pretrained_backbone_weights=None,
        device="cpu",
        chunk_size=4,
        n_action_steps=4,
        dim_model=32,
        n_heads=2,
        dim_feedforward=32,
        n_encoder_layers=1,
        n_vae_encoder_layers=1,
    )
    assert (config.action_feature.shape, config.robot_state_feature.shape) == ((action_width,), (3,))
    assert len(config.image_features) == 1
    data = LeRobotDataset("local/bag", root=root, delta_timestamps=resolve_delta_timestamps(config, meta))
    policy, (prepare, _) = ACTPolicy(config), make_act_pre_post_processors(config, meta.stats)
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-4)
    for batch in torch.utils.data.DataLoader(data, batch_size=14):  # every step, the first included
        loss, _ = policy.forward(prepare(batch))
        assert torch.isfinite(loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def test_lerobot_goes_on_recording_into_a_trimmed_dataset(tmp_path):
    whole = dr.convert(episodes.arm(tmp_path, camera=None, fps=30), tmp_path / "whole", "lerobot")
    trimmed = dr.convert(dr.open(whole).edit(trim=(2, 1)), tmp_path / "trimmed", "lerobot")
    theirs = LeRobotDataset.resume("local/trimmed", root=trimmed.path)
    for _ in range(3):
        theirs.add_frame({"action": np.ones(7, "f4"), "observation.state": np.ones(7, "f4"), "task": "more"})
    theirs.save_episode()
    theirs.finalize()
    assert [len(episode) for episode in dr.open(trimmed)] == [6, 3, 9, 3]
