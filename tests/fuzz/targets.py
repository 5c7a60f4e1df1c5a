"""What is fuzzed. Each function takes a folder and yields cases: sound bytes, and a function that reads such bytes.

On any bytes that function returns or raises DataError, and it asserts that whatever it can verify is true.
"""

import io
import itertools
import os
import random
import warnings
import zipfile
import zlib
from contextlib import suppress
from functools import partial

import h5py
import numpy as np

import demoreel as dr
from builders import footerless, mcap, rlds, ros, scenes, video
from builders import zarr as zarr_builder
from demoreel.formats.hdf5.headers import Headers
from demoreel.formats.hdf5.index import CHUNK
from demoreel.formats.hdf5.indexing import KnownArrays, describe_array, step_bytes
from demoreel.formats.rlds.records import ShardReader
from demoreel.formats.scenes.reader import NOT_RAW, Frame
from demoreel.media.mp4 import declared_frames, declared_size, steady_times
from demoreel.storage.cache import Draft, StoredEntry
from demoreel.storage.files import SourceFile
from fuzz.mutation import mutated

_clock = itertools.count(10**18, 10**9)


def _written(path, data):
    """With a new time, as two writes within one tick of the clock would look like one file."""
    path.write_bytes(data)
    os.utime(path, ns=(next(_clock),) * 2)
    return SourceFile.at(path)


def _read_everything(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dr.DataWarning)
        data = dr.open(path)
    for episode in data:
        with suppress(dr.DataError):
            assert isinstance(episode.meta, dict)
        for key in episode:
            with suppress(dr.DataError):
                assert episode[key][:16].shape == (min(16, len(episode[key])), *data.fields[key].shape)


def _read_with(root, file, data):
    sound = file.read_bytes()
    _written(file, data)
    try:
        _read_everything(root)
    finally:
        file.write_bytes(sound)


def tfrecord(folder):
    records = [b"", b"short", bytes(range(256)), b"x" * 5000]

    def read(data):
        reader = ShardReader(_written(folder / "shard", data))
        reader.verify()
        for start, size in reader.records():
            assert bytes(reader.read(start, size)) in records

    for chosen in (records[:3], records):
        yield b"".join(map(rlds.record, chosen)), read


def protobuf(folder):
    steps = {
        **rlds.TOY_STEPS,
        "count": rlds.tensor("int64"),
        "open": rlds.tensor("int32", -1),
        "wide": rlds.tensor("float64", 200, encoding="zlib"),
        "language_instruction": rlds.TEXT,
    }
    episode = rlds.toy_episode(0, 2) | {
        "steps/count": np.array([-1, 300]),
        "steps/open": np.arange(6),
        "steps/wide": [zlib.compress(bytes(1600))] * 2,
        "steps/language_instruction": ["lift"] * 2,
        "episode_metadata/file": ["a.npy"],
    }
    (shard,) = rlds.write(folder, steps, {"train": [episode]}, {"file": rlds.TEXT})
    yield rlds.example(episode), lambda data: _read_with(folder, shard, rlds.record(data))


def pickles(folder):
    values = {
        "image": np.arange(1200, dtype=np.uint8).reshape(20, 20, 3),
        "nested": {"turned": np.arange(6.0).reshape(2, 3).T, "texts": np.array(["a", "bc"]), "list": [[1, 2], [3, 4]]},
        "scalar": np.float32(0.5),
        "objects": np.array(["a", None], object),
    }

    def read(data):
        frame = Frame(_written(folder / "frame.npy", data))
        for key, layout in frame.layouts.items():
            value = frame.value(key)
            assert value.shape == layout.shape
            if frame.offset(key) != NOT_RAW:
                stored = np.ndarray(layout.stored_shape, layout.stored_dtype, data, frame.offset(key))
                np.testing.assert_array_equal(stored.transpose(layout.axes), value)

    for protocol, keys in itertools.product((2, 3, 4, 5), (list(values), list(values)[1:])):
        scenes.write_frame(folder / "sound.npy", {key: values[key] for key in keys}, protocol)
        yield (folder / "sound.npy").read_bytes(), read


