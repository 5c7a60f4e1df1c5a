import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import demoreel as dr
from builders import toy_format
from builders.packs import spy_on_reads
from builders.toy_format import STARTS

installed = toy_format.installed
SHAPE = (7, 6, 8, 3)


@pytest.fixture(scope="module")
def pair(tmp_path_factory, installed):
    """One episode's camera: lazy, and as NumPy holds it."""
    path = tmp_path_factory.mktemp("lazy") / "a.toy"
    written = toy_format.write(path)
    return dr.open(path)[2]["camera"], written["camera"][STARTS[2] : STARTS[3]]


def assert_same(lazy, whole, index):
    try:
        expected = whole[index]
    except IndexError:
        with pytest.raises(IndexError):
            lazy[index]
    else:
        found = lazy[index]
        assert type(found) is type(expected)
        np.testing.assert_array_equal(found, expected, strict=True)


PARTS = st.one_of(
    st.integers(-8, 8),
    st.slices(8),
    st.sampled_from([None, ..., True]),
    st.lists(st.integers(-3, 2), max_size=2),
    arrays.arrays(np.int64, (2, 1), elements=st.integers(-3, 2)),
    arrays.arrays(bool, st.sampled_from([(7,), (6,), (7, 6)])),
)


@settings(max_examples=400)
@given(st.one_of(PARTS, arrays.basic_indices(SHAPE, allow_newaxis=True), st.lists(PARTS, max_size=4).map(tuple)))
def test_indexing_equals_numpys(pair, index):
    assert_same(*pair, index)


@pytest.mark.parametrize("index", [(), 7, 1.5, range(2, 5), np.uint8(3), np.array(2), ([0, 1], slice(None), [2, 3])])
def test_odd_indices_equal_numpys(pair, index):
    assert_same(*pair, index)


def test_it_passes_for_an_array(pair):
    lazy, whole = pair
    assert (lazy.shape, lazy.dtype, lazy.ndim, len(lazy)) == (SHAPE, whole.dtype, 4, 7)
    np.testing.assert_array_equal(np.asarray(lazy, np.float32), whole.astype(np.float32), strict=True)
    np.testing.assert_array_equal(list(lazy), whole)


def test_only_the_steps_asked_for_are_read(pair):
    lazy, _ = pair
    read = spy_on_reads(lazy._column)
    lazy[1:6:4, 0]
    assert read == [STARTS[2] + 1, STARTS[2] + 5]


def test_what_is_read_belongs_to_the_caller(pair):
    lazy, whole = pair
    lazy[:][...] = 0
    np.testing.assert_array_equal(lazy[:], whole)


def test_a_missing_step_is_an_error_that_names_it(tmp_path):
    written = toy_format.write(tmp_path / "a.toy", cut=[1])
    with pytest.warns(dr.DataWarning):
        camera = dr.open(tmp_path / "a.toy")[1]["camera"]
    np.testing.assert_array_equal(camera[0], written["camera"][STARTS[1]])
    with pytest.raises(dr.DataError, match=r"'camera' of episode run_1, step 2: .*run_1 is cut off"):
        camera[[0, 2]]
