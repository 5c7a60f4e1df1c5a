"""The viewer's application without a socket, and the viewer as users run it."""

import json
import os
import signal
import struct
import subprocess
import sys
from contextlib import contextmanager

from demoreel.viewer.guard import Guard
from demoreel.viewer.marking import MarksFile
from demoreel.viewer.routes import application
from demoreel.viewer.viewed import Viewed

_SECONDS_TO_END = 60


def client(data, recipe=None, guard=None, **open_options):
    marks = MarksFile(data, data.path.with_name("marks.json"))
    viewed = Viewed(data, str(data.path), open_options, marks, recipe)
    return application(viewed, guard or Guard.for_listening("127.0.0.1", "127.0.0.1")).test_client()


def parts_of(response):
    """The header and the parts of a binary answer."""
    assert response.status_code == 200, response.text
    end = 4 + struct.unpack_from("<I", response.data)[0]
    header = json.loads(response.data[4:end])
    return header, [response.data[end : (end := end + size)] for size in header["sizes"]]


@contextmanager
def running(*arguments, port=0):
    """Yields the address, without its last slash, and the process."""
    command = [sys.executable, "-m", "demoreel", "view", *map(str, arguments), "--port", str(port)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, preexec_fn=_heed_signals if os.name == "posix" else None) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:"), process.communicate(timeout=_SECONDS_TO_END)
            yield address.rstrip("/"), process
        finally:
            process.terminate()
            try:
                process.wait(_SECONDS_TO_END)
            finally:
                process.kill()


def _heed_signals():
    """As at a terminal. What a script starts in the background ignores Ctrl-C, and passes that on to its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
