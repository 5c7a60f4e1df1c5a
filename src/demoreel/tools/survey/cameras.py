"""Compare each episode's few frames with those of other episodes.

A turn, a swap or an exchange of colours is tested as a hypothesis: with it undone, the frames must look much more like
the others' than they do as they are. Each episode is compared with a bounded number of others, so time grows linearly.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

import numpy as np

from demoreel.errors import Problem
from demoreel.tools.survey.duplicates import ORIGINAL_SCORE, nearest
from demoreel.tools.survey.glances import BLACK_UP_TO, SAMPLED_AT, SIDE, Glance, sampled_steps
from demoreel.tools.survey.peers import (
    BULK,
    FEWEST_PEERS,
    FEWEST_TO_COMPARE,
    Evidence,
    Peers,
    damped,
    doubt,
    quantile,
    scores_of,
)

_REFERENCES = 160  # the episodes with which each is compared
_PAIRS = np.array(np.triu_indices(len(SAMPLED_AT), 1))  # of an episode's frames
_AT_ONCE = 2048  # episodes, which bounds memory
_NEAREST_SHARE = 0.25  # of the references. A few with the same fault do not vouch for each other, and a scene does.
_ALIKE_WITHIN = 0.02  # a distance between pictures, of at most 2, below which they are simply alike
_STALLED_BELOW = 0.05  # of the usual change between two frames. An arm that moves no object yet changes more.
_UNRELATED_PAST = 0.85  # at 1, two pictures have nothing in common
_CHANGES: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "is upside down": ("turned-camera", lambda pictures: pictures[:, ::-1]),
    "is mirrored": ("turned-camera", lambda pictures: pictures[:, :, ::-1]),
    "is turned by half a turn": ("turned-camera", lambda pictures: pictures[:, ::-1, ::-1]),
    "is turned a quarter to the right": ("turned-camera", partial(np.rot90, k=1, axes=(1, 2))),
    "is turned a quarter to the left": ("turned-camera", partial(np.rot90, k=-1, axes=(1, 2))),
    "has red and blue swapped": ("recoloured-camera", lambda pictures: pictures[..., ::-1]),
}
# How many times nearer to the others a picture comes with a change undone: to be suspect, and to be near certain.
_BETTER_BY, _SURELY_BETTER_BY = 1.25, 3
_COLOUR_WEIGHT = 2  # hues differ less than brightness does, and tell as much
# Least standard deviations: of logarithms, so about shares, and of a share of the brightness.
_LEAST_LIGHT, _LEAST_DETAIL, _LEAST_DISTANCE, _LEAST_CHANGE, _LEAST_TINT = 0.05, 0.03, 0.25, 0.2, 0.012
_NOISE = 0.5  # of 255
_SAME_WITHIN = 0.1  # of the usual distance to the nearest episode, for frames that are another's
_RIDGE = 0.1  # of the kernel regression from states to frames, whose kernel is 1 for equal states
_PREDICTS_PAST = 0.25  # the cosine from which on the state tells enough of what a camera sees
_LEAST_MATCH, _LEAST_PACE = 0.08, 0.02  # of a cosine, and of a distance between unit vectors
_BORROWED_SCORE = 5
_SCENE_WEIGHT = 0.7  # good demonstrations differ in their scenes too


class Camera:
    """One camera's glances, with NaN for the episodes that have none or a black one."""

    def __init__(self, key: str, glances: list[Glance | None]) -> None:
        self.key = key
        self.is_seen = np.array([one is not None and one.thumbnails.max() > BLACK_UP_TO for one in glances], bool)
        self.seen = np.flatnonzero(self.is_seen)
        self.frames = np.zeros((len(glances), len(SAMPLED_AT), SIDE, SIDE, 3), np.uint8)
        self.detail = np.full((len(glances), len(SAMPLED_AT)), np.nan)
        for at, glance in enumerate(glances):
            if glance is not None and self.is_seen[at]:
                self.frames[at], self.detail[at] = glance
        self.pictures = self.frames.mean(axis=1, dtype=np.float32)
        self.references = self.seen[np.linspace(0, len(self.seen) - 1, min(len(self.seen), _REFERENCES)).astype(int)]

    def known(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.is_seen, values.T, np.nan).T

    @cached_property
    def _directions(self) -> np.ndarray:
        return _directions(self.pictures[self.references])

    def distances(self, pictures: np.ndarray) -> np.ndarray:
        """Measure how unlike this camera's pictures in other episodes each episode's picture is."""
        count = max(2, math.ceil(_NEAREST_SHARE * (len(self.references) - 1)))  # one can be alike by chance
        found = np.empty(len(pictures))
        for start in range(0, len(pictures), _AT_ONCE):
            apart = 1 - _directions(pictures[start : start + _AT_ONCE]) @ self._directions.T
            apart[np.arange(start, start + len(apart))[:, None] == self.references] = np.inf
            found[start : start + _AT_ONCE] = np.sort(apart, axis=1)[:, :count].mean(axis=1)
        return np.asarray(found.clip(0) + _ALIKE_WITHIN)

    @cached_property
    def distance(self) -> np.ndarray:
        return self.known(self.distances(self.pictures))

    @cached_property
    def differences(self) -> np.ndarray:
        """For each episode and each of `_PAIRS`, by how much a pixel differs on average."""
        first, second = _PAIRS
        return np.array([abs(own[first].astype(np.int16) - own[second]).mean(axis=(1, 2, 3)) for own in self.frames])

    @cached_property
    def sketches(self) -> np.ndarray:
        """The grey frames at a quarter of their side."""
        blocks = self.frames.reshape(*self.frames.shape[:2], 4, SIDE // 4, 4, SIDE // 4 * 3)
        return np.asarray(blocks.mean(axis=(3, 5), dtype=np.float32))


def _directions(pictures: np.ndarray) -> np.ndarray:
    """Turn pictures into unit vectors of their layout and their hues, which brightness and contrast do not change."""
    red, green, blue = np.moveaxis(pictures, 3, 0)
    grey = (red + green + blue) / 3
    planes = [
        grey - grey.mean(axis=(1, 2), keepdims=True),
        (red - blue) / 2 * _COLOUR_WEIGHT,
        (green - grey) * _COLOUR_WEIGHT,
    ]
    planes[1:] = [plane - plane.mean(axis=(1, 2), keepdims=True) / 2 for plane in planes[1:]]
    vectors = np.stack(planes, axis=1).reshape(len(pictures), -1)
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + _NOISE))


