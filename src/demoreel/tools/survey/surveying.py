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
from demoreel.tools.survey.consistency import Consistency
from demoreel.tools.survey.duplicates import Duplicates
from demoreel.tools.survey.following import Agreement, Following
from demoreel.tools.survey.glances import SAMPLED_AT, Glances, sampled_steps
from demoreel.tools.survey.motion import Motion, unusual_lengths
from demoreel.tools.survey.peers import FEWEST_PEERS, Evidence, Peers, quantile
from demoreel.tools.survey.signals import Signals, robots_fields, witnesses
from demoreel.tools.survey.smoothness import Smoothness
from demoreel.tools.survey.subject import Subject
from demoreel.tools.survey.summaries import Extents, Textures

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
        found = list(self._near_certain(self._cameras())) if len(self.ids) >= FEWEST_PEERS else []
        for evidence in (*found, self._failures):
            for at in np.flatnonzero(evidence.certain).tolist() if evidence.certain is not None else ():
                yield evidence.explain(at).replace(episode=self.ids[at])

    def evidence(self) -> Iterator[Evidence]:
        """Yield every comparison. This goes through the small fields once more, for the measures that take longer."""
        return map(self._peers.excused, self._comparisons())

    def _comparisons(self) -> Iterator[Evidence]:
        cameras, signals, peers = self._cameras(), self._signals, self._peers
        yield from chain(self._near_certain(cameras), [self._failures])
        states = np.full((len(self.ids), len(SAMPLED_AT), signals.width), np.nan)
        if signals.width:
            extents, agreement = self._measured
            textures, following, duplicates = (
                Textures(signals, extents),
                Following(signals, agreement),
                Duplicates(signals),
            )
            for curves in signals.blocks():
                for measure in (textures, following, duplicates):
                    measure.see(curves)
                states[curves.positions] = curves.values[curves.edges[:-1, None] + sampled_steps(curves.lengths)]
            yield from Motion(signals, extents, peers).doubtful()
            yield from Smoothness(signals, extents, textures, peers).evidence()
            yield from following.evidence(peers)
            yield from duplicates.evidence(textures.shake, cameras.same_scene)
            judged = [key for key, place in signals.places.items() if not signals.is_action[place.start]]
            if judged and len(keys := witnesses(self.subject, judged)) > 1:
                yield from Consistency(Signals(self.subject, keys), judged).evidence(peers)
        is_state = signals.is_live & ~signals.is_action
        states = (states / signals.scale)[:, :, is_state if is_state.any() else signals.is_live]
        yield from cameras.doubtful((states - quantile(states[:, 0], 0.5)).clip(-_FARTHEST_STATE, _FARTHEST_STATE))

    def _near_certain(self, cameras: Cameras) -> Iterator[Evidence]:
        yield unusual_lengths(self.subject.source.lengths[self.subject.episodes], self._peers)
        yield from cameras.near_certain()
        if self._signals.width:
            extents, agreement = self._measured
            yield from Motion(self._signals, extents, self._peers).near_certain()
            yield agreement.evidence(self._peers)

    @cached_property
    def _peers(self) -> Peers:
        tasks = dict.fromkeys(self.subject.episodes.tolist(), "")
        for block in self.subject.blocks(TASK):
            firsts = block.edges[:-1]
            tasks.update(zip(block.episodes[firsts].tolist(), block.values[firsts, 0].tolist(), strict=True))
        return Peers(list(tasks.values()))

    @cached_property
    def _signals(self) -> Signals:
        return Signals(self.subject, robots_fields(self.subject))

    @cached_property
    def _measured(self) -> tuple[Extents, Agreement]:
        extents, agreement = Extents(self._signals), Agreement(self._signals)
        for curves in self._signals.blocks():
            extents.see(curves)
            agreement.see(curves)
        return extents, agreement

    def _cameras(self) -> Cameras:
        episodes = self.subject.episodes.tolist()
        glances = {key: [own.get(episode) for episode in episodes] for key, own in self.glances.items()}
        return Cameras(glances, self._peers, self.ids, self.subject.source.lengths[episodes])

    @cached_property
    def _failures(self) -> Evidence:
        outcomes = stated_outcomes(View(self.subject.source, self.subject.data.reopen, self.subject.episodes))
        stated_by = [one.stated_by if one is not None and not one.success else "" for one in outcomes]
        has_failed = np.array(list(map(bool, stated_by)), bool)

        def explain(at: int) -> Problem:
            return Problem(f"It failed, according to {stated_by[at]}.", "failed")

        return Evidence(_FAILED_SCORE * has_failed, explain, has_failed)
