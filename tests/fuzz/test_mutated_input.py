import os
from itertools import islice

import numpy as np
import pytest

import demoreel as dr
from demoreel.storage.pickles import load_pickled
from fuzz.targets import TARGETS, trials

SLOW = ("protobuf", "zarr", "bags", "streams", "footers")  # each trial opens a dataset


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_input_is_read_truly_or_refused(name, tmp_path, monkeypatch):
    monkeypatch.setenv("DEMOREEL_CACHE", os.devnull)  # for speed
    for number, run in islice(trials(name, tmp_path), 120 if name in SLOW else 500):
        try:
            run()
        except Exception as error:
            raise AssertionError(f"Trial {number} of {name} fails.") from error


def test_pickled_text_past_the_last_character_is_refused(tmp_path):
    np.save(path := tmp_path / "frame.npy", {"texts": np.array(["a", "bc"])})
    path.write_bytes(path.read_bytes().replace("bc".encode("utf-32-le"), b"\xff" * 8))
    with pytest.raises(dr.DataError, match="no character"):
        load_pickled(path)
