"""Give each episode its own entries of a file that lists all episodes, such as annotations.json."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from demoreel.formats.folders.layout import EPISODE_WORD
from demoreel.formats.folders.looks import EPISODE_COLUMN

_EPISODE_NAME = re.compile(rf"(?:{EPISODE_WORD}[_\- ]?)?[0-9]+", re.IGNORECASE)  # perhaps of one that was deleted
_ID_NAMES = ("id", "name", "file", "folder", "path")


def split_catalogue(
    shared: dict[str, Any], episode_of: Callable[[str], str | None], count: int
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return the entries that hold for all of `count` episodes, and those of each by its id.

    An episode's entries lie under its name, or in its row of lists beside a list of names. `episode_of` gives the id of
    the episode that a text names. Other texts, one for each episode, are nobody's task.
    """
    common, own = dict[str, Any](), defaultdict[str, dict[str, Any]](dict)
    rows: dict[str, list[str | None]] = {}
    for key, value in shared.items():
        group, _, name = key.rpartition("/")
        is_named = isinstance(value, list) and (EPISODE_COLUMN.fullmatch(name) or name in _ID_NAMES)
        if is_named and any(episodes := [episode_of(str(label)) for label in value]):
            rows.setdefault(group, episodes)
    # Bare numbers name episodes only if they name them all, as cameras have numbers too.
    named = defaultdict(set)
    for parts in (key.split("/") for key in shared):
        for place, part in enumerate(parts):
            if episode := episode_of(part):
                named[tuple(parts[:place])].add(episode)
    for key, value in shared.items():
        parts, episodes = key.split("/"), rows.get(key.rpartition("/")[0], [])
        places = [
            place
            for place, part in enumerate(parts)
            if len(named[tuple(parts[:place])]) >= (count if part.isdecimal() else 1)
            and (episode_of(part) or _EPISODE_NAME.fullmatch(part))
        ]
        if places:
            own[episode_of(parts[places[0]]) or ""]["/".join(parts[places[0] + 1 :]) or "text"] = value
        elif isinstance(value, list) and episodes and len(value) == len(episodes):
            for episode, cell in zip(episodes, value, strict=True):
                own[episode or ""][parts[-1]] = cell
        else:
            is_one_each = isinstance(value, list) and len(value) == count and len(set(map(str, value))) > 1
            common[f"{key} (a list)" if is_one_each and isinstance(value[0], str) else key] = value
    return common, own
