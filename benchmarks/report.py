"""The results as Markdown tables. A dash stands for what was not measured."""

from collections.abc import Iterator
from functools import partial

from results import IN_PLACE, Results, forms_of, pack_subject, ratio
from workloads import WORKLOADS

Rows = Iterator[dict[str, str]]


def _cell(pattern: str, value: float | None) -> str:
    return "-" if value is None else pattern.format(value)


count, seconds, megabytes, share = (partial(_cell, one) for one in ("{:,.0f}", "{:.2f} s", "{:,.0f} MB", "{:.0%}"))


def times(value: float | None) -> str:
    return _cell("{:.2f}x" if (value or 0) < 10 else "{:,.1f}x" if value < 100 else "{:,.0f}x", value)


def speed(results: Results, name: str) -> Rows:
    """Samples per second

    The page cache is warm, and every figure comes from a fresh process. A torch peer runs with no workers and with
    one per core, and the faster counts. Packed figures rest on work done beforehand. The peers transform frames only
    in the `-train` workloads. A pool is timed over a whole epoch, its filling included.
    """
    workload = WORKLOADS[name]
    labels = {form: form for form in forms_of(name)}
    if workload.transforms:
        labels["transformed"] = f"in place, with {workload.transforms}"
    for peer in (peer for peer in workload.peers if peer == workload.peers[0] or results.median(name, peer)):
        for subject, label in labels.items():
            workers = results.median(name, peer, figure="workers")
            yield {
                "data": label,
                "demoreel": count(results.median(name, subject)),
                "peer": f"{peer}, {workers:.0f} workers" if workers else peer,
                "peer's speed": count(results.median(name, peer)),
                "speed-up": times(results.speed_up(name, subject, peer)),
            }


def bare_loops(results: Results, name: str) -> Rows:
    """Share of a bare loop

    Samples per second. The loops of `benchmarks/time_bare.py` do only a batch's heavy part, check nothing and drop
    the result. They map HDF5 files, and have encoded frames, and those of a pack, in the process's own memory.
    """
    for form in forms_of(name):
        ours, bare = results.median(name, form), results.median(name, form, "bare loop")
        if bare is not None:
            yield {"data": form, "demoreel": count(ours), "bare loop": count(bare), "share": share(ratio(ours, bare))}


def start_and_memory(results: Results, name: str) -> Rows:
    """Time to the first batch, and peak memory

    Times run from the launch of the process, so they include Python's start and every import. A first open has an
    empty demoreel cache. Memory is the main process's peak resident set, which leaves out a peer's workers.
    """
    for subject in [*forms_of(name), *WORKLOADS[name].peers]:
        yield {
            "loader": f"demoreel, {subject}" if subject in forms_of(name) else subject,
            "first open": seconds(results.median(name, subject, "first open", "first_batch_s")),
            "later opens": seconds(results.median(name, subject, "speed", "first_batch_s")),
            "memory": megabytes(results.median(name, subject, "speed", "peak_mb")),
        }


def packing(results: Results, name: str) -> Rows:
    """Packing

    Each pack is written once, with every field. The peer's epoch is the number of samples over its measured speed.
    """
    for frames in WORKLOADS[name].packs:
        figure = partial(results.median, name, pack_subject(frames), "packing")
        samples = results.median(name, IN_PLACE, figure="epoch_samples")
        yield {
            "frames": frames,
            "time": _cell("{:.1f} s", figure("seconds")),
            "one epoch of the peer": _cell("{:.1f} s", ratio(samples, results.median(name, WORKLOADS[name].peers[0]))),
            "size": megabytes(figure("pack_mb")),
            "source's size": megabytes(figure("source_mb")),
            "memory": megabytes(figure("peak_mb")),
        }


def threads(results: Results, name: str) -> Rows:
    """Threads and the GIL

    Samples per second. The two loaders take short turns in one process, and the ratio is the median over pairs of
    turns. The bare loop is timed in the same way. The GIL's share is of wall time with one loader thread, from one run
    in which `py-spy record --gil --nonblocking` looks 500 times a second. That work cannot overlap, so at a share of
    10% no number of cores gives more than ten times one thread's speed.
    """
    for form in forms_of(name) if WORKLOADS[name].has_frames else ():
        figure = partial(results.median, name, form, "threads")
        yield {
            "data": form,
            "1 thread": count(figure("first_per_s")),
            "2 threads": count(figure("second_per_s")),
            "ratio": times(figure("ratio")),
            "bare loop's ratio": times(results.median(name, form, "bare threads", "ratio")),
            "GIL held": _cell("{:.1%}", results.median(name, form, "gil", "gil_share")),
        }


def cold(results: Results, name: str) -> Rows:
    """A cold page cache

    The files are evicted with `posix_fadvise`, and demoreel's index is kept. One first pass is timed, with no warm-up,
    for an epoch or as long as the other loops; a frame that it needs twice is cached the second time. The disk's
    figure is for reading the same evicted files front to back, up to 1 GB. A virtual disk's host may still cache them.
    """
    for form in forms_of(name) if WORKLOADS[name].has_frames else ():
        figure = partial(results.median, name, form, "cold")
        if figure("samples_per_s") is None:
            continue
        yield {
            "data": form,
            "warm samples/s": count(results.median(name, form)),
            "cold samples/s": count(figure("samples_per_s")),
            "share of an epoch": share(figure("share_of_epoch")),
            "MB/s read": count(figure("read_mb_per_s")),
            "disk's sequential MB/s": count(results.median(name, form, "disk", "mb_per_s")),
        }


def scale(results: Results, name: str) -> Rows:
    """Ten times the episodes

    In place, on a warm page cache. The larger dataset holds ten copies of each episode. The speeds are from two
    loaders that take turns, and the ratio is the median over pairs of turns, so it need not be their quotient.
    """
    small, large = partial(results.median, name, IN_PLACE), partial(results.median, name, "larger")
    if large() is not None:
        yield {
            "samples/s": count(small("scale", "first_per_s")),
            "at 10x": count(small("scale", "second_per_s")),
            "ratio": times(small("scale", "ratio")),
            "first open at 10x": seconds(large("first open", "first_batch_s")),
            "later opens at 10x": seconds(large("speed", "first_batch_s")),
            "memory": megabytes(small("speed", "peak_mb")),
            "memory at 10x": megabytes(large("speed", "peak_mb")),
            "in its first open": megabytes(large("first open", "peak_mb")),
        }


def not_warm(results: Results, name: str) -> Rows:
    """Runs that were not warm

    Their files were read just before, but did not stay in the page cache, so the disk has a part in their speed.
    """
    for subject in results.workloads[name]["runs"]:
        if (read := results.median(name, subject, figure="read_mb_per_s") or 0) > 1:
            yield {"run": subject, "MB/s read from the disk": count(read)}


def markdown(results: Results) -> str:
    """Each table's docstring is its heading and its note."""
    parts = []
    for table in (speed, bare_loops, start_and_memory, packing, threads, cold, scale, not_warm):
        if rows := [{"workload": name, **row} for name in results.names() for row in table(results, name)]:
            heading, _, *note = map(str.strip, table.__doc__.strip().splitlines())
            lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
            parts += [f"## {heading}", "\n".join(f"| {' | '.join(cells)} |" for cells in lines), "\n".join(note)]
    settings: dict[str, list[str]] = {}
    for name in results.names():
        label = name if results.is_finished(name) else f"{name} (incomplete)"
        settings.setdefault(results.workloads[name]["setting"], []).append(label)
    return "\n\n".join([*parts, *(f"{', '.join(names)}: {setting}." for setting, names in settings.items())])
