"""Decide whether 0, 1, 2 at the top of a table is a row, or the names that pandas gives columns."""

from collections import Counter

from demoreel.dataset.guesses import is_named_action
from demoreel.errors import DamageError, Problem
from demoreel.formats.folders.files import suffix_of
from demoreel.formats.folders.gathering import Gatherer
from demoreel.formats.folders.tables import is_bookkeeping

_WIDEST_BY_CHANCE = 2  # a first row of 0, or of 0 and 1, is common in counters and flags


def settled_headers(gatherer: Gatherer) -> dict[int, bool]:
    """Return the `numbered_header` of each stream that must be read again. One that stays in doubt is left out."""
    settled = {}
    for number, stream in enumerate(gatherer.layout.stream):
        tops = gatherer.tops.get(stream.files, {})
        counts = Counter(top.kind for top in tops.values())
        if stream.numbered_header is not None or not (counts["doubtful"] or counts["numbers"]):
            continue
        width = max(top.width for top in tops.values())
        if width > _WIDEST_BY_CHANCE and counts["doubtful"] + counts["numbers"] > max(1, counts["none"]):
            is_header: bool | None = True
        elif counts["none"]:  # the same recorder began another table with a row
            is_header = bool(counts["numbers"]) and width > _WIDEST_BY_CHANCE
        else:
            is_header = bool(counts["numbers"] or counts["names"]) or _by_other_streams(gatherer, number)
        if is_header is None:
            _leave_out(gatherer, number, gatherer.listing[min(tops)].path, width)
        elif counts["doubtful" if is_header else "numbers"]:
            settled[number] = is_header
    return settled


def _by_other_streams(gatherer: Gatherer, number: int) -> bool | None:
    """Go by the recorder's other tables, or by the actions. Frames tell nothing, as there is often one more."""
    pattern = gatherer.layout.stream[number].files
    others = {top.kind for own, tops in gatherer.tops.items() if own != pattern for top in tops.values()}
    if suffix_of(pattern) == ".txt":  # which is NumPy's habit
        return False
    if others in ({"numbers"}, {"none"}):
        return others == {"numbers"}
    more = {
        len(own) - len(actions)
        for recording in gatherer.recordings.values()
        for own in recording.series.values()
        for key, actions in recording.series.items()
        if own.stream == number != actions.stream and is_named_action(key)
    }
    return False if more == {0} else None


def _leave_out(gatherer: Gatherer, number: int, path: str, width: int) -> None:
    keys = {key for one in gatherer.recordings.values() for key, own in one.series.items() if own.stream == number}
    others = {key for one in gatherer.recordings.values() for key, own in one.series.items() if own.is_small} - keys
    text = (
        f"{path} starts with {','.join(map(str, range(width)))}, which may be a header or a row. Save it with names "
        "for its columns, or give its stream numbered_header = true or false in a layout file."
    )
    if any(map(is_named_action, keys)) or all(map(is_bookkeeping, others)):
        raise DamageError(text, "bad-metadata", file=path)
    for key in sorted(keys):
        gatherer.unread[key] = "its first row may be a header"
        gatherer.problems.append(Problem(f"{key!r} is left out. {text}", "unread-field", file=path, field=key))
        for recording in gatherer.recordings.values():
            recording.series.pop(key, None)
