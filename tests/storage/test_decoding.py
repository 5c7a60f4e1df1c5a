from dataclasses import dataclass
from typing import Literal, NamedTuple

import pytest

from demoreel.storage.decoding import Count, decode


class Span(NamedTuple):
    start: Count
    stop: Count | None


@dataclass
class Track:
    kind: Literal["raw", "jpeg"]
    spans: list[Span]
    rate: float | None = None


def test_values_come_back_in_their_types():
    (track,) = decode(tuple[Track, ...], [{"kind": "raw", "spans": [[0, 2], [2, None]], "other": 1}])
    assert track == Track("raw", [Span(0, 2), Span(2, None)])
    assert track.spans[1].start == 2


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"kind": "png"}, "kind has 'png' where 'raw' or 'jpeg' belongs"),
        ({"rate": "30"}, "rate has '30' where a number belongs"),
        ({"spans": [[0, 1], [0]]}, r"spans has \[0\] where a list of 2 belongs"),
        *(({"spans": [[0, 1], [bad, 1]]}, f"spans has {bad} where a count belongs") for bad in (-1, True, 1.0, 2**62)),
    ],
)
def test_a_misfit_is_named(entries, message):
    with pytest.raises(ValueError, match=message):
        decode(Track, {"kind": "raw", "spans": [], **entries})
