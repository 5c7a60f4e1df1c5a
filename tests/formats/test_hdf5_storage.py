"""Every way of storing an array gives the values that h5py reads."""

import io
import zlib

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

import demoreel as dr
from builders import hdf5
from demoreel.dataset.view import view_of
from demoreel.formats.hdf5 import columns, indexing

SHAPE = (6, 8, 3)
BY_OFFSET = {
    "contiguous": {},
    "a chunk per row": {"chunks": (1, *SHAPE)},
    "chunks of rows": {"chunks": (3, *SHAPE)},
    "growable": {"chunks": (16, *SHAPE), "maxshape": (None, *SHAPE)},
    "gzip": {"chunks": (3, *SHAPE), "compression": "gzip"},
    "shuffled gzip": {"chunks": (2, *SHAPE), "compression": "gzip", "shuffle": True},
    "tiles": {"chunks": (3, 4, 5, 1)},
    "gzip tiles": {"chunks": (2, 4, 5, 2), "compression": "gzip"},
    "shuffled gzip tiles": {
        "chunks": (3, 4, 9, 3),
        "maxshape": (None, 6, 9, 3),
        "compression": "gzip",
        "shuffle": True,
    },
}
STORAGE = BY_OFFSET | {
    "growable in width": {"chunks": (2, *SHAPE), "maxshape": (20, 6, None, 3)},
    "lzf": {"chunks": (2, *SHAPE), "compression": "lzf"},
    "checksummed": {"chunks": (2, *SHAPE), "compression": "gzip", "fletcher32": True},
}


@pytest.fixture(scope="module", autouse=True)
def tiny_tiles_count_as_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexing, "_SMALLEST_TILE_BYTES", 20)
        yield


def write_cameras(path, cameras, **file_options):
    """`cameras` holds each episode's values and how to store them."""
    with h5py.File(path, "w", **file_options) as file:
        for number, (values, storage) in enumerate(cameras):
            file[f"demo_{number}/actions"] = hdf5.vectors(len(values))
            file.create_dataset(f"demo_{number}/camera", data=values, **storage)
    return path


def take(path, rows, **window):
    return dr.Samples(dr.open(path), {"camera": dr.Window("camera", **window)}).take(rows)["camera"]


@pytest.mark.parametrize("file_options", [{}, {"libver": "latest"}, {"userblock_size": 1024}], ids=str)
@pytest.mark.parametrize("dtype", ["u1", ">u2"])
@pytest.mark.parametrize("storage", STORAGE)
def test_storage_kinds(tmp_path, storage, dtype, file_options):
    values = [(hdf5.frames(steps, steps) * np.uint16(251)).astype(dtype) for steps in (7, 4)]
    path = write_cameras(tmp_path / "d.h5", [(part, STORAGE[storage]) for part in values], **file_options)
    rows = [10, 0, 0, 1, 2, 2, 2, 6, 7, 3, 5, 5]
    assert_array_equal(take(path, rows), np.concatenate(values)[rows].astype(dtype.lstrip(">")), strict=True)


@pytest.fixture(scope="module")
def of_every_storage(tmp_path_factory):
    folder, values = tmp_path_factory.mktemp("mixed"), []
    for number, storage in enumerate([{}, *STORAGE.values()]):
        values.append(hdf5.frames(5, number))
        write_cameras(folder / f"{number}.h5", [(values[-1], storage)])
    return view_of(dr.open(folder)).source.columns["camera"], np.concatenate(values)


@given(st.integers(0, 59), st.lists(st.sampled_from([0, 0, 1, 1, 1, -1, 2, 5, 6, -6]), max_size=30))
def test_any_rows_across_files_and_storage_kinds(of_every_storage, first, moves):
    column, values = of_every_storage
    rows = np.cumsum([first, *moves]) % len(values)
    out = np.zeros((len(rows), *SHAPE), np.uint8)
    column.read(rows, out)
    assert_array_equal(out, values[rows])


@pytest.mark.parametrize("storage", BY_OFFSET)
def test_a_second_open_and_its_reads_need_no_h5py(tmp_path, monkeypatch, storage):
    path = write_cameras(tmp_path / "d.h5", [(hdf5.frames(4), STORAGE[storage])])
    dr.open(path)
    monkeypatch.delattr(h5py, "File")
    assert_array_equal(take(path, [3, 1]), hdf5.frames(4)[[3, 1]])
    assert_array_equal(dr.open(path)[0]["actions"][:], hdf5.vectors(4))


def test_a_folder_that_grows_walks_only_the_new_file(tmp_path, monkeypatch):
    for number in range(2):
        hdf5.aloha(tmp_path / f"episode_{number}.hdf5")
    dr.open(tmp_path)[0]["action"][:]
    walked, index_file = [], indexing.index_file
    monkeypatch.setattr(indexing, "index_file", lambda file: walked.append(file.path) or index_file(file))
    added = hdf5.aloha(tmp_path / "episode_2.hdf5", seed=2)
    assert_array_equal(dr.open(tmp_path)[2]["action"][:], hdf5.vectors(5, 14, 2))
    assert walked == [str(added)]


