"""Run the examples on two CPU processes, and look at what the Loader handed to each."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

import demoreel as dr
from demoreel.tools.demo.recording import record

EXAMPLES = Path(__file__).parents[2] / "examples"
# Runs an example unchanged, in every rank, and writes a line of its states for each loop over a Loader.
WATCHER = """
import json, os, runpy, torch, demoreel

plain_loop, plain_init = demoreel.Loader.__iter__, torch.distributed.init_process_group

def meet_in_a_file(*args, **options):  # the usual meeting place listens on every interface
    place = dict(init_method="file://" + os.path.abspath("meeting"), rank=int(os.environ["RANK"]), world_size=2)
    plain_init(*args, **options | place)

def watched_loop(loader):
    states, batches = [], 0
    for batch in plain_loop(loader):
        states, batches = states + batch["state"].tolist(), batches + 1
        if batches == len(loader):  # a trainer may not ask for more
            with open(f"rank{{torch.distributed.get_rank()}}.jsonl", "a") as log:
                print(json.dumps(states), file=log)
        yield batch

demoreel.Loader.__iter__, torch.distributed.init_process_group = watched_loop, meet_in_a_file
runpy.run_path({example!r}, run_name="__main__")
"""


def train(trainer, folder):
    (folder / "watcher.py").write_text(WATCHER.format(example=str(EXAMPLES / f"{trainer}_loop.py")))
    command = [sys.executable, "watcher.py", "reach.hdf5"]
    environment = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",  # required, but never opened
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    # What torchrun sets. Both trainers take it to mean that their processes are already launched.
    ranks = [
        subprocess.Popen(
            command,
            cwd=folder,
            env={**environment, "RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        printed = "".join(rank.communicate(timeout=300)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return printed


@pytest.mark.parametrize("trainer", ["lightning", "accelerate"])
def test_each_rank_trains_on_its_own_data(trainer, tmp_path):
    if find_spec(trainer) is None:
        pytest.skip(f"{trainer} is not installed")
    record(tmp_path / "reach.hdf5", episodes=3)
    printed = train(trainer, tmp_path)

    data = dr.open(tmp_path / "reach.hdf5", split="train")
    every_state = Counter(tuple(state) for episode in data for state in episode["obs/joint_pos"][:].tolist())
    first, second = (
        [list(map(tuple, json.loads(line))) for line in (tmp_path / f"rank{rank}.jsonl").read_text().splitlines()]
        for rank in "01"
    )
    assert len(first) == len(second) == 2
    for ours, theirs in zip(first, second, strict=True):
        assert len(ours) == len(theirs) == every_state.total() // 2
        assert Counter(ours + theirs) <= every_state
    assert set(first[0]) != set(first[1])
    before, after = map(float, re.findall(r"loss (\S+)", printed))
    assert after < before
