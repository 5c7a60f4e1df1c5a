"""Find what cannot be read, or shows no live picture: on opening, by reading the fields, and by a format's own checks.

Of frames and other large values, a sample of those that are cheap is read, or with `deep` all of them.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

import numpy as np

from demoreel.dataset.blocks import Failure, blocks_of
from demoreel.dataset.column import readable_rows
from demoreel.dataset.guesses import Hint
from demoreel.dataset.source import Source
from demoreel.dataset.view import EpisodeView
from demoreel.errors import UNREADABLE, DamageError, DataError, Problem, UnknownNameError, counted
from demoreel.formats import registry
from demoreel.formats.registry import has_trait
from demoreel.runtime.executors import map_shards
from demoreel.tools.check.report import CODES, is_error
from demoreel.tools.survey.glances import BLACK_UP_TO, SAMPLED_AT, Glance, Glances, glance_at, sampled_steps
from demoreel.tools.survey.subject import Subject

_MOST_EPISODES, _MOST_BYTES = 64, 64 << 20  # sampled of each field
_COMPARED_SIDE = 128
_CODEC_MEAN, _CODEC_MOST = 0.25, 8  # by how much the copies of one frame differ after video coding
_FROZEN_SECONDS, _FROZEN_STEPS = 2, 30
_FEWEST_STEPS = 5  # of an episode that is frozen throughout
_MOVED_PAST = 0.1  # of an action dimension's range


def with_codes(problems: Iterable[Problem], otherwise: str = "damaged") -> Iterator[Problem]:
    """Yield each problem, or its parts if it has any, with a known code."""
    for problem in problems:
        if problem.parts is not None:
            yield from with_codes(problem.parts, otherwise)
        else:
            yield problem if problem.code in CODES else problem.replace(code=otherwise)


def problem_from(error: Exception) -> Problem:
    """Describe a failed read. A missing codec is unsupported, as it says nothing about the data."""
    if isinstance(error, DataError):
        return error.problem
    return Problem(str(error), "unsupported" if isinstance(error, ImportError) else None)


def _without_stale_step(subject: Subject, problem: Problem) -> Problem:
    """A reader numbers steps as they were recorded. After a cut, only the columns know where the fault lies."""
    return problem.replace(step=None) if problem.step is not None and problem.episode in subject.cut else problem


def found_on_opening(subject: Subject) -> Iterator[Problem]:
    source = subject.source
    for problem in (*with_codes(source.missing), *with_codes(source.notes, "assumed")):
        yield _without_stale_step(subject, problem)
    for key, why in source.unread.items():
        if isinstance(why, Problem) and why.code:
            code = "changing-field" if why.code == "uneven-field" and subject.is_action(key) else why.code
            yield why.replace(text=f"It is not read, because {why}.", code=code, field=key)


def excuse_rare_fields(subject: Subject, problems: Iterable[Problem]) -> Iterator[Problem]:
    """Report a field that few episodes have just once. One bag with an extra topic does not break the others."""
    source, rare = subject.source, set()
    may_differ = all(has_trait(name, "FIELDS_MAY_DIFFER") for name in source.recorded_formats)
    for key, column in source.columns.items() if may_differ else ():
        lacking = sum(gap.reason.code == "missing-field" for gap in column.gaps.values())
        if 2 * lacking > len(source.ids) and not subject.is_action(key):
            rare.add(key)
            found = len(source.ids) - lacking
            text = f"It is in only {found:,} of the {counted(len(source.ids), 'episode')}."
            yield Problem(text, "rare-field", field=key, expected=len(source.ids), found=found)
    yield from (one for one in problems if one.code != "missing-field" or one.field not in rare)


def found_on_reading(subject: Subject, deep: bool) -> Iterator[Problem]:
    source = subject.source
    for key, column in source.columns.items():
        if column.is_slice:
            continue
        try:
            column.prepare()
            places = list(_unreadable_places(subject, key))
        except (*UNREADABLE, ImportError) as error:
            subject.unreadable.add(key)
            places = [(episode, 0, problem_from(error)) for episode in subject.episodes.tolist()]
        for episode, step, reason in places:
            problem = _without_stale_step(subject, reason.replace(episode=source.ids[episode], field=key))
            yield problem.replace(step=step) if problem.step is None else problem
    for episode in subject.episodes[: None if deep else 1].tolist():
        try:
            source.meta(episode)
        except UNREADABLE as error:
            yield error.problem  # for no episode: its steps can still be trained on


def _unreadable_places(subject: Subject, key: str) -> Iterator[tuple[int, int, Problem]]:
    """Yield an episode, a step, and why the field cannot be read there."""
    column = subject.source.columns[key]
    for episode, gap in column.gaps.items():
        yield episode, *gap
    if key in subject.scanned:
        failures = (found for found in blocks_of(column, subject.episodes) if isinstance(found, Failure))
        yield from ((episode, step, problem_from(error)) for episode, step, error in failures)
    elif holes := column.holes():
        rows = np.fromiter(holes, np.int64)
        if (absent := column.absent(rows)) is not None:  # which is no damage
            rows = rows[~absent]
        episodes, firsts = np.unique(column.starts.searchsorted(rows, side="right") - 1, return_index=True)
        for episode, row in zip(episodes.tolist(), rows[firsts].tolist(), strict=True):
            yield episode, row - column.starts.item(episode), holes[row]


def run_format_checks(subject: Subject, checksums: bool, will_read: bool = False) -> Iterator[Problem]:
    """Run the format's own checks. What the files declare does not describe an edited view, which gets only errors."""
    for lead, source in subject.source.as_opened:
        for problem in with_codes(_check_files(source, checksums, will_read)):
            if not subject.source.edits or is_error(problem):
                episode = problem.episode and lead + problem.episode
                yield _without_stale_step(subject, problem.replace(episode=episode))


