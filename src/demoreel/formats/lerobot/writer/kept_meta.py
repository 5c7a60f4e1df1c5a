"""Which of the episodes' metadata a conversion to LeRobot keeps. Such an output is often published."""

from collections.abc import Iterator
from typing import Any

from demoreel.dataset.editing import without_statistics
from demoreel.dataset.outcomes import with_success_entry
from demoreel.dataset.view import EpisodeView, View
from demoreel.errors import listing
from demoreel.formats.lerobot.episode_meta import RESERVED, column_types, to_columns
from demoreel.formats.writing.base import LeftOut
from demoreel.formats.writing.metadata import SOURCE_ID, with_source_id
from demoreel.formats.writing.privacy import is_private


class KeptMeta:
    """The metadata of each episode of an output, in `metas`."""

    def __init__(self, data: View) -> None:
        is_renumbered = data.ids != [str(number) for number in range(len(data))]
        metas = [_own_entries(episode, is_renumbered) for episode in data]
        self._private = dict.fromkeys(
            key for meta in metas for key, value in meta.items() if is_private(key) or is_private(value, key)
        )
        self.metas = [{key: value for key, value in meta.items() if key not in self._private} for meta in metas]
        self._types, self._is_empty = column_types(self.metas), not any(self.metas)

    def columns(self, episode: int) -> dict[str, Any]:
        return {} if self._is_empty else to_columns(self.metas[episode], self._types)

    def left_out(self) -> Iterator[LeftOut]:
        if self._private:
            why = (
                "it holds a local path, a user's account or a credential. Replace it with edit(set_meta=...) to keep it"
            )
            yield LeftOut(f"episode metadata ({listing(list(self._private), 20)})", why)


def _own_entries(episode: EpisodeView, is_renumbered: bool) -> dict[str, Any]:
    """Leave out what the list of episodes works out anew. Another recorder's entry of such a name steps aside."""
    meta = with_success_entry(episode, with_source_id(episode))
    if not is_renumbered and SOURCE_ID not in episode.meta:
        del meta[SOURCE_ID]
    if {"episode_index", "length"} <= meta.keys():
        return {key: value for key, value in without_statistics(meta).items() if key not in RESERVED}
    return {f"source_{key}" if key in RESERVED else key: value for key, value in meta.items()}
