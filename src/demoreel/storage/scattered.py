"""Read many stretches of many files at once, so that a cold disk is bound by its bandwidth and not its latency."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter

from demoreel.storage.files import SourceFile

# The file's number, the offset in it, and the start and stop of the place that the bytes go to.
Stretch = Sequence[int]
_NO_WAIT = getattr(os, "RWF_NOWAIT", 0)
_HINT_BYTES = 256 << 10  # the kernel cuts a longer hint down to the disk's read-ahead size


def read_scattered(files: Sequence[SourceFile], stretches: Sequence[Stretch], out: memoryview) -> None:
    """Fill parts of `out`, a view of bytes. Stretches of one file should be next to each other in the list."""
    waiting = stretches[_read_while_cached(files, stretches, out) :]
    if len(waiting) > 1 and hasattr(os, "posix_fadvise"):
        _request(files, waiting)
    for number, group in groupby(waiting, itemgetter(0)):
        opened = files[number].open()
        for _, offset, start, stop in group:
            opened.read_into(offset, out[start:stop])


def _read_while_cached(files: Sequence[SourceFile], stretches: Sequence[Stretch], out: memoryview) -> int:
    """Read up to the first stretch that would wait for the disk, and return how many were read."""
    done = 0
    if _NO_WAIT:
        with suppress(OSError):  # it would wait, or the file system cannot tell
            for number, group in groupby(stretches, itemgetter(0)):
                opened = files[number].open()
                for _, offset, start, stop in group:
                    if os.preadv(opened.descriptor, [out[start:stop]], offset, _NO_WAIT) < stop - start:
                        return done
                    done += 1
    return done


def _request(files: Sequence[SourceFile], stretches: Sequence[Stretch]) -> None:
    """Have the kernel start on all of them now."""
    with suppress(OSError):
        for number, group in groupby(stretches, itemgetter(0)):
            opened = files[number].open()
            for _, offset, start, stop in group:
                end = offset + stop - start
                for piece in range(offset, end, _HINT_BYTES):
                    os.posix_fadvise(opened.descriptor, piece, min(_HINT_BYTES, end - piece), os.POSIX_FADV_WILLNEED)
