import pickle
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import demoreel as dr
from builders import zarr as built
from builders.command_line import run
from builders.packs import open_partial
from demoreel.dataset.view import view_of
from demoreel.errors import Problem
from demoreel.formats.zarr import arrays as zarr_arrays

FIXTURES = Path(__file__).parents[1] / "fixtures"
CODECS = [None, built.BLOSC, {"id": "zstd"}, {"id": "gzip"}]


def whole(data, key):
    return np.concatenate([episode[key][:] for episode in data])


@pytest.mark.parametrize("form", ["zip", "folder"])
@pytest.mark.parametrize("name", ["zarr2_v2", "zarr3_v2", "zarr3_v3"])
def test_reads_what_zarr_python_reads(name, form, tmp_path):
    path = FIXTURES / name / "buffer.zarr.zip"
    if form == "folder":
        with zipfile.ZipFile(path) as archive:
            archive.extractall(path := tmp_path / "buffer")
    data = dr.open(path)
    episodes = {episode.id: episode for episode in data}
    assert (data.format, data.fps, [episode.task for episode in data]) == ("zarr", 10, ["lift", "café", ""])
    with np.load(FIXTURES / name / "expected.npz") as expected:
        for place, theirs in expected.items():
            episode, key = place.split(":", 1)
            if key.startswith("meta:"):
                assert episodes[episode].meta[key.removeprefix("meta:")] == theirs
            elif theirs.dtype.kind == "U":
                assert episodes[episode][key][:].tolist() == theirs.tolist()
            elif not key.startswith("camera"):
                np.testing.assert_array_equal(episodes[episode][key][::-1], theirs[::-1], strict=True)


@pytest.mark.parametrize(("key", "codec"), [("camera0_rgb", "jpegxl"), ("camera1_rgb", "jpeg2k")])
def test_image_codecs_decode_and_refuse_a_cut_frame(key, codec, tmp_path):
    pytest.importorskip("imagecodecs")
    with zipfile.ZipFile(FIXTURES / "zarr2_v2/buffer.zarr.zip") as archive:
        archive.extractall(tmp_path)
    cut = tmp_path / "data" / key / "5.0.0.0"
    cut.write_bytes(cut.read_bytes()[:-20])
    data = dr.open(tmp_path)
    with np.load(FIXTURES / "zarr2_v2/expected.npz") as expected:
        np.testing.assert_allclose(data[2][key][:], expected[f"episode_2:{key}"].astype(int), atol=1)
    with pytest.raises(dr.DataError, match=r"5\.0\.0\.0 is cut off or corrupt"):
        data[1][key][1]


def test_f11_without_the_cameras_codec_the_rest_works(monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    path = FIXTURES / "zarr2_v2/buffer.zarr.zip"
    assert run("info", path, "--json").json["steps"] == 12
    assert run("tree", path).status == 0
    data = dr.open(path)
    assert (data.fields["camera0_rgb"].shape, data[0]["action"][:].shape) == ((8, 10, 3), (4, 5))
    advice = r"camera0_rgb.*imagecodecs_jpegxl.*package imagecodecs.*demoreel\[zarr-images\]"
    with pytest.raises(dr.DataError, match=advice):
        data[0]["camera0_rgb"][0]
    with pytest.raises(dr.DataError, match=advice):
        dr.Samples(data, {"image": dr.Window("camera0_rgb")})[0]


def test_a_missing_package_is_not_remembered(tmp_path, monkeypatch):
    built.write_buffer(tmp_path)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "numcodecs", None)
        with pytest.raises(dr.DataError, match=r"blosc.*demoreel\[zarr\]"):
            dr.open(tmp_path)[0]["action"][0]
    np.testing.assert_array_equal(whole(dr.open(tmp_path), "action"), built.actions())


