import fractions
import pickle
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demoreel import DataError
from demoreel.storage.files import SourceFile
from demoreel.storage.open_files import OpenFile
from demoreel.storage.pickles import Pickled, load_pickled

NORM_STATS = Path(__file__).parents[3] / "shared/specimens/airexo/gather_balls_norm_stats/norm_stats.npy"
BLOCK = np.arange(24 * 30 * 3).reshape(24, 30, 3)
ARRAYS = {
    "small": np.arange(7.0),
    "large": BLOCK.astype(np.uint8),
    "past_a_frame": np.arange(20_000.0),
    "fortran": np.asfortranarray(BLOCK),
    "permuted": BLOCK.transpose(1, 0, 2),
    "strided": BLOCK[::2, :, ::-1],
    "big_endian": BLOCK.astype(">f4"),
    "flags": np.array([True, False]),
    "empty": np.zeros((0, 3)),
    "zero_d": np.array(2.5),
    "words": np.array(["a", "bcd"]),
    "objects": np.asfortranarray(np.array([[1, "b"], [None, 2.5]], object)),
}
OTHERS = {"int": 2**40, "scalar": np.float32(1.5), "text": np.str_("é"), "none": None, "bytes": b"\xff" * 2000}


def written(tmp_path, data):
    (path := tmp_path / "value.pkl").write_bytes(data)
    return path


@pytest.mark.parametrize("protocol", range(2, 6))
def test_every_protocol_gives_the_saved_values(tmp_path, protocol):
    saved = {"arrays": OrderedDict(ARRAYS), "others": [OTHERS, (1, np.str_(""))]}
    loaded = load_pickled(written(tmp_path, pickle.dumps(saved, protocol)))
    for key, array in ARRAYS.items():
        np.testing.assert_array_equal(loaded["arrays"][key], array.astype(array.dtype.newbyteorder("=")), strict=True)
    assert loaded["others"] == saved["others"]
    assert type(loaded["others"][0]["scalar"]) is np.float32


@pytest.mark.parametrize("core", [b"numpy.core.", b"numpy._core."])
def test_module_names_of_numpy_1_and_2(tmp_path, core):
    data = pickle.dumps([np.arange(3), np.int8(4)], 3).replace(b"numpy._core.", b"numpy.core.")
    array, scalar = load_pickled(written(tmp_path, data.replace(b"numpy.core.", core)))
    assert (array.tolist(), scalar) == ([0, 1, 2], 4)


def test_npy_gives_the_dict_inside(tmp_path):
    np.save(tmp_path / "a.npy", {"mean": np.arange(2.0)})
    assert load_pickled(tmp_path / "a.npy")["mean"].tolist() == [0, 1]
    np.save(tmp_path / "b.npy", np.arange(2.0))
    with pytest.raises(DataError, match=r"b\.npy holds a plain array"):
        load_pickled(tmp_path / "b.npy")


def test_outline_steps_over_payloads(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", {"first": np.ones(100_000), "second": np.ones(100_000)})
    sizes, read = [], OpenFile.read
    monkeypatch.setattr(OpenFile, "read", lambda self, offset, size: sizes.append(size) or read(self, offset, size))
    offset, size = Pickled(SourceFile.at(tmp_path / "a.npy")).outline["second"].payload
    assert sum(sizes) < 20_000
    assert (tmp_path / "a.npy").read_bytes()[offset : offset + size] == np.ones(100_000).tobytes()


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize(
    ("value", "name"), [(fractions.Fraction(1, 3), "fractions.Fraction"), (np.ones, "numpy.*ones")]
)
def test_any_other_global_is_refused_by_name(tmp_path, protocol, value, name):
    with pytest.raises(DataError, match=rf"value\.pkl is a pickle that names '{name}'"):
        load_pickled(written(tmp_path, pickle.dumps({"a": [value]}, protocol)))


def test_a_refused_module_is_not_imported(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    with pytest.raises(DataError, match=r"colorsys\.rgb_to_hsv"):
        load_pickled(written(tmp_path, b"ccolorsys\nrgb_to_hsv\n."))
    assert "colorsys" not in sys.modules


def test_torch_tensors_load_as_arrays(tmp_path):
    torch = pytest.importorskip("torch")
    base = torch.arange(600, dtype=torch.float32).reshape(20, 30)
    tensors = [base, base.T[3:, ::2], torch.tensor(3), torch.tensor([True]), torch.zeros(0, dtype=torch.float64)]
    for array, tensor in zip(load_pickled(written(tmp_path, pickle.dumps(tensors))), tensors, strict=True):
        np.testing.assert_array_equal(array, tensor.numpy(), strict=True)


@pytest.mark.skipif(not NORM_STATS.exists(), reason="needs the shared specimens")
def test_published_norm_stats():
    stats = load_pickled(NORM_STATS)
    assert list(stats) == ["obs/robot_state_reduced", "action/robot_reduced"]
    mean = stats["action/robot_reduced"]["mean"]
    assert (mean.dtype, mean.shape) == (np.float64, (8,))
    assert mean[0] == pytest.approx(-0.51925, abs=1e-5)


def test_every_cut_names_the_file(tmp_path):
    np.save(tmp_path / "whole.npy", {"time": 5, "depth": np.ones(140)})
    data = (tmp_path / "whole.npy").read_bytes()
    for size in [*range(6, 500, 7), *range(len(data) - 20, len(data))]:
        with pytest.raises(DataError, match=r"value\.pkl is cut off"):
            load_pickled(written(tmp_path, data[:size]))


@given(st.data())
def test_a_changed_byte_gives_a_value_or_a_data_error(tmp_path_factory, data):
    damaged = bytearray(pickle.dumps({"a": np.arange(3), "b": [np.float32(1), "c"]}, data.draw(st.integers(2, 5))))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    try:
        load_pickled(written(tmp_path_factory.mktemp("damaged"), damaged))
    except DataError as error:
        assert "value.pkl" in str(error)


def test_absurd_claims_are_refused(tmp_path):
    loop = []
    loop.append(loop)
    for data, message in [
        (pickle.dumps(loop), "levels of nesting"),
        (b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little") + b".", "cut off"),
        (b"\x80\x03Nr\xff\xff\xff\x7f.", "earlier values"),
        (pickle.dumps(np.zeros(2, "i4,f4")), "neither numbers nor text"),
    ]:
        with pytest.raises(DataError, match=message):
            load_pickled(written(tmp_path, data))


def test_a_value_referred_to_many_times_is_made_once(tmp_path):
    value = [np.arange(2)]
    for _ in range(25):
        value = [value] * 8
    loaded = load_pickled(written(tmp_path, pickle.dumps(value)))
    assert loaded[0] is loaded[7]
