"""A stored `is_first` or `is_last` keeps its value in RLDS, and moves with an end that an edit cuts off."""

import numpy as np
import pytest

import demoreel as dr
from builders import episodes as in_memory
from builders import packs, rlds
from builders.packs import ArrayColumn
from demoreel.dataset.column import Gap
from demoreel.errors import Problem
from demoreel.formats.rlds import writer

# The steps that are flagged first and last, of 6: as usual, cut short as Bridge's are, and cut out of a longer run.
STORED = [([0], [5]), ([0], []), ([], [2])]


@pytest.fixture
def data(tmp_path):
    steps = {"action": rlds.tensor("float32"), "is_first": rlds.tensor("bool"), "is_last": rlds.tensor("bool")}
    episodes = [
        {
            "steps/action": np.arange(6, dtype="f4"),
            "steps/is_first": np.isin(range(6), firsts),
            "steps/is_last": np.isin(range(6), lasts),
        }
        for firsts, lasts in STORED
    ]
    rlds.write(tmp_path / "in", steps, {"train": episodes})
    return dr.open(tmp_path / "in", fps=10)


def flagged(path):
    return [tuple(np.flatnonzero(one[key][:]).tolist() for key in ("is_first", "is_last")) for one in dr.open(path)]


def notes(result):
    return {mapped.source: mapped.stored_as for mapped in result.fields if mapped.stored_as}


def test_stored_flags_are_kept(data, tmp_path):
    result = dr.convert(data, tmp_path / "out", "rlds")
    assert (flagged(result), notes(result)) == (STORED, {})
    assert dr.diff(data, result.path).same
    assert flagged(dr.convert(dr.pack(data, tmp_path / "pack"), tmp_path / "of pack", "rlds")) == STORED


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"trim": (1, 1)}, [([0], [3]), ([0], []), ([], [1])]),
        ({"trim": (0, 2)}, [([0], [3]), ([0], []), ([], [2])]),
        ({"resample": 5}, [([0], [2]), ([0], []), ([], [1])]),
        ({"tasks": {"": "wave"}}, STORED),
    ],
)
def test_a_flag_moves_with_its_end_in_every_output(data, tmp_path, edit, expected):
    assert flagged(dr.convert(data.edit(**edit), tmp_path / "out", "rlds")) == expected
    assert flagged(dr.pack(data.edit(**edit), tmp_path / "pack")) == expected


def test_flags_move_through_merges_and_repeated_trims(data, tmp_path):
    both = dr.merge([data[1:2], data[:1].edit(trim=(0, 1))]).edit(trim=(1, 1))
    assert flagged(dr.convert(both, tmp_path / "out", "rlds")) == [([0], []), ([0], [2])]


def test_an_end_that_cannot_be_read_counts_as_flagged(tmp_path):
    column = ArrayColumn(np.zeros(4, bool), [4])
    column.gaps[0] = Gap(3, Problem("It is cut off."))
    data = packs.dataset(tmp_path, {"is_last": column}, [4]).edit(trim=(0, 1))
    assert flagged(dr.convert(data, tmp_path / "out", "rlds")) == [([0], [2])]


def test_a_flag_that_is_left_out_is_written_from_the_lengths(data, tmp_path):
    result = dr.convert(data, tmp_path / "out", "rlds", mapping={"is_last": None})
    assert flagged(result) == [([0], [5]), ([0], [5]), ([], [5])]


def test_a_field_of_that_name_that_is_no_flag_is_kept_beside_it(tmp_path):
    data = packs.dataset(tmp_path, {"is_last": ArrayColumn(np.array([0, 2, 0]), [3])}, [3])
    result = dr.convert(data, tmp_path / "out", "rlds")
    assert (dr.open(result)[0]["source_is_last"][:].tolist(), flagged(result)) == ([0, 2, 0], [([0], [2])])


def test_flags_are_read_back(data, tmp_path, monkeypatch):
    encode = writer.encode_rows
    monkeypatch.setattr(writer, "encode_rows", lambda kind, rows: encode(kind, ~rows if rows.dtype == bool else rows))
    with pytest.raises(dr.DataError, match="did not read back"):
        dr.convert(data, tmp_path / "out", "rlds")


@pytest.mark.parametrize("to", ["hdf5", "lerobot"])
def test_other_targets_say_when_a_flag_holds_more_than_the_lengths_tell(data, tmp_path, to):
    left_out = {one.what: one.why for one in dr.convert(data[:2], tmp_path / "out", to, dry_run=True).left_out}
    assert "in 1 episode" in left_out["is_last"] and "give it a name" not in left_out["is_first"]
    kept = dr.open(dr.convert(data, tmp_path / "out", to, mapping={"is_last": "ended"}))
    assert [np.flatnonzero(one["ended"][:]).tolist() for one in kept] == [lasts for _, lasts in STORED]


@pytest.mark.parametrize(
    ("edit", "name"), [({"trim": (0, 2)}, "done"), ({"trim": (2, 0)}, "is_terminal"), ({"resample": 10}, "is_terminal")]
)
def test_an_episode_that_is_cut_short_does_not_become_terminal(tmp_path, edit, name):
    steps = np.arange(9)
    data = in_memory.dataset(tmp_path / "in", [{"action": steps.astype("f4"), "done": steps == 8}], fps=30).edit(**edit)
    for number, source in enumerate([data, dr.merge([data, data])]):
        written = dr.open(dr.convert(source, tmp_path / f"out_{number}", "rlds"))
        assert {"done", "is_terminal"} & set(written.fields) == {name}
        assert np.flatnonzero(written[0][name][:]).tolist() == [len(data[0]) - 1]


@pytest.mark.parametrize("to", ["pack", "lerobot", "hdf5", "rlds"])
def test_an_output_remembers_that_it_was_cut_short(tmp_path, to):
    steps = np.arange(9)
    data = dr.from_episodes([{"action": steps.astype("f4"), "done": steps == 8}], fps=30).edit(trim=(0, 2))
    first = dr.open(dr.pack(data, tmp_path / "first") if to == "pack" else dr.convert(data, tmp_path / "first", to))
    written = dr.open(dr.convert(dr.open(dr.pack(first, tmp_path / "second")), tmp_path / "out", "rlds"))
    assert {"done", "is_terminal"} & set(written.fields) == {"done"}
