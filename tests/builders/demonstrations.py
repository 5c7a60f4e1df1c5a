"""Small demonstrations in memory, in which a servo follows smooth targets and two cameras watch it."""

import numpy as np

import demoreel as dr

JOINTS = ["shoulder", "elbow", "wrist", "gripper"]
STEPS, SIDE = 60, 32


def follow(action):
    """The state that a servo gives, which covers 60% of the way to its target in each step."""
    state = np.empty_like(action)
    state[0] = action[0]
    for step in range(1, len(action)):
        state[step] = state[step - 1] + 0.6 * (action[step - 1] - state[step - 1])
    return state


def film(state, scene):
    """A fixed, warm and lopsided scene with fine grain, in which a bright square moves with the first two joints."""
    rng = np.random.default_rng(scene)
    coarse = rng.uniform(20, 150, (4, 4, 1)).repeat(SIDE // 4, 0).repeat(SIDE // 4, 1) * [1.3, 1, 0.5]
    frames = np.tile((coarse + rng.uniform(0, 30, (SIDE, SIDE, 1))).astype(np.uint8), (len(state), 1, 1, 1))
    for frame, (x, y) in zip(frames, (13 + 8 * (state[:, :2] - 1)).clip(0, SIDE - 6).astype(int), strict=True):
        frame[y : y + 6, x : x + 6] = 250
    return frames


def demonstration(seed, cameras=False, scene=0):
    rng = np.random.default_rng(seed)
    time = np.linspace(0, 1, STEPS + seed % 5)[:, None]
    arm = 1 + rng.normal(0, 0.1, 3) + np.sin(rng.uniform(4.5, 5.5, 3) * time + [0, 1, 2]) * rng.uniform(0.8, 1.2, 3)
    arm += 0.05 * np.sin(rng.uniform(15, 25, 3) * time + rng.uniform(0, 6, 3))
    action = np.column_stack([arm, time > rng.uniform(0.5, 0.7)]).astype(np.float32)
    episode = {"action": action, "state": follow(action)}
    if cameras:
        episode |= {"top": film(episode["state"], scene), "side": film(episode["state"], scene + 1)}
    return episode


def demonstrations(count=10, cameras=False):
    return [demonstration(seed, cameras) for seed in range(count)]


def dataset(episodes):
    names = {key: JOINTS for key in ("action", "state") if np.shape(episodes[0].get(key))[1:] == (len(JOINTS),)}
    return dr.from_episodes(episodes, fps=20).describe(names=names)
