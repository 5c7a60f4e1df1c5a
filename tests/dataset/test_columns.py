"""Columns around columns."""

import numpy as np
import pytest

from builders.packs import ArrayColumn
from demoreel.dataset.column import ChangedColumn, Column, Gap, Holes, WrappedColumn
from demoreel.dataset.mapped_columns import KeptSteps, _MappedColumn, concatenate, keep_first_rows, keep_steps
from demoreel.errors import DataError, Problem

MEMBERS = {name for name in vars(Column) if not name.startswith("_")} - {"locate", "inherit_abilities"}


class Torn(ArrayColumn):
    def prepare(self):
        self.gaps = {1: Gap(3, Problem("torn"))}

    def holes(self):
        return Holes.of({0: "first", 1: "second", 5: "later"})


@pytest.mark.parametrize("kind", [WrappedColumn, _MappedColumn])
def test_no_member_of_a_column_is_forgotten(kind):
    inner = ArrayColumn(np.arange(8), [4, 4])
    column = WrappedColumn(inner) if kind is WrappedColumn else concatenate(inner.field, [inner])
    # Only a reader's columns are asked about each episode.
    unmapped = {"is_encoded_in"} if kind is _MappedColumn else set()
    assert MEMBERS - set(vars(kind)) - set(vars(column)) == unmapped


def test_changed_values_keep_the_damage_and_lose_the_fast_paths():
    inner = Torn(np.arange(8), [4, 4])
    same, doubled = WrappedColumn(inner), ChangedColumn(inner, lambda values: 2 * values)
    assert (same.origin(0), doubled.origin(0)) == ((inner, 0), (doubled, 0))
    assert [int(value) for value in doubled.each(np.array([2, 3]))] == [4, 6]
    for column in (same, doubled):
        column.prepare()
        assert (column.gaps, column.holes()) == ({1: Gap(3, Problem("torn"))}, inner.holes())


def test_a_transparent_wrapper_cannot_read_other_values():
    with pytest.raises(TypeError, match="ChangedColumn"):

        class Zeros(WrappedColumn):
            def read(self, rows, out):
                out[...] = 0


def test_holes_follow_their_rows():
    inner = Torn(np.arange(8), [4, 4])
    trimmed = keep_steps(inner, KeptSteps(*np.array([[4, 4], [1, 1], [4, 4], [3, 3]])))
    assert trimmed.holes() == {0: "second", 3: "later"}
    assert concatenate(inner.field, [trimmed, trimmed]).holes() == {0: "second", 3: "later", 6: "second", 9: "later"}
    assert keep_first_rows(inner, np.array([1, 0]), np.array([2, 1])).holes() == {1: "later", 2: "first"}


def test_holes_refuse_their_rows_and_no_others():
    holes = Holes.where(np.array([1, 0, 0, 1, 1, 0], bool), "row {}".format)
    assert holes == {0: "row 0", 3: "row 3", 4: "row 4"} and 5 not in holes
    holes.require_readable(np.array([5, 1, 2]))
    with pytest.raises(DataError, match="row 4"):
        holes.require_readable(np.array([2, 4, 0]))
