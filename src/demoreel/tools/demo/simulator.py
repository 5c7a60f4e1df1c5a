"""A planar arm over a table, and a scripted expert that drives it.

The world is seen from the side: x runs along the table from the arm's base and z up from its surface, in metres.
Angles are in radians, anticlockwise, each relative to the link before.
"""

from dataclasses import dataclass

import numpy as np

CONTROL_HZ = 20
JOINT_NAMES = ("shoulder", "elbow", "wrist", "gripper")
POSITION_NAMES = ("x", "z")

PROP_SIZE = 0.09
OPEN_GAP = 0.125

_SHOULDER = np.array([0.0, 0.11])
_LINK_LENGTHS = np.array([0.33, 0.31, 0.16])
_POINTING_DOWN = -np.pi / 2
_PROP_SLOTS = np.array([0.23, 0.40, 0.57])
_GRASP_TOLERANCE = 0.025
# Each step a servo covers this share of the way to its target, so the state lags the action as on a real arm.
_SERVO_GAIN = 0.6
_JOINT_MIN = np.array([0.0, -2.8, -2.8, 0.0])
_JOINT_MAX = np.array([2.8, 0.0, 2.8, 1.0])
# Colour, shape, and the width at which the fingers meet it.
_PROP_KINDS = (("red", "cube", PROP_SIZE), ("blue", "ball", PROP_SIZE), ("green", "cone", 0.65 * PROP_SIZE))


@dataclass(frozen=True)
class Prop:
    """An object standing on the table."""

    colour: str
    shape: str
    grip_width: float
    x: float

    @property
    def centre(self) -> np.ndarray:
        return np.array([self.x, PROP_SIZE / 2])


class Simulator:
    """An arm of three joints and a gripper, asked to grasp one of three props. The seed decides the whole scene.

    `joints` and actions are [4], as in `JOINT_NAMES`: three angles, then the gripper from 0 (open) to 1 (shut).
    The only contact modelled is the fingers stopping on a prop.
    """

    joints: np.ndarray
    props: tuple[Prop, ...]
    target: Prop

    def __init__(self, seed: int = 0) -> None:
        self.reset(seed)

    def reset(self, seed: int) -> dict[str, np.ndarray]:
        """Shuffle the props, choose a target, and raise the arm to a random pose. Returns the first observation."""
        rng = np.random.default_rng(seed)
        places = rng.permutation(_PROP_SLOTS) + rng.uniform(-0.015, 0.015, len(_PROP_SLOTS))
        self.props = tuple(Prop(*kind, x=float(x)) for kind, x in zip(_PROP_KINDS, places, strict=True))
        self.target = self.props[rng.integers(len(self.props))]
        start = rng.uniform([0.28, 0.28], [0.48, 0.37])
        self.joints = np.append(_joint_angles(start, _POINTING_DOWN + rng.uniform(0.2, 0.8)), 0.0)
        return self.observe()

    def observe(self) -> dict[str, np.ndarray]:
        """Return fresh float32 arrays: `joint_pos` [4], `eef_pos` [2] and `target_pos` [2]."""
        return {
            "joint_pos": self.joints.astype(np.float32),
            "eef_pos": self.eef_pos.astype(np.float32),
            "target_pos": self.target.centre.astype(np.float32),
        }

    def step(self, action: np.ndarray) -> dict[str, np.ndarray]:
        """Move for one control period towards absolute targets [4], clipped to the limits. Returns the observation."""
        action = np.asarray(action, dtype=np.float64)
        if action.shape != self.joints.shape or not np.isfinite(action).all():
            raise ValueError(f"An action is one finite target for each of {', '.join(JOINT_NAMES)}; got {action}.")
        self.joints = self.joints + _SERVO_GAIN * (action.clip(_JOINT_MIN, _JOINT_MAX) - self.joints)
        for prop in self.props:
            if self._is_between_fingers(prop):
                self.joints[-1] = min(self.joints[-1], 1 - prop.grip_width / OPEN_GAP)
        return self.observe()

    @property
    def task(self) -> str:
        return f"reach for the {self.target.colour} {self.target.shape}"

    @property
    def succeeded(self) -> bool:
        """Whether the fingers are closed on the target."""
        return self._is_between_fingers(self.target) and self.finger_gap <= self.target.grip_width + 1e-6

    @property
    def skeleton(self) -> np.ndarray:
        """Positions [4, 2] of the shoulder, the elbow, the wrist and the point between the fingers."""
        headings = np.cumsum(self.joints[:3])
        links = _LINK_LENGTHS[:, None] * np.column_stack([np.cos(headings), np.sin(headings)])
        return np.vstack([_SHOULDER, links]).cumsum(axis=0)

    @property
    def eef_pos(self) -> np.ndarray:
        return self.skeleton[-1]

    @property
    def finger_gap(self) -> float:
        return float(OPEN_GAP * (1 - self.joints[-1]))

    def _is_between_fingers(self, prop: Prop) -> bool:
        return bool(np.linalg.norm(self.eef_pos - prop.centre) < _GRASP_TOLERANCE)


