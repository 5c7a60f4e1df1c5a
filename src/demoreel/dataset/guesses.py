"""Guess what fields mean, from their names and shapes or from their values. Nothing else in demoreel does.

A guess is made only where one reading fits. Otherwise the role stays empty, and `info` asks. `open` guesses from names
alone. Whatever needs to know whether an action is a target or a change asks `with_evidence`, which reads data.
"""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from demoreel.dataset.description import Description, apply_description
from demoreel.dataset.field import AXES, Dimension, Dimensions, Field, fill_unknown
from demoreel.dataset.source import Roles, Source
from demoreel.dataset.view import View
from demoreel.errors import UNREADABLE


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What the names of splits say, in lower case.
TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|dev|eval|test)(?![a-z])")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ACTION = _words("action actions")
_COMMAND = _words("command commands cmd control ctrl")
_OBSERVATION = _words("obs observation observations")
_JOINT = _words("joint joints qpos qvel")
_LIMB = _words("shoulder elbow forearm wrist waist hip knee ankle")
_HAND = _words("eef ee tcp cartesian endpose pose")
_GRIPPER = _words("gripper grippers grip finger fingers")
_POSITION = _words("pos position positions qpos")
_VELOCITY = _words("vel velocity velocities qvel speed twist")
_DELTA = _words("delta deltas displacement")
_ROTATION = _words("quat quaternion ori orientation rot rotation euler rpy rotvec")
_TRANSLATION = _POSITION | _words("translation trans xyz vector linear lin")
_FORCE = _words("effort efforts torque torques force forces current wrench acc acceleration")
# Words by which the forms of one command differ: in what it measures, in who gave it, and in how far it got.
_FORM = _POSITION | _VELOCITY | _DELTA | _FORCE
_FORM |= _words("abs absolute rel relative target raw processed normalized")
_FORM |= _words("human policy expert teleop commanded applied executed sent clipped noisy")
_ANOTHER_STEP = _words("next prev previous last goal initial waypoint")
_NOT_A_SIGNAL = _words(
    "index idx id timestamp time stamp reward rewards discount done dones terminal terminate terminated truncated "
    "timeout success is has mask pad valid annotation embedding language intrinsic intrinsics extrinsic extrinsics "
    "calibration covariance info infos compress logit logits prob logp logprob skip camera cam "
    "temp temps temperature temperatures voltage "
    "mode type flag freq frequency hz fps noise scale std gain gains kp kd option options version tf "
    "header timestamps stamps"
)
_NOT_THE_ROBOT = _words("env environment sim object objects cube target desired leader master gello")
_WHOLE_STATES = ("state", "proprio", "robot_state", "robot_obs", "agent_pos", "joint_state", "proprioception")
# Whole keys that count only where nothing else has the role.
_SHORT_ACTIONS, _SHORT_STATES = ("act", "acts", "leader"), ("q", "obs_state", "follower")
_UNIT_SUFFIX = re.compile(r"[_./](mm|rad|deg)$")
_QUATERNION_WIDTH = 4
_ANGLE_NAMES = _words("roll pitch yaw rx ry rz qx qy qz qw")

# How much is read to guess from values, and how clear the answer must be.
_MOST_EPISODES, _MOST_STEPS, _MOST_DIMENSIONS = 12, 1000, 128
_FEWEST_STEPS = 30
_LAGS = range(4)  # a robot follows a command within a few steps
_CLEAR = 0.9  # a correlation; the readings must also differ by the margin
_MARGIN = 0.2


def with_guesses(source: Source) -> Source:
    """Add guesses for the roles that the source has no word on, and for its fields' units and dimensions."""
    return apply_description(apply_description(source, _guess_roles(source), "names"), _guess_fields(source), "names")


def _guess_roles(source: Source) -> Description:
    fields = {key: column.field for key, column in source.columns.items() if not column.is_slice}
    known = source.meaning.roles
    vectors = [key for key, field in fields.items() if _is_vector(field) and is_signal(key) and key != source.time_key]
    action = known.action or _guess_action([key for key in vectors if key not in known.state])
    state = _guess_state([key for key in vectors if key not in action and not is_named_action(key)])
    cameras = [key for key, field in fields.items() if field.kind == "image" and not words_of(key) & _ANOTHER_STEP]
    guessed = zip(Roles._fields, known, (action, state, cameras), strict=True)
    return Description.parse({role: keys for role, own, keys in guessed if keys and not own})


def _guess_fields(source: Source) -> Description:
    units, dimensions = {}, {}
    for key, column in source.columns.items():
        if (suffix := _UNIT_SUFFIX.search(key)) and column.field.kind in ("numeric", "depth"):
            units[key] = suffix[1]
        if _is_vector(column.field) and is_signal(key) and any(map(any, found := _guess_dimensions(key, column.field))):
            dimensions[key] = found
    return Description(units=units, dimensions=dimensions)


