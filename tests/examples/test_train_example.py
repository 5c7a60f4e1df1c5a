import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from demoreel.tools.demo.simulator import Simulator

torch = pytest.importorskip("torch")

EXAMPLE = str(Path(__file__).parents[2] / "examples/train_policy.py")


@pytest.fixture
def example():
    threads = torch.get_num_threads()
    yield runpy.run_path(EXAMPLE)
    torch.set_num_threads(threads)


def test_it_learns_and_then_runs_from_the_two_saved_files(example, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(tmp_path / "run"), "--episodes=2", "--epochs=10", "--trials=2"])
    example["main"]()
    printed = capsys.readouterr().out
    first, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < 0.7 * first
    assert "untrained: reached the target in 0 of 2" in printed

    (tmp_path / "robot").mkdir()
    for name in ("recipe.json", "policy.pt"):
        shutil.copy(tmp_path / "run" / name, tmp_path / "robot")
    shutil.rmtree(tmp_path / "run")
    example["evaluate"](tmp_path / "robot", trials=2)
    assert capsys.readouterr().out.splitlines() == printed.splitlines()[-2:]


def test_a_policy_that_has_the_data_by_heart_repeats_the_demonstration(example, tmp_path):
    """So the robot's loop gives the model what training gave it, and undoes Relative and Normalize."""
    samples = example["training_samples"](tmp_path, episodes=1)
    samples.recipe.save(tmp_path / "recipe.json")
    steps = iter(range(0, len(samples), example["EXECUTED"]))

    def by_heart(image, state, tasks):
        sample = samples[next(steps)]
        np.testing.assert_allclose(state[0], sample["state"], atol=1e-3)
        assert (image[0] - torch.tensor(sample["image"])).abs().mean() < 1e-3
        assert tasks == [sample["task"]]
        return torch.tensor(sample["action"][None])

    recorded_scene = Simulator(np.random.SeedSequence([0, 0]).generate_state(1).item())
    assert example["reaches_target"](by_heart, dr.Recipe.load(tmp_path / "recipe.json").live(), recorded_scene)
