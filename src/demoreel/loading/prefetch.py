"""Fill the next few batches on threads while the caller works on this one."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import TypeVar

from demoreel.runtime.threads import thread_pool
from demoreel.sampling.batches import Job

Made = TypeVar("Made")


def prefetched(
    started: Iterator[tuple[list[Job], Callable[[], Made]]], threads: int, ahead: int, waiting: int = 0
) -> Generator[Made, None, None]:
    """Finish batches in order, at most `ahead` of the one handed out. Closing the generator ends its threads.

    An error is raised in its batch's turn, after every batch before it.
    """
    queue: deque[tuple[Callable[[], Made], list[Future[None]]]] = deque()

    def finish_first() -> Made:
        finish, futures = queue.popleft()
        for future in reversed(futures):  # the last to start is likely the last to end, so this thread wakes once
            future.exception()
        for future in futures:
            future.result()
        return finish()

    with thread_pool(threads, waiting) as pool:  # it starts no thread until it is given a job
        while True:
            try:
                jobs, finish = next(started)
            except StopIteration:
                break
            except Exception:
                while queue:
                    yield finish_first()
                raise
            queue.append((finish, [pool.submit(job) for job in jobs]))
            if len(queue) > ahead or not jobs:
                del jobs, finish  # or the batch's memory could not be reused
                yield finish_first()
        while queue:
            yield finish_first()