@lru_cache(4096)
def words_of(name: str) -> frozenset[str]:
    """The lower-case words of a key or a dimension's name, in any of the usual spellings."""
    return frozenset(word.lower() for word in _WORD.findall(name))


def is_signal(key: str) -> bool:
    """Whether a key may name what a policy senses or does at this step, as against bookkeeping and calibration."""
    return not words_of(key) & (_NOT_A_SIGNAL | _ANOTHER_STEP)


def is_named_action(key: str) -> bool:
    """Whether a key names a command in any form. Under "obs", an action is the previous step's."""
    words = words_of(key)
    return bool(words & _ACTION) and is_signal(key) and not words & _OBSERVATION and "robot_state" not in key


def is_named_pose(name: str) -> bool:
    """Tell whether the name of a field or a dimension speaks of an end effector, as "ee_pose" and "tcp_3" do."""
    return not words_of(name).isdisjoint(_HAND)


def _is_vector(field: Field) -> bool:
    return field.kind == "numeric" and len(field.shape) <= 1 and all(field.shape) and field.dtype.kind in "buif"


def _last_part(key: str) -> str:
    return re.split(r"[/.]", key)[-1].lower()


def _guess_action(keys: Sequence[str]) -> list[str]:
    if whole := list(filter(is_whole_action, keys)):
        return whole[:1]
    parts = [key for key in keys if is_named_action(key)]
    parts = parts or [key for key in keys if words_of(key) & _COMMAND and not words_of(key) & _OBSERVATION]
    parts = parts or [key for key in keys if key in _SHORT_ACTIONS]
    return [] if _are_forms_of_one(parts) else parts


def _are_forms_of_one(keys: Sequence[str]) -> bool:
    """Whether some of these fields say the same thing in two ways, so that they are not the parts of one vector."""
    words = [words_of(key) for key in keys]
    if any(own & _JOINT for own in words) and any(own & _HAND and not own & _JOINT for own in words):
        return True
    spelled = [(own - _FORM, tuple(re.findall(r"[0-9]+", key))) for own, key in zip(words, keys, strict=True)]
    return len(set(spelled)) < len(keys)


def _guess_state(keys: Sequence[str]) -> list[str]:
    own = [key for key in keys if not words_of(key) & (_NOT_THE_ROBOT | _COMMAND) and key.split("/")[0] != "states"]
    for name in _WHOLE_STATES:
        if whole := [key for key in own if _last_part(key) == name and not words_of(key) & (_GRIPPER | _HAND)]:
            return whole if len(whole) == 1 else _joints_first(whole) or whole
    parts = [key for key in own if re.match(r"(obs(ervations?)?[/.])?(robot_)?state[/.]", key)]
    if parts and not _are_forms_of_one(parts):
        return parts
    steady = [key for key in parts or own if _is_steady(words_of(key))]
    chosen = _hand_and_grippers(steady) if not parts else []
    last_resorts = [key for key in keys if key in (*_OBSERVATION, "states")]
    last_resorts += [key for key in keys if key in _SHORT_STATES]
    return chosen or _joints_first(steady) or last_resorts[:1]


def _is_steady(words: frozenset[str]) -> bool:
    """Whether a key names no velocity or force. In "current_joint_pos", the first word is no electric current."""
    found = words & (_VELOCITY | _FORCE)
    return not found or (found == {"current"} and bool(words & (_POSITION | _ROTATION | {"pose"})))


def _hand_and_grippers(keys: Sequence[str]) -> list[str]:
    """Choose each hand's position and orientation and then the grippers, as robomimic's policies do."""
    hands = [key for key in keys if words_of(key) & {"eef", "ee"} and "site" not in words_of(key)]
    places = [key for key in hands if words_of(key) & _POSITION]
    turns = [key for key in hands if words_of(key) & _ROTATION]
    if not places or len(places) != len(turns) or _are_forms_of_one(places):
        return []
    return [key for pair in zip(places, turns, strict=True) for key in pair] + _grippers(keys)


def _joints_first(keys: Sequence[str]) -> list[str]:
    """Choose the joints' positions and then the grippers. With no joints, the hand's pose stands for them."""
    arms = [key for key in keys if not words_of(key) & (_GRIPPER | {"sin", "cos"})]
    joints = [key for key in arms if words_of(key) & _JOINT] or [key for key in arms if words_of(key) & _HAND]
    return joints + _grippers(keys) if joints and not _are_forms_of_one(joints) else []


def _grippers(keys: Sequence[str]) -> list[str]:
    return [key for key in keys if words_of(key) & _GRIPPER and not words_of(key) & (_HAND | {"to", "matrix"})]


