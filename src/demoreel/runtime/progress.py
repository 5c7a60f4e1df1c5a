"""The progress bar, which is drawn on stderr if that is a terminal."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


def has_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


@contextmanager
def progress_bar(label: str, total: float, delay: float = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount=1)`, which any thread may call. Work that takes under `delay` seconds shows no bar."""
    shown_from, done, bar, lock = time.monotonic() + delay, 0.0, None, threading.Lock()

    def advance(amount: float = 1) -> None:
        nonlocal done, bar
        with lock:
            done += amount
            if bar is None and time.monotonic() >= shown_from and has_terminal():
                from rich.console import Console
                from rich.markup import escape
                from rich.progress import Progress

                console = Console(stderr=True, markup=False, emoji=False, highlight=False)
                bar = stack.enter_context(Progress(console=console, transient=True, redirect_stdout=False))
                bar.add_task(escape("".join(filter(str.isprintable, label))), total=total)
            if bar is not None:
                bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack:
        advance(0)
        yield advance
