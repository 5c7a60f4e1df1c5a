import pytest

from demoreel.formats.conventions import numbering_notes


@pytest.mark.parametrize(
    ("names", "skipped"),
    [
        (["a1/run_08.h5", "a1/run_11.h5"], "a1/run_09.h5, a1/run_10.h5"),
        (["run_0/demo.hdf5", "run_1/demo.hdf5"], None),
        (["x/0.db3", "x/2.db3", "x/3.db3"], "x/1.db3"),
        (["at_120501.bag", "at_120733.bag"], None),
        (["lift_0.h5", "push_2.h5"], None),
    ],
)
def test_only_a_gap_in_a_count_is_noted(names, skipped):
    noted = [note.text.split(" skip ")[1].split(", which")[0] for note in numbering_notes(names)]
    assert noted == [skipped] * bool(skipped)