@pytest.mark.parametrize("size", [None, (3, 4)])
def test_a_chunk_is_inflated_once_in_a_read(tmp_path, monkeypatch, size):
    monkeypatch.setattr(columns, "_BLOCK_BYTES", 1)
    path = write_cameras(tmp_path / "d.h5", [(hdf5.frames(7), STORAGE["gzip"])])
    calls, decompress = [], zlib.decompress
    monkeypatch.setattr(zlib, "decompress", lambda data, **options: calls.append(1) or decompress(data, **options))
    take(path, [0, 4, 1, 5, 0, 2, 3], size=size)
    assert len(calls) == 2


def test_the_tiles_that_h5py_chooses_are_read_without_it(tmp_path, monkeypatch):
    values = [hdf5.frames(steps, shape=(42, 50, 3)) for steps in (23, 10)]
    path = write_cameras(tmp_path / "d.h5", [(part, {"compression": "gzip"}) for part in values])
    dr.open(path)
    monkeypatch.delattr(h5py, "File")
    rows = [32, 22, 0, 13, 0, 23, 11]
    assert_array_equal(take(path, rows), np.concatenate(values)[rows])


def test_a_tile_that_is_absent_or_corrupt_is_not_filled_in(tmp_path):
    path, frames = hdf5.write(tmp_path / "d.h5", {"actions": hdf5.vectors(6)}), hdf5.frames(6)
    with h5py.File(path, "r+") as file:
        camera = file.create_dataset("camera", frames.shape, "u1", **STORAGE["gzip tiles"])
        camera[:4], camera[4:, :4] = frames[:4], frames[4:, :4]
        camera.id.write_direct_chunk((2, 4, 5, 0), zlib.compress(bytes(80))[:-1] + b"?")
    with pytest.warns(dr.DataWarning, match="not written from row 4"):
        camera = dr.open(path)[0]["camera"]
    assert_array_equal(camera[:2], frames[:2])
    for step, cause in [(2, "corrupt chunk"), (4, "not written")]:
        with pytest.raises(dr.DataError, match=cause):
            camera[step]


def test_a_chunk_that_skipped_its_filter(tmp_path):
    path = write_cameras(tmp_path / "d.h5", [(hdf5.frames(6), STORAGE["gzip"])])
    with h5py.File(path, "r+") as file:
        file["demo_0/camera"].id.write_direct_chunk((3, 0, 0, 0), hdf5.frames(3, 9).tobytes(), filter_mask=1)
    assert_array_equal(take(path, [2, 3]), [hdf5.frames(6)[2], hdf5.frames(3, 9)[0]])


def test_compact_storage_and_types_that_are_not_numpys(tmp_path):
    path = hdf5.write(
        tmp_path / "d.h5", {"actions": [1, 2, 3], "half": np.float16([1, 2, 3]), "on": [True, False, True]}
    )
    with h5py.File(path, "r+") as file:
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("compact", data=[4, 5, 6], dcpl=compact)
        twelve_bits = h5py.h5t.STD_U16LE.copy()
        twelve_bits.set_precision(12)
        twelve_bits.set_offset(4)
        h5py.Dataset(h5py.h5d.create(file.id, b"shifted", twelve_bits, h5py.h5s.create_simple((3,))))[:] = [7, 8, 9]
        file.create_dataset("pairs", (3,), np.dtype(("i4", (2,))))[:] = np.int32([[1, 2], [3, 4], [5, 6]])
        file["größe"] = np.array(["é", "", "ß"], h5py.string_dtype())
    episode = dr.open(path)[0]
    assert {key: episode[key][:].tolist() for key in episode} == {
        "actions": [1, 2, 3],
        "half": [1, 2, 3],
        "on": [True, False, True],
        "compact": [4, 5, 6],
        "shifted": [7, 8, 9],
        "pairs": [[1, 2], [3, 4], [5, 6]],
        "größe": ["é", "", "ß"],
        "task": [""] * 3,
    }


def test_dtypes_are_promoted_across_episodes(tmp_path):
    arrays = {"demo_0/actions": np.int16([1, 2]), "demo_1/actions": np.float64([0.1])}
    arrays |= {"demo_0/points": np.ones((2, 400), np.float32), "demo_1/points": np.full((1, 400), 0.1)}
    batch = dr.Samples(
        dr.open(hdf5.write(tmp_path / "d.h5", arrays)), {key: dr.Window(key) for key in ("actions", "points")}
    ).take([2, 1])
    assert (batch["actions"].tolist(), batch["points"][:, 0].tolist()) == ([0.1, 2], [0.1, 1])


