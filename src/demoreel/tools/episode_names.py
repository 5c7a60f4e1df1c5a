"""Find an episode or a step from what someone typed."""

import re
from collections.abc import Sequence

_LAST_NUMBER = re.compile(r"([0-9]{1,18})(\.[A-Za-z][A-Za-z0-9]*)?$")


def named(wanted: str | int, names: Sequence[str]) -> list[int]:
    """The positions of the name itself, or else of the names that end in that number: "3" finds `episode_3`."""
    wanted = str(wanted)
    if exact := [position for position, name in enumerate(names) if wanted in (name, name.rpartition("/")[2])]:
        return exact
    if not (wanted.isascii() and wanted.isdecimal()):
        return []
    matches = enumerate(map(_LAST_NUMBER.search, names))
    return [position for position, match in matches if match and int(match[1]) == int(wanted)]
