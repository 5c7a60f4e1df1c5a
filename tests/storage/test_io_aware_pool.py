import threading
from concurrent.futures import CancelledError

import pytest

from demoreel.runtime.threads import IoAwarePool, thread_pool, waiting_for_network

PATIENCE = 60


def test_jobs_that_never_wait_run_in_order_and_no_more_at_once_than_the_threads():
    at_work, order = threading.Lock(), []

    def job(number):
        assert at_work.acquire(blocking=False)
        order.append(number)
        at_work.release()
        return number

    with thread_pool(1, waiting=4) as pool:
        assert list(pool.map(job, range(200), timeout=PATIENCE)) == order == list(range(200))


def test_a_job_that_waits_lets_the_next_start_up_to_the_limit():
    together, answered = threading.Barrier(5, timeout=PATIENCE), threading.Event()

    def job():
        with waiting_for_network():
            together.wait()
            return answered.wait(PATIENCE)

    with thread_pool(1, waiting=3) as pool:
        futures = [pool.submit(job) for _ in range(4)]
        beyond = pool.submit(answered.is_set)
        together.wait()
        answered.set()
        assert [future.result(PATIENCE) for future in [*futures, beyond]] == [True] * 5


def test_a_job_goes_on_while_the_one_that_took_its_turn_needs_its_lock():
    lock, started = threading.Lock(), threading.Event()

    def holder():
        with lock, waiting_for_network():
            return started.wait(PATIENCE)

    def follower():
        started.set()
        return lock.acquire(timeout=PATIENCE)

    with thread_pool(1, waiting=1) as pool:
        assert [future.result(PATIENCE) for future in [pool.submit(holder), pool.submit(follower)]] == [True, True]


def test_an_error_reaches_its_caller_and_leaving_drops_what_has_not_started():
    started, released = threading.Event(), threading.Event()
    with thread_pool(1, waiting=1) as pool:
        with pytest.raises(ZeroDivisionError):
            pool.submit(divmod, 1, 0).result(PATIENCE)
        running = pool.submit(lambda: started.set() or released.wait(PATIENCE))
        dropped = pool.submit(int)
        dropped.add_done_callback(lambda _: released.set())
        assert started.wait(PATIENCE)
    assert (running.result(), dropped.cancelled()) == (True, True)


def test_a_job_that_no_thread_can_take_is_not_waited_for():
    pool = IoAwarePool(1, 1, "test")
    pool._pool.shutdown()  # as when the interpreter ends
    with pytest.raises(CancelledError):
        pool.submit(int).result(10)