class Cameras:
    """The comparisons of frames, each of which gives `Evidence`."""

    def __init__(
        self, glances: Mapping[str, list[Glance | None]], peers: Peers, ids: list[str], lengths: np.ndarray
    ) -> None:
        cameras = (Camera(key, own) for key, own in glances.items())
        self._cameras = [camera for camera in cameras if len(camera.seen) >= FEWEST_TO_COMPARE]
        self._peers, self._ids, self._lengths = peers, ids, lengths

    def near_certain(self) -> Iterator[Evidence]:
        yield from map(self._changed, self._cameras)

    def doubtful(self, states: np.ndarray) -> Iterator[Evidence]:
        """`states` [episodes, frames, dimensions] are those at the sampled steps, in units of their scales."""
        for camera in self._cameras:
            yield from (self._light(camera), self._tint(camera), self._detail(camera), self._scene(camera))
            yield from (self._change(camera, states), self._mismatch(camera, states))

    def same_scene(self, first: int, second: int) -> bool:
        """Tell whether two episodes may show the same scene. A motion that is rendered in another is no copy."""
        for camera in self._cameras:
            if camera.is_seen[[first, second]].all():
                ours, theirs = _directions(camera.frames[[first, second], 0].astype(np.float32))
                if 1 - ours @ theirs > np.nanmedian(camera.distance[camera.references]):
                    return False
        return True

    def _changed(self, camera: Camera) -> Evidence:
        trials = {text: (code, camera.distances(undo(camera.pictures))) for text, (code, undo) in _CHANGES.items()}
        for other in self._cameras:
            if other is not camera:
                distances = other.distances(camera.pictures)
                trials[f"shows the view of {other.key!r}"] = ("swapped-camera", distances)
        undone = np.column_stack([distances for _, distances in trials.values()])
        gains = np.log(camera.distance[:, None] / undone)
        # Where the change suits most episodes as well, as in a symmetric scene, only what goes beyond that counts.
        usual = np.nan_to_num(quantile(gains, BULK))
        gains = np.nan_to_num(gains - np.maximum(usual, 0))
        best = gains.argmax(axis=1)
        gain, fit = (np.take_along_axis(own, best[:, None], 1)[:, 0] for own in (gains, undone))
        is_usual_then = fit < 2 * quantile(camera.distance, BULK)
        # Some change always helps a picture that is like no other, but leaves most of the difference.
        explains = is_usual_then | (2 * gain > np.log(camera.distance / quantile(camera.distance, BULK)))
        scores = gain.clip(0) / math.log(_BETTER_BY) / doubt(self._peers.count) * explains
        is_sure = (gain > math.log(_SURELY_BETTER_BY)) & is_usual_then & (len(camera.seen) >= FEWEST_PEERS)

        def explain(at: int) -> Problem:
            text, (code, _) = list(trials.items())[best[at]]
            return Problem(f"Compared with other episodes, {camera.key!r} {text}.", code, field=camera.key)

        return Evidence(scores, explain, is_sure)

    def _light(self, camera: Camera) -> Evidence:
        grey = camera.pictures.mean(axis=3)
        values = np.log(np.column_stack([grey.mean(axis=(1, 2)), grey.std(axis=(1, 2))]) + _NOISE)
        found = self._peers.deviation(camera.known(values), np.array([1, 2]) * _LEAST_LIGHT)

        def explain(at: int) -> Problem:
            light, contrast = np.exp(found.excess[at])
            if abs(found.z[at, 0]) > abs(found.z[at, 1]) / 2:
                text = f"{camera.key!r} has {light:.0%} of the brightness that it has in other episodes."
                return Problem(text, "dark-camera" if light < 1 else "bright-camera", field=camera.key)
            text = f"{camera.key!r} has {contrast:.0%} of the contrast that it has in other episodes."
            return Problem(text, "recoloured-camera", field=camera.key)

        return Evidence(scores_of(abs(found.z)), explain)

    def _tint(self, camera: Camera) -> Evidence:
        pictures = camera.pictures
        colours = pictures.mean(axis=(1, 2)) + _NOISE
        light = colours.mean(axis=1, keepdims=True)
        tints = self._peers.deviation(camera.known(colours / light), _LEAST_TINT)
        vividness = np.log((pictures.std(axis=3).mean(axis=(1, 2)) + _NOISE / 2) / light[:, 0])
        vivid = self._peers.deviation(camera.known(vividness), 2 * _LEAST_LIGHT)
        z = np.column_stack([abs(tints.z), -vivid.z])

        def explain(at: int) -> Problem:
            which = int(z[at].argmax())
            what = "less colour"
            if which < 3:
                what = f"{'more' if tints.z[at, which] > 0 else 'less'} {('red', 'green', 'blue')[which]}"
            return Problem(f"{camera.key!r} has {what} than in other episodes.", "recoloured-camera", field=camera.key)

        return Evidence(scores_of(z), explain)

    def _detail(self, camera: Camera) -> Evidence:
        found = self._peers.deviation(np.log(quantile(camera.detail.T, 0.5)), _LEAST_DETAIL)

        def explain(at: int) -> Problem:
            what, code = ("blurred", "blurred-camera") if found.z[at] < 0 else ("noisy", "noisy-camera")
            return Problem(f"{camera.key!r} is {what}, compared with other episodes.", code, field=camera.key)

        return Evidence(scores_of(abs(found.z)), explain)

    def _scene(self, camera: Camera) -> Evidence:
        found = self._peers.deviation(np.log(camera.distance), _LEAST_DISTANCE)
        # Where scenes differ much, no picture is many times as far as usual, but an unrelated one still stands out.
        unrelated = self._peers.deviation(camera.distance, _LEAST_DISTANCE / 4).z * (camera.distance > _UNRELATED_PAST)

        def explain(at: int) -> Problem:
            text = f"{camera.key!r} looks unlike it does in other episodes: it was moved, or shows another scene."
            return Problem(text, "odd-view", field=camera.key)

        return Evidence(np.maximum(damped(_SCENE_WEIGHT * scores_of(found.z)), scores_of(unrelated)), explain)

    def _change(self, camera: Camera, states: np.ndarray) -> Evidence:
        """Find a picture that changes much less than usual: throughout, or between two frames while the robot moves."""
        changes = camera.differences[:, np.diff(_PAIRS, axis=0)[0] == 1]
        moves = np.linalg.norm(np.diff(states, axis=1), axis=2)
        changes = np.column_stack(
            [np.where(moves > BULK * quantile(moves, 0.5), changes, np.nan), changes.mean(axis=1)]
        )
        found = self._peers.deviation(camera.known(np.log(changes + _NOISE / 10)), _LEAST_CHANGE)
        z = found.z.copy()
        z[:, :-1] *= found.excess[:, :-1] < math.log(_STALLED_BELOW)

        def explain(at: int) -> Problem:
            which, steps = int(z[at].argmin()), sampled_steps(self._lengths.item(at)).tolist()
            step, stop = (steps[which], steps[which + 1] + 1) if which + 1 < len(steps) else (None, None)
            text = f"{camera.key!r} changes {math.exp(found.excess[at, which]):.0%} as much as in other episodes."
            return Problem(text, "still-camera", field=camera.key, step=step, stop=stop)

        return Evidence(np.maximum(scores_of(-z[:, -1]), damped(scores_of(-z[:, :-1]))), explain)

    def _mismatch(self, camera: Camera, states: np.ndarray) -> Evidence:
        """Find frames that the state predicts badly, or that another episode has."""
        matches = _matches(camera, states)
        found = self._peers.deviation(np.where(quantile(matches, 0.5) > _PREDICTS_PAST, matches, np.nan), _LEAST_MATCH)
        paces = self._peers.deviation(_pace_errors(camera, states), _LEAST_PACE)
        scores = np.maximum(scores_of(-found.z), damped(scores_of(paces.z)))
        others, is_twin = _twins(camera, states)
        # Of two episodes with the same frames and other states, the frames belong to the one that they fit better.
        fit = np.nan_to_num(matches) - np.nan_to_num(paces.values[:, 0])
        is_borrowed = is_twin & ((fit < fit[others]) | ((fit == fit[others]) & (np.arange(len(fit)) > others)))

        def explain(at: int) -> Problem:
            text = f"What {camera.key!r} shows does not go with the robot's state as it does in other episodes."
            if is_borrowed[at]:
                text = f"{camera.key!r} has the frames of episode {self._ids[others[at]]}, whose states are different."
            return Problem(text, "mismatched-camera", field=camera.key)

        return Evidence(np.maximum(scores, np.where(is_borrowed, _BORROWED_SCORE, ORIGINAL_SCORE * is_twin)), explain)


