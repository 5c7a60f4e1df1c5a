"""Connect to a Ray cluster, or start one."""

import logging
import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from demoreel.errors import ClusterError, needing_extra
from demoreel.runtime.executors import using

_HOST_AND_PORT = re.compile(r"(?:ray://)?\[?([^/\s]+?)\]?:([0-9]{1,5})")
_SECONDS_TO_ANSWER = 10


@contextmanager
def on_ray(address: str | None = None) -> Iterator[None]:
    """Within this block, `open`, `pack`, `convert`, `embed`, `stats` and `check` do their heavy work on Ray.

    Their results are those of a local run. Every node needs this release of demoreel, and must see the source and the
    output under the same paths.

    A connection that the block made is closed at its end.

    Args:
        address: The cluster's, such as "head:6379". With none: the cluster that this process is connected to, or else
            the one that `ray.init()` finds, or else a new one on this machine.

    Raises:
        RuntimeError: If the cluster itself fails.

    Examples:
        >>> with dr.on_ray():
        ...     found = dr.stats("demos.hdf5")
        >>> found["action"].mean.shape
        (7,)
    """
    is_ours = connect(address)
    import ray

    from demoreel.cluster.executor import RayExecutor

    try:
        with using(RayExecutor()):
            yield
    finally:
        if is_ours:
            ray.shutdown()


def connect(address: str | None) -> bool:
    """Connect unless this process is connected, and tell whether it had to."""
    if not (address in (None, "auto", "local") or (isinstance(address, str) and _host_and_port(address))):
        raise ValueError(f"A Ray address is HOST:PORT, ray://HOST:PORT, 'auto' or 'local', not {address!r}.")
    with needing_extra("ray", "Work on a cluster"):
        import ray
    if ray.is_initialized():
        if address not in (None, "auto") and address != (current := ray.get_runtime_context().gcs_address):
            raise ValueError(
                f"This process is connected to Ray at {current}, not {address}. Give no address to use it."
            )
        return False
    _require_answer(address or os.environ.get("RAY_ADDRESS", ""))
    try:  # workers' output would land in stdout, among a command's results
        with without_usage_reporter():
            ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except (RuntimeError, OSError) as error:  # such as for another version of Ray or Python
        raise ClusterError(f"Ray cannot be used: {error}") from error
    return True


@contextmanager
def without_usage_reporter() -> Iterator[None]:
    """Keep a Ray that starts in the block from starting its API server, unless the user has asked for usage reports.

    This is the one place where demoreel replaces a private function of Ray. With no dashboard, that server
    only reports usage. Even with reports off it asks three clouds' metadata addresses where it runs, and Ray has no
    setting against that. Ray runs without it, as it does when the server fails to start.
    """
    services: Any = sys.modules.get("ray._private.services")
    start_api_server = getattr(services, "start_api_server", None)
    if os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0") != "0" or start_api_server is None:
        yield
        return
    services.start_api_server = lambda *_, **__: (None, None)
    try:
        yield
    finally:
        services.start_api_server = start_api_server


def _host_and_port(address: str) -> tuple[str, int] | None:
    match = _HOST_AND_PORT.fullmatch(address)
    return (match[1], int(match[2])) if match and int(match[2]) < 1 << 16 else None


def _require_answer(address: str) -> None:
    """Fail soon if nothing listens at the address. Ray itself would try for many minutes."""
    if place := _host_and_port(address):
        try:
            socket.create_connection(place, _SECONDS_TO_ANSWER).close()
        except OSError as error:
            cause = error.strerror or "No answer"
            raise ClusterError(f"Ray cannot be reached at {address}: {cause}. Is its head node up?") from None
