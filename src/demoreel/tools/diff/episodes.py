"""Which episode of one dataset is which of another."""

from collections import Counter

from demoreel.dataset.view import View
from demoreel.errors import DataError

SOURCE_ID = "source_episode"  # in an episode's metadata: its id before the first conversion


def paired_by_source(a: View, b: View) -> tuple[View, View] | None:
    """Both, with the episodes that a conversion made of each other at the same positions, and the rest last.

    None if they are in that order already, or if neither's episodes are all known to be in the other.
    """
    try:
        if not (len(a) and len(b) and any(SOURCE_ID in data[0].meta for data in (a, b))):
            return None
        ours, theirs = _origins(a), _origins(b)
    except DataError:  # the comparison tells of damage
        return None
    shared = sorted(ours.keys() & theirs.keys(), key=ours.__getitem__)
    orders = [[positions[origin] for origin in shared] for positions in (ours, theirs)]
    if len(shared) < min(len(a), len(b)) or orders[0] == orders[1] == list(range(len(shared))):
        return None
    return _led_by(a, orders[0]), _led_by(b, orders[1])


def _origins(data: View) -> dict[tuple[str, int], int]:
    """The position of each episode, by its first id. A merge of conversions repeats ids, so those are numbered."""
    seen: Counter[str] = Counter()
    positions = {}
    for position in data.lengths.argsort(kind="stable").tolist():
        episode = data[position]
        origin = str(episode.meta.get(SOURCE_ID, episode.id))
        seen[origin] += 1
        positions[origin, seen[origin]] = position
    return positions


def _led_by(data: View, first: list[int]) -> View:
    return data.select([*first, *sorted(set(range(len(data))).difference(first))])
