"""The options that a format declares for itself."""

import json
import pickle

import numpy as np
import pytest

import demoreel as dr
from builders import toy_format
from builders.command_line import run
from demoreel.formats.opening import checked_options
from demoreel.output.origin import Origin

installed = toy_format.installed


@pytest.fixture
def path(tmp_path):
    toy_format.write(tmp_path / "a.toy")
    return tmp_path / "a.toy"


def test_an_installed_format_has_an_option(path, tmp_path):
    plain, doubled = dr.open(path), dr.open(path, format="toy:gain=2")
    assert doubled.format == "toy"
    for data in (doubled, pickle.loads(pickle.dumps(doubled))):
        np.testing.assert_array_equal(data[0]["action"][:], 2 * plain[0]["action"][:])
    assert Origin(plain).fingerprint != Origin(doubled).fingerprint
    assert run("pack", path, tmp_path / "pack", "--format", "toy:gain=2").status == 0
    np.testing.assert_array_equal(dr.open(tmp_path / "pack")[0]["action"][:], doubled[0]["action"][:])
    assert json.loads((tmp_path / "pack/demoreel-pack.json").read_text())["source"]["options"] == {"gain": 2}
    assert "toy:gain=2" in run("info", path, "--format", "toy:gain=2").out


def test_an_exported_index_remembers_the_option(path, tmp_path):
    dr.index(path, format="toy:gain=2", export=tmp_path / "a.index")
    dr.index(path, import_from=tmp_path / "a.index")
    with pytest.raises(dr.DataError, match="exported with format='toy:gain=2'"):
        dr.index(path, format="toy:gain=3", import_from=tmp_path / "a.index")


@pytest.mark.parametrize("given", ["toy:gian=2", "toy:gain", "toy:gain=2:gain=3"])
def test_a_mistake_is_answered_with_the_options(path, given):
    with pytest.raises(ValueError, match="toy:gain=NUMBER  Multiply"):
        dr.open(path, format=given)


def test_the_text_that_stored_fingerprints_digest_stays():
    assert repr(checked_options({"align_tolerance": {"b": 1, "a": 2}, "fps": 5})) == (
        "OpenOptions(split=None, format=None, fps=5, task=None, channel_order=None, flip=None, checksums=False, "
        "episodes=None, length_from=None, absent_chunks=None, align_to=None, align_by=None, "
        "align_tolerance={'a': 2.0, 'b': 1.0})"
    )
