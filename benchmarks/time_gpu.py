"""Time feeding a GPU with 1 to 16 threads: the loader alone, and the share of time that a ResNet-18's training waits.

The samples are a camera's frames, cropped, jittered and converted to float, and a chunk of actions. The share compares
the training loop with the same steps on one batch that is already on the GPU, so it includes waits for the GIL.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import repeat

import timing
import torch
from torch import nn

import demoreel as dr

CHUNK = 16


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.path = nn.Sequential(convolution(before, after, 3, stride), nn.ReLU(), convolution(after, after, 3, 1))
        self.shortcut = nn.Identity() if stride == 1 else convolution(before, after, 1, stride)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return (self.path(values) + self.shortcut(values)).relu()


def convolution(before: int, after: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after))


def resnet18(outputs: int) -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, outputs)]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


def seconds_each(step: Callable, batches: Iterator, device: torch.device, seconds: float) -> float:
    def run(limit: float) -> float:
        count, began = 0, time.perf_counter()
        while count < timing.WARM_UP_BATCHES or time.perf_counter() - began < limit:
            step(next(batches))
            count += 1
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - began) / count

    run(seconds / 4)  # uses up what was made ahead
    return run(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="any dataset with a colour camera and an action")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--size", type=int, default=224, help="the side of the crops")
    parser.add_argument("--pool", help="such as 2GB, for video")
    parser.add_argument("--seconds", type=float, default=10, help="that each figure is timed")
    args = parser.parse_args()

    data = dr.open(args.path)
    camera = next(key for key, field in data.fields.items() if field.kind == "image")
    windows = {"image": dr.Window(camera), "action": dr.Window(data.roles.action[0], range(CHUNK))}
    transforms = [
        dr.RandomCrop("image", (args.size, args.size), scale=(0.8, 1.0), ratio=(0.9, 1.1)),
        dr.ColorJitter("image", brightness=0.1, contrast=0.1, saturation=0.1, hue=0.05),
        dr.ToFloat("image", mean=0.45, std=0.225),
        dr.Normalize("action"),
    ]
    samples = dr.Samples(data, windows, transforms)
    options = {"batch_size": args.batch_size, "drop_last": True, "device": args.device}
    resident = next(iter(dr.Loader(samples, shuffle=False, **options)))
    model = resnet18(resident["action"][0].numel()).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters())

    def train(batch: dict) -> None:
        with torch.autocast(args.device.type, torch.bfloat16, enabled=args.device.type == "cuda"):
            predicted = model(batch["image"])
        optimizer.zero_grad()
        nn.functional.mse_loss(predicted.float(), batch["action"].flatten(1).float()).backward()
        optimizer.step()

    alone = seconds_each(train, repeat(resident), args.device, args.seconds)
    name = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device
    print(f"On {name}, the step alone takes {args.batch_size / alone:,.0f} samples/s.\n")
    print("| threads | loader alone, samples/s | training, samples/s | waiting |\n| --- | --- | --- | --- |")
    for threads in args.threads:
        loader = dr.Loader(samples, threads=threads, pool=args.pool, **options)
        with closing(timing.endless(loader)) as batches:
            loading, fed = (seconds_each(step, batches, args.device, args.seconds) for step in (len, train))
        speeds = " | ".join(f"{args.batch_size / each:,.0f}" for each in (loading, fed))
        print(f"| {threads} | {speeds} | {max(0, 1 - alone / fed):.0%} |", flush=True)


if __name__ == "__main__":
    main()
