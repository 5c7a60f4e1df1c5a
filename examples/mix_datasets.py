"""Mix an RLDS and a LeRobot dataset that differ in rate, action width, units and cameras. Needs no torch.

python examples/mix_datasets.py bridge/1.0.0 so101 --rlds-fps 5
"""

import argparse

import numpy as np

import demoreel as dr

CHUNK, RATE, SIZE = 4, 5, (96, 96)


def samples_of(data, cameras, state, action):
    """Each dataset maps its own fields to the names that the model knows, and is fitted on its own values."""
    windows = {
        **{name: dr.Window(field, size=SIZE) for name, field in cameras.items()},
        "state": dr.Window(state),
        # In seconds, so that a chunk spans the same time at any rate. Skipping steps suits targets, but not deltas.
        "action": dr.Window(action, seconds=np.arange(CHUNK) / RATE),
        "task": dr.Window("task"),
    }
    return dr.Samples(data, windows, [dr.Normalize("action", "quantile"), dr.Normalize("state")])


def numbers(values):
    return " ".join(f"{value:.3g}" for value in values)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rlds")
    parser.add_argument("lerobot")
    parser.add_argument("--rlds-fps", type=float, required=True, help="RLDS does not record its rate")
    parser.add_argument("--rlds-camera", default="observation/image_0")
    parser.add_argument("--rlds-action", default="action")
    parser.add_argument("--lerobot-camera", default="observation.images.wrist")
    options = parser.parse_args()

    rlds, lerobot = dr.open(options.rlds, split="train", fps=options.rlds_fps), dr.open(options.lerobot)
    members = [
        samples_of(rlds, {"scene": options.rlds_camera}, "observation/state", options.rlds_action),
        samples_of(lerobot, {"wrist": options.lerobot_camera}, "observation.state", "action"),
    ]
    mix = dr.Mix(members, weights=[1, 3])
    batch = next(iter(dr.Loader(mix, batch_size=64, seed=0)))

    print(mix)
    for key, values in batch.items():
        print(f"  {key:<19}{np.shape(values)}")
    for number, (data, recipe) in enumerate(zip([rlds, lerobot], mix.recipes, strict=True)):
        own = batch["dataset_index"] == number
        first = own.argmax()
        missing = [camera for camera in ("scene", "wrist") if batch[f"{camera}_is_missing"][first]]
        # Each dataset's recipe undoes its own statistics, and the widening.
        restored = recipe.invert({"action": batch["action"][first]})
        print(f"{data.format} at {data.fps:g} Hz: {own.sum()} of this batch, such as {batch['task'][first]!r}")
        print(f"  masked: cameras {missing}, action dimensions {np.flatnonzero(batch['action_dim_is_pad'][first])}")
        print(f"  action for the model: {numbers(batch['action'][first, 0])}")
        print(f"  action as recorded:   {numbers(restored['action'][0])}")


if __name__ == "__main__":
    main()
