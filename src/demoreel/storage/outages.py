"""Readers work around files that they cannot read. That is right for damage, and wrong for a request that failed.

So that none has to tell the two apart, a failed request is also the outcome of all the guarded work around it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from demoreel.errors import DataError
from demoreel.runtime.threads import at_fork


@dataclass(eq=False)
class _Guard:
    prefix: str
    failure: DataError | None = None


_guards: set[_Guard] = set()  # for the whole process, as readers work on many threads
at_fork(after_in_child=_guards.clear)


@contextmanager
def failing_on_outage(location: str | os.PathLike[str] = "") -> Iterator[None]:
    """If a request for anything at or below `location` fails in the block, that error comes out, caught or not."""
    _guards.add(guard := _Guard(f"{location}/" if location else ""))
    try:
        yield
    except Exception:
        if guard.failure is None:
            raise
    finally:
        _guards.discard(guard)
    if guard.failure is not None:
        raise guard.failure


@contextmanager
def requesting(location: str) -> Iterator[None]:
    """Around each use of a service. Work that is bound to fail ends at once, without the tries for each other file."""
    guards = [guard for guard in tuple(_guards) if f"{location}/".startswith(guard.prefix)]
    for guard in guards:
        if guard.failure is not None:
            raise guard.failure
    try:
        yield
    except DataError as error:
        for guard in guards:
            guard.failure = guard.failure or error
        raise
