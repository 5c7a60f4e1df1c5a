"""Run the examples in docstrings, and write the datasets that they open."""

import contextlib
import doctest
import inspect
import os

import numpy as np

import demoreel as dr
from builders import hdf5, scenes

STEPS = 20
ON_RAY = (dr.on_ray, dr.ray_dataset)


def write_datasets(folder):
    """Each arm in demos.hdf5 moves along x by 0.25 a step, and its action is the state of the step after."""
    arrays, attributes = {}, {"data": {"fps": 10}}
    for number in range(4):
        states = np.zeros((STEPS + 1, 7), np.float32)
        states[:, 0], states[:, 1] = np.arange(STEPS + 1) / 4, number
        states[:10, 6], states[10, 6] = 1, 0.5  # the gripper closes halfway
        images = hdf5.frames(STEPS, number, (48, 64, 3))
        values = {"state": states[:-1], "action": states[1:].copy(), "image": images}
        arrays |= {f"data/demo_{number}/{key}": own for key, own in values.items()}
        attributes[f"data/demo_{number}"] = {"task": "lift the cube"}
    hdf5.write(folder / "demos.hdf5", arrays, attributes)
    arrays["data/demo_1/action"][5] = np.nan
    hdf5.write(folder / "broken.hdf5", arrays, attributes)
    scenes.write_task(folder / "scenes", {1: 8, 2: 8})
    scenes.write_task(folder / "wild_scenes", {1: 8, 2: 8}, in_the_wild=True)


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()  # noqa: PTH109
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def run_examples(thing, folder):
    """Run the examples in one docstring, in a folder that holds the datasets."""
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(thing), {"dr": dr, "np": np}, repr(thing), None, 0)
    report = []
    with inside(folder):
        runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
        failed, tried = runner.run(test, out=report.append)
    assert tried and not failed, "".join(report)
