"""Which fields are the robot's commands and which its state, as far as message types and topic names tell."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from demoreel.dataset.dimensions import Dimension, Dimensions, parse_dimensions
from demoreel.dataset.guesses import words_of
from demoreel.formats.ros.survey import Survey
from demoreel.formats.ros.topic import JOINT_STATE, JOINT_TRAJECTORY

_COMMAND = {"action", "actions", "cmd", "cmds", "command", "commands", "commanded", "desired", "setpoint", "target"}
# These report on a command, or on something else that is called a target.
_REPORT = {"ack", "detected", "distance", "error", "feedback", "marker", "object", "result", "status"}
_NO_MOTION = {
    *("camera", "exposure", "led", "leds", "light", "lights", "mode", "record", "reset", "sound"),
    *("fps", "gain", "gains", "override", "scale", "scaling", "temperature"),
}
_LEADER = {"gello", "leader", "master"}
_GRIPPER = {"claw", "finger", "gripper", "hand"}
# Where a command's value lies in its message, the likeliest first. "" is the whole message, as of a Twist.
_VALUES = (
    *("position", "positions", "points/positions", "command/position", "cmd", "command", "data"),
    *("", "pose", "transform", "twist", "velocity", "velocities", "points/velocities", "displacements"),
    *("wrench", "effort", "points/effort"),
)
_RATE = {"effort", "force", "jog", "speed", "torque", "twist", "vel", "velocities", "velocity", "wrench"}
_CHANGE = {"delta", "displacements"}


def action_and_state(surveys: Sequence[Survey]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The keys of each in order of their topics' names, with grippers last."""
    found = Counter(pair for survey in surveys for pair in _candidates(survey))

    def keys(role: str) -> tuple[str, ...]:
        bags = {key: count for (own, key), count in found.items() if own == role}
        usual = [key for key, count in bags.items() if 2 * count > max(bags.values())]
        return tuple(sorted(usual, key=lambda key: (bool(words_of(key) & _GRIPPER), key)))

    commands, poses, leaders = keys("command"), keys("pose command"), keys("leader")
    if any(not (words_of(key) & _GRIPPER or "twist" in words_of(key) or "vel" in words_of(key)) for key in commands):
        return commands, keys("state")  # a target pose or a leader arm beside these is what they were computed from
    return (*(poses or leaders), *commands), keys("state")


def is_named_command(name: str) -> bool:
    return bool(words_of(name) & _COMMAND)


def dimensions_of(key: str, about: dict[str, Any]) -> Dimensions | None:
    """What the type of a pose, a twist or a list of joints says of its numbers."""
    names, motion = ",".join(about["names"] or ()), "delta" if words_of(key) & _CHANGE else "position"
    if len(about["shape"]) != 1:
        return None
    if about["has_joints"]:  # whether they are positions, the key says
        return tuple(Dimension(None, "gripper" if words_of(name) & _GRIPPER else "joint") for name in about["names"])
    if re.fullmatch(r"(position|translation)\.x,\1\.y,\1\.z,(\w+)\.x,\2\.y,\2\.z,\2\.w", names):
        return parse_dimensions(f"{motion} xyz, {motion} quat_xyzw")
    if names in ("x,y,z,w", "w,x,y,z"):
        return parse_dimensions(f"{motion} quat_{names.replace(',', '')}")
    if names.startswith("linear.x") and not words_of(key) & {"accel", "acceleration"}:
        return parse_dimensions("velocity xyz, 3 velocity rotation")
    return None


def stays_in_force(key: str, type_name: str) -> bool:
    """Whether a command is a target, which a controller keeps. What becomes of a velocity is not in the bag."""
    return not (words_of(key) | words_of(type_name)) & (_RATE | _CHANGE)


def _candidates(survey: Survey) -> Iterator[tuple[str, str]]:
    for topic, about in survey.topics.items():
        own, named = {key: field for key, field in survey.fields.items() if field["topic"] == topic}, words_of(topic)
        is_command = about["type"] == JOINT_TRAJECTORY or is_named_command(f"{topic} {about['type'].split('/')[-1]}")
        if is_command and not named & (_REPORT | _NO_MOTION) and "/_action/" not in topic:
            if len(own.get(f"{topic}/name", {}).get("words", ())) > 1:  # each message is for another joint or group
                continue
            numbers = [key for key, field in own.items() if field["kind"] == "numeric" and len(field["shape"]) < 2]
            floats = [key for key in numbers if np.dtype(own[key]["dtype"]).kind == "f" and "time" not in words_of(key)]
            likely = [key for path in _VALUES if (key := f"{topic}/{path}".rstrip("/")) in numbers]
            for key in likely[:1] or (floats if len(floats) == 1 else []):
                yield "pose command" if own[key]["quaternion"] is not None else "command", key
        elif about["type"] == JOINT_STATE and (key := f"{topic}/position") in own:
            yield "leader" if named & _LEADER else "state", key
