"""Read remote files by offset: from the cache where it can be, and the rest in few requests, all sent at once."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import nullcontext, suppress
from typing import NamedTuple, cast

from demoreel.errors import DataError
from demoreel.runtime.threads import Item, at_fork, raise_if_cancelled, waiting_for_network
from demoreel.storage.file_errors import changed_file
from demoreel.storage.files import OpenFile, SourceFile
from demoreel.storage.remote import listings
from demoreel.storage.remote.blocks import BLOCK_BYTES, Blocks
from demoreel.storage.remote.path import RemotePath
from demoreel.storage.remote.retries import ReplacedError
from demoreel.storage.remote.services import Entry, Service, event_loop, has_left_if_stuck, service_for, started

_BLOCKS_IN_REQUEST = 16  # a request never crosses a multiple of this, and so stays within a segment
_MOST_AHEAD = 64
_SKIP_IN_SEQUENCE = 2  # blocks that a reader may jump, and still count as going from front to back
_BLOCKS_IN_ROUND = 512  # that one read has in memory at a time
_ITEMS_AHEAD = 32
_BLOCKS_HELD = 256  # in memory, of those that the disk would not take
_SECONDS_BETWEEN_LOOKS = 0.5


class _Request(NamedTuple):
    first: int
    data: Future[bytes]


class RemoteFile(OpenFile):
    """Every byte is of the version that was listed when the dataset was opened."""

    def __init__(self, file: SourceFile) -> None:
        self.path, self.file, self.blocks = file.path, file, Blocks(file)
        self._location = RemotePath.parse(file.path)
        self._count = -(-file.size // BLOCK_BYTES)
        self._next_in_sequence, self._ahead = -_SKIP_IN_SEQUENCE - 1, 0

    def require_version(self, file: SourceFile) -> None:
        """Each request does."""

    def size(self) -> int:
        return self.file.size

    def read_into(self, offset: int, out: memoryview) -> None:
        read_all([(self, offset, out)], may_read_ahead=True)

    def request(self, blocks: list[int], may_read_ahead: bool) -> dict[int, _Request]:
        """For ascending blocks that are not in the cache. Those already on their way are not asked for again."""
        entry, service = listings.sized_entry(self._location), service_for(self._location)
        if entry is None or (entry.size, entry.stamp) != (self.file.size, self.file.modified_ns):
            raise changed_file(self.path)
        wanted = set(blocks)
        if not entry.has_ranges:
            wanted.update(range(self._count))
        elif may_read_ahead and (self.file, blocks[-1]) not in _pending.requests:
            wanted.update(block for block in self._following(blocks) if not self.blocks.has(block))
        with _pending.lock:
            found = {block: known for block in wanted if (known := self._on_its_way(block))}
            absent = sorted(wanted - found.keys())
            for span in _spans(absent) if entry.has_ranges else [range(self._count)] * bool(absent):
                request = _Request(span.start, started(self._fetch(service, entry, span)))
                found |= dict.fromkeys(span, request)
                _pending.requests.update({(self.file, block): request for block in span})
        return {block: found[block] for block in blocks}

    def _on_its_way(self, block: int) -> _Request | None:
        """Or arrived since the cache was looked at. It is kept before it stops being pending, so none is missed."""
        if (known := _pending.requests.get((self.file, block))) or not self.blocks.has(block):
            return known
        data = bytearray(min(BLOCK_BYTES, self.file.size - block * BLOCK_BYTES))
        if not self.blocks.read_into(block, 0, memoryview(data)):
            return None
        arrived: Future[bytes] = Future()
        arrived.set_result(bytes(data))
        return _Request(block, arrived)

    def _following(self, blocks: list[int]) -> range:
        """The longer a file has been read from front to back, the more is fetched ahead."""
        is_in_sequence = 0 <= blocks[0] - self._next_in_sequence <= _SKIP_IN_SEQUENCE
        self._ahead = min(2 * self._ahead + 1, _MOST_AHEAD) if is_in_sequence else 0
        self._next_in_sequence = min(blocks[-1] + 1 + self._ahead, self._count)
        return range(blocks[-1] + 1, self._next_in_sequence)

    async def _fetch(self, service: Service, entry: Entry, span: range) -> bytes:
        start, stop, is_held = span.start * BLOCK_BYTES, min(span.stop * BLOCK_BYTES, entry.size), False
        try:
            data = await service.read(self._location, entry, start, stop)
            for part in _spans(span):
                piece = data[part.start * BLOCK_BYTES - start : part.stop * BLOCK_BYTES - start]
                is_held |= not self.blocks.keep(part.start, piece)
            return data
        except ReplacedError:
            raise changed_file(self.path) from None
        finally:
            _pending.end([(self.file, block) for block in span], is_held)


class _Piece(NamedTuple):
    """A part of a read that lies in one block."""

    block: int
    start: int
    out: memoryview


def read_all(reads: Iterable[tuple[RemoteFile, int, memoryview]], may_read_ahead: bool = False) -> None:
    """Fill each view from that offset of its file."""
    absent: dict[RemoteFile, list[_Piece]] = {}
    blocks: set[tuple[RemoteFile, int]] = set()
    for file, offset, out in reads:
        if not 0 <= offset <= file.size() - out.nbytes:
            raise file.lacks(offset, out.nbytes)
        for piece in _pieces(int(offset), out):
            if not file.blocks.read_into(*piece):
                absent.setdefault(file, []).append(piece)
                blocks.add((file, piece.block))
                if len(blocks) >= _BLOCKS_IN_ROUND:
                    _fill(absent, may_read_ahead)
                    absent, blocks = {}, set()
    _fill(absent, may_read_ahead)


def requesting_ahead(
    items: Iterable[Item], spans: Callable[[Item], Iterable[tuple[SourceFile, int, int]]]
) -> Iterator[Item]:
    requested: deque[Item] = deque()
    for item in items:
        with suppress(DataError):  # the read itself will say so
            for file, offset, size in spans(item):
                first, end = offset // BLOCK_BYTES, -(-min(offset + size, file.size) // BLOCK_BYTES)
                opened, blocks = cast(RemoteFile, file.open()), range(first, end)[:_BLOCKS_IN_REQUEST]
                if offset >= 0 and (absent := [block for block in blocks if not opened.blocks.has(block)]):
                    opened.request(absent, may_read_ahead=False)
        requested.append(item)
        if len(requested) > _ITEMS_AHEAD:
            yield requested.popleft()
    yield from requested


def _fill(absent: dict[RemoteFile, list[_Piece]], may_read_ahead: bool) -> None:
    if not absent:
        return
    requests = _answered(absent, may_read_ahead)
    for own, pieces in zip(requests, absent.values(), strict=True):
        for block, start, out in pieces:
            first, data = own[block]
            start += (block - first) * BLOCK_BYTES
            out[:] = memoryview(data.result())[start : start + len(out)]


def _answered(absent: dict[RemoteFile, list[_Piece]], may_read_ahead: bool) -> list[dict[int, _Request]]:
    """Each file's requests, by block. The first failure among them is raised."""
    loop = event_loop()
    requests = [file.request(sorted({one.block for one in own}), may_read_ahead) for file, own in absent.items()]
    replies = {one.data for own in requests for one in own.values()}
    with nullcontext() if all(reply.done() for reply in replies) else waiting_for_network():
        while True:
            arrived, replies = wait(replies, _SECONDS_BETWEEN_LOOKS, FIRST_EXCEPTION)
            for reply in arrived:
                reply.result()
            if not replies:
                return requests
            raise_if_cancelled()
            if has_left_if_stuck(loop):
                break
    _pending.reset()
    return _answered(absent, may_read_ahead)


