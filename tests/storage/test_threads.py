import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from demoreel.runtime import threads
from demoreel.runtime.threads import Once, map_threads


def test_results_keep_their_order():
    assert map_threads(lambda number: -number, range(50), "Reading") == [-number for number in range(50)]
    assert map_threads(abs, [], "Reading") == []


def test_an_error_reaches_the_caller_and_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        map_threads(lambda number: 1 / (number - 5), range(50), "Reading")
    assert set(threading.enumerate()) <= before


def test_slow_work_shows_its_label_as_text(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(threads, "QUIET_SECONDS", -1)
    map_threads(abs, range(3), "Reading [/red]\x1b]0;title")
    assert "Reading [/red]]0;title" in terminal.getvalue()


def test_a_value_is_made_once_by_many_threads():
    together, once = threading.Barrier(4), Once(object)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: (together.wait(), once())[1], range(4)))) == 1


def test_a_failure_is_tried_again():
    divisors = iter([0, 2])
    once = Once(lambda: 1 / next(divisors))
    with pytest.raises(ZeroDivisionError):
        once()
    assert [once(), once()] == [0.5, 0.5]
