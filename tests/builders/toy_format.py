"""A format as another package would add it: a `.toy` file is a NumPy archive of `lengths` and an array for each field.

Tests of what lies above the readers use it, so that they do not depend on any one of them.
"""

import numpy as np
import pytest

from demoreel.plugins import Fault, Format, Option, Recording, register

NAME = "toy"
LENGTHS = [5, 3, 7, 4]
STARTS = np.cumsum([0, *LENGTHS])


class Toy(Format):
    title = "toy files (*.toy)"
    gain = Option(int, "What the actions are multiplied by: 1 or more.", 1, valid=lambda gain: gain >= 1)

    def recognizes(self, path):
        return path.suffix == ".toy"

    def read(self, path):
        with path.open("rb") as file:
            arrays = dict(np.load(file))
        lengths, cut = arrays.pop("lengths"), arrays.pop("cut")
        arrays["action"] *= self.gain
        starts, episodes = np.cumsum([0, *lengths]), {}
        for number, length in enumerate(lengths):
            episode = {key: values[starts[number] :][:length] for key, values in arrays.items()}
            if number in cut:
                episode["camera"] = episode["camera"][:1]
            episodes[f"run_{number}"] = episode | {"blob": object()}
        ids = list(episodes)
        return Recording(
            episodes,
            time_key="time" if "time" in arrays else None,
            splits={"train": ids[:-1], "val": ids[-1:]},
            meta={id: {"number": number} for number, id in enumerate(ids)},
            notes=["Frames are RGB. If they are not, pass channel_order='bgr'."],
        )

    def check(self, path, deep):
        if deep and self.gain > 99:
            yield Fault("Its actions are beyond the robot's reach.", episode="run_1", field="action")


def write(path, lengths=LENGTHS, cut=(), **more):
    """Returns the arrays. The camera of each episode in `cut` has only its first frame."""
    rng, steps = np.random.default_rng(0), sum(lengths)
    arrays = {
        "action": rng.normal(size=(steps, 2)).astype(np.float32),
        "state": rng.normal(size=(steps, 3)),
        "camera": rng.integers(0, 256, (steps, 6, 8, 3), np.uint8),
        **more,
    }
    with path.open("wb") as file:
        np.savez(file, lengths=lengths, cut=np.array(cut, int), **arrays)
    return arrays


@pytest.fixture(scope="module", autouse=True)
def installed():
    """A test module gets the format with `installed = toy_format.installed`."""
    register(NAME, Toy)
