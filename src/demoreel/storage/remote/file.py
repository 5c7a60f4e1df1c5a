"""Read remote files by offset: from the cache where it can be, and the rest in few requests, all sent at once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import nullcontext
from typing import NamedTuple

from demoreel.runtime.threads import raise_if_cancelled, waiting_for_network
from demoreel.storage.file_errors import changed_file
from demoreel.storage.open_files import OpenFile
from demoreel.storage.remote.address import Address
from demoreel.storage.remote.blocks import BLOCK_BYTES, Blocks
from demoreel.storage.remote.retries import ReplacedError
from demoreel.storage.remote.services import Entry, Service, service_for, switch_if_halted

_BLOCKS_IN_REQUEST = 16  # a request never crosses a multiple of this, and so stays within a segment
_MOST_AHEAD = 64
_SKIP_IN_SEQUENCE = 2  # blocks that a reader may jump, and still count as going from front to back
_BLOCKS_IN_ROUND = 512  # that one read has in memory at a time
_BLOCKS_HELD = 256  # in memory, of those that the disk would not take
_SECONDS_BETWEEN_LOOKS = 0.5
_BlockKey = tuple[tuple[str, int, int], int]  # a file's path, size and stamp, and the block's number


class _Request(NamedTuple):
    first: int  # the number of its first block
    data: Future[bytes]


class RemoteFile(OpenFile):
    """One version of a remote file. `find_entry` looks the file up in its folder's listing."""

    def __init__(self, address: Address, size: int, stamp: int, find_entry: Callable[[], Entry | None]) -> None:
        self.path = self.real_path = str(address)
        self._address, self._size, self._stamp, self._find_entry = address, size, stamp, find_entry
        self._key = (self.path, size, stamp)
        self._blocks = Blocks(self.path, size, stamp)
        self._count = -(-size // BLOCK_BYTES)
        self._next_in_sequence, self._ahead = -_SKIP_IN_SEQUENCE - 1, 0

    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, out: memoryview) -> None:
        read_all([(self, offset, out)], may_read_ahead=True)

    def prefetch(self, offset: int, size: int) -> None:
        first, end = offset // BLOCK_BYTES, -(-min(offset + size, self._size) // BLOCK_BYTES)
        blocks = range(first, end)[:_BLOCKS_IN_REQUEST]
        if offset >= 0 and (absent := [block for block in blocks if not self._blocks.has(block)]):
            self.request(service_for(self._address), absent, may_read_ahead=False)

    def request(self, service: Service, blocks: list[int], may_read_ahead: bool) -> dict[int, _Request]:
        """Request blocks that are not in the cache, given in order. None that is on its way is asked for again."""
        entry = self._find_entry()
        if entry is None or (entry.size, entry.stamp) != (self._size, self._stamp):
            raise changed_file(self.path)
        pending, wanted = _pending.setdefault(service, _Pending()), set(blocks)
        if not entry.has_ranges:
            wanted.update(range(self._count))
        elif may_read_ahead and (self._key, blocks[-1]) not in pending.requests:
            wanted.update(block for block in self._read_ahead(blocks) if not self._blocks.has(block))
        with pending.lock:
            found = {block: known for block in wanted if (known := self._find_request(pending, block))}
            absent = sorted(wanted - found.keys())
            is_whole = absent and not entry.has_ranges
            for span in [range(self._count)] if is_whole else _spans(absent):
                request = _Request(span.start, service.start(self._fetch(service, entry, span)))
                found |= dict.fromkeys(span, request)
                pending.requests.update({(self._key, block): request for block in span})
        return {block: found[block] for block in blocks}

    def _find_request(self, pending: "_Pending", block: int) -> _Request | None:
        """Find a block that is on its way, or has arrived since the cache was looked at.

        A block is stored before it stops being pending, so none is missed.
        """
        if (known := pending.requests.get((self._key, block))) or not self._blocks.has(block):
            return known
        data = bytearray(min(BLOCK_BYTES, self._size - block * BLOCK_BYTES))
        if not self._blocks.read_into(block, 0, memoryview(data)):
            return None
        arrived: Future[bytes] = Future()
        arrived.set_result(bytes(data))
        return _Request(block, arrived)

    def _read_ahead(self, blocks: list[int]) -> range:
        """Choose the blocks to fetch ahead: the more, the longer the file has been read from front to back."""
        is_in_sequence = 0 <= blocks[0] - self._next_in_sequence <= _SKIP_IN_SEQUENCE
        self._ahead = min(2 * self._ahead + 1, _MOST_AHEAD) if is_in_sequence else 0
        self._next_in_sequence = min(blocks[-1] + 1 + self._ahead, self._count)
        return range(blocks[-1] + 1, self._next_in_sequence)

    async def _fetch(self, service: Service, entry: Entry, span: range) -> bytes:
        start, stop, is_held = span.start * BLOCK_BYTES, min(span.stop * BLOCK_BYTES, entry.size), False
        try:
            data = await service.read(self._address, entry, start, stop)
            for part in _spans(span):
                piece = data[part.start * BLOCK_BYTES - start : part.stop * BLOCK_BYTES - start]
                is_held |= not self._blocks.keep(part.start, piece)
            return data
        except ReplacedError:
            raise changed_file(self.path) from None
        finally:
            _pending[service].end([(self._key, block) for block in span], is_held)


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
            if not file._blocks.read_into(*piece):
                absent.setdefault(file, []).append(piece)
                blocks.add((file, piece.block))
                if len(blocks) >= _BLOCKS_IN_ROUND:
                    _fill(absent, may_read_ahead)
                    absent, blocks = {}, set()
    _fill(absent, may_read_ahead)