def _guess_dimensions(key: str, field: Field) -> Dimensions:
    width, words = math.prod(field.shape), words_of(key)
    whole = Dimension(_motion(words), _part(words))
    if whole.part == "rotation" and words & _POSITION and width > _QUATERNION_WIDTH:  # as in "ee_pos_quat"
        whole = whole._replace(part=None)
    if width == len(AXES) and whole.part is None and words & (_HAND | {"world"}) and words & _TRANSLATION:
        shared = tuple(whole._replace(part=axis) for axis in AXES)
    else:
        shared = (whole,) * width
    if not field.names or len(field.names) != width:
        # Deltas of known parts are added up in resampling, and a vector of joints often ends with a gripper's target.
        return (Dimension("delta"),) * width if whole == Dimension("delta", "joint") and width > 1 else shared
    known = [fill_unknown(named_dimension(name), own) for name, own in zip(field.names, shared, strict=True)]
    if words & _HAND or any(words_of(name) & {*AXES, *_HAND} for name in field.names):  # "wrist_roll" of a wrist's pose
        return tuple(known)
    joints = [Dimension(part="joint" if words_of(name) & _LIMB else None) for name in field.names]
    return tuple(map(fill_unknown, known, joints))


def named_dimension(name: str) -> Dimension:
    """What the name of one dimension spells out."""
    words = words_of(name)
    if (short := name.lower()).startswith("d") and short[1:] in {*AXES, *_ANGLE_NAMES}:  # "dx", "droll"
        return Dimension("delta", named_dimension(short[1:]).part)
    rest = words - _HAND - _POSITION - _DELTA - _VELOCITY - {"left", "right", "translation", "linear"}
    part = _part(words - _ROTATION)  # "thumb_rotation" is a joint, as is "wrist_roll"
    if part is None and len(rest) == 1 and rest <= set(AXES):
        part = min(rest)
    elif part is None and rest and rest <= {*_ROTATION, *_ANGLE_NAMES, *AXES, "w"}:
        part = "rotation"
    return Dimension(_motion(words), part)


def _motion(words: frozenset[str]) -> str | None:
    """A key with "rel" tells nothing: it may be measured from the last step, the first, or another object."""
    if words & _DELTA:
        return "delta"
    if words & _VELOCITY:
        return "velocity"
    return "position" if words & _POSITION and not words & {"rel", "relative"} else None


def _part(words: frozenset[str]) -> str | None:
    if words & _GRIPPER and not words & (_HAND | {"to"}):
        return "gripper"
    if words & _JOINT:
        return "joint"
    is_hands_angle = words & _HAND and words & {"ang", "angle", "angles"}
    return "rotation" if words & _ROTATION or "angular" in words or is_hands_angle else None


