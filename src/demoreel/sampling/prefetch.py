"""Fill the next few batches on threads while the caller works on this one."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future

from demoreel.sampling.gather import Batch, Started
from demoreel.storage.threads import thread_pool


def prefetched(started: Iterator[Started], threads: int, ahead: int) -> Generator[Batch, None, None]:
    """Finish batches in order, at most `ahead` of the one handed out. Closing the generator ends its threads.

    An error is raised in its batch's turn, after every batch before it.
    """
    queue: deque[tuple[Batch, list[Future[None]]]] = deque()

    def finish_first() -> Batch:
        batch, futures = queue.popleft()
        for future in futures:
            future.result()
        return batch

    with thread_pool(threads) as pool:  # it starts no thread until it is given a job
        while True:
            try:
                batch, jobs = next(started)
            except StopIteration:
                break
            except Exception:
                while queue:
                    yield finish_first()
                raise
            queue.append((batch, [pool.submit(job) for job in jobs]))
            if len(queue) > ahead or not jobs:
                del batch, jobs  # or its memory could not be reused
                yield finish_first()
        while queue:
            yield finish_first()
