"""The viewer's application without a socket, and the viewer as users run it."""

import json
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from builders.processes import tethered
from demoreel.dataset.view import view_of
from demoreel.viewer.guard import Guard
from demoreel.viewer.marking import MarksFile
from demoreel.viewer.routes import application
from demoreel.viewer.state import ViewerState

PATIENCE = 60  # seconds
# What a script starts in the background ignores Ctrl-C, and passes that on. A preexec_fn could deadlock among threads.
_AS_AT_A_TERMINAL = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "pthread_sigmask"):
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
runpy.run_module("demoreel", run_name="__main__")
"""


def client(data, recipe=None, guard=None, **open_options):
    marks = MarksFile(view_of(data), data.path.with_name("marks.json"))
    viewed = ViewerState(view_of(data), str(data.path), open_options, marks, recipe)
    return application(viewed, guard, "viewer").test_client() if guard else client_of(viewed)


def client_of(viewed):
    """One that sends the token."""
    guard = Guard.for_listening("127.0.0.1", "127.0.0.1")
    client = application(viewed, guard, "viewer").test_client()
    client.environ_base["HTTP_AUTHORIZATION"] = f"token {guard.token}"
    return client


def saved_marks(file):
    """By episode, without the checksums."""
    stored = json.loads(file.read_text())["episodes"]
    return {name: {key: value for key, value in mark.items() if key != "content"} for name, mark in stored.items()}


def write_marks(file, entries):
    """As a script would. The viewer must never find half a file."""
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps({"format": "demoreel-marks", "version": 3, "episodes": entries}))
    draft.replace(file)


def parts_of(response):
    """The header and the parts of a binary answer."""
    assert response.status_code == 200, response.text
    end = 4 + struct.unpack_from("<I", response.data)[0]
    header = json.loads(response.data[4:end])
    return header, [response.data[end : (end := end + size)] for size in header["sizes"]]


class Running(NamedTuple):
    address: str  # without its last slash and the token
    process: subprocess.Popen
    errors: Path
    token: str

    def at(self, route="/"):
        return f"{self.address}{route}{'&' if '?' in route else '?'}token={self.token}"


@contextmanager
def running(*arguments, port=0):
    """Its output goes to files: a pipe that is full, or that stays silent, would block for ever."""
    command = [sys.executable, "-c", _AS_AT_A_TERMINAL, "view", *map(str, arguments), "--port", str(port)]
    with tempfile.TemporaryDirectory() as folder:
        output, errors = Path(folder, "output"), Path(folder, "errors")
        with (
            output.open("w") as stdout,
            errors.open("w") as stderr,
            tethered(command, stdout=stdout, stderr=stderr) as process,
        ):
            until(lambda: output.read_text().endswith("\n") or process.poll() is not None)
            assert output.read_text().startswith("http://127.0.0.1:"), errors.read_text()
            address, token = output.read_text().strip().split("/?token=")
            yield Running(address, process, errors, token)


def until(find):
    """What `find` returns, once that is true."""
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        assert time.monotonic() < deadline, f"Waited {PATIENCE} s in vain."
        time.sleep(0.05)
    return found
