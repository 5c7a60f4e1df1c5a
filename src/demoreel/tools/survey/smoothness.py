"""Compare how each episode's actions and states move: whether they shake, jerk, saturate or freeze."""

import math
from collections.abc import Iterator

import numpy as np

from demoreel.errors import Problem, counted
from demoreel.tools.survey.comparison import Comparison, about, longest_run, sentence, stretch_of
from demoreel.tools.survey.peers import Evidence, Peers, scores_of
from demoreel.tools.survey.signals import Signals
from demoreel.tools.survey.summaries import Extents, Textures, pinned_steps, repeats

# The least standard deviations, which keep a very regular dataset from making a suspect of every small difference.
_LEAST_SHAKE, _LEAST_JOLT = 0.15, 0.2  # of a logarithm, so about a share
_LEAST_SHARE = 0.025  # of an episode's steps


class Smoothness(Comparison):
    def __init__(self, signals: Signals, extents: Extents, textures: Textures, peers: Peers) -> None:
        super().__init__(signals, extents, peers)
        self._textures = textures

    def evidence(self) -> Iterator[Evidence]:
        yield from (self._shaky(), self._spike(), self._saturated(), self._frozen())

    def _shaky(self) -> Evidence:
        """Shaking is change that keeps turning round: more of it than usual, or more of it for the distance gone."""
        of, signals = self._textures, self._signals
        shake = self._peers.deviation(self._with_fields(self._log(of.shake)), _LEAST_SHAKE)
        share = self._peers.deviation(self._with_fields(self._log(of.shake) - self._log(of.speed)), _LEAST_SHAKE / 2)
        z = np.where(
            (shake.excess > _LEAST_SHAKE) & (share.z > 0), np.maximum(shake.z, (shake.z + share.z) / math.sqrt(2)), 0
        )
        z[:, : signals.width] *= signals.is_live

        def explain(at: int) -> Problem:
            column = int(z[at].argmax())
            key, name = self._named(column)
            curves, place = (
                signals.episode(at),
                [column] if column < signals.width else signals.is_smooth & (np.array(signals.keys) == key),
            )
            shakes = np.nansum(abs(curves.difference(curves.changes, 2) / signals.scale)[:, place], axis=1)
            start, stop = stretch_of(shakes)
            text = f"{name} shakes {about(math.exp(shake.excess[at, column]))} times as much as in other episodes."
            return Problem(sentence(text), "shaky", field=key, step=start, stop=stop)

        return Evidence(self._scores(z), explain)

    def _spike(self) -> Evidence:
        of, signals = self._textures, self._signals
        jolt = self._peers.deviation(self._log(of.jolt), _LEAST_JOLT)
        alone = self._peers.deviation(self._log(of.jolt) - self._log(of.shake), _LEAST_JOLT / 2)
        z = np.where((jolt.z > 0) & (alone.z > 0), (jolt.z + np.minimum(alone.z, jolt.z)) / math.sqrt(2), 0)
        z *= ((of.jolt > signals.scale) & ~signals.is_switch) * self._weights

        def explain(at: int) -> Problem:
            column, curves = int(z[at].argmax()), signals.episode(at)
            step = max(0, int(abs(curves.difference(curves.changes, 2)[:, column]).argmax()) - 1)
            text = (
                f"{signals.name(column)} jerks {about(math.exp(jolt.excess[at, column]))} times as hard "
                "as it does at most in a usual episode."
            )
            return Problem(sentence(text), "spike", field=signals.keys[column], step=step, stop=step + 2)

        return Evidence(self._scores(z), explain)

    def _saturated(self) -> Evidence:
        of, signals = self._textures, self._signals
        # Every curve has one lowest and one highest step.
        shares = np.where(signals.is_smooth & signals.is_action, of.pinned - 2 / signals.lengths[:, None], np.nan)
        found = self._peers.deviation(self._with_fields(shares.clip(0)), _LEAST_SHARE)
        usual = self._peers.usual(of.pinned)

        def explain(at: int) -> Problem:
            column = int(np.nan_to_num(found.excess[at, : signals.width]).argmax())
            is_pinned = pinned_steps(signals, signals.episode(at), self._of.low[[at]], self._of.high[[at]])[:, column]
            start, stop = longest_run(is_pinned)
            text = (
                f"{signals.name(column)} sits at an end of its range in {is_pinned.mean():.0%} of the steps, "
                f"where {usual[at, column]:.0%} is usual."
            )
            return Problem(sentence(text), "saturated", field=signals.keys[column], step=start, stop=stop)

        return Evidence(self._scores(found.z), explain)

    def _frozen(self) -> Evidence:
        signals = self._signals
        keys = [key for key, place in signals.places.items() if signals.is_smooth[place].any()]
        steps = self._textures.frozen[:, [signals.places[key].start for key in keys]]
        found = self._peers.deviation(steps / signals.lengths[:, None], _LEAST_SHARE)

        def explain(at: int) -> Problem:
            key = keys[found.z[at].argmax()]
            start, stop = longest_run(repeats(signals.episode(at), signals.places[key]) > 0)
            text = (
                f"{key!r} keeps the very same values for {counted(stop - start + 1, 'step')}, unlike in other episodes."
            )
            return Problem(text, "frozen-values", field=key, step=max(0, start - 1), stop=stop)

        return Evidence(scores_of(found.z * (steps > 1)), explain)
