"""The pool: decode runs of consecutive samples ahead, and serve shuffled batches from their frames.

`sampling.order` says which sample leaves when, and `sampling.shelves` holds the frames. This module measures the data
to choose the numbers of that order, and starts each run's decoding as soon as there is room for it.
"""

import math
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.runtime.progress import progress_bar
from demoreel.runtime.threads import QUIET_SECONDS, WAITING_JOBS, raise_if_cancelled, thread_pool
from demoreel.sampling.batches import BatchReader, Job, PendingBatch, Supply, Traits
from demoreel.sampling.gather import BatchAnchors
from demoreel.sampling.order import Departures, PoolShare, RankShare, Spans, order_of, shuffle_runs
from demoreel.sampling.samples import SampleReader
from demoreel.sampling.shelves import Held, HeldBatch, HeldWindows, Memory, Shelf, chunks_or_one, shelves_of
from demoreel.storage.cache import digest
from demoreel.storage.cache_settings import parse_size
from demoreel.storage.decoding import Count
from demoreel.transforms.base import at_least
from demoreel.transforms.draws import Draws
from demoreel.transforms.schema import Allocate, Batch

_SHORTEST_RUN = 32  # samples; the Python around a run then costs little
_USUAL_KEY_INTERVAL = 250  # FFmpeg's default, assumed where the episodes that were looked at have one key frame
_SHORT_CHUNK = 8  # frames; to begin a run inside such a chunk wastes little
_WORTH_A_POOL = 8  # frames decoded for each that is served
_SAMPLES_PROBED = 4096
_PROBES_AT = (0.0, 0.37, 0.71)  # of the way through the episodes
_SAMPLES_CUT = 1 << 20
# The first batch waits for frames of so many RGB bytes: some 2,200 of 480x640, or 5 s of AV1 on two cores.
_FIRST_BYTES = 2_000_000_000
_FEWEST_RUNS = 4  # in a pool, which matters more than to begin each at a key frame
_AHEAD_SHARE = 0.25  # of the memory, for the runs that are being decoded and the batches that are being made
_OVERDRAFT_BYTES = 200_000_000  # for a run that a batch cannot do without
Prefetch = Callable[[BatchReader, Iterator[np.ndarray]], Generator[Batch, None, None]]


@dataclass(frozen=True)
class RunRule:
    """Where one dataset's runs begin: with each episode, and then at `phase` plus each multiple of `length` steps.

    With `key_frames`, which is a digest of the result, they begin at the key frames or chunks, and `length` only limits
    them. That takes the index of every video, so it is kept for data whose key frames follow no such rule.
    """

    length: Count
    phase: Count = 0
    key_frames: str = ""

    def at_most(self, length: int) -> "RunRule":
        """Cut longer runs into equal pieces, so that the first of those still begins at a key frame."""
        if self.key_frames:
            return replace(self, length=min(self.length, length))
        return replace(self, length=math.ceil(self.length / math.ceil(self.length / length)))


@dataclass(frozen=True)
class PoolPlan:
    """All that an epoch's order takes from the data and the pool's size. A loader's state holds it."""

    samples: Count  # in the pool; 0 if everything fits, and the shuffle is global
    first: Count  # in the pool when the first batch is drawn
    rules: list[RunRule]


def checked_size(size: int | str) -> int | str:
    """Check a loader's `pool`, and spell a size in bytes in one way."""
    if isinstance(size, str) and not size.strip().isdecimal() and (count := parse_size(size)):
        return f"{count}B"
    if isinstance(size, str | bool | float):
        raise ValueError(f"pool is a size such as '2GB', or a number of samples; not {size!r}.")
    return at_least(1, "pool", size)


class _Probe(NamedTuple):
    """The samples of one episode, as the key frames or chunks of one field divide them."""

    steps: np.ndarray
    phase: int  # how far back from its own step a sample reads
    firsts: np.ndarray  # the steps of the samples, apart from the first, that begin a new chunk
    first_chunk: int


