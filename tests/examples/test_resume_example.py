"""Run the example under torchrun, kill all three processes, and run it again."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from demoreel.tools.demo.recording import record

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and loopback interface")

EXAMPLE = Path(__file__).parents[2] / "examples/resume_with_torchrun.py"
SAVE_EVERY = 3


def start(folder, name, checkpoint, steps):
    # They meet in files, as torchrun's usual meeting place listens on every interface.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / name}.agent"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting]
    flags = [f"--steps={steps}", f"--save-every={SAVE_EVERY}", f"--init-method=file://{folder / name}.ranks"]
    return subprocess.Popen(
        [*torchrun, EXAMPLE, folder / "reach.hdf5", folder / checkpoint, *flags],
        env={**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        text=True,
    )


def finished(torchrun):
    with torchrun:
        try:
            printed = torchrun.communicate(timeout=600)[0]
        finally:
            torchrun.terminate()  # which it passes on to its ranks
    assert torchrun.returncode == 0
    return printed


def killed_after(torchrun, step):
    printed = ""
    with torchrun:
        try:
            while f"rank 0 step {step}:" not in printed and (line := torchrun.stdout.readline()):
                printed += line
        finally:
            torchrun.kill()
            for rank in re.findall(r"is process (\d+)", printed):  # each has a process group of its own
                with suppress(ProcessLookupError):
                    os.kill(int(rank), signal.SIGKILL)
        printed += torchrun.stdout.read()  # ends once all three are gone
    assert torchrun.returncode == -signal.SIGKILL
    return printed


def results(printed):
    found = re.findall(r"rank (\d) step (\d+): batch (\w+), loss (\S+)", printed)
    return {(int(rank), int(step)): (batch, loss) for rank, step, batch, loss in found}


def test_a_killed_run_resumes_to_the_same_batches_and_weights(tmp_path):
    record(tmp_path / "reach.hdf5", episodes=3)  # about five steps to an epoch
    before = results(killed_after(start(tmp_path, "first", "killed.pt", 10**9), step=2 * SAVE_EVERY + 1))
    saved = torch.load(tmp_path / "killed.pt", weights_only=True)
    assert saved["step"] >= 2 * SAVE_EVERY
    steps = saved["step"] + 12
    after = results(finished(start(tmp_path, "second", "killed.pt", steps)))
    whole = results(finished(start(tmp_path, "third", "whole.pt", steps)))

    assert len({batch for batch, _ in whole.values()}) == 2 * steps
    assert before.items() <= whole.items()
    assert after == {(rank, step): result for (rank, step), result in whole.items() if step > saved["step"]}
    resumed, unbroken = (torch.load(tmp_path / name, weights_only=True) for name in ("killed.pt", "whole.pt"))
    assert resumed["loader"] == unbroken["loader"]
    assert resumed["loader"]["epoch"] > saved["loader"]["epoch"]
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)
