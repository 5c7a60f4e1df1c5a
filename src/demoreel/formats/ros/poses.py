"""Poses from /tf, /tf_static and Foxglove's FrameTransform, which each place a child frame in its parent.

Such a link is a stream of its own. The links between two frames are each lined up with the steps, and then chained.
"""

import re
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from demoreel.formats.alignment import EMPTY, PRESENT
from demoreel.formats.ros.decoder import STAMP, STAMPS

NAMES = (*(f"translation.{axis}" for axis in "xyz"), *(f"rotation.{axis}" for axis in "xyzw"))
TRANSFORM = np.dtype([("run", np.int64), ("time", np.int64), ("pose", np.float64, len(NAMES))])
_NO_POSE = (np.nan,) * 7
_UNIT_NORM = 0.01
_LONGEST_CHAIN = 256


class Link:
    """The transforms between one parent and child, as they are stored."""

    def __init__(self) -> None:
        self.messages, self.stamps, self.poses = array("q"), array("q"), array("d")

    def add(self, message: int, stamp: int, pose: Sequence[float]) -> None:
        self.messages.append(message)
        self.stamps.append(stamp)
        self.poses.extend(pose)


def transforms_in(values: dict[str, Any], no_stamp: int) -> Iterator[tuple[str, str, int, Sequence[float]]]:
    """Yield the parent, child, stamp and pose of each transform in a message. Raises ValueError if it is malformed."""
    if "child_frame_id" in values:
        values = {f"transforms/{key}": [value] for key, value in values.items()} | {STAMPS: [values.get(STAMP)]}
    try:
        children = values.get("transforms/child_frame_id", [])
        nothing = [None] * len(children)
        parents = values.get("transforms/header/frame_id") or values.get("transforms/parent_frame_id", nothing)
        if (poses := values.get("transforms/transform")) is None:
            parts = (values.get(f"transforms/{key}", nothing) for key in ("translation", "rotation"))
            poses = [move and turn and (*move, *turn) for move, turn in zip(*parts, strict=True)]
        for parent, child, stamp, pose in zip(parents, children, values.get(STAMPS, nothing), poses, strict=True):
            if len(pose := array("d", pose if pose and None not in pose else _NO_POSE)) != len(NAMES):
                raise ValueError
            if parent and child:  # ROS 1 wrote names with and without a slash
                yield parent.lstrip("/"), child.lstrip("/"), no_stamp if stamp is None else int(stamp), pose
    except (AttributeError, TypeError, ValueError):
        raise ValueError("its transforms are malformed") from None


def tree_of(topic: str) -> str:
    """Name the tree that a topic adds to. Robots with a namespace each have their own, with the same frames."""
    return match[1] if (match := re.fullmatch(r"(.*/tf)(_static)?", topic)) else "tf"


def is_static(topic: str) -> bool:
    return topic.endswith("static")


def states_of(poses: np.ndarray) -> np.ndarray:
    """A transform with NaN, or whose quaternion is no rotation, says nothing."""
    with np.errstate(all="ignore"):
        is_pose = np.isfinite(poses).all(axis=1) & (abs(np.linalg.norm(poses[:, 3:], axis=1) - 1) < _UNIT_NORM)
    return np.where(is_pose, PRESENT, EMPTY).astype(np.uint8)


def pose_fields(links: Sequence[Mapping[str, Any]], base: str | None) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the facts of a field for each frame, and why some have none.

    A pose is in `base` if that is in the frame's tree, and otherwise in the tree's root. Its "chain" holds the numbers
    of the links from their common ancestor down to the base, and of those down to the frame.
    """
    parents: dict[tuple[str, str], list[int]] = {}
    for number, link in enumerate(links):
        parents.setdefault((link["tree"], link["child"]), []).append(number)

    def ancestry(tree: str, frame: str) -> tuple[str, list[int]] | None:
        chain: list[int] = []
        while found := parents.get((tree, frame)):
            if len(found) > 1 or len(chain) > _LONGEST_CHAIN:
                return None
            chain, frame = [*found, *chain], links[found[0]]["parent"]
        return frame, chain

    fields, unread = {}, {}
    for tree, frame in sorted({(link["tree"], link[end]) for link in links for end in ("parent", "child")}):
        if (own := ancestry(tree, frame)) is None:
            unread[f"{tree}/{frame}"] = "it or a frame above it has more than one parent, or is its own ancestor"
            continue
        (root, down), up = own, list[int]()
        if base is not None and (other := ancestry(tree, base)) and other[0] == root:
            root, up, down = base, [n for n in other[1] if n not in down], [n for n in down if n not in other[1]]
        if frame != root:
            topic = min((links[number] for number in up + down), key=lambda link: link["is_static"])["topic"]
            about = {"shape": [7], "dtype": "<f8", "kind": "numeric", "names": NAMES, "unit": "m", "has_joints": False}
            fields[f"{tree}/{root}/{frame}"] = about | {"topic": topic, "chain": (up, down), "is_extra": True}
    return fields, unread


def chained(chain: Sequence[Sequence[int]], aligned: Callable[[int], tuple[np.ndarray, np.ndarray]]) -> tuple[Any, Any]:
    """Return the pose and status at each step. `aligned` gives those of one link."""
    up, down = ([aligned(link) for link in links] for links in chain)
    poses = [*(_inverse(pose) for pose, _ in reversed(up)), *(pose for pose, _ in down)]
    result = poses[0]
    for pose in poses[1:]:
        first, second = _unit(result[:, 3:]), _unit(pose[:, 3:])
        turn = first[:, 3:] * second[:, :3] + second[:, 3:] * first[:, :3] + np.cross(first[:, :3], second[:, :3])
        real = first[:, 3:] * second[:, 3:] - (first[:, :3] * second[:, :3]).sum(axis=1, keepdims=True)
        result = np.hstack([result[:, :3] + _rotate(first, pose[:, :3]), turn, real])
    return result, np.max([status for _, status in up + down], axis=0)


def _unit(quaternions: np.ndarray) -> np.ndarray:
    return quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)


def _rotate(quaternions: np.ndarray, points: np.ndarray) -> np.ndarray:
    twice = 2 * np.cross(quaternions[:, :3], points)
    return points + quaternions[:, 3:] * twice + np.cross(quaternions[:, :3], twice)


def _inverse(poses: np.ndarray) -> np.ndarray:
    back = _unit(poses[:, 3:]) * (-1, -1, -1, 1)
    return np.hstack([-_rotate(back, poses[:, :3]), back])
