"""Listen on a port, and serve until the process is told to stop."""

import html
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
import warnings
import webbrowser
from collections.abc import Callable
from pathlib import Path

from demoreel.errors import DataWarning, needing_extra
from demoreel.viewer.state import ViewerState

with needing_extra("view", "The viewer"):
    import waitress

    from demoreel.viewer.guard import Guard
    from demoreel.viewer.routes import RenewingApplication

_USUAL_PORT = 8642
_THREADS = 8  # a browser opens six connections
_LARGEST_REQUEST = 1 << 20  # a mark with thousands of subtasks

_SECONDS_FOR_BROWSER = 60  # to start, and to read the file that sends it to the viewer


def serve(state: ViewerState, host: str, port: int | None, on_ready: Callable[[str], None]) -> None:
    """Serve until the process ends, and tell `on_ready` the address. With no port, take the usual or any free one."""
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        guard = Guard.for_listening(host, address)
        server = waitress.create_server(
            RenewingApplication(state, guard),
            sockets=[listener],
            threads=_THREADS,
            max_request_body_size=_LARGEST_REQUEST,
            ident="demoreel",
        )
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # requests that wait their turn are no news
        warnings.simplefilter("ignore", DataWarning)  # said once at the start; tools would repeat them at each request
        _end_on_signals(state)
        name = socket.gethostname() if address in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        on_ready(f"http://{name}:{port}/?token={guard.token}")
        server.run()


def _end_on_signals(state: ViewerState) -> None:
    """Exit at once on a signal. An exception could be swallowed, and an orderly exit waits for stalled reads."""

    def end(*_: object) -> None:
        state.marks.close()
        os._exit(0)

    signal.signal(signal.SIGTERM, end)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is for a script's background jobs
        signal.signal(signal.SIGINT, end)


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, _USUAL_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return _listen(host, 0)
        cause = str(error.strerror).partition(" (while")[0]
        raise OSError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port.") from error


def open_browser(address: str) -> None:
    """Open the address in a browser, but only at a desktop. Elsewhere, Python would start a text browser."""
    has_screen = sys.platform != "linux" or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
    if sys.stdout.isatty() and has_screen and "SSH_CONNECTION" not in os.environ:
        threading.Thread(target=_send_browser_to, args=(address,), daemon=True).start()  # some browsers block


def _send_browser_to(address: str) -> None:
    """Pass the address in a private file, as Jupyter does, since every user can read a command line."""
    with tempfile.TemporaryDirectory(prefix="demoreel-") as folder:
        page, link = Path(folder, "open.html"), html.escape(address)
        page.write_text(f'<meta http-equiv="refresh" content="0;url={link}"><a href="{link}">Open the viewer</a>')
        webbrowser.open(page.as_uri())
        time.sleep(_SECONDS_FOR_BROWSER)
