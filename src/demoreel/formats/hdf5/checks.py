"""Compare the counts that robomimic's layout declares, and that its loader trusts, with the arrays."""

from collections.abc import Iterator
from contextlib import suppress
from numbers import Real
from typing import Any

from demoreel.dataset.source import Source
from demoreel.errors import UNREADABLE, Problem, counted
from demoreel.formats.hdf5.files import episode_ids, files_at, open_file


def declared_counts(source: Source) -> Iterator[Problem]:
    if source.variant != "a group per episode":
        return
    files = files_at(source.path)
    id_of, lengths = episode_ids(source.path, files), dict(zip(source.ids, source.lengths.tolist(), strict=True))
    for file in files:
        with suppress(*UNREADABLE), open_file(file) as handle:  # the reader has reported a file that does not open
            if (data := handle.get("data")) is None or not hasattr(data, "keys"):
                continue
            demos = {name: episode for name in data if (episode := id_of(file, name)) in lengths}
            for name, episode in demos.items():
                declared, found = _count(data[name], "num_samples"), lengths[episode]
                if declared is not None and declared != found:
                    text = f"{file.path}: data/{name} has num_samples = {declared:,}, and {counted(found, 'step')}."
                    code = "missing-rows" if declared > found else "stale-total"
                    yield Problem(text, code, file=file.path, episode=episode, expected=declared, found=found)
            declared, found = _count(data, "total"), sum(lengths[episode] for episode in demos.values())
            if demos and declared is not None and declared != found:
                text = f"{file.path}: data has total = {declared:,}, and its episodes have {counted(found, 'step')}."
                yield Problem(text, "stale-total", file=file.path, expected=declared, found=found)


def _count(group: Any, name: str) -> int | None:
    value = group.attrs.get(name)
    return int(float(value)) if isinstance(value, Real) and float(value).is_integer() else None