def mp4(folder):
    def read(data):
        count = declared_frames(file := _written(folder / "video.mp4", data))
        assert (times := steady_times(file)) is None or len(times) == count
        assert min(declared_size(file) or [0]) >= 0

    for flags in ("", "faststart", "frag_keyframe+empty_moov"):
        frames, muxer = video.grey_frames([0, 50, 100], (16, 16)), {"movflags": flags} if flags else {}
        yield video.write_video(folder / "sound.mp4", frames, "mpeg4", muxer=muxer).read_bytes(), read


def cache(folder):
    arrays = {"values": np.arange(12.0).reshape(4, 3), "records": np.ones(2, [("a", "<i8"), ("b", "u1")])}
    draft = Draft({"words": ["a", "b"], "count": 3}, arrays, [b"first", b"second blob"])
    draft.write(sound := io.BytesIO(), "fingerprint")

    def read(data):
        if stored := StoredEntry.verified(_written(folder / "cached.entry", data).path, "fingerprint"):
            entry = stored.load()
            assert entry.meta == draft.meta
            for name, values in arrays.items():
                np.testing.assert_array_equal(entry.arrays[name], values, strict=True)
            assert [stored.blob(number) for number in range(2)] == draft.blobs

    yield sound.getvalue(), read


def zarr(folder):
    arrays = {"action": zarr_builder.actions(), "img": np.arange(12 * 432, dtype="u2").reshape(12, 12, 12, 3) // 50}
    small_blocks = zarr_builder.BLOSC | {"cname": "zstd", "blocksize": 1024}
    for name, storage in {
        "v2": {"codec": small_blocks, "chunk": 12},
        "v3": {"codec": {"id": "zstd"}, "version": 3, "chunk": 12},
        "sharded": {"version": 3, "chunk": 4, "shard": 12},
    }.items():
        root = zarr_builder.write_buffer(folder / name, arrays, **storage)
        for file in sorted(root.glob("*/*/**/*")):
            if file.is_file():
                yield file.read_bytes(), partial(_read_with, root, file)
    archive = zarr_builder.zipped(folder / "v2", folder / "v2.zarr.zip", compression=zipfile.ZIP_DEFLATED)
    for _ in range(4):
        yield archive.read_bytes(), partial(_read_with, archive, archive)


def hdf5(folder):
    """HDF5 itself sees only the sound file, as damage can crash it."""
    storage = {"plain": {}, "chunked": {"chunks": (2, 3)}, "gzip": {"compression": "gzip", "track_times": True}}
    with h5py.File(folder / "sound.hdf5", "w") as file:
        for number, name in itertools.product(range(2), storage):
            file.create_dataset(f"demo_{number}/{name}", data=np.ones((3 + number, 3)), **storage[name])
        file["demo_1"].attrs.update({"task": "wipe", "long": np.arange(20)})
    sound = SourceFile.at(folder / "sound.hdf5")
    taught = KnownArrays(headers := Headers(sound), sound.size)
    with h5py.File(sound.path) as file:
        root = h5py.h5o.get_info(file["/"].id).addr
        for name, array in file["demo_0"].items():
            address = h5py.h5o.get_info(array.id).addr
            taught.learn(name.encode(), array.id, describe_array(array.id, sound, name), address, headers.peek(address))

    def arrays_in(headers, models, address, depth=0):
        group = headers.group(address, headers.peek(address)) if depth < 2 else None
        for name, place in group.members if group else ():
            headers.pattern(place, headers.peek(place))
            headers.fixed_pattern(place, headers.peek(place))
            headers.text(place, 16)
            yield from filter(None, [models.describe(name, headers.peek(place))])
            yield from arrays_in(headers, models, place, depth + 1)

    def read(data):
        models = KnownArrays(headers := Headers(_written(folder / "a.hdf5", data)), len(data))
        models._by_name = taught._by_name
        arrays = list(arrays_in(headers, models, root))
        assert len(arrays) == 6 or data != whole
        for array in arrays:
            chunks = np.frombuffer(array.chunks, CHUNK).tolist()
            assert (array.form.shape, array.form.dtype) == ((3,), "<f8")
            assert all(0 < address <= len(data) - size for address, size in chunks)
            if array.form.storage == "raw" and not array.form.tile:
                assert chunks[0][1] == array.rows * step_bytes(array.form)
            elif chunks:
                assert (len(chunks), array.form.tile) == (-(-array.rows // array.chunk_rows), (3,))
                assert array.form.storage == "gzip" or {size for _, size in chunks} == {24 * array.chunk_rows}

    whole = (folder / "sound.hdf5").read_bytes()
    yield whole, read


def bags(folder):
    """A message or a schema is changed before it is written, since a chunk's checksum would stop it otherwise."""
    move, turn = dict.fromkeys("xyz", 1), {"x": 0, "y": 0, "z": 0, "w": 1}
    link = {"parent_frame_id": "a", "child_frame_id": "b", "translation": move, "rotation": turn}
    raw = {"width": 4, "height": 4, "step": 4, "encoding": "bayer_rggb8", "data": bytes(16)}
    cloud = {"point_stride": 8, "fields": [{"name": "x", "offset": 4, "type": 7}], "data": bytes(16)}
    schema = {
        "properties": {"a": {"items": {"$ref": "#/n"}}, "b": {"contentEncoding": "base64"}},
        "n": {"type": "integer"},
    }
    reading = {"parts": [{"id": 1, "weights": [2]}] * 2, "timestamp": {"seconds": 1}, "note": "a", "next": {"mode": 1}}
    logged = [
        mcap.as_protobuf("/x", 0, "Reading", **reading),
        mcap.as_json("/x", 0, {"a": [1, "2"], "b": b"bytes", "pose": {"position": move}}, "Reading", schema),
        mcap.as_json("/x", 0, {"joints": [{"name": "a", "position": 1}, {"name": "b"}]}, "foxglove.JointStates"),
        mcap.as_json(
            "/x", 0, {"transforms": [{**link, "timestamp": {"sec": 1, "nsec": 2}}]}, "foxglove.FrameTransforms"
        ),
        mcap.as_json("/x", 0, raw, "foxglove.RawImage"),
        mcap.as_json("/x", 0, cloud, "foxglove.PointCloud"),
    ]
    store = ros.typestore(False)
    for sent in (ros.cloud("/x", 0, ros.points(3)), ros.transforms("/tf", 0, [("a", "b", [1, 2, 3, 0, 0, 0, 1])])):
        name = sent.type.replace("/", "/msg/")
        data = store.serialize_cdr(ros.build(store, (ros.Nodetype.NAME, name), sent.values), name)
        logged.append(mcap.Logged(sent.topic, 0, "cdr", (name, b""), bytes(data)))

    def read(*messages):
        _written(folder / "x.mcap", mcap.write(folder / "x.mcap", messages).read_bytes())
        _read_everything(folder / "x.mcap")

    for one in logged:
        yield one.data, lambda data, one=one: read(one, one._replace(seconds=0.1, data=data))
    for one in logged[:2]:
        yield one.schema[1], lambda data, one=one: read(one._replace(schema=(one.schema[0], data)))
    whole = mcap.write(folder / "x.mcap", logged[2:3], {"session": {"key": "value"}}).read_bytes()
    yield whole, lambda data: _read_with(folder / "x.mcap", folder / "x.mcap", data)


def streams(folder):
    def read(kind, packets, at, data):
        messages = mcap.pieces(kind, [*packets[:at], data + packets[at][200:], *packets[at + 1 :]])
        _written(folder / "x.mcap", mcap.write(folder / "x.mcap", messages).read_bytes())
        _read_everything(folder / "x.mcap")

    for kind, at in itertools.product(("h264 b", "h265 b", "av1"), (0, 1, 8)):
        packets = mcap.video(kind, 10)[0]
        yield packets[at][:200], partial(read, kind, packets, at)  # where the headers are


def footers(folder):
    """A Parquet file whose pages have checksums, so that any changed value can be told."""
    schema, groups, whole = footerless.write(random.Random(0), write_page_checksum=True)

    def read(data):
        found = footerless.read(_written(folder / "x.parquet", data), schema)
        assert all(any(table.equals(group) for group in groups) for table in found)

    yield whole[: footerless.footer_start(whole)], read


TARGETS = {
    target.__name__: target for target in (footers, tfrecord, protobuf, pickles, mp4, cache, zarr, hdf5, bags, streams)
}


def trials(name, folder, first=0):
    """Without end: a trial's number, which is its seed, and a function that runs it."""
    cases = list(TARGETS[name](folder))
    for sound, read in cases:
        read(sound)

    def run(number):
        rng = random.Random(number)
        sound, read = rng.choice(cases)
        with suppress(dr.DataError):
            read(mutated(sound, rng))

    return ((number, partial(run, number)) for number in itertools.count(first))