def _twins(camera: Camera, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each episode, return another, and a flag if that has the same frames though its states are different.

    Episodes of different lengths are sampled at different steps, so it is enough that both ends are the very same.
    """
    found, is_twin = np.arange(len(states)), np.zeros(len(states), bool)
    for frames, within in (([0, -1], 0), (slice(None), _SAME_WITHIN)) if states.size else ():
        others, distances = nearest(camera.known(camera.sketches[:, frames].reshape(len(states), -1)))
        usual = quantile(np.where((distances > 0) & np.isfinite(distances), distances, np.nan), BULK)
        is_same = distances <= within * np.nan_to_num(usual)
        if is_same.mean() <= 2 * (1 - BULK):  # or else the camera sees little of the robot
            is_same &= np.nan_to_num(abs(states - states[others]))[:, frames].mean(axis=(1, 2)) > _SAME_WITHIN
            found, is_twin = np.where(is_same, others, found), is_twin | is_same
    return found, is_twin


def _pace_errors(camera: Camera, states: np.ndarray) -> np.ndarray:
    """Measure how far the changes between an episode's frames are from being in proportion to those of its state.

    The second column is the part of that by which neighbouring frames differ too much, as they do out of order. This
    needs no other episode of the same scene.
    """
    (first, second), seen = _PAIRS, camera.differences
    moved = np.sqrt(np.linalg.norm(states[:, first] - states[:, second], axis=2))  # pictures soon differ all they can
    seen, moved = (own / np.linalg.norm(own, axis=1, keepdims=True) for own in (seen, moved))
    disorder = (seen - moved)[:, second - first == 1].mean(axis=1) - (seen - moved)[:, second - first > 1].mean(axis=1)
    return camera.known(np.column_stack([np.linalg.norm(seen - moved, axis=1), disorder]))


def _matches(camera: Camera, states: np.ndarray) -> np.ndarray:
    """For each episode, the cosine between how its frames change and how they should, going by other episodes.

    This is kernel ridge regression from states to frames. A reference is predicted without its own frames.
    """
    found = np.full(len(states), np.nan)
    is_usable = camera.is_seen & np.isfinite(states).all(axis=(1, 2))
    references, count = camera.references[is_usable[camera.references]], len(SAMPLED_AT)
    if not states.shape[2] or len(references) < FEWEST_PEERS:
        return found

    def changes(episodes: np.ndarray) -> np.ndarray:
        frames = camera.frames[episodes].reshape(len(episodes), count, -1).astype(np.float32)
        return np.asarray(frames - frames.mean(axis=1, keepdims=True))

    known = states[references].reshape(-1, states.shape[2])
    width = (
        quantile(np.sort(_squared_distances(known, known), axis=1)[:, len(known) // 6], 0.5) + np.finfo(np.float32).eps
    )

    def kernel(episodes: np.ndarray) -> np.ndarray:
        """Take each episode's mean out on both sides, as for the frames, so that the scene does not count."""
        near = np.exp(-_squared_distances(states[episodes].reshape(-1, states.shape[2]), known) / width)
        near = near.reshape(len(episodes), count, len(references), count)
        near -= near.mean(axis=1, keepdims=True)
        return np.asarray((near - near.mean(axis=3, keepdims=True)).reshape(len(episodes) * count, -1))

    def cosines(seen: np.ndarray, expected: np.ndarray) -> np.ndarray:
        sizes = np.sqrt((seen**2).sum(axis=(1, 2)) * (expected**2).sum(axis=(1, 2)))
        return np.asarray((seen * expected).sum(axis=(1, 2)) / sizes)

    seen = changes(references)
    inverse = np.linalg.inv(kernel(references) + _RIDGE * np.eye(len(known)))
    weights = inverse @ seen.reshape(len(known), -1)
    own = np.einsum("iaib->iab", inverse.reshape(len(references), count, len(references), count))
    found[references] = cosines(seen, seen - np.linalg.solve(own, weights.reshape(seen.shape)))
    rest = np.setdiff1d(np.flatnonzero(is_usable), references)
    for episodes in np.array_split(rest, math.ceil(len(rest) * count / _AT_ONCE)) if len(rest) else ():
        found[episodes] = cosines(changes(episodes), (kernel(episodes) @ weights).reshape(len(episodes), count, -1))
    return found


def _squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(((first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1) - 2 * first @ second.T).clip(0))
