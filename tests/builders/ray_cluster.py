"""A real Ray cluster of two nodes on this machine, kept off the network.

Left alone, Ray reports usage and asks cloud metadata addresses where it runs, both even with reports off, and finds
its own address by aiming a socket at a public one. The settings below stop each, and where the machine allows it, all
runs in a network namespace that holds only loopback.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from builders.processes import tethered
from builders.servers.isolation import isolated_environment
from demoreel.cluster.connecting import without_usage_reporter

_MARK = "DEMOREEL_TEST_RAY_IS_ISOLATED"
_NETWORK = ["unshare", "--map-root-user", "--net"]
_PROCESSES = ["--pid", "--fork", "--kill-child", "--mount-proc"]  # so that none can outlive the run
_RAISE_LOOPBACK = """
import fcntl, socket, struct, subprocess, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
sys.exit(subprocess.call(sys.argv[1:]))
"""


def _namespace():
    """What to put before a command. Nothing, if this machine allows no namespace."""
    for options in (_NETWORK + _PROCESSES, _NETWORK):
        prefix = [*options, sys.executable, "-c", _RAISE_LOOPBACK]
        with suppress(OSError, subprocess.SubprocessError):
            subprocess.run([*prefix, "true"], check=True, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
            return prefix
    return []


def run_isolated(command, seconds):
    """Returns the exit status, or None if time ran out, and all that was printed."""
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="r", ignore_cleanup_errors=True) as name:  # short, for sockets
        home = Path(name)
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # so no metadata address is asked
        inherited = isolated_environment(home)
        environment = {name: value for name, value in inherited.items() if not name.startswith(("RAY_", "PYTEST_"))}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of Ray's many processes may compile all of Ray
        environment |= {
            _MARK: "1",
            "HOME": name,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, [Path(__file__).parents[1], *sys.path[1:]])),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: a node's address is 127.0.0.1, with no search
            "RAY_TMPDIR": name,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # or it would report that reports are off
            # On a loaded machine, slow is not dead.
            "RAY_health_check_failure_threshold": "100",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_raylet_start_wait_time_s": "180",
            "RAY_worker_register_timeout_seconds": "180",
        }
        status = None
        with (
            (home / "output").open("wb") as output,
            tethered([*_namespace(), *command], env=environment, stdout=output, stderr=output) as process,
            suppress(subprocess.TimeoutExpired),
        ):
            status = process.wait(seconds)
        return status, (home / "output").read_text(errors="replace")


class TwoNodes(NamedTuple):
    address: str
    caches: list[Path]


@contextmanager
def two_nodes(folder):
    """Each has one core and a cache of its own. The second claims a GPU."""
    assert os.environ.get(_MARK), "Start Ray only in a process that `run_isolated` has started."
    from ray.cluster_utils import Cluster

    cluster, caches = Cluster(), [folder / "cache-0", folder / "cache-1"]
    try:
        for number, cache in enumerate(caches):
            with pytest.MonkeyPatch.context() as patch, without_usage_reporter():
                patch.setenv("DEMOREEL_CACHE", str(cache))
                of_head = {} if number else {"include_dashboard": False, "no_monitor": True}
                cluster.add_node(False, num_cpus=1, num_gpus=number, node_ip_address="127.0.0.1", **of_head)
        cluster.wait_for_nodes(180)
        yield TwoNodes(cluster.address, caches)
    finally:
        cluster.shutdown()