def _check_files(source: Source, checksums: bool, will_read: bool) -> Iterator[Problem]:
    try:
        reader = registry.format_named(source.format)
    except UnknownNameError:  # no reader made it, so it has no files
        return
    own = getattr(reader, "check", None)
    if will_read:
        own = getattr(reader, "check_before_reading", own)
    try:
        yield from own(source, checksums) if own else ()
    except UNREADABLE as error:
        yield error.problem


def large_fields(subject: Subject, deep: bool, glances: Glances) -> Iterator[Problem]:
    """Read the fields that are not scanned, and add what is seen of the cameras to `glances`."""
    for key, column in subject.source.columns.items():
        if key in subject.scanned or key in subject.unreadable or (column.is_video and not deep):
            continue
        episodes = subject.episodes
        if not deep:
            affordable = _MOST_BYTES // max(1, len(SAMPLED_AT) * column.field.nbytes)
            count = min(len(episodes), _MOST_EPISODES, max(1, affordable))
            episodes = episodes[np.linspace(0, len(episodes) - 1, count).round().astype(int)]
        found = _examine_each(subject, key, deep, episodes.tolist(), glances)
        yield from _stale_frames(subject, key)
        if len(found) > 1 and all(map(_is_all_black, found)):
            text = f"It is black in every frame read, of {counted(len(found), 'episode')}."
            yield Problem(text, "black-camera", field=key, episodes=len(found))
        else:
            yield from chain.from_iterable(found)


def other_frames(subject: Subject, glances: Glances) -> Iterator[Problem]:
    """Sample the frames that `large_fields` has passed over: those of videos, and of the other episodes."""
    for key in subject.source.columns:
        if _is_camera(subject, key) and key not in subject.unreadable:
            episodes = [episode for episode in subject.episodes.tolist() if episode not in glances.get(key, ())]
            yield from chain.from_iterable(_examine_each(subject, key, False, episodes, glances))


def _is_camera(subject: Subject, key: str) -> bool:
    column = subject.source.columns[key]
    return column.field.kind == "image" and not column.is_slice and len(column.field.shape) in (2, 3)


def _examine_each(subject: Subject, key: str, deep: bool, episodes: list[int], glances: Glances) -> list[list[Problem]]:
    found = map_shards(partial(_examine, subject, key, deep), episodes, f"Reading {key}")
    if _is_camera(subject, key):
        glances.setdefault(key, {}).update(zip(episodes, (glance for _, glance in found), strict=True))
    return [problems for problems, _ in found]


def _stale_frames(subject: Subject, key: str) -> Iterator[Problem]:
    """In a bag, a frame is absent because the camera sent none in time, and not because a recorder marked it so."""
    if has_trait(subject.source.format, "ABSENT_FRAMES_ARE_DROPPED") and subject.source.columns[key].field.is_picture:
        for episode, step, count in subject.absences(key):
            text = f"It has no frame in time for {counted(count, 'step')}."
            yield Problem(text, "dropped-frames", episode=episode, field=key, step=step, steps=count)


def _is_all_black(problems: list[Problem]) -> bool:
    codes = [problem.code for problem in problems]
    return codes == ["black-camera"] and problems[0].numbers["frames"] == problems[0].numbers["read"]


