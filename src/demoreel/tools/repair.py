"""Save everything that can be proved of a damaged dataset into a new one, and list what is lost.

The format reads what it can, every value of that is read once to find where each episode stops being sound, and the
rest is an ordinary conversion or pack, which keeps every pixel.
"""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from demoreel.dataset.editing import DropFields, TrimEach, apply_edit, describe
from demoreel.dataset.field import TASK
from demoreel.dataset.mapped_columns import KeptSteps, concatenate, keep_first_rows, keep_steps
from demoreel.dataset.small_columns import episode_text
from demoreel.dataset.source import Source
from demoreel.dataset.view import EpisodeView, View, locations_of
from demoreel.errors import DamageError, OutputExistsError, Problem, counted, listing
from demoreel.formats import opening
from demoreel.formats.registry import member_of
from demoreel.formats.writing.base import Writer
from demoreel.formats.writing.metadata import Extras
from demoreel.formats.writing.writers import writer_named
from demoreel.output.parts import staging_folder
from demoreel.output.progress import Report
from demoreel.storage.files import natural_key
from demoreel.storage.locations import Location, forget_listings, real_path
from demoreel.storage.outputs import output_path, require_apart
from demoreel.tools.check import damage, values
from demoreel.tools.check.report import is_error
from demoreel.tools.convert import ConvertJob
from demoreel.tools.origin import Origin
from demoreel.tools.pack import PackJob, pack
from demoreel.tools.survey.surveying import Survey

PACK = "pack"
# With one of these and no step, no value of an episode is proved. After any other error, what still reads is true.
_SPOILING = ("bad-checksum", "wrong-rows", "changing-field")
_OPTIONAL = ("rare-field", "absent-field")
_LAST_STEP = "is_last"  # by which RLDS tells where the stored steps end
_LOSSES_SHOWN = 8


@dataclass(frozen=True)
class Loss:
    """Something that `repair` could not save.

    Attributes:
        episode: Its id in the source, or None if it is not one episode's.
        field: The key of the field at fault, or None.
        step: The step from which the episode is lost: 0 for all of it, and None if all its stored steps are kept.
        why: The cause, in a sentence.

    Examples:
        >>> (loss,) = dr.repair("broken.hdf5", "saved.hdf5", progress=False).lost
        >>> loss.episode, loss.field, loss.step
        ('demo_1', 'action', 5)
    """

    episode: str | None
    field: str | None
    step: int | None
    why: str

    def __str__(self) -> str:
        if self.episode is None:
            return self.why if self.field is None else f"The field {self.field!r}: {self.why}"
        part = f" from step {self.step}" if self.step else "" if self.step == 0 else ", in part"
        return f"Episode {self.episode}{part}: {f'{self.field!r}: ' if self.field else ''}{self.why}"


@dataclass(frozen=True)
class Repair:
    """What `repair` saved, and what is lost. It prints as a summary, and stands for its path in `open`.

    Attributes:
        source: The damaged dataset's folder or file.
        path: That of the new dataset.
        to: Its format.
        recovered: The number of steps saved of each episode, by its id in the source, in the source's order.
        lost: What could not be saved, and why.
        notes: How the damage was mended, how frames are stored, and what the format has no place for.

    Examples:
        >>> result = dr.repair("broken.hdf5", "repaired.hdf5", progress=False)
        >>> result.recovered["demo_1"], len(dr.open(result))
        (5, 4)
    """

    source: Location
    path: Location
    to: str
    recovered: Mapping[str, int]
    lost: tuple[Loss, ...]
    notes: tuple[str, ...]

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return "\n".join(summary_lines(self))


def summary_lines(result: Repair) -> list[str]:
    size = f"{counted(len(result.recovered), 'episode')}, {counted(sum(result.recovered.values()), 'step')}"
    lines = [*(f"  {note}" for note in result.notes), "Lost:" if result.lost else "Nothing is lost."]
    lines += [f"  {loss}" for loss in result.lost]
    inside = f"{result.source}{os.sep}"
    return [f"Recovered {size}, into {result.path} ({result.to}).", *(line.replace(inside, "") for line in lines)]


