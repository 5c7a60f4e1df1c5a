"""The command starts, and ends, whatever it is in the middle of."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import pytest

from builders import episodes
from builders.command_line import run
from builders.viewer import PATIENCE, running, until
from demoreel.viewer.checking import BackgroundCheck

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Needs signals.")

# Its "dataset", on being unpickled by the check, connects to the test and waits for an answer that never comes.
STUCK_CHECK = """
import sys, time
from demoreel.viewer.checking import BackgroundCheck

class Stuck:
    def __reduce__(self):
        return exec, (f"import socket; socket.create_connection(('127.0.0.1', {sys.argv[1]})).recv(1)",)

BackgroundCheck(Stuck()).findings()
time.sleep(300)
"""


def test_a_taken_port_is_explained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        path, port = episodes.counting(tmp_path, [3]).path, taken.getsockname()[1]
        outcome = run("view", path, "--marks", tmp_path / "marks.json", "--port", port)
    assert (outcome.status, "Choose another --host or --port" in outcome.err) == (2, True)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_ends_it_quietly_while_a_read_is_stuck(tmp_path, web, name):
    data = episodes.arm(tmp_path, lengths=[12], camera=(480, 640))  # so large that opening does not fetch it all
    location, camera = web.put(data.path), list(data.fields).index("image")
    with running(location, "--marks", tmp_path / "marks.json") as viewer:
        stall = web.traffic.fail("stall")
        with closing(HTTPConnection(viewer.address.removeprefix("http://"), timeout=PATIENCE)) as connection:
            connection.request("GET", f"/api/episode/0/thumbnail?field={camera}&token={viewer.token}")
            until(lambda: stall.hits)
            viewer.process.send_signal(getattr(signal, name))
            assert viewer.process.wait(PATIENCE) == 0
        assert "Traceback" not in viewer.errors.read_text()


def test_the_check_does_not_outlive_a_viewer_that_is_killed():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        command = [sys.executable, "-c", STUCK_CHECK, str(listener.getsockname()[1])]
        viewer = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        try:
            check, _ = listener.accept()
        finally:
            viewer.kill()
            viewer.wait(PATIENCE)
    with check:
        check.settimeout(PATIENCE)
        assert check.recv(1) == b""


@pytest.mark.parametrize("data", [lambda: "cannot be pickled", None])
def test_a_check_that_fails_in_any_way_is_done(data):
    checking = BackgroundCheck(data)
    until(lambda: checking.findings()["done"])
    assert checking.findings()["problem"]