def expert_actions(simulator: Simulator, seed: int = 0) -> np.ndarray:
    """Plan a demonstration from the simulator's present state: float32 actions [T, 4], T from 40 to 70.

    The hand arcs over the target, comes down on it and closes. The seed varies the pace and the arc.
    """
    rng = np.random.default_rng(seed)
    start, goal = simulator.eef_pos, simulator.target.centre
    closing_steps, holding_steps = 9, 3
    # Like a person, the expert takes longer over a longer reach.
    unhurried_steps = 130 * np.linalg.norm(goal - start) * rng.uniform(0.8, 1.2)
    reaching_steps = int(np.clip(unhurried_steps, 32, 62))
    # The fingers start to close during the approach: a pause would leave a policy unable to tell when to go on.
    closing_start = reaching_steps - 4
    steps = np.arange(1, closing_start + closing_steps + holding_steps + 1)

    # Off the mark briskly and slow to arrive, as people are when they aim.
    progress = _minimum_jerk((steps / reaching_steps) ** 0.7)[:, None]
    above_goal = goal + rng.uniform([-0.01, 0.20], [0.01, 0.27])
    path = (1 - progress) ** 2 * start + 2 * progress * (1 - progress) * above_goal + progress**2 * goal
    # A slow sway, as from an operator's hand, that fades out at both ends.
    sway = np.sin(2 * np.pi * rng.uniform(0.6, 1.2, 2) * steps[:, None] / CONTROL_HZ + rng.uniform(0, 2 * np.pi, 2))
    path += 0.004 * sway * np.sin(np.pi * progress)

    start_pitch = simulator.joints[:3].sum()
    pitch = start_pitch + (_POINTING_DOWN - start_pitch) * _minimum_jerk(steps / (0.75 * reaching_steps))
    gripper = _minimum_jerk((steps - closing_start) / closing_steps)
    return np.column_stack([_joint_angles(path, pitch), gripper]).astype(np.float32)


def _minimum_jerk(time: np.ndarray) -> np.ndarray:
    """Rise from 0 to 1 as `time` does, with the bell-shaped speed of a human reach."""
    time = time.clip(0, 1)
    return time**3 * (10 - 15 * time + 6 * time**2)


def _joint_angles(eef_pos: np.ndarray, pitch: np.ndarray | float) -> np.ndarray:
    """Solve for the elbow-up angles [..., 3] that put the hand at `eef_pos` [..., 2], pointing along `pitch` [...]."""
    upper_arm, forearm, hand = _LINK_LENGTHS
    wrist_x = eef_pos[..., 0] - hand * np.cos(pitch) - _SHOULDER[0]
    wrist_z = eef_pos[..., 1] - hand * np.sin(pitch) - _SHOULDER[1]
    elbow_cosine = (wrist_x**2 + wrist_z**2 - upper_arm**2 - forearm**2) / (2 * upper_arm * forearm)
    elbow = -np.arccos(np.clip(elbow_cosine, -1, 1))
    shoulder = np.arctan2(wrist_z, wrist_x) - np.arctan2(forearm * np.sin(elbow), upper_arm + forearm * np.cos(elbow))
    return np.stack([shoulder, elbow, pitch - shoulder - elbow], axis=-1)