class _Member:
    """One dataset of a pool, which has several for a mix."""

    def __init__(self, reader: SampleReader, memory: Memory) -> None:
        self.reader, self.shelves = reader, shelves_of(reader.gatherer, reader.index.episodes, memory)
        self._edges: dict[RunRule, np.ndarray] = {}

    def anchors(self, numbers: np.ndarray) -> BatchAnchors:
        return self.reader.find_anchors(numbers, Draws(0, 0, numbers))

    def probe(self, shelf: Shelf, episode: int) -> _Probe | None:
        """Look at the `episode`-th of the episodes that have samples."""
        where = self.anchors(self._numbers_of(episode)[:_SAMPLES_PROBED])
        if (rows := shelf.earliest_rows(where)) is None:
            return None
        first_row = shelf.column.starts[where.episodes[0]]
        chunks = chunks_or_one(shelf.column, rows)
        phase = max(0, int((where.steps - (rows - first_row)).max()))
        return _Probe(where.steps, phase, where.steps[1:][np.diff(chunks) != 0], chunks.item(0))

    def _begins_inside_a_chunk(self, shelf: Shelf, episode: int) -> bool:
        """Tell whether an episode's first chunk began in the episode before, as in one long encoding."""
        if not episode or (probe := self.probe(shelf, episode)) is None:
            return False
        rows = shelf.earliest_rows(self.anchors(self._numbers_of(episode - 1)[-1:]))
        return rows is not None and chunks_or_one(shelf.column, rows).item() == probe.first_chunk

    @cached_property
    def _probed(self) -> list[int]:
        count = len(self._ends) - 1
        return sorted({min(count - 1, math.ceil(share * count)) for share in _PROBES_AT}) if count else []

    @cached_property
    def _lead(self) -> tuple[Shelf | None, list[_Probe]]:
        """The shelf that has the longest chunks, and what some episodes show of them."""
        found = [(shelf, [one for at in self._probed if (one := self.probe(shelf, at))]) for shelf in self.shelves]
        return max(found, key=lambda pair: _mean_chunk(pair[1]), default=(None, []))

    def choose_rule(self) -> RunRule:
        """Choose runs that are short, and so mix well, but waste little on what is decoded for their ends."""
        shelf, probes = self._lead
        mean = _mean_chunk(probes)
        phase = max((probe.phase for probe in probes), default=0)
        wanted = max(_SHORTEST_RUN, 4 * phase)
        if shelf is None or mean <= 1:
            return RunRule(wanted)
        unbroken = max(_USUAL_KEY_INTERVAL, *(int(probe.steps[-1]) + 1 for probe in probes))
        period = max(1, min((int(probe.firsts[0]) - phase for probe in probes if len(probe.firsts)), default=unbroken))
        is_cut = any(self._begins_inside_a_chunk(shelf, episode) for episode in self._probed)
        if not is_cut and all(_is_periodic(probe, period, phase) for probe in probes):
            return RunRule(period * math.ceil(wanted / period), phase)
        if mean <= _SHORT_CHUNK or self.reader.traits.is_remote:
            return RunRule(max(wanted, int(8 * mean)))
        return RunRule(max(unbroken, int(8 * mean)), 0, "to be found")

    def sample_bytes(self, length: int, share: float) -> float:
        """Choose the form of the held frames, and return the bytes for a sample, if an epoch takes this share."""
        if not self.shelves or not len(self.reader):
            return 0
        numbers = self._numbers_of((len(self._ends) - 1) // 2)[:length]
        stride = len(numbers) if self.reader.anchors.one_per_episode else round(1 / min(1, share))
        return sum(shelf.choose_form(self.anchors(numbers[::stride])) for shelf in self.shelves)

    def settle(self, rule: RunRule) -> RunRule:
        """Give a rule the digest of the key frames that this data has."""
        return replace(rule, key_frames=digest(self.edges(rule).tolist())[:16]) if rule.key_frames else rule

    def edges(self, rule: RunRule) -> np.ndarray:
        """List the first sample of each run, and then the number of samples."""
        rule = replace(rule, key_frames=rule.key_frames and "any")
        if self.reader.anchors.one_per_episode:
            return np.arange(len(self.reader) + 1)
        if rule not in self._edges:
            shelf = self._lead[0] if rule.key_frames and self._lead[1] else None
            firsts = self._at_steps(rule) if shelf is None else self._at_chunks(shelf, rule.length)
            self._edges[rule] = np.unique(np.concatenate([*firsts, [0, len(self.reader)]]))
        return self._edges[rule]

    def _at_steps(self, rule: RunRule) -> Iterator[np.ndarray]:
        yield self._ends
        for first in range(0, len(self.reader), _SAMPLES_CUT):
            numbers = np.arange(first, min(first + _SAMPLES_CUT + 1, len(self.reader)))
            steps = self.reader.index.locate(numbers)[1]
            yield numbers[1:][np.diff((steps - rule.phase).clip(0) // rule.length) != 0]

    def _at_chunks(self, shelf: Shelf, longest: int) -> Iterator[np.ndarray]:
        firsts, last = [], None
        with progress_bar("Finding key frames", len(self._ends) - 1, QUIET_SECONDS) as advance:
            for episode in range(len(self._ends) - 1):
                numbers = self._numbers_of(episode)
                rows = shelf.earliest_rows(self.anchors(numbers))
                assert rows is not None
                chunks = chunks_or_one(shelf.column, rows)
                firsts += numbers[np.append(chunks[0] != last, np.diff(chunks) != 0)].tolist()
                last = chunks[-1]
                advance(1)
        for first, stop in zip(firsts, [*firsts[1:], len(self.reader)], strict=True):
            pieces = math.ceil((stop - first) / longest)
            yield first + (stop - first) * np.arange(pieces) // pieces

    @cached_property
    def _ends(self) -> np.ndarray:
        return self.reader.index.episode_ends()

    def _numbers_of(self, episode: int) -> np.ndarray:
        return np.arange(self._ends[episode], self._ends[episode + 1])


def _mean_chunk(probes: Sequence[_Probe]) -> float:
    return sum(len(probe.steps) for probe in probes) / max(1, sum(len(probe.firsts) + 1 for probe in probes))


def _is_periodic(probe: _Probe, period: int, phase: int) -> bool:
    expected = probe.steps[1:][np.diff((probe.steps - phase).clip(0) // period) != 0]
    return np.array_equal(expected, probe.firsts)


def frames_decoded_for_each(reader: SampleReader, sample: int = 0) -> float:
    """Estimate, from this sample's episode, how many frames a plain loader decodes for each that it serves.

    The result is 0 where that is too few for a pool to matter much.
    """
    member, most = _Member(reader, Memory()), 0.0
    if reader.anchors.one_per_episode or not len(reader):
        return 0
    episode = int(reader.index.episode_ends().searchsorted(sample, side="right")) - 1
    for shelf in member.shelves:
        if shelf.column.field.is_picture and (probe := member.probe(shelf, episode)):
            lengths = np.diff([probe.steps[0], *probe.firsts, probe.steps[-1] + 1])
            # A frame is decoded along with those before it in its chunk, and a long chunk has more frames.
            most = max(most, (float((lengths * (lengths - 1) / 2).sum() / lengths.sum()) + 1) / shelf.slots)
    return most if most >= _WORTH_A_POOL else 0


class Pool:
    """One loader's pool. If everything fits, it keeps its frames from epoch to epoch."""

    def __init__(self, reader: BatchReader, size: int | str, run_length: int) -> None:
        self._reader, self.size, self._run_length = reader, size, run_length
        self.memory = Memory()
        self._members = [_Member(member, self.memory) for member, _ in reader.datasets()]
        self._shelves = [shelf for member in self._members for shelf in member.shelves]
        self._filling: _Filling | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self._reader, self.size, self._run_length)

    @property
    def plan(self) -> PoolPlan:
        return self._measured[0]

    def require_usable(self, plan: PoolPlan) -> None:
        """Check the plan of a saved state against this data."""
        if not plan.samples:
            return
        has_runs = len(plan.rules) == len(self._members) and all(rule.length for rule in plan.rules)
        if not (has_runs and 0 < plan.first <= plan.samples):
            raise ValueError("This loader state was altered: its plan is not one that a pool makes.")
        if any(member.settle(rule) != rule for member, rule in zip(self._members, plan.rules, strict=True)):
            raise ValueError(
                "This state was saved in mid-epoch, with runs that begin at key frames which this data does not have. "
                "Resume on the same videos, or skip the state and start the next epoch with set_epoch."
            )

    @cached_property
    def _measured(self) -> tuple[PoolPlan, int]:
        """The plan, and the most bytes that are held."""
        members, size = self._members, self.size
        limit = int(size[:-1]) if isinstance(size, str) else None
        whole = sum(shelf.bytes_to_keep() for shelf in self._shelves)
        if sum(len(member.reader.index) for member in members) <= int(size) if limit is None else whole <= limit:
            for shelf in self._shelves:
                shelf.keep_everything()
            return PoolPlan(0, 0, []), whole
        shares = np.array([count for _, count in self._reader.datasets()]) / len(self._reader)
        taken = [count / max(1, len(reader)) for reader, count in self._reader.datasets()]

        def mean_bytes(rules: list[RunRule]) -> float:
            each = zip(members, rules, taken, strict=True)
            return max(1, float(shares @ [share and one.sample_bytes(rule.length, share) for one, rule, share in each]))

        rules = [RunRule(self._run_length) if self._run_length > 1 else member.choose_rule() for member in members]
        if self._run_length == 1:
            room = int(size) if limit is None else int(limit / mean_bytes(rules))
            rules = [rule.at_most(max(1, room // _FEWEST_RUNS)) for rule in rules]
        each = mean_bytes(rules)
        if limit is None:
            samples, limit = int(size), int(int(size) * each / (1 - _AHEAD_SHARE))
        elif not (samples := int(limit * (1 - _AHEAD_SHARE) / each)):
            raise ValueError(f"A pool of {limit:,} bytes has no room: the frames of one sample take {each:,.0f}.")
        stored = [sum(shelf.stored_bytes for shelf in member.shelves) for member in members]
        first = min(samples, max(1, int(_FIRST_BYTES / max(1, float(shares @ stored)))))
        return PoolPlan(samples, first, [one.settle(rule) for one, rule in zip(members, rules, strict=True)]), limit

    def batches(
        self,
        reader: BatchReader,
        numbers: range,
        share: RankShare,
        turns: Sequence[tuple[int, int]],
        plan: PoolPlan,
        draws: Callable[[np.ndarray], Draws],
        seed: int | str,
        threads: int,
        prefetch: Prefetch,
    ) -> Generator[Batch, None, None]:
        """Make this rank's batches of the samples `numbers` of `reader`, which is the pool's reader or a part of it."""
        epoch = draws(np.empty(0, np.int64)).epoch
        batches: Iterator[np.ndarray]
        if plan.samples:
            stream, sample_at = self._stream(reader, numbers, plan, draws, seed, epoch)
            own = PoolShare(share, turns, partial(Departures, plan.samples, plan.first, seed, epoch))
            batches = (sample_at(stream(positions)) for positions in own.batches())
            arriving = (sample_at(stream(positions)) for positions in own.runs(stream))
        else:
            batches, arriving = share.batches(order_of(numbers, seed, epoch)), None
        if not self._shelves:
            yield from prefetch(reader, batches)
            return
        if self._filling is not None:  # an earlier loop may still be open, and would keep the room
            self._filling.stop()
        for shelf in self._shelves:
            shelf.forget_unfilled()
        self._filling = filling = _Filling(reader, self._members, self.memory, self._measured[1], arriving, draws)
        try:
            with thread_pool(max(1, threads), WAITING_JOBS if reader.traits.is_remote else 0) as decoders:
                filling.decoders = decoders if threads else None
                yield from prefetch(filling, batches)
        finally:
            filling.decoders = None
            filling.stop()

    def _stream(
        self,
        reader: BatchReader,
        numbers: range,
        plan: PoolPlan,
        draws: Callable[[np.ndarray], Draws],
        seed: int | str,
        epoch: int,
    ) -> tuple[Spans, Callable[[np.ndarray], np.ndarray]]:
        """Shuffle the runs. The second result turns the numbers that they are runs of into samples."""
        edges = [member.edges(rule) for member, rule in zip(self._members, plan.rules, strict=True)]
        if reader.traits.is_contiguous:
            return shuffle_runs(np.unique(edges[0].clip(numbers.start, numbers.stop)), seed, epoch), np.asarray
        # A mix takes scattered samples of each dataset. Those that lie in one of its runs make a run of the mix.
        samples, listed, lengths = np.arange(numbers.start, numbers.stop, numbers.step), [], []
        for member, places, own in reader.split(samples, draws(samples)):
            order = own.argsort(kind="stable")
            own = own[order]
            laps = np.arange(len(own)) - own.searchsorted(own)  # an epoch may take a small dataset several times
            keys = laps * len(edges[member]) + edges[member].searchsorted(own, side="right")
            listed.append(samples[places[order[keys.argsort(kind="stable")]]])
            lengths.append(np.unique(keys, return_counts=True)[1])
        return shuffle_runs(starts_of(np.concatenate(lengths)), seed, epoch), np.concatenate(listed).take


class _Load(NamedTuple):
    """Samples that are about to enter the pool, and the bytes that they will take."""

    parts: list[tuple[Shelf, BatchAnchors]]
    samples: list[int]
    size: int


class _Filling(BatchReader):
    """The reader of one loop over a pool. Before it begins a batch, it lets in as many runs as there is room for.

    Without `arriving` runs, everything fits, and each batch loads what is still missing of its own frames.
    """

    def __init__(
        self,
        reader: BatchReader,
        members: list[_Member],
        memory: Memory,
        limit: int,
        arriving: Iterator[np.ndarray] | None,
        draws: Callable[[np.ndarray], Draws],
    ) -> None:
        self._reader, self._members, self._memory, self._limit, self._draws = reader, members, memory, limit, draws
        self._arriving: Iterator[_Load] | None = None if arriving is None else map(self._plan_load, arriving)
        self.decoders: Executor | None = None  # with none, the caller's thread decodes, and nothing ahead
        self._next: _Load | None = None
        self._held: dict[int, HeldWindows] = {}
        self._unfinished_jobs = 0
        self._job_ended = threading.Condition()

    def __len__(self) -> int:
        return len(self._reader)

    @property
    def sample_bytes(self) -> int:
        return self._reader.sample_bytes

    @property
    def traits(self) -> Traits:
        return self._reader.traits._replace(can_join=False)  # a bundle of batches would need its frames too early

    def identity(self) -> dict[str, str]:
        return self._reader.identity()

    def start(
        self, samples: np.ndarray, draws: Draws, allocate: Allocate, most_jobs: int, supply: Supply | None = None
    ) -> PendingBatch:
        wanted = samples.tolist()
        if self._arriving is None:
            self._admit(self._plan_load(samples))
        for sample in wanted:
            while sample not in self._held and (load := self._upcoming()):
                self._next = None
                self._admit(load)
        held = HeldBatch({sample: self._held.pop(sample, {}) for sample in wanted})
        while self.decoders and (load := self._upcoming()) and self._memory.used + load.size <= self._limit:
            self._next = None
            self._admit(load)
        pending = self._reader.start(samples, draws, allocate, most_jobs, held)
        with self._job_ended:
            self._unfinished_jobs += len(pending.jobs)
        return PendingBatch([partial(self._run, job) for job in pending.jobs], pending.finish)

    def stop(self) -> None:
        """Give up the room. If the loop goes on, it reads as a plain loader does."""
        if self.decoders is not None:
            self.decoders.shutdown(cancel_futures=True)
        self.decoders, self._arriving, self._next, self._held = None, iter(()), None, {}

    def _upcoming(self) -> _Load | None:
        if self._next is None and self._arriving is not None:
            self._next = next(self._arriving, None)
        return self._next

    def _plan_load(self, samples: np.ndarray) -> _Load:
        draws, parts = self._draws(samples), []
        with suppress(Exception):  # such as a goal that cannot be read, which its sample raises in its turn
            for number, places, own in self._reader.split(samples, draws):
                member = self._members[number]
                where = member.reader.anchors_of(own, draws.part(places))
                parts += [(shelf, where) for shelf in member.shelves]
            return _Load(parts, samples.tolist(), sum(shelf.bytes_to_load(where) for shelf, where in parts))
        return _Load([], samples.tolist(), 0)

    def _admit(self, load: _Load) -> None:
        def has_room(overdraft: int = 0) -> bool:
            return self._memory.used + load.size <= self._limit + overdraft

        self._held |= {sample: {} for sample in load.samples}
        with self._job_ended:  # the batches that are being made are about to give room back
            self._job_ended.wait_for(lambda: has_room() or not self._unfinished_jobs)
        for shelf, where in load.parts if has_room(_OVERDRAFT_BYTES) else ():
            for sample, held in zip(where.draws.samples.tolist(), shelf.load(where, self._submit), strict=True):
                self._held[sample] |= held

    def _submit(self, frames: Sequence[Held], load: Iterator[None]) -> None:
        if self.decoders is None:
            _decode(load, Exception)
            return
        loading = self.decoders.submit(_decode, load, BaseException)  # a stored error's traceback would pin the frames
        for frame in frames:
            frame.loading = loading

    def _run(self, job: Job) -> None:
        try:
            job()
        finally:
            with self._job_ended:
                self._unfinished_jobs -= 1
                self._job_ended.notify()


def _decode(load: Iterator[None], ignored: type[BaseException]) -> None:
    """Run a load. A frame that an error leaves missing is read again in its sample's turn, which then raises."""
    with suppress(ignored):
        for _ in load:
            raise_if_cancelled()
