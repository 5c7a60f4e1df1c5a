"""Nothing lists the recordings in a folder, so a gap in their numbers is the only trace that a lost one leaves."""

import re
from collections import defaultdict
from collections.abc import Iterable

from demoreel.errors import Problem, listing

_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,9})([^0-9/]*(?:\.[a-zA-Z]\w*)*)")


def numbering_notes(paths: Iterable[str]) -> list[str]:
    """Only notes, as people delete bad recordings. Numbers that are mostly gaps are times or ids, and say nothing."""
    series: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_LAST_NUMBER.fullmatch, paths)):
        series[match[1], match[3]][int(match[2])] = match[2]
    notes: list[str] = []
    for (start, end), found in series.items():
        first, last = min(found), max(found)
        if len(found) < last - first + 1 <= 2 * len(found):
            absent = [f"{start}{n:0{len(found[first])}}{end}" for n in range(first, last) if n not in found]
            text = f"The files' numbers skip {listing(absent, 3)}, which is taken to be on purpose."
            notes.append(Problem(text, file=absent[0]))
    return notes