def _fill(absent: dict[RemoteFile, list[_Piece]], may_read_ahead: bool) -> None:
    """Request the blocks of these pieces, wait for them, and copy the pieces out."""
    if not absent:
        return
    while True:
        service = service_for(next(iter(absent)).path)  # one call reads one dataset
        requests = [
            file.request(service, sorted({one.block for one in own}), may_read_ahead) for file, own in absent.items()
        ]
        if _wait_for({one.data for own in requests for one in own.values()}, service):
            break
    for own, pieces in zip(requests, absent.values(), strict=True):
        for block, start, out in pieces:
            first, data = own[block]
            start += (block - first) * BLOCK_BYTES
            out[:] = memoryview(data.result())[start : start + len(out)]


def _wait_for(replies: set[Future[bytes]], service: Service) -> bool:
    """Raise the first failure among the replies. Returns False if they must be requested again, on the spare loop."""
    with nullcontext() if all(reply.done() for reply in replies) else waiting_for_network():
        while True:
            arrived, replies = wait(replies, _SECONDS_BETWEEN_LOOKS, FIRST_EXCEPTION)
            for reply in arrived:
                reply.result()
            if not replies:
                return True
            raise_if_cancelled()
            if switch_if_halted(service):
                return False


def _pieces(offset: int, out: memoryview) -> Iterator[_Piece]:
    rest = out.cast("B") if out.nbytes else memoryview(b"")
    block, start = divmod(offset, BLOCK_BYTES)
    while rest:
        yield _Piece(block, start, rest[: BLOCK_BYTES - start])
        block, start, rest = block + 1, 0, rest[BLOCK_BYTES - start :]


def _spans(blocks: Iterable[int]) -> list[range]:
    """Join neighbouring blocks into the ranges that are each one request."""
    spans: list[range] = []
    for block in blocks:
        if spans and spans[-1].stop == block and block % _BLOCKS_IN_REQUEST != 0:
            spans[-1] = range(spans[-1].start, block + 1)
        else:
            spans.append(range(block, block + 1))
    return spans


class _Pending:
    """The blocks on their way from one service, and the latest of those that could not be kept on disk."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.requests: dict[_BlockKey, _Request] = {}
        self._held: OrderedDict[_BlockKey, None] = OrderedDict()

    def end(self, blocks: list[_BlockKey], is_held: bool) -> None:
        with self.lock:
            if is_held:
                self._held.update(dict.fromkeys(blocks))
                excess = len(self._held) - max(_BLOCKS_HELD, len(blocks))
                blocks = [self._held.popitem(last=False)[0] for _ in range(excess)]
            for block in blocks:
                self.requests.pop(block, None)


# A forked child and the spare loop have services of their own, so neither waits for a request that nobody serves.
_pending: dict[Service, _Pending] = {}
