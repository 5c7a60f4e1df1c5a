"""Write a replay buffer with the installed zarr-python, and what it reads back: write_zarr.py FOLDER FORMAT."""

import sys
from itertools import pairwise
from pathlib import Path

import numcodecs
import numpy as np
import zarr

ENDS = [4, 7, 12]
STEPS = ENDS[-1]
RNG = np.random.default_rng(0)
FRAMES = (np.arange(STEPS * 8 * 10 * 3).reshape(STEPS, 8, 10, 3) // 7 % 256).astype("u1")
NUMBERS = RNG.normal(size=(STEPS, 3, 5))
TEXTS = np.repeat(["lift", "café", ""], np.diff([0, *ENDS]))
DONE = np.isin(np.arange(STEPS), [3, 11])  # its first and third chunks of 3 rows hold only the fill value


def with_zarr_2(store):
    from imagecodecs.numcodecs import Jpeg2k, Jpegxl

    for codec in (Jpeg2k, Jpegxl):
        numcodecs.register_codec(codec)
    root = zarr.group(store)
    root.array("meta/episode_ends", np.array(ENDS), chunks=(8,), compressor=None)
    root.array("meta/seed", np.array([7, 8, 9]))
    for key, (values, options) in {
        "action": (NUMBERS[:, 0].astype("f4"), {"chunks": (5, 5)}),
        "img": (FRAMES, {"chunks": (5, 8, 10, 3), "compressor": numcodecs.Blosc("zstd", shuffle=2, blocksize=256)}),
        "camera0_rgb": (FRAMES, {"chunks": (1, 8, 10, 3), "compressor": Jpegxl(level=99)}),
        "camera1_rgb": (FRAMES, {"chunks": (1, 8, 10, 3), "compressor": Jpeg2k(level=50)}),
        "obs/tiled": (NUMBERS, {"chunks": (5, 2, 3), "order": "F", "compressor": numcodecs.Zlib()}),
        "obs/big_endian": (NUMBERS.astype(">f4"), {"compressor": None, "dimension_separator": "/"}),
        "obs/delta": (
            np.arange(STEPS) ** 2,
            {"filters": [numcodecs.Delta("<i8", "<i2")], "compressor": numcodecs.LZ4()},
        ),
        "obs/fixed_text": (TEXTS, {"compressor": numcodecs.BZ2()}),
        "done": (DONE, {"chunks": (3,), "filters": [numcodecs.PackBits()], "compressor": numcodecs.LZMA()}),
        "language": (TEXTS.astype(object), {"object_codec": numcodecs.VLenUTF8()}),
    }.items():
        root.array(f"data/{key}", values, **options)
    root.attrs["fps"] = 10
    return root


def with_zarr_3(store, version):
    from zarr import codecs

    root = zarr.create_group(store, zarr_format=version, attributes={"fps": 10})
    arrays = {
        "meta/episode_ends": (np.array(ENDS), {}),
        "meta/seed": (np.array([7, 8, 9]), {}),
        "data/action": (NUMBERS[:, 0].astype("f4"), {"chunks": (5, 5)}),
        "data/done": (DONE, {"chunks": (3,)}),
        "data/language": (TEXTS.astype("T"), {}),
        "data/obs/fixed_text": (TEXTS, {}),
    }
    if version == 3:
        blosc, turned = codecs.BloscCodec(blocksize=256), codecs.TransposeCodec(order=(2, 0, 1))
        early_index = {"shape": (6, 4, 6), "index_location": "start"}
        arrays |= {
            "data/img": (FRAMES, {"chunks": (2, 8, 10, 3), "shards": (8, 8, 10, 3), "compressors": blosc}),
            "data/sharded_done": (DONE, {"chunks": (2,), "shards": (12,)}),
            "data/obs/tiled": (NUMBERS, {"chunks": (3, 2, 3), "shards": early_index, "filters": [turned]}),
            "data/obs/checked": (NUMBERS, {"compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]}),
            "data/obs/big_endian": (NUMBERS, {"serializer": codecs.BytesCodec(endian="big"), "compressors": None}),
            "data/obs/dotted": (NUMBERS.astype("f2"), {"chunks": (7, 3, 5), "chunk_key_encoding": {"name": "v2"}}),
        }
    for name, (values, options) in arrays.items():
        root.create_array(name, data=values, **options)
    return root


def arrays_below(group, prefix=""):
    for name in sorted(group):
        member = group[name]
        yield from (
            arrays_below(member, f"{prefix}{name}/") if isinstance(member, zarr.Group) else [(prefix + name, member)]
        )


def main(folder, version):
    folder.mkdir(parents=True)
    with zarr.storage.ZipStore(str(folder / "buffer.zarr.zip"), mode="w") as store:
        root = with_zarr_2(store) if zarr.__version__.startswith("2.") else with_zarr_3(store, version)
        expected = {}
        for number, (start, stop) in enumerate(pairwise([0, *ENDS])):
            for key, array in arrays_below(root["data"]):
                values = array[start:stop]
                is_text = values.dtype.kind in "OTU"
                native = np.array(values.tolist()) if is_text else values.astype(values.dtype.newbyteorder("="))
                expected[f"episode_{number}:{key}"] = native
            expected[f"episode_{number}:meta:seed"] = root["meta/seed"][number]
    np.savez_compressed(folder / "expected.npz", **expected)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
