"""A test process that dies leaves no server behind."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

from builders import episodes
from builders.viewer import until

KILLED_WORKER = """
import os, signal, sys
sys.path.insert(0, sys.argv[1])
from builders.viewer import running
with running(sys.argv[2], "--marks", sys.argv[3]) as viewer:
    print(viewer.address.rpartition(":")[2], flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_viewer_ends_with_the_test_process_that_started_it(tmp_path):
    arguments = [Path(__file__).parents[1], episodes.counting(tmp_path, [3]).path, tmp_path / "marks.json"]
    worker = subprocess.run([sys.executable, "-c", KILLED_WORKER, *arguments], capture_output=True, text=True)
    assert worker.returncode == -signal.SIGKILL, worker.stderr

    def is_refused():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", int(worker.stdout))) != 0

    until(is_refused)