def _examine(subject: Subject, key: str, deep: bool, episode: int) -> tuple[list[Problem], Glance | None]:
    column = subject.source.columns[key]
    column.prepare()  # on another machine, its gaps are not all known yet
    start, count = column.starts.item(episode), len(readable_rows(column, episode))
    steps = np.arange(count) if deep or not count else np.unique(sampled_steps(count))
    watcher, problems, step = _FrameWatcher(subject, key, episode, count), [], 0
    try:
        if (absent := column.absent(start + steps)) is not None:
            steps = steps[~absent]
        frames = column.each(start + steps)
        for step in steps.tolist():
            watcher.see(step, next(frames))
    except (*UNREADABLE, ImportError) as error:
        problems.append(problem_from(error).replace(step=step))
    problems += watcher.problems()
    return [problem.replace(episode=subject.source.ids[episode], field=key) for problem in problems], watcher.glance()


class _FrameWatcher:
    """This is shown ascending steps of one field in one episode, and notes black and frozen frames."""

    def __init__(self, subject: Subject, key: str, episode: int, steps: int) -> None:
        self._subject, self._episode, self._column = subject, episode, subject.source.columns[key]
        self._should_move = not Hint.STILL_PICTURE.search(key)
        self._steps, self._seen = steps, 0
        self._wanted = sampled_steps(steps).tolist() if _is_camera(subject, key) else []
        self._glances: dict[int, tuple[np.ndarray, float]] = {}
        self._black: list[int] = []
        self._runs: list[list[int]] = []  # steps that show the same picture
        self._picture = np.empty(0)

    def see(self, step: int, frame: np.ndarray) -> None:
        field = self._column.field
        # Videos are compared by their headers, which tells the odd one from the rest.
        if (frame.shape, frame.dtype) != (field.shape, field.dtype) and not self._column.is_video:
            text = f"It is {frame.dtype} {frame.shape}, and the field is {field.dtype} {field.shape}."
            raise DamageError(text, "changing-field", expected=field.shape, found=frame.shape)
        if field.kind not in ("image", "depth") or not frame.size:
            return
        self._seen += 1
        if step in self._wanted:
            self._glances[step] = glance_at(frame)
        stride = math.ceil(max(frame.shape[:2]) / _COMPARED_SIDE)
        picture = np.array(frame[::stride, ::stride])
        limit = BLACK_UP_TO if field.kind == "image" and field.dtype == np.uint8 else 0
        if (abs(picture) <= limit).all() and (abs(frame) <= limit).all():
            self._black.append(step)
            self._picture = np.empty(0)
        elif self._is_same(picture):
            self._runs[-1].append(step)
        else:
            self._runs.append([step])
            self._picture = picture

    def glance(self) -> Glance | None:
        """Return the sampled frames, if each of them was read."""
        if not self._wanted or self._glances.keys() != set(self._wanted):
            return None
        thumbnails, detail = zip(*(self._glances[step] for step in self._wanted), strict=True)
        return Glance(np.stack(thumbnails), np.array(detail))

    def problems(self) -> Iterator[Problem]:
        if self._black and len(self._black) >= min(2, self._seen):
            text = f"It is black in {len(self._black):,} of the {counted(self._seen, 'frame')} read."
            yield Problem(text, "black-camera", step=self._black[0], frames=len(self._black), read=self._seen)
        fps = self._subject.source.fps
        shortest = min(_FROZEN_SECONDS * fps if fps else _FROZEN_STEPS, self._steps)
        for first, *_, last in (run for run in self._runs if len(run) > 2 and self._should_move):
            if last - first + 1 >= max(shortest, _FEWEST_STEPS) and self._robot_moves(first, last):
                text = f"The picture does not change from step {first} to {last}, while the action does."
                yield Problem(text, "frozen-camera", step=first, steps=last - first + 1)
                return

    def _is_same(self, picture: np.ndarray) -> bool:
        if picture.shape != self._picture.shape or not self._column.is_video:
            return np.array_equal(picture, self._picture)
        difference = abs(picture.astype(np.int16) - self._picture)
        return bool(difference.max() <= _CODEC_MOST and difference.mean() <= _CODEC_MEAN)

    def _robot_moves(self, first: int, last: int) -> bool:
        subject = self._subject
        if (key := subject.action) is not None:
            with suppress(*UNREADABLE):
                values = EpisodeView(subject.source, self._episode)[key][first : last + 1].astype(np.float64)
                values = values.reshape(len(values), -1)
                travel = np.fmax.reduce(values, initial=-np.inf) - np.fmin.reduce(values, initial=np.inf)
                return bool((travel > _MOVED_PAST * subject.span(key)).any())
        return False
