import pytest
from hypothesis import given
from hypothesis import strategies as st

from demoreel.dataset.field import Dimension, format_dimensions, parse_dimensions


def test_phrases_cover_their_natural_widths():
    found = parse_dimensions(
        "delta xyz, delta quat_wxyz, 2 position joints, gripper closed=1 open=-1, unknown, velocity"
    )
    assert [one.part for one in found] == ["x", "y", "z", *["quat_wxyz"] * 4, "joint", "joint", "gripper", None, None]
    assert [one.motion for one in found] == [*["delta"] * 7, "position", "position", None, None, "velocity"]
    assert found[9] == Dimension(None, "gripper", 1, -1)


PHRASES = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "2 ", "3 "]),
    st.sampled_from(["", "position ", "delta ", "velocity "]),
    st.sampled_from(
        ["xyz", "x", "y", "z", "joint", "rotvec", "6d", "rotation", "unknown", "gripper closed=0 open=0.08"]
    ),
)


@given(st.lists(PHRASES, min_size=1, max_size=6))
def test_what_is_written_reads_back(phrases):
    dimensions = parse_dimensions(", ".join(phrases))
    assert parse_dimensions(format_dimensions(dimensions)) == dimensions


def test_a_rotation_that_is_cut_loses_its_form():
    assert format_dimensions(parse_dimensions("delta xyz, delta rotvec")[:5]) == "delta xyz, 2 delta rotation"


@pytest.mark.parametrize(
    "text", ["", "quat", "0 joints", "joint closed=1 open=0", "gripper closed=1", "xyz delta", "x,"]
)
def test_a_mistake_is_named(text):
    with pytest.raises(ValueError, match=r"phrase|count|left over"):
        parse_dimensions(text)
