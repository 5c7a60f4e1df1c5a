"""Tell the user how the streams were lined up, and which files are not read."""

from collections import Counter, defaultdict

import numpy as np

from demoreel.errors import Problem, counted, listing
from demoreel.formats.alignment import PRESENT
from demoreel.formats.conventions import numbering_notes
from demoreel.formats.folders import files
from demoreel.formats.folders.files import suffix_of
from demoreel.formats.folders.findings import Findings
from demoreel.formats.folders.layout import compiled, filled
from demoreel.formats.folders.lining_up import counts_all_steps, skips_first_row
from demoreel.formats.folders.series import Episode, Lined
from demoreel.formats.folders.times import LOST_ROW_GAPS


def report(findings: Findings, episodes: list[Episode], clock: str, keys: list[str]) -> None:
    """Note how the streams were lined up, and name the files that are not read."""
    layout, streams = findings.layout, defaultdict(list)
    for key in keys:
        own = [lined for one in episodes if isinstance(lined := one.lined[key], Lined)]
        if own[0].by not in ("clock", "spans"):
            ways = " or ".join(sorted({lined.by for lined in own}))
            extra = any(len(lined.rows) > len(one) for one in episodes if isinstance(lined := one.lined[key], Lined))
            way = f"by {ways}" + f" ({layout.align_by})" * ("time" in ways) + ", with a row after the last step" * extra
            streams[findings.stream(own[0].series).files, way].append(key)
    gives = [f"{pattern} gives {listing(own, 8)}, {way}" for (pattern, way), own in streams.items()]
    if findings.is_inferred:
        text = f"The layout was worked out. Each row of {clock!r} is a step. {listing(gives, 12, '; ')}."
        findings.notes.append(Problem(text))
    if assumed := [key for key in keys if any(_has_assumed_last_row(findings, one, key) for one in episodes)]:
        text = (
            f"There is one more row in {listing(assumed)} than in {clock!r}. It is taken for an observation after the "
            "last step. If the recorder lost or skipped a step before that, the later ones are each beside the wrong "
            "row. A column 'step' would show that."
        )
        findings.notes.append(Problem(text))
    if early := [key for key in keys if any(_has_row_before_start(one, key) for one in episodes)]:
        text = (
            f"The first row of {listing(early)} is left out, as its number is below that of the first step. If the "
            "first action was taken on that row, number the steps from it."
        )
        findings.notes.append(Problem(text))
    if trimmed := sum(len(one) - (one.kept.stop - one.kept.start) for one in episodes):
        findings.notes.append(
            Problem(f"At the ends of episodes, {counted(trimmed, 'step')} that a stream lacks are left out.")
        )
    for key in keys:
        if late := sum(_late_frames(one, one.lined[key]) for one in episodes):
            text = (
                f"{key!r} lacks a frame at the time of {counted(late, 'step')}, where the nearest is taken. "
                "To have no frame there, give the layout an align_tolerance of half the time between two frames."
            )
            findings.notes.append(Problem(text, "dropped-frames", field=key))
    findings.notes += [Problem(layout.note)] if layout.note else []
    findings.notes += numbering_notes(
        findings.listing[one.clock.file].path for one in episodes if not one.clock.has_file_per_row
    )
    findings.missing += [fault for one in episodes for fault in one.recording.faults.values()]
    _name_unused_files(findings)
    if not findings.is_inferred and not layout.name and (text := findings.unmatched()):
        findings.notes.append(Problem(text.strip()))
    if findings.wants_layout and findings.is_inferred:
        findings.missing.insert(0, Problem(f"Some streams are left out.{findings.proposal()}", parts=[]))


def _has_assumed_last_row(findings: Findings, episode: Episode, key: str) -> bool:
    """Whether a row more is taken for the last, although neither a layout nor the steps say so."""
    lined = episode.lined[key]
    if findings.layout.name or isinstance(lined, Problem) or len(lined.rows) <= len(episode):
        return False
    return not findings.stream(lined.series).extra_rows and not counts_all_steps(episode)


def _has_row_before_start(episode: Episode, key: str) -> bool:
    lined = episode.lined[key]
    return isinstance(lined, Lined) and lined.by == "row" and skips_first_row(episode, lined.series, lined.rows)


def _name_unused_files(findings: Findings) -> None:
    ignored = [compiled(filled(one, {"episode": findings.layout.episode})).fullmatch for one in findings.layout.ignore]
    kinds = defaultdict(list)
    for number, name in enumerate(findings.listing.names[: findings.listing.listed]):
        if (
            number not in findings.gatherer.used
            and name not in files.LAYOUT_NAMES
            and not any(one(name) for one in ignored)
        ):
            kinds[suffix_of(name), files.NUMBER.sub("0", name.rpartition("/")[2])].append(name)
    by_suffix = Counter(suffix for suffix, _ in kinds)
    merged: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (suffix, kind), names in kinds.items():
        merged[suffix, kind if by_suffix[suffix] <= 8 else ""] += names
    for (suffix, _), names in merged.items():
        label = findings.listing.without_lead(names[0]) + (
            f" and {len(names) - 1:,} more like it" if len(names) > 1 else ""
        )
        if suffix in files.OTHER_VIDEOS:
            why = "no such kind of video is read. Convert it with `ffmpeg -i IN OUT.mp4`"
        elif findings.is_inferred and suffix in files.DOCUMENTS:  # of which no other is left out
            why = "it is taken for a copy or a version of another file of its episode. Remove one, or write a layout"
        else:
            why = "it is in no stream of the layout" if suffix in files.READABLE else "no such kind of file is read"
        findings.unread[label] = why
        if suffix in (*files.OTHER_VIDEOS, *files.VIDEOS) or (
            (len(names) > len(findings.gatherer.recordings) or suffix in files.DOCUMENTS) and findings.is_inferred
        ):
            path = str(findings.listing.folder / names[0])
            findings.missing.append(Problem(f"{label} is not read, because {why}.", "unread-field", file=path))


def _late_frames(episode: Episode, lined: Lined | Problem) -> int:
    """Count the steps that take a neighbour of the frame which a camera dropped."""
    if isinstance(lined, Problem) or lined.by != "time" or not lined.series.field.is_picture:
        return 0
    times, steps = lined.series.times, episode.times
    if times is None or steps is None or len(times) < 2:
        return 0
    is_late = np.abs(times[lined.rows] - steps) > LOST_ROW_GAPS / 2 * np.median(np.diff(times))
    return int((is_late & (lined.status == PRESENT))[episode.kept].sum())