@given(
    chunk=st.tuples(st.integers(1, 14), st.sampled_from([2, 6, 7]), st.sampled_from([3, 8]), st.just(3)),
    layout=st.sampled_from(["v2", "v3", "sharded"]),
    codec=st.sampled_from(CODECS),
    packing=st.sampled_from([None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]),
    rows=st.lists(st.integers(0, 11), min_size=1, max_size=20),
)
def test_any_rows_of_any_layout(tmp_path_factory, chunk, layout, codec, packing, rows):
    folder = tmp_path_factory.mktemp("zarr")
    shard = (chunk[0] * 2, chunk[1], chunk[2] * 2, 3) if layout == "sharded" else None
    storage = {"chunk": chunk, "codec": codec, "shard": shard, "version": 2 if layout == "v2" else 3}
    path = built.write_buffer(folder / "buffer", {"img": built.frames()}, **storage)
    path = path if packing is None else built.zipped(path, folder / "all.zip", "some/buffer/", packing)
    windows = {"img": dr.Window("img"), "turned": dr.Window("img", size=(6, 8))}
    np.testing.assert_array_equal(dr.Samples(dr.open(path), windows).take(rows)["img"], built.frames()[rows])
    flipped = dr.Samples(dr.open(path, flip="vertical"), windows).take(rows)["turned"]
    np.testing.assert_array_equal(flipped, built.frames()[rows, ::-1])