def repair(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    to: str | None,
    drop_fields: Iterable[str],
    options: Mapping[str, Any],
    report: Report,
    as_dataset: Any,
    description: str | None = None,
) -> Repair:
    """`demoreel.repair` describes the arguments. `as_dataset` is that of `writer_named`."""
    forget_listings(path)
    root, resolved = opening.resolve(path, options)
    format, out = str(resolved.format), output_path(out)
    require_apart([root], out)
    _require_absent(out, _writer(to or _own_target(format, ""), as_dataset))

    data = describe(opening.salvage(root, resolved), description)
    require_apart(locations_of(data), out)
    notes = [note.text for note in data.source.notes if note.code is None]  # the others are faults, and are mended
    if dropped := tuple(sorted(set(drop_fields))):
        data = apply_edit(data, DropFields(dropped))
    report.say("Reading everything, to find what is sound.")
    writer = _writer(to or _own_target(format, data.source.variant), as_dataset)
    problems = [one for one in _problems(data) if one.field not in dropped]
    sound, lost = _sound_part(data, problems, keeps_gaps=writer is None)
    if writer is None:
        written, name = pack(apply_edit(sound, _Reported()), out, progress=not report.quiet), PACK
    else:
        job = _exact_job(sound, out, writer)
        written, name = job.run(report, overwrite=False, compare_all=False).path, writer.name
        notes += _about_output(job, member_of(format, "BOOKKEEPING", ()))
    return Repair(root, written, name, dict(zip(sound.ids, sound.lengths.tolist(), strict=True)), lost, tuple(notes))


@dataclass(frozen=True)
class _Reported:
    """An edit that forgets what the source lacks, which a pack would otherwise go on warning of."""

    def apply(self, data: View) -> Source:
        return replace(data.source, missing=[])


@dataclass(frozen=True)
class _Cut(TrimEach):
    """A trim that changes no value. The end that is lost does not make the new last step `done`."""

    def apply(self, data: View) -> Source:
        trimmed, before = super().apply(data), data.source
        kept = KeptSteps(before.lengths, np.zeros_like(before.lengths), trimmed.lengths, trimmed.lengths)
        columns = {key: keep_steps(column, kept) for key, column in before.columns.items() if key != _LAST_STEP}
        return replace(trimmed, columns={**trimmed.columns, **columns})


@dataclass(frozen=True)
class _WithoutLabels:
    """An edit that leaves empty the task of these episodes, and any metadata that cannot be read."""

    taskless: tuple[int, ...]

    def apply(self, data: View) -> Source:
        source, task, count = data.source, data.source.columns[TASK], len(data.source.ids)
        both = concatenate(task.field, [task, episode_text([""] * count, task.starts)])
        owners = np.arange(count) + count * np.isin(np.arange(count), self.taskless)
        columns = {**source.columns, TASK: keep_first_rows(both, owners, np.diff(task.starts))}
        return replace(source, columns=columns, meta=partial(_readable_meta, source))


def _readable_meta(source: Source, episode: int) -> dict[str, Any]:
    with suppress(DamageError):
        return source.meta(episode)
    return {}


def _own_target(format: str, variant: str) -> str:
    """Return the format's writer of the same major version, or a pack, which holds anything under its own keys."""
    if variant in member_of(format, "UNWRITTEN_VARIANTS", ()):
        return PACK
    names = list(member_of(format, "WRITERS", ())) or [format if member_of(format, "can_write", False) else PACK]
    major = f"{format}-{variant.partition('.')[0]}"
    return next((name for name in names if name.startswith(major)), names[0])


def _writer(to: str, as_dataset: Any) -> Writer | None:
    return None if to == PACK else writer_named(to, as_dataset).exact()


def _require_absent(out: Location, writer: Writer | None) -> None:
    """What a stopped call has left is for the writer to judge, which can tell its own files from others."""
    out = writer.path_at(real_path(out)) if writer else out
    forget_listings(out)
    state, last = (
        (staging_folder(out), writer.opened_by) if writer else (out / PackJob.unfinished_name, PackJob.index_name)
    )
    is_stopped = out.is_dir() and state.is_dir() and not (out / last).exists()
    if out.exists() and not is_stopped and (not out.is_dir() or any(out.iterdir())):
        raise OutputExistsError(f"{out} exists, and a repair replaces nothing. Choose a new path.")


def _problems(data: View) -> Iterator[Problem]:
    """Run those parts of a deep `check` that can find an error. Unlike its findings, each field keeps its own step."""
    subject = (survey := Survey(data)).subject
    with np.errstate(all="ignore"):  # the values may be anything
        found = [*damage.found_on_opening(subject), *damage.found_on_reading(subject, deep=True)]
        found += damage.run_format_checks(subject, checksums=True)
        found += [*values.non_finite(subject), *values.absent_actions(subject), *values.clock(subject)]
        found += damage.large_fields(subject, True, survey.glances)
    others = set(data.source.ids) - set(data.ids)
    return (one for one in damage.excuse_rare_fields(subject, damage.with_codes(found)) if one.episode not in others)


