"""Train on two processes with checkpoints. Kill it at any moment and run it again: the same batches follow.

demoreel demo my_demo && torchrun --nproc-per-node 2 examples/resume_with_torchrun.py my_demo checkpoint.pt
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist

import demoreel as dr

SIZE, CHUNK, JOINTS = (16, 16), 8, 4


def make_loader(path):
    windows = {
        "image": dr.Window("obs/camera_image"),
        "goal": dr.Window("obs/camera_image", origin="goal"),
        "action": dr.Window("actions", offsets=range(CHUNK)),
    }
    # Goals and augmentations follow from the seed, the epoch and the sample, so there is no random state to save.
    transforms = [
        dr.RandomCrop(["image", "goal"], SIZE),
        dr.ColorJitter(["image", "goal"], brightness=0.2, hue=0.05),
        dr.ToFloat(["image", "goal"], mean=0.5),
        dr.Normalize("action"),
    ]
    samples = dr.Samples(dr.open(path, split="train"), windows, transforms, goal=dr.Goal("uniform"))
    return dr.Loader(samples, batch_size=16, seed=0, device="cpu")  # it finds its rank in torch.distributed


def save_whole(checkpoint, path):
    """A kill leaves the old file or the new one, never half of one."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def digest(batch):
    return hashlib.sha256(b"".join(values.numpy().tobytes() for values in batch.values())).hexdigest()[:12]


def say(text):
    print(f"rank {dist.get_rank()} {text}\n", end="", flush=True)  # in one write, so that ranks do not share a line


def endless(loader):
    while True:
        yield from loader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--init-method", default="env://", help="where the processes meet")
    options = parser.parse_args()

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=options.init_method, rank=rank, world_size=world_size)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2 * 3 * SIZE[0] * SIZE[1], CHUNK * JOINTS))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    loader = make_loader(options.dataset)
    parts, done = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if options.checkpoint.exists():
        checkpoint = torch.load(options.checkpoint, weights_only=True)
        done = checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
    say(f"is process {os.getpid()}, and starts after step {done}")

    # The range comes first: the other way round, zip would take a batch that is never trained on.
    for step, batch in zip(range(done + 1, options.steps + 1), endless(loader), strict=False):
        predicted = model(torch.cat([batch["image"], batch["goal"]], 1).flatten(1)).view_as(batch["action"])
        loss = (predicted - batch["action"])[~batch["action_is_pad"]].square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        say(f"step {step}: batch {digest(batch)}, loss {loss.item():.6f}")
        if rank == 0 and (step % options.save_every == 0 or step == options.steps):
            # The loader's state is the same on every rank, so one copy serves them all.
            save_whole({"step": step} | {name: part.state_dict() for name, part in parts.items()}, options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
