"""Run `lerobot-train` or `demoreel train lerobot`, and note each step's exact loss, which the log rounds.

Usage: python recorded_training.py LOSSES KILL_AFTER lerobot|demoreel FLAGS...
Each process appends to LOSSES.<rank>. After KILL_AFTER steps, unless that is 0, it is killed.
"""

import os
import signal
import sys
from unittest.mock import patch

import offline  # noqa: F401


def train(program, flags, note):
    """Call `note(loss, batch)` after each step."""
    from lerobot.scripts import lerobot_train as script

    from demoreel.cli import main

    update = script.update_policy

    def noting(metrics, policy, batch, *others, **keywords):
        result = update(metrics, policy, batch, *others, **keywords)
        note(metrics.loss.val, batch)
        return result

    flags = list(map(str, flags))
    with patch.object(script, "update_policy", noting), patch.object(sys, "argv", ["lerobot-train", *flags]):
        if program == "lerobot":
            return script.main()
        try:
            main(["train", "lerobot", *flags])
        except SystemExit as stop:
            if stop.code:
                raise SystemExit(stop.code) from None


if __name__ == "__main__":
    losses, kill_after, program, *flags = sys.argv[1:]
    steps = []

    def note(loss, batch):
        with open(f"{losses}.{os.environ.get('RANK', 0)}", "a") as file:  # noqa: PTH123
            print(repr(loss), file=file)
        steps.append(loss)
        if len(steps) == int(kill_after):
            os.kill(os.getpid(), signal.SIGKILL)

    train(program, flags, note)
