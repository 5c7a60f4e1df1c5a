"""Train a small action-chunking policy on the CPU, then run it in the demo's simulator through the saved recipe.

python examples/train_policy.py my_run
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import demoreel as dr
from demoreel.tools.demo.recording import record
from demoreel.tools.demo.render import render
from demoreel.tools.demo.simulator import Simulator

TASKS = ["reach for the red cube", "reach for the blue ball", "reach for the green cone"]
SIZE, JOINTS, POINTS = 32, 4, 4
CHUNK, EXECUTED, PATIENCE = 16, 8, 96  # steps: predicted, carried out before looking again, and allowed in all


class Policy(nn.Module):
    """Finds a few points in the frame, chosen by the task, and maps them and the joints to a chunk of actions."""

    def __init__(self):
        super().__init__()
        self.colours = nn.Sequential(nn.Linear(3, 16), nn.ReLU())
        self.sought = nn.Embedding(len(TASKS), POINTS * 16)
        self.register_buffer("grid", torch.cartesian_prod(*[torch.linspace(-3, 3, SIZE)] * 2))
        self.head = nn.Sequential(
            nn.Linear(2 * POINTS + JOINTS, 256),
            nn.ReLU(),
            nn.Linear(256, 256),
            nn.ReLU(),
            nn.Linear(256, CHUNK * JOINTS),
        )

    def forward(self, image, state, tasks):
        sought = self.sought(torch.tensor([TASKS.index(task) for task in tasks])).view(-1, POINTS, 16)
        points = (sought @ self.colours(image.flatten(2).mT).mT).softmax(-1) @ self.grid
        return self.head(torch.cat([points.flatten(1), state], 1)).view(-1, CHUNK, JOINTS)


def training_samples(folder, episodes):
    if not (recording := folder / f"reach_{episodes}.hdf5").exists():
        record(recording, episodes)
    # Resize once, and not again in every epoch.
    data = dr.open(dr.pack(dr.open(recording, split="train"), recording.with_suffix(".reel"), size=(SIZE, SIZE)))
    windows = {
        "image": dr.Window("obs/camera_image", size=(SIZE, SIZE)),
        "state": dr.Window("obs/joint_pos"),
        "task": dr.Window("task"),
        "action": dr.Window("actions", offsets=range(CHUNK)),
    }
    transforms = [
        dr.ToFloat("image", mean=0.5, std=0.25),
        dr.Relative("action", to="state", dims=["shoulder", "elbow", "wrist"]),  # the gripper stays absolute
        dr.Normalize("action"),  # fitted on the relative actions, without padding
        dr.Normalize("state"),
    ]
    return dr.Samples(data, windows, transforms)


def train(policy, samples, epochs, pool=None):
    loader = dr.Loader(samples, batch_size=64, device="cpu", pool=pool)
    optimizer = torch.optim.Adam(policy.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=epochs * len(loader))
    for epoch in range(1, epochs + 1):
        total = 0.0
        for batch in loader:
            errors = policy(batch["image"], batch["state"], batch["task"]) - batch["action"]
            loss = errors[~batch["action_is_pad"]].abs().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        if epoch in (1, epochs) or epoch % 10 == 0:
            print(f"epoch {epoch}: loss {total / len(loader):.3f}", flush=True)


@torch.no_grad()
def reaches_target(policy, live, simulator):
    """The loop of a real robot: raw observations in, joint targets out. All conventions are in the recipe."""
    live.reset()
    for step in range(PATIENCE):
        if asking := step % EXECUTED == 0:
            frame = render(simulator)  # slow, so only when the policy will look at it
        joints = simulator.observe()["joint_pos"]
        seen = live.observe({"obs/camera_image": frame, "obs/joint_pos": joints, "task": simulator.task})
        if asking:
            output = policy(torch.tensor(seen["image"][None]), torch.tensor(seen["state"][None]), [seen["task"]])
            chunk = live.commands({"action": output[0]})["action"]
        simulator.step(chunk[step % EXECUTED])
        if simulator.succeeded:
            return True
    return False


def evaluate(folder, trials):
    """Needs the two saved files, and no dataset."""
    live = dr.Recipe.load(folder / "recipe.json").live()
    untrained, trained = Policy(), Policy()
    trained.load_state_dict(torch.load(folder / "policy.pt", weights_only=True))
    # Recordings seed their scenes with 32-bit numbers, so these are new.
    seeds = range(2**32, 2**32 + trials)
    for name, policy in {"untrained": untrained, "trained": trained}.items():
        reached = sum(reaches_target(policy, live, Simulator(seed)) for seed in seeds)
        print(f"{name}: reached the target in {reached} of {trials} new scenes", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the recording, the recipe and the weights")
    parser.add_argument("--episodes", type=int, default=90)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pool", type=int, help="draw batches from a pool of so many samples, as for video")
    options = parser.parse_args()

    torch.set_num_threads(1)  # the model is tiny; other cores are better spent on loading
    torch.manual_seed(options.seed)
    samples, policy = training_samples(options.folder, options.episodes), Policy()
    train(policy, samples, options.epochs, options.pool)
    samples.recipe.save(options.folder / "recipe.json")
    torch.save(policy.state_dict(), options.folder / "policy.pt")
    evaluate(options.folder, options.trials)


if __name__ == "__main__":
    main()