def _sound_part(data: View, problems: list[Problem], keeps_gaps: bool) -> tuple[View, tuple[Loss, ...]]:
    """Leave out the fields that no episode has, then each episode's steps from its first error on.

    A field that episodes may lack without being damaged is left out too, unless the output `keeps_gaps`.
    """
    source, ids = data.source, set(data.ids)
    bookkeeping = member_of(source.format, "BOOKKEEPING", ())  # which is written anew
    errors = [one for one in filter(is_error, problems) if not (one.code == "wrong-rows" and one.field in bookkeeping)]
    gone = _fields_of_no_episode(data, errors)
    if not keeps_gaps:
        gone |= {str(one.field): one for one in problems if one.code in _OPTIONAL and one.field in source.columns}
    errors = [one for one in errors if one.field not in gone]
    firsts = _first_losses(errors, source)
    others = [Loss(None, key, None, problem.text) for key, problem in gone.items()]
    others += [Loss(None, one.field, None, one.text) for one in errors if one.episode is None]
    lost = (*(firsts[id] for id in sorted(firsts, key=natural_key)), *dict.fromkeys(others))
    stops = {id: loss.step for id, loss in firsts.items() if loss.step is not None}
    if all(stops.get(id) == 0 for id in ids) or not source.columns.keys() - {*gone, TASK, *bookkeeping}:
        raise DamageError(f"Nothing of {data.path} can be recovered.\n  " + listing(lost, _LOSSES_SHOWN, "\n  "))

    data = data.select([id for id in data.ids if stops.get(id) != 0])
    unread = {one.episode for one in errors if one.field == TASK and one.step is not None}
    taskless = tuple(episode.number for episode in data if episode.id in unread)
    if taskless or not all(map(_has_meta, data)):
        data = apply_edit(data, _WithoutLabels(taskless))
    if spans := tuple((one.number, 0, stops[one.id]) for one in data if stops.get(one.id, len(one)) < len(one)):
        data = apply_edit(data, _Cut(spans))
    return apply_edit(data, DropFields(tuple(gone))) if gone else data, lost


def _fields_of_no_episode(data: View, errors: list[Problem]) -> dict[str, Problem]:
    lacking: dict[str, dict[str | None, Problem]] = {}
    for error in errors:
        if error.field and error.field in data.fields and error.field != TASK and error.step == 0:
            lacking.setdefault(error.field, {})[error.episode] = error
    ids = set(data.ids)
    return {key: next(iter(own.values())) for key, own in lacking.items() if own.keys() >= ids}


def _first_losses(errors: list[Problem], source: Source) -> dict[str, Loss]:
    """Return for each episode the error that costs it the most steps. One without a task keeps them all."""
    losses: dict[str, list[Loss]] = {}
    opened = {id: number for number, id in enumerate(source.ids)}
    for error in errors:
        if (id := error.episode) is not None:
            is_spoilt = id not in opened or (error.step is None and error.code in _SPOILING)
            step = 0 if is_spoilt else None if error.field == TASK else error.step
            if step and error.field and (column := source.columns.get(error.field)):
                start, stop = column.starts[opened[id] : opened[id] + 2].tolist()
                step -= stop - start > source.lengths.item(opened[id])  # it needs a row after the last step
            losses.setdefault(id, []).append(Loss(id, error.field, step, error.text))
    return {id: min(own, key=lambda loss: math.inf if loss.step is None else loss.step) for id, own in losses.items()}


def _has_meta(episode: EpisodeView) -> bool:
    with suppress(DamageError):
        return episode.meta is not None
    return False


def _exact_job(data: View, out: Location, writer: Writer) -> ConvertJob:
    origin = Origin(data)
    options = {"modality": True} if "modality" in writer.options and "meta/modality.json" in Extras(data).files else {}
    job = ConvertJob(origin, out, writer, {}, None, options)
    is_lossy = any(mapped.lossy for mapped in job.planned.fields)
    return ConvertJob(origin, out, writer, {}, None, {**options, "codec": "png"}) if is_lossy else job


def _about_output(job: ConvertJob, bookkeeping: Iterable[str]) -> Iterator[str]:
    for mapped in job.planned.fields:
        if mapped.field.is_picture and mapped.stored_as:
            yield f"{mapped.source!r} is stored as {mapped.stored_as}."
    if renamed := [f"{one.source} -> {one.key}" for one in job.planned.fields if one.source != one.key]:
        yield f"Fields have the format's own names: {listing(renamed, 100)}."
    # The output gives some fields anew under the same key, and `lost` has what the source lacks.
    kept = {*bookkeeping, *opening.open(job.planned.path).fields, "what the source lacks"}
    for item in job.planned.left_out:
        if item.what not in kept and not item.why.startswith("not read, because an edit"):
            yield f"Not carried over: {item.what}: {item.why}."
