"""Measure a dataset's episodes once, for the comparisons of both `check` and `rank`."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain

import numpy as np

from demoreel.dataset.field import TASK
from demoreel.dataset.outcomes import stated_outcomes
from demoreel.dataset.view import View
from demoreel.errors import Problem
from demoreel.tools.survey.cameras import Cameras
from demoreel.tools.survey.duplicates import Duplicates
from demoreel.tools.survey.following import Following
from demoreel.tools.survey.glances import SAMPLED_AT, Glances
from demoreel.tools.survey.motion import Motion, unusual_lengths
from demoreel.tools.survey.peers import Evidence, Peers, quantile
from demoreel.tools.survey.signals import Signals
from demoreel.tools.survey.subject import Subject
from demoreel.tools.survey.summaries import Summarizer

_FAILED_SCORE = 10  # above what is merely odd, since the dataset says so itself
_FARTHEST_STATE = 20  # scales from the median. A state in other units must not swamp the distances between the rest.


class Survey:
    """The comparisons of a subject's episodes. Positions are those in `subject.episodes`."""

    def __init__(self, data: View) -> None:
        self.subject = subject = Subject(data)
        self.glances: Glances = {}
        self.ids = [subject.source.ids[episode] for episode in subject.episodes.tolist()]

    def warnings(self) -> Iterator[Problem]:
        """Yield what is near certain, from the frames that have been seen so far."""
        for evidence in self._near_certain(self._cameras()):
            for at in np.flatnonzero(evidence.certain).tolist() if evidence.certain is not None else ():
                yield evidence.explain(at).replace(episode=self.ids[at])

    def evidence(self) -> Iterator[Evidence]:
        cameras, signals = self._cameras(), self._signals
        duplicates, states = Duplicates(signals), np.full((len(self.ids), len(SAMPLED_AT), signals.width), np.nan)
        for curves in signals.blocks() if signals.width else ():
            duplicates.see(curves)
            rows = curves.edges[:-1, None] + np.multiply.outer(curves.lengths - 1, SAMPLED_AT).astype(int)
            states[curves.positions] = curves.values[rows]
        is_state = signals.is_live & ~signals.is_action
        states = (states / signals.scale)[:, :, is_state if is_state.any() else signals.is_live]
        states = (states - quantile(states[:, 0], 0.5)).clip(-_FARTHEST_STATE, _FARTHEST_STATE)
        yield from chain(self._near_certain(cameras), cameras.doubtful(states))
        yield self._failures()
        if signals.width:
            summarizer, motion, _ = self._measured
            yield from chain(motion.doubtful(), duplicates.evidence(summarizer.summaries.shake, cameras.same_scene))

    def _near_certain(self, cameras: Cameras) -> Iterator[Evidence]:
        yield unusual_lengths(self.subject.source.lengths[self.subject.episodes], self._peers)
        yield from cameras.near_certain()
        if self._signals.width:
            _, motion, following = self._measured
            yield from chain(motion.near_certain(), following.evidence(self._peers))

    @cached_property
    def _peers(self) -> Peers:
        tasks = dict.fromkeys(self.subject.episodes.tolist(), "")
        for block in self.subject.blocks(TASK):
            firsts = block.edges[:-1]
            tasks.update(zip(block.episodes[firsts].tolist(), block.values[firsts, 0].tolist(), strict=True))
        return Peers(list(tasks.values()))

    @cached_property
    def _signals(self) -> Signals:
        return Signals(self.subject)

    @cached_property
    def _measured(self) -> tuple[Summarizer, Motion, Following]:
        signals = self._signals
        summarizer, following = Summarizer(signals), Following(signals)
        for curves in signals.blocks():
            summarizer.see(curves)
            following.see(curves)
        return summarizer, Motion(signals, summarizer.summaries, self._peers), following

    def _cameras(self) -> Cameras:
        episodes = self.subject.episodes.tolist()
        glances = {key: [own.get(episode) for episode in episodes] for key, own in self.glances.items()}
        return Cameras(glances, self._peers, self.ids)

    def _failures(self) -> Evidence:
        data = self.subject.data
        outcomes = stated_outcomes(View(data.source, data.reopen, self.subject.episodes))
        failed = {at: one.stated_by for at, one in enumerate(outcomes) if one is not None and not one.success}

        def explain(at: int) -> Problem:
            return Problem(f"It failed, according to {failed[at]}.", "failed")

        return Evidence(_FAILED_SCORE * np.isin(np.arange(len(outcomes)), list(failed)), explain)
