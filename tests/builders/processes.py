"""Servers that cannot outlive the tests, even if the process that runs those is killed."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

# A subshell waits for the end of its input, which comes when the starter dies, and then kills the process group.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill -9 0) & exec "$@" </dev/null 3<&-'


@contextmanager
def tethered(command, **options):
    """Run `command` in a process group of its own, which ends with the block or with this process."""
    shell = ["/bin/sh", "-c", _TETHER, "sh", *command]
    with subprocess.Popen(shell, stdin=subprocess.PIPE, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
