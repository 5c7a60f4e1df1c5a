"""The scores and reasons that `rank` returns. docs/ranking.md lists the codes too."""

from dataclasses import dataclass

from demoreel.dataset.view import View

SUSPECT = 1.0  # every kind of reason is scaled so that this is where it becomes worth a look


@dataclass(frozen=True)
class Reason:
    """One thing that makes an episode suspect.

    Attributes:
        code: The kind of reason, under a name that stays the same in every release.
        text: What is odd, in a sentence whose wording may change.
        score: How odd it is, from 1 upwards.
        field: The key of the field concerned, or None.
        step: The first step concerned, or None if it is the episode as a whole.
        stop: The step after the last one concerned, or None.

    Examples:
        >>> reason = dr.rank("broken.hdf5").episodes[0].reasons[0]
        >>> reason.code, reason.field, reason.step
        ('non-finite-action', 'action', 5)
    """

    code: str
    text: str
    score: float
    field: str | None = None
    step: int | None = None
    stop: int | None = None


@dataclass(frozen=True)
class RankedEpisode:
    """An episode's place in a ranking.

    Attributes:
        id: The episode's id.
        score: How suspect it is. From 1 upwards it is a suspect, and has reasons.
        reasons: Each `Reason`, the strongest first.

    Examples:
        >>> worst = dr.rank("broken.hdf5").episodes[0]
        >>> worst.id, worst.score > 1
        ('demo_1', True)
    """

    id: str
    score: float
    reasons: tuple[Reason, ...]


@dataclass(frozen=True)
class RankResult:
    """A dataset and its episodes, the worst first. Those that are too damaged to be in the dataset are there too."""

    data: View
    episodes: list[RankedEpisode]

    def suspects(self, score: float = SUSPECT) -> list[RankedEpisode]:
        return [episode for episode in self.episodes if episode.score >= score]

    def without_suspects(self, score: float = SUSPECT) -> View:
        suspects = {episode.id for episode in self.suspects(score)}
        return self.data.select(lambda episode: episode.id not in suspects)
