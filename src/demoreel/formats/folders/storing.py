"""Put a field that is lined up into the arrays of the index, with the cause of each step that it lacks."""

from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.description import Description
from demoreel.dataset.field import Field, order_by_name
from demoreel.dataset.guesses import may_be_action
from demoreel.errors import Problem, counted
from demoreel.formats.alignment import DAMAGED, EMPTY, PRESENT, STALE
from demoreel.formats.folders.findings import Findings
from demoreel.formats.folders.layout import compiled, filled
from demoreel.formats.folders.series import ENCODED, Episode, Lined, Series, holding
from demoreel.storage.cache import digest


def store_field(findings: Findings, key: str, episodes: list[Episode], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Put one field's arrays in the index, and return what describes it."""
    own = _usual_field(findings, key, episodes)
    usual = next(lined.series for one in episodes if isinstance(lined := one.lined[key], Lined))
    blocks, statuses, gaps, faults, sources, total, inner_rows = [], [], [], [], dict[int, int](), 0, 0
    blank = np.zeros((1, *own.shape), own.dtype) if usual.holder == "values" else usual.data[:1]
    for number, episode in enumerate(episodes):
        kept, lined = episode.kept, episode.lined[key]
        if isinstance(lined, Problem):
            if lined.code != "missing-field" or not findings.stream(usual).optional:
                findings.missing.append(lined)
            elif not _is_action_or_state(findings, key):
                lined = lined.replace(code="absent-field")
            gaps.append((number, 0, lined))
            data = np.repeat(np.full_like(blank, "") if own.kind == "text" else blank, kept.stop - kept.start, 0)
            status = np.full(len(data), DAMAGED)
        else:
            series, chosen = lined.series, slice(kept.start, None) if kept.stop == len(episode) else kept
            rows, status = lined.rows[chosen], lined.status[chosen].copy()
            status[np.isin(rows, list(series.faults))] = DAMAGED
            data = series.data[
                np.where(status == PRESENT, rows, rows.max().clip(0)) if series.holder != "values" else rows.clip(0)
            ]
            if series.holder in ("video", "hdf5"):
                for source, count in series.sources.items():
                    if source not in sources:
                        sources[source], inner_rows = inner_rows, inner_rows + count
                data = data + sources[next(iter(series.sources))]  # a series' pieces follow each other
            elif series.holder == "values":
                order = order_by_name(series.field.names, own.names)
                data = (data if order is None else data[:, order]).astype(own.dtype)
                data[(status == STALE) | (status == EMPTY) & (lined.by != "row")] = {"f": np.nan, "O": ""}.get(
                    own.dtype.kind, 0
                )
                status[(status == STALE) & (own.kind == "text")] = PRESENT
            lost = _lost_rows(findings, episode, series, rows, status, kept.start)
            faults += [(total + step, fault) for step, fault in lost.items()]
            findings.missing += _summary(episode, key, lost)
            if len(rows) - 1 in lost:
                first = max(np.flatnonzero(status != DAMAGED).tolist(), default=-1) + 1
                gaps.append((number, first, lost[first]))
        blocks.append(data)
        statuses.append(status)
        total += len(data)
    data, words = np.concatenate(blocks), None
    if usual.holder == "values" and own.kind == "text":
        codes: dict[str, int] = {}
        data = np.array([codes.setdefault(text, len(codes)) for text in data.flat], np.int32).reshape(data.shape)
        words = list(codes)
    is_plain = bool(sources) and total == inner_rows and np.array_equal(data, np.arange(total))
    status, stream = np.concatenate(statuses).astype(np.uint8), findings.stream(usual)
    return {
        "holder": usual.holder,
        "field": [own.shape, own.dtype.str, own.kind, own.names or None],
        "is_encoded": usual.holder == "places" and usual.field.names == ENCODED,
        "starts": _keep(arrays, starts_of(list(map(len, blocks)))),
        "data": None if is_plain else _keep(arrays, data, key if usual.holder in ("values", "places") else None),
        "status": _keep(arrays, status) if status.any() else None,
        "sources": list(sources),
        "source_starts": [*sources.values(), inner_rows],
        "words": words,
        "gaps": gaps,
        "faults": faults,
        "decode": stream.decode if usual.field.is_picture else "",
        "using": [filled(pattern, usual.values) for pattern in stream.using],
    }


def _is_action_or_state(findings: Findings, key: str) -> bool:
    roles = Description.parse(findings.layout.facts)
    patterns = [*(roles.action or ()), *(roles.state or ())]
    return any(fnmatchcase(key, pattern) for pattern in patterns) or (roles.action is None and may_be_action(key))


def _keep(arrays: dict[str, np.ndarray], array: np.ndarray, key: str | None = None) -> str:
    """Add an array to the index. Those without a key are shared by all fields that have the same."""
    name = digest(array.tobytes()) + array.dtype.str if key is None else f"of {key}"
    arrays[name] = array
    return name


def _usual_field(findings: Findings, key: str, episodes: list[Episode]) -> Field:
    """Return the field that most episodes have, and turn the others' series into problems."""
    lined = [(one, own) for one in episodes if isinstance(own := one.lined[key], Lined)]
    if len({own.series.holder for _, own in lined}) > 1 and all(own.series.is_small for _, own in lined):
        lined = [(one, own._replace(series=holding(own.series, own.series.read()))) for one, own in lined]

    def form(series: Series) -> object:
        own = series.field
        is_free = own.is_picture and (series.holder in ("hdf5", "video") or own.names == ENCODED)
        dtype = own.kind == "text" if series.is_small else own.dtype
        return series.holder, own.shape[2 * is_free :], dtype, frozenset(own.names or ())

    usual = Counter(form(own.series) for _, own in lined).most_common(1)[0][0]
    fields = [own.series.field for _, own in lined if form(own.series) == usual]
    for episode, own in lined:
        episode.lined[key] = own
        if form(own.series) != usual:
            path, other = findings.path(own.series), own.series.field
            shown = [f"{one.dtype} {one.names or one.shape}" for one in (other, fields[0])]
            text = f"{path} has {key!r} as {shown[0]}, and other episodes as {shown[1]}."
            episode.lined[key] = Problem(text, "changing-field", file=path, episode=episode.recording.id)
    return replace(fields[0], dtype=np.result_type(*{one.dtype for one in fields}))


def _lost_rows(
    findings: Findings, episode: Episode, series: Series, rows: np.ndarray, status: np.ndarray, first: int
) -> dict[int, Problem]:
    """Say for each damaged step which file is at fault."""
    lost = {}
    for step in np.flatnonzero(status == DAMAGED).tolist():
        if (row := rows.item(step)) in series.faults:
            lost[step] = series.faults[row]
        elif series.has_file_per_row and series.numbers is not None and (rows >= 0).any():
            near = int(np.abs(np.where(rows >= 0, np.arange(len(rows)) - step, len(rows))).argmin())
            stride = int(np.gcd.reduce(np.diff(series.numbers))) if len(series) > 2 else 1
            path = _file_of_step(findings, series, series.numbers.item(rows[near]) + (step - near) * stride)
            lost[step] = Problem(f"{path} is missing. Finish the download or copy.", "missing-file", file=path)
        else:
            text = f"{findings.path(series)} has no row for step {first + step:,}."
            lost[step] = Problem(text, "missing-rows", file=findings.path(series))
    return lost


def _file_of_step(findings: Findings, series: Series, number: int) -> str:
    """Name the file that a step would have, with its number padded like the others."""
    pattern = findings.stream(series).files
    example = compiled(pattern).fullmatch(findings.listing.names[series.file])
    digits = example.groupdict().get("step", "") if example else ""
    step = str(number).zfill(len(digits) if digits.startswith("0") else 0)
    return str(findings.listing.folder / filled(pattern, series.values | {"step": step}))


def _summary(episode: Episode, key: str, lost: dict[int, Problem]) -> list[Problem]:
    if not lost:
        return []
    name = episode.recording.id
    parts = [fault.replace(episode=name, step=step) for step, fault in lost.items()]
    return [Problem(f"{name} lacks {counted(len(lost), 'step')} of {len(episode):,}: {parts[0]}", parts=parts)]