def _any_word(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({pattern})s?(?![a-z])", re.IGNORECASE)


def _anywhere(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


class Hint:
    """What a name may mean, for tools that also look at fields with no role and at dimensions with no known meaning.

    These are generous, unlike the guesses above: a wrong hint costs one needless look, and a missed one hides a fault.
    Each is a pattern to `search` a key or a dimension's name with.
    """

    ACTION = _any_word("action")
    ANOTHER_STEP = _anywhere(r"^(obs(ervations?)?[/.]|next|(.*[/._])?(prev(ious)?|last)_action)")
    ROBOT = _any_word(
        "action|state|proprio|qpos|joint|pos|position|pose|eef|ee|tcp|quat|orientation|robot|gripper|arm|command"
    )
    BOOKKEEPING = _any_word(
        "index|idx|id|number|timestamp|time|stamp|reward|discount|done|terminal|terminated?|truncated|timeout|success"
        "|is|has|mask|pad|valid|annotation|embedding|language|intrinsic|extrinsic|calibration|covariance|next|info"
        "|compress|logit|prob|logp|logprob"
    )
    # What a simulator saves in order to restore a scene. It is not trained on, and objects at rest make it constant.
    SIMULATOR = re.compile(r"^((env_|sim_|initial_)states?|states)($|/)")
    ABRUPT = _anywhere(
        "grip|finger|hand|thumb|jaw|vel|twist|speed|acc|force|torque|effort|wrench|current|contact|waypoint|goal"
    )
    ROTATION = _anywhere("quat|orient|rot|pose")
    GRIPPER = _anywhere("grip")
    SPEED = _anywhere(r"vel(ocity)?\b")
    TASK = _anywhere("task_index|instruction")
    STILL_PICTURE = _anywhere("goal|target|reference|initial|first_frame")


def is_whole_action(key: str) -> bool:
    """Whether a key names the action itself, and not a part or another form of it."""
    return key.lower() in _ACTION


def role_named(key: str) -> str | None:
    """Return "action" or "state" if a key is the usual name of that whole vector."""
    if is_whole_action(key):
        return "action"
    return "state" if re.fullmatch(r"(obs(ervations?)?[/.])?state", key.lower()) else None


def may_be_action(key: str) -> bool:
    """Whether a key may name a command of this step. It is a hint, and so holds for more than `is_named_action`."""
    return bool(Hint.ACTION.search(key)) and not Hint.ANOTHER_STEP.search(key) and not Hint.BOOKKEEPING.search(key)


def with_evidence(data: View) -> Source:
    """Return the data's source with the motions that its actions' values clearly show, where they were not known."""
    source = data.source
    open_keys = [
        key
        for key in source.meaning.roles.action
        if source.meaning.yields_to("values", ("dimensions", key))
        or not any(known.motion for known in source.columns[key].field.dimensions or ())
    ]
    if not open_keys or not source.meaning.roles.state:
        return source
    found = data.remember(("motions", open_keys, source.meaning.roles), lambda: _measure_motions(data, open_keys))
    dimensions = {key: tuple(map(Dimension, motions)) for key, motions in found.items() if any(motions)}
    return apply_description(source, Description(dimensions=dimensions), "values")


def _measure_motions(data: View, keys: list[str]) -> dict[str, Any]:
    widths = [math.prod(data.fields[key].shape) for key in keys]
    state_keys = list(data.roles.state)
    if max(sum(widths), sum(math.prod(data.fields[key].shape) for key in state_keys)) > _MOST_DIMENSIONS:
        return {}
    episodes = []
    for position in np.unique(np.linspace(0, len(data) - 1, min(len(data), _MOST_EPISODES)).astype(int)):
        try:
            episodes.append((_read_vectors(data, position, keys), _read_vectors(data, position, state_keys)))
        except UNREADABLE:  # which `check` and any read of that episode report
            continue
    if sum(max(0, len(actions) - len(_LAGS)) for actions, _ in episodes) < _FEWEST_STEPS:
        return {}
    motions = _classify(episodes)
    edges = np.cumsum([0, *widths]).tolist()
    return {key: motions[start:stop] for key, start, stop in zip(keys, edges, edges[1:], strict=False)}


def _read_vectors(data: View, position: int, keys: list[str]) -> np.ndarray:
    episode = data[position]
    steps = min(len(episode), _MOST_STEPS)
    return np.concatenate([episode[key][:steps].reshape(steps, -1).astype(np.float64) for key in keys], axis=1)


def _classify(episodes: list[tuple[np.ndarray, np.ndarray]]) -> list[str | None]:
    """Tell the motion of each dimension of the actions, or None where it is not clear.

    It is a "position" if it has the values of some dimension of the state, and a "delta" if it goes with one's change
    from step to step. A command of velocity also counts as a delta, since the values cannot tell the two apart. Where
    the state holds velocities, a delta goes with both a value and a change, and is known by having the sign and size of
    the change.
    """
    as_position, as_delta, as_step = [], [], []
    for lag in _LAGS:
        usable = [(actions, states) for actions, states in episodes if len(actions) > lag + 1]
        actions = np.concatenate([actions[: -lag - 1] for actions, _ in usable])
        later = np.concatenate([states[lag + 1 :] for _, states in usable])
        changes = np.concatenate([np.diff(states, axis=0)[lag:] for _, states in usable])
        as_position.append(np.abs(_correlations(actions, later)).max(axis=1))
        with_changes = _correlations(actions, changes)
        as_delta.append(np.abs(with_changes).max(axis=1))
        as_step.append((with_changes * _are_alike_in_size(actions, changes)).max(axis=1))
    position, delta, step = (np.max(found, axis=0) for found in (as_position, as_delta, as_step))
    is_position = (position > _CLEAR) & (position > delta + _MARGIN)
    is_delta = (step > _CLEAR) | ((delta > _CLEAR) & (delta > position + _MARGIN))
    return [
        "delta" if changes else "position" if holds else None
        for holds, changes in zip(is_position, is_delta, strict=True)
    ]


def _are_alike_in_size(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each column of `first` and each of `second`, whether neither is more than twice the other on average."""
    finite = np.isfinite(first).all(axis=1) & np.isfinite(second).all(axis=1)
    own, other = np.abs(first[finite]).sum(axis=0)[:, None], np.abs(second[finite]).sum(axis=0)
    return np.asarray((own < 2 * other) & (other < 2 * own))


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Correlate each column of `first` with each of `second`, over the finite rows. A constant one gives 0."""
    finite = np.isfinite(first).all(axis=1) & np.isfinite(second).all(axis=1)
    if finite.sum() < _FEWEST_STEPS:
        return np.zeros((first.shape[1], second.shape[1]))
    scaled = []
    for values in (first[finite], second[finite]):
        centred = values - values.mean(axis=0)
        lengths = np.linalg.norm(centred, axis=0)
        scaled.append(centred / np.where(np.ptp(values, axis=0) > 0, lengths, np.inf))
    return scaled[0].T @ scaled[1]
