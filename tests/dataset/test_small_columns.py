import numpy as np
import pytest

from demoreel import DataError, Field
from demoreel.dataset.column import Gap, starts_of
from demoreel.dataset.field import TEXT_FIELD, array_kind
from demoreel.dataset.small_columns import SmallColumns
from demoreel.errors import Problem
from demoreel.storage.cache import Cache

PAIR = Field((2,), np.dtype(np.float32))
VALUES = np.arange(12, dtype=np.float32).reshape(6, 2)


@pytest.fixture(params=["built", "cached", "unwritable"])
def make(request, cache, tmp_path, monkeypatch):
    """Makes a column of three episodes of two steps. It must read the same wherever its values were kept."""
    if request.param == "unwritable":
        (cache / "file").touch()
        monkeypatch.setenv("DEMOREEL_CACHE", str(cache / "file"))

    def make(field, episodes, gaps=None):
        columns, starts = SmallColumns(Cache(tmp_path), None, None), starts_of([2, 2, 2])
        column = columns.make("key", field, starts, lambda: episodes, gaps)
        column.prepare()
        return columns.make("key", field, starts, pytest.fail, gaps) if request.param == "cached" else column

    return make


def read(column, rows):
    out = np.empty((len(rows), *column.field.shape), column.field.dtype)
    column.read(np.array(rows), out)
    return out


def test_rows_come_in_any_order(make):
    np.testing.assert_array_equal(read(make(PAIR, np.split(VALUES, 3)), [5, 0, 5, 2]), VALUES[[5, 0, 5, 2]])


def test_text_keeps_bytes_that_are_not_utf8(make):
    column = make(TEXT_FIELD, np.split(np.array(["a", "", b"caf\xe9", "a", b"b", "a"], object), 3))
    assert read(column, range(6)).tolist() == ["a", "", "caf\udce9", "a", "b", "a"]


def test_gaps_and_faults_raise_instead_of_reading_as_zeros(make):
    column = make(PAIR, [VALUES[:1], DataError("unreadable"), VALUES[4:]], {0: Gap(1, Problem("cut off"))})
    np.testing.assert_array_equal(read(column, [0, 4, 5]), VALUES[[0, 4, 5]])
    for row, reason in [(1, "cut off"), (2, "unreadable"), (3, "unreadable")]:
        with pytest.raises(DataError, match=reason):
            read(column, [row])


def test_values_marked_absent_read_as_nan(make):
    absent = np.isin(VALUES, [3, 4, 11])
    column = make(PAIR, np.split(np.ma.array(VALUES, mask=absent), 3))
    np.testing.assert_array_equal(read(column, range(6)), np.where(absent, np.nan, VALUES))
    np.testing.assert_array_equal(column.absent(np.arange(6)), absent.any(axis=1))


@pytest.mark.parametrize(
    ("key", "shape", "dtype", "kind"),
    [
        ("obs/agentview_image", (84, 84, 3), "uint8", "image"),
        ("obs/camera/depth", (48, 64, 1), "uint16", "depth"),
        ("obs/camera/segmentation", (48, 64), "int16", "segmentation"),
        ("obs/camera/point_cloud", (48, 64, 3), "float32", "numeric"),
        ("obs/camera/extrinsic", (4, 4), "float32", "numeric"),
        ("action", (7,), "uint8", "numeric"),
    ],
)
def test_the_kind_of_a_plain_array(key, shape, dtype, kind):
    assert array_kind(key, shape, np.dtype(dtype)) == kind
