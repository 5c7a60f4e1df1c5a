"""Listen on a port, and serve until the process is told to stop."""

import logging
import os
import signal
import socket
import warnings
from collections.abc import Callable

from demoreel.errors import DataWarning, needing_extra
from demoreel.viewer.pages import Viewed

with needing_extra("view", "The viewer"):
    import waitress

    from demoreel.viewer.guard import Guard
    from demoreel.viewer.routes import application

_USUAL_PORT = 8642
_THREADS = 8  # a browser opens six connections
_LARGEST_REQUEST = 1 << 16


def serve(viewed: Viewed, host: str, port: int | None, on_ready: Callable[[str], None]) -> None:
    """Ends only with the process. `on_ready` is given the address. With no port, the usual one, or any free one."""
    with _listening(host, port) as listener:
        address, port = listener.getsockname()[:2]
        guard = Guard.for_listening(host, address)
        server = waitress.create_server(
            application(viewed, guard),
            sockets=[listener],
            threads=_THREADS,
            max_request_body_size=_LARGEST_REQUEST,
            ident="demoreel",
        )
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # requests that wait their turn are no news
        warnings.simplefilter("ignore", DataWarning)  # said once at the start; tools would repeat them at each request
        _end_on_signals(viewed)
        name = socket.gethostname() if address in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        on_ready(f"http://{name}:{port}/?token={guard.token}")
        server.run()


def _end_on_signals(viewed: Viewed) -> None:
    """At once. An exception could be swallowed where it lands, and an orderly exit waits for every stalled read."""

    def end(*_: object) -> None:
        viewed.marks.close()
        os._exit(0)

    signal.signal(signal.SIGTERM, end)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is for a script's background jobs
        signal.signal(signal.SIGINT, end)


def _listening(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, _USUAL_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return _listening(host, 0)
        cause = str(error.strerror).partition(" (while")[0]
        raise OSError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port.") from error
