"""`rank` and its `Ranking`."""

import os
from typing import Any

from demoreel.api.dataset import Dataset
from demoreel.errors import counted
from demoreel.tools.rank import ranking
from demoreel.tools.rank.results import SUSPECT, RankResult


class Ranking:
    """A dataset's episodes from the most suspect to the least, as `rank` gives them.

    Attributes:
        episodes: Each `RankedEpisode`, the worst first. Those too damaged to be in the dataset are among them.

    Examples:
        >>> ranking = dr.rank("broken.hdf5")
        >>> [episode.id for episode in ranking.episodes if episode.score >= 100]
        ['demo_1']
    """

    def __init__(self, result: RankResult) -> None:
        self._result = result
        self.episodes = result.episodes

    def without_suspects(self, min_score: float = SUSPECT) -> Dataset:
        """Leave out the suspects.

        Args:
            min_score: The score from which on an episode is left out. At 1, that is every episode with a reason.

        Returns:
            A view of the other episodes, in the dataset's order.

        Examples:
            >>> "demo_1" in [episode.id for episode in dr.rank("broken.hdf5").without_suspects()]
            False
        """
        return Dataset(self._result.without_suspects(min_score))

    def __repr__(self) -> str:
        found = f"{counted(len(self._result.suspects()), 'suspect')} in {counted(len(self.episodes), 'episode')}"
        return f"<Ranking {str(self._result.data.path)!r}: {found}>"


def rank(data: Dataset | str | os.PathLike[str], **options: Any) -> Ranking:
    """Score each episode against the others of its task, to find bad demonstrations.

    It reads what `check` reads, and five frames of each camera in each episode.

    Args:
        data: A dataset (a split or selection too) or its path.
        **options: With a path, the keywords of `open`.

    Returns:
        The episodes with their scores and reasons, and a way to keep all but the suspects.

    Raises:
        DataError: If the dataset does not open, or a remote service fails.

    Examples:
        >>> worst = dr.rank("broken.hdf5").episodes[0]
        >>> worst.id, worst.reasons[0].code
        ('demo_1', 'non-finite-action')
    """
    return Ranking(ranking.rank(data, None, **options))