@pytest.mark.parametrize("cname", ["lz4", "zstd", "blosclz", "zlib"])
@pytest.mark.parametrize(("dtype", "shuffle"), [("u1", 2), ("f4", 1), ("f4", 2), ("i8", 0)])
def test_a_frame_of_a_blosc_chunk_costs_only_its_blocks(tmp_path, monkeypatch, cname, dtype, shuffle):
    values = (np.arange(12 * 101 * 103 * 3) // 5 % 251).reshape(12, 101, 103, 3).astype(dtype)
    codec = built.BLOSC | {"cname": cname, "shuffle": shuffle, "blocksize": 8192}
    data = dr.open(built.write_buffer(tmp_path, {"img": values}, chunk=12, codec=codec))
    np.testing.assert_array_equal(whole(data, "img"), values)
    decoded, decode = [], zarr_arrays.decompressor("blosc")
    monkeypatch.setattr(zarr_arrays, "decompressor", lambda _: lambda data: decoded.append(decode(data)) or decoded[-1])
    np.testing.assert_array_equal(data[1]["img"][1], values[5])
    assert 0 < sum(map(len, decoded)) < values.nbytes / 2


def test_what_describes_episodes(tmp_path):
    arrays = {"obs/rgb": built.frames().transpose(0, 3, 1, 2), "timestamp": 5 + np.arange(12) / 10, "goal": np.eye(4)}
    built.write_buffer(tmp_path, arrays, ends=[4, 4, 7, 12], attributes={"fps": 10, "task": "push"})
    built.write_array(tmp_path / "meta/limits", np.array([1.5, 2.5]))
    data = pickle.loads(pickle.dumps(dr.open(tmp_path)))
    assert [(episode.id, len(episode)) for episode in data] == [("episode_0", 4), ("episode_2", 3), ("episode_3", 5)]
    assert (list(data.fields), data.fps, data[1].task) == (["obs/rgb", "timestamp", "task"], 10, "push")
    assert (data[1].meta["goal"].tolist(), data[1].meta["limits"].tolist()) == ([0, 0, 1, 0], [1.5, 2.5])
    np.testing.assert_allclose(data[1].timestamps, [5.4, 5.5, 5.6])
    np.testing.assert_array_equal(whole(data, "obs/rgb"), built.frames())


@pytest.mark.parametrize(("version", "name"), [(2, "1.0"), (3, "c/1/0")])
def test_a_lost_chunk_is_not_zeros(tmp_path, version, name):
    lost = built.write_buffer(tmp_path, version=version) / "data/action" / name
    lost.unlink()
    data = open_partial(tmp_path)
    facts = {"code": "missing-chunk", "file": str(lost), "field": "action", "episode": "episode_1", "step": 1}
    assert [problem.replace(text="") for problem in view_of(data).source.missing] == [Problem("", **facts)]
    np.testing.assert_array_equal(data[1]["action"][0], built.actions()[4])
    np.testing.assert_array_equal(whole(data, "img"), built.frames())
    for episode, step in ((1, 1), (2, 0)):
        with pytest.raises(dr.DataError, match=f"{name} is missing.*absent_chunks='fill'"):
            data[episode]["action"][step]
    assert not whole(dr.open(tmp_path, absent_chunks="fill"), "action")[5:10].any()


@pytest.mark.parametrize("storage", [{"version": 2}, {"version": 3}, {"version": 3, "shard": 12}])
def test_omitted_chunks_read_as_the_fill_value_and_that_is_said(tmp_path, storage):
    done = np.isin(np.arange(12), [3, 11])
    built.write_buffer(tmp_path, {"action": built.actions(), "done": done}, chunk=3, omit=True, **storage)
    np.testing.assert_array_equal(whole(dr.open(tmp_path), "done"), done)
    assert "lacks 2 chunks" in " ".join(run("info", tmp_path).out.split())
    with pytest.raises(dr.DataError, match="are lost"):
        open_partial(tmp_path, absent_chunks="missing")[0]["done"][0]


def test_a_writer_that_keeps_every_chunk_and_a_camera_get_no_benefit_of_the_doubt(tmp_path):
    sparse = np.isin(np.arange(12), [0, 7, 11])
    (built.write_buffer(tmp_path / "kept", {"action": built.actions(), "done": sparse}) / "data/done/1").unlink()
    with pytest.raises(dr.DataError, match="done/1 is missing"):
        open_partial(tmp_path / "kept")[2]["done"][0]
    camera = built.frames() * np.isin(np.arange(12), [0, 11])[:, None, None, None].astype("u1")
    built.write_buffer(tmp_path / "black", {"action": built.actions(), "img": camera}, version=3, omit=True)
    with pytest.raises(dr.DataError, match="img/c/1/0/0/0 is missing"):
        open_partial(tmp_path / "black")[2]["img"][0]


def test_an_array_with_no_chunk_is_left_out(tmp_path):
    built.write_buffer(tmp_path, {"action": built.actions(), "reward": np.zeros(12)}, version=3, omit=True)
    with pytest.raises(dr.DataError, match="no chunk at all"):
        dr.open(tmp_path)[0]["reward"]
    assert whole(dr.open(tmp_path, absent_chunks="fill"), "reward").tolist() == [0] * 12


def test_episodes_of_which_nothing_is_left_are_dropped(tmp_path):
    (built.write_buffer(tmp_path, {"action": built.actions()}, chunk=4) / "data/action/1.0").unlink()
    assert [episode.id for episode in open_partial(tmp_path)] == ["episode_0"]


def test_arrays_that_disagree_with_the_episodes(tmp_path):
    arrays = {"action": built.actions(), "short": np.arange(10), "long": np.arange(15), "fast": np.arange(24)}
    data = open_partial(built.write_buffer(tmp_path, arrays))
    assert (data[2]["short"][:3].tolist(), data[2]["long"][:].tolist()) == ([7, 8, 9], [7, 8, 9, 10, 11])
    with pytest.raises(dr.DataError, match=r"short has 10 rows.*12 steps"):
        data[2]["short"][3]
    with pytest.raises(dr.DataError, match="24 rows, and not one for each step"):
        data[0]["fast"]


@pytest.mark.parametrize("ends", [[7, 4, 12], [-1, 12], [4.5, 12], [2**50]])
def test_senseless_episode_ends_are_refused(tmp_path, ends):
    with pytest.raises(dr.DataError, match=r"episode_ends (is not a rising|claims)"):
        dr.open(built.write_buffer(tmp_path, ends=ends))


def test_a_pickled_array_is_never_loaded(tmp_path):
    built.write_buffer(tmp_path)
    built.edit_json(tmp_path / "data/img/.zarray", dtype="|O", filters=[{"id": "pickle"}])
    with pytest.raises(dr.DataError, match="'pickle' could run code"):
        dr.open(tmp_path)[0]["img"]


@pytest.mark.parametrize("entries", [{"shape": [2**40, 6, 8, 3]}, {"chunks": [2**40, 6, 8, 3]}, {"chunks": [0]}])
def test_absurd_metadata_costs_only_its_array(tmp_path, entries):
    built.edit_json(built.write_buffer(tmp_path) / "data/img/.zarray", **entries)
    with pytest.warns(dr.DataWarning, match=r"img/\.zarray"):
        assert list(dr.open(tmp_path).fields) == ["action", "task"]


def test_checksums_find_a_changed_byte_in_a_zip(tmp_path):
    path = built.zipped(built.write_buffer(tmp_path / "buffer", codec=None), tmp_path / "buffer.zarr.zip")
    frame = built.frames()[6].tobytes()
    path.write_bytes(path.read_bytes().replace(frame, frame[::-1]))
    with pytest.raises(dr.DataError, match=r"img/1\.0\.0\.0 is corrupt.*checksum"):
        dr.open(path, checksums=True)


@pytest.mark.parametrize("codec", [None, {"id": "zlib", "level": 0}], ids=["read in parts", "read whole"])
def test_a_pack_does_not_hide_a_changed_byte_in_a_zip(tmp_path, codec):
    path = built.zipped(built.write_buffer(tmp_path / "buffer", codec=codec), tmp_path / "buffer.zarr.zip")
    with zipfile.ZipFile(path) as archive:
        chunk = archive.read("data/img/1.0.0.0")
    path.write_bytes(path.read_bytes().replace(chunk, chunk[:20] + bytes([chunk[20] ^ 1]) + chunk[21:]))
    if codec:
        with pytest.raises(dr.DataError, match="fails the zip's checksum"):
            dr.pack(path, tmp_path / "out", progress=False)
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", dr.DataWarning)
            findings = dr.check(dr.pack(path, tmp_path / "out", progress=False)).findings
        assert any("fails the zip's checksum" in finding.message for finding in findings)


def test_a_changed_chunk_is_noticed(tmp_path):
    before = dr.open(built.write_buffer(tmp_path, codec=None))
    before[0]["action"][0]
    built.write_buffer(tmp_path, {"action": -built.actions(), "img": built.frames()[::-1]})
    with pytest.raises(dr.DataError, match="changed since"):
        before[0]["img"][0]
    after = dr.open(tmp_path)
    assert view_of(after).source.version != view_of(before).source.version
    np.testing.assert_array_equal(whole(after, "action"), -built.actions())


def test_another_kind_of_store_is_refused_by_name(tmp_path):
    built.write_json(tmp_path / ".zgroup", {"zarr_format": 2})
    built.write_array(tmp_path / "temperature", np.arange(5))
    with pytest.raises(dr.DataError, match="no array meta/episode_ends"):
        dr.open(tmp_path)


@pytest.mark.parametrize("store", ["", "/buffer.zarr"])
@pytest.mark.parametrize("is_group", [False, True])
def test_stores_in_folders_of_splits_open_as_one(tmp_path, store, is_group):
    root = tmp_path / "data"
    built.write_buffer(root / f"train{store}")
    built.write_buffer(root / f"val{store}", {"action": -built.actions(5), "img": built.frames(5)}, ends=[5])
    if is_group:
        built.write_json(root / ".zgroup", {"zarr_format": 2})
    data = dr.open(root, fps=10)
    assert (data.format, data.path, data[3].id) == ("zarr", root, f"val{store}/episode_0")
    np.testing.assert_array_equal(whole(data, "action"), np.concatenate([built.actions(), -built.actions(5)]))
    np.testing.assert_array_equal(whole(pickle.loads(pickle.dumps(dr.open(root, split="val"))), "img"), built.frames(5))
    assert "error" not in {finding.severity for finding in dr.check(root, deep=True).findings}
    assert len(dr.open(dr.pack(data, tmp_path / "pack"), split="train")) == 3


def test_splits_are_refused_if_they_differ_or_a_store_would_be_left_out(tmp_path):
    built.write_buffer(tmp_path / "train")
    built.write_buffer(tmp_path / "val", {"action": built.actions()})
    with pytest.raises(dr.DataError, match=r"open each by itself.*only the first has 'img'"):
        dr.open(tmp_path)
    built.write_buffer(tmp_path / "extra.zarr")
    with pytest.raises(dr.DataError, match="not one dataset"):
        dr.open(tmp_path)
    built.write_json(tmp_path / ".zgroup", {"zarr_format": 2})
    with pytest.raises(dr.DataError, match="has no array meta/episode_ends"):
        dr.open(tmp_path)