def _pieces(offset: int, out: memoryview) -> Iterator[_Piece]:
    rest = out.cast("B") if out.nbytes else memoryview(b"")
    block, start = divmod(offset, BLOCK_BYTES)
    while rest:
        yield _Piece(block, start, rest[: BLOCK_BYTES - start])
        block, start, rest = block + 1, 0, rest[BLOCK_BYTES - start :]


def _spans(blocks: Iterable[int]) -> list[range]:
    """Neighbours are one request."""
    spans: list[range] = []
    for block in blocks:
        is_next = spans and spans[-1].stop == block and block % _BLOCKS_IN_REQUEST
        spans.append(range(spans.pop().start if is_next else block, block + 1))
    return spans


class _Pending:
    """The blocks on their way, and the latest of those that could not be kept on disk."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.requests: dict[tuple[SourceFile, int], _Request] = {}
        self._held: OrderedDict[tuple[SourceFile, int], None] = OrderedDict()

    def end(self, blocks: list[tuple[SourceFile, int]], is_held: bool) -> None:
        with self.lock:
            if is_held:
                self._held.update(dict.fromkeys(blocks))
                excess = len(self._held) - max(_BLOCKS_HELD, len(blocks))
                blocks = [self._held.popitem(last=False)[0] for _ in range(excess)]
            for block in blocks:
                self.requests.pop(block, None)


_pending = _Pending()
at_fork(after_in_child=_pending.reset)
