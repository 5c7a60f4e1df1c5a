"""compat.chunk_act_obs equals the TensorFlow original, on arrays and inside tf.data."""

from functools import partial

import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import reference_program

from demoreel.compat import chunk_act_obs

original = reference_program("chunk_act_obs.py").chunk_act_obs
SIZES = st.fixed_dictionaries(
    {
        "backward_windows_size": st.integers(0, 4),
        "backward_delta": st.integers(0, 3),
        "forward_window_size": st.integers(0, 9),
    }
)


def trajectory(length, with_goals, with_mask, seed=0):
    rng = np.random.default_rng(seed)
    cameras = {"top": rng.integers(0, 256, (length, 2, 2, 3), np.uint8)}
    words = np.array([b"word %d" % step for step in range(length)], object)
    traj = {
        "observation": {"state": rng.normal(size=(length, 2)), "cameras": cameras, "words": words},
        "action": rng.normal(size=(length, 3)).astype(np.float32),
        "task": {"timestep": rng.integers(0, length, length, np.int32)} if with_goals else {"words": words},
    }
    return {**traj, "absolute_action_mask": rng.random((length, 3)) < 0.5} if with_mask else traj


def from_original(traj, sizes):
    chunked = original(tf.nest.map_structure(tf.constant, traj), **sizes)
    return tf.nest.map_structure(lambda tensor: tensor.numpy(), chunked)


def assert_same(ours, theirs):
    tf.nest.map_structure(partial(np.testing.assert_array_equal, strict=True), ours, theirs)


@settings(max_examples=100)
@given(st.builds(trajectory, st.integers(1, 8), st.booleans(), st.booleans(), st.integers(0, 99)), SIZES)
def test_on_arrays(traj, sizes):
    assert_same(chunk_act_obs(traj, **sizes), from_original(traj, sizes))


@settings(max_examples=6)
@given(st.booleans(), st.booleans(), SIZES)
def test_inside_tf_data_map(with_goals, with_mask, sizes):
    trajs = [trajectory(length, with_goals, with_mask) for length in (1, 6, 3)]
    signature = tf.nest.map_structure(
        lambda array: tf.TensorSpec((None, *array.shape[1:]), tf.constant(array).dtype), trajs[0]
    )
    dataset = tf.data.Dataset.from_generator(lambda: trajs, output_signature=signature)
    ours = dataset.map(partial(chunk_act_obs, **sizes))
    assert ours.element_spec == dataset.map(partial(original, **sizes)).element_spec
    for chunked, traj in zip(ours.as_numpy_iterator(), trajs, strict=True):
        assert_same(chunked, from_original(traj, sizes))