def test_channels_come_last(tmp_path):
    path = write_cameras(tmp_path / "d.h5", [(hdf5.frames(4).transpose(0, 3, 1, 2), {})])
    assert (dr.open(path).fields["camera"].shape, dr.open(path).fields["camera"].kind) == (SHAPE, "image")
    assert_array_equal(take(path, [3, 0, 3]), hdf5.frames(4)[[3, 0, 3]])


def as_vlen(files):
    rows = np.empty(len(files), h5py.vlen_dtype(np.uint8))
    rows[:] = [np.frombuffer(data, np.uint8) for data in files]
    return rows


ENCODINGS = {
    "padded": hdf5.zero_padded,
    "padded column": lambda files: hdf5.zero_padded(files)[..., None],
    "vlen": as_vlen,
    "string": lambda files: np.array(files, "S"),
    "opaque": lambda files: np.array(files, "S").view(f"V{max(map(len, files))}"),
}
JPEGS = [hdf5.jpeg(grey, quality) for grey, quality in [(10, 100), (100, 70), (200, 90)]]


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}], ids=str)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encoded_frames(tmp_path, encoding, storage):
    episodes = [JPEGS, JPEGS[1:]]
    path = write_cameras(tmp_path / "d.h5", [(ENCODINGS[encoding](files), storage) for files in episodes])
    frames = take(path, [4, 0, 1, 0])
    assert (frames.shape, frames.dtype) == ((4, 16, 24, 3), np.uint8)
    np.testing.assert_allclose(frames.mean((1, 2, 3)), [200, 10, 100, 10], atol=1)
    assert list(view_of(dr.open(path)).source.columns["camera"].encoded(np.array([2, 0, 3]))) == [
        JPEGS[n] for n in (2, 0, 1)
    ]


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}], ids=str)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_empty_frames_are_missing(tmp_path, encoding, storage):
    path = write_cameras(tmp_path / "d.h5", [(ENCODINGS[encoding]([b"", JPEGS[1], b""]), storage)])
    with pytest.warns(dr.DataWarning, match="camera has 2 empty frames"):
        camera = dr.open(path)[0]["camera"]
    assert abs(camera[1].mean() - 100) <= 1
    with pytest.raises(dr.DataError, match=r"step 2: .* empty frame"):
        camera[2]


def test_png_depth_keeps_its_sixteen_bits(tmp_path):
    depth, png = np.uint16([[0, 1], [1234, 65535]]), io.BytesIO()
    Image.fromarray(depth).save(png, "PNG")
    data = dr.open(hdf5.write(tmp_path / "d.h5", {"action": [0, 1], "depth": hdf5.zero_padded([png.getvalue()] * 2)}))
    assert data.fields["depth"].kind == "depth"
    assert_array_equal(data[0]["depth"][1], depth[..., None], strict=True)


def test_bytes_that_are_no_frames_stay_numbers(tmp_path):
    ram = hdf5.frames(3, shape=(128,))
    assert_array_equal(dr.open(hdf5.write(tmp_path / "d.h5", {"action": [0, 1, 2], "ram": ram}))[0]["ram"][:], ram)


def test_frames_of_mixed_sizes_and_encodings_need_a_size(tmp_path):
    cameras = [np.full((2, *SHAPE), 50, np.uint8), hdf5.zero_padded(JPEGS), np.full((2, *SHAPE), 70, np.uint8)]
    path = write_cameras(tmp_path / "d.h5", [(camera, {}) for camera in cameras])
    np.testing.assert_allclose(take(path, [0, 3, 6], size=(4, 4)).mean((1, 2, 3)), [50, 100, 70], atol=1)
    with pytest.raises(dr.DataError, match="mixed sizes"):
        take(path, [3])


@pytest.mark.parametrize("storage", ["contiguous", "gzip", "lzf"])
def test_links_are_followed_and_their_targets_watched(tmp_path, storage):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file["demo_0"] = h5py.ExternalLink("parts/a.h5", "demo_0")
        file["demo_1/actions"] = hdf5.vectors(3)
        file["demo_1/camera"] = h5py.SoftLink("/demo_0/camera")
    (tmp_path / "parts").mkdir()
    for seed in (1, 2):
        write_cameras(tmp_path / "parts/a.h5", [(hdf5.frames(3, seed), STORAGE[storage])])
        assert_array_equal(take(tmp_path / "d.h5", [5, 0]), hdf5.frames(3, seed)[[2, 0]])
    assert view_of(dr.open(tmp_path / "d.h5")).source.linked_files == [str(tmp_path / "parts/a.h5")]


def test_the_caller_may_have_the_file_open(tmp_path):
    path = write_cameras(tmp_path / "d.h5", [(hdf5.frames(3), STORAGE["lzf"])])
    with h5py.File(path) as file:
        assert_array_equal(take(path, [0, 1, 2]), file["demo_0/camera"])
        assert dr.open(path)[0].meta == {}
