"""Datasets straight from arrays, for tests of what comes after the readers."""

import numpy as np

import demoreel as dr
from builders import hdf5


def dataset(path, episodes, names=None, **options):
    """`episodes` is a list of {field: values}. One field is named "action"; `names` gives dimension names by field."""
    arrays, attributes = {}, {}
    for number, episode in enumerate(episodes):
        for key, values in episode.items():
            arrays[f"data/demo_{number}/{key}"] = np.asarray(values)
            if key in (names or {}):
                attributes[f"data/demo_{number}/{key}"] = {"names": names[key]}
    return dr.open(hdf5.write(path if path.suffix else path / "data.hdf5", arrays, attributes), **options)


def counting(path, lengths, **options):
    """Step `s` of episode `e` has the observation 100 e + s, and an action that is 10 more."""
    values = [100 * number + np.arange(steps, dtype=np.float32)[:, None] for number, steps in enumerate(lengths)]
    return dataset(path, [{"obs": own, "action": own + 10} for own in values], **options)


def arm(path, lengths=(9, 6, 12), seed=0, width=7, camera=(12, 16), **options):
    """A state that wanders, an action near it, and a camera."""
    rng, episodes = np.random.default_rng(seed), []
    for steps in lengths:
        state = rng.normal(size=(steps, width)).cumsum(axis=0).astype(np.float32)
        episodes.append({"state": state, "action": state + rng.normal(0, 0.1, state.shape).astype(np.float32)})
        if camera:
            episodes[-1]["image"] = rng.integers(256, size=(steps, *camera, 3), dtype=np.uint8)
    return dataset(path, episodes, **options)


def everything(samples):
    return samples.take(range(len(samples)))


def assert_same_batch(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, values in theirs.items():
        np.testing.assert_array_equal(ours[key], values, err_msg=key, strict=True)
