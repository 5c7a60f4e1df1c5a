"""Random tables of steps as Parquet files, and the row groups that are read of them once their footer is gone."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from demoreel.formats.lerobot import tables
from demoreel.formats.lerobot.salvage.footers import with_footer
from demoreel.formats.lerobot.salvage.rows import are_steps

_WIDTHS = {"vector": 3, "flags": 2, "matrix": 4}


def _columns(rng, rows):
    return {
        "vector": pa.FixedSizeListArray.from_arrays(rng.random(3 * rows, np.float32), 3),
        "flags": pa.FixedSizeListArray.from_arrays(rng.random(2 * rows) < 0.5, 2),
        "matrix": pa.array(rng.random((rows, 2, 2)).tolist()),
        "flag": pa.array(rng.random(rows) < 0.5),
        "byte": pa.array(rng.integers(0, 3, rows, np.uint8)),
        "text": pa.array([f"é{n}" for n in rng.integers(0, 9, rows)]),
        "image": pa.array([{"bytes": rng.bytes(40), "path": "frame.png"} for _ in range(rows)]),
    }


def write(choices, **options):
    """Return a schema, its row groups, and their file. `choices` draws the columns and how pages are made."""
    rng, groups, first = np.random.default_rng(choices.getrandbits(32)), [], 0
    keys = choices.sample(list(_columns(rng, 1)), choices.randint(3, 7))
    for episode, rows in enumerate(choices.choices(range(1, 30), k=3)):
        own, steps = _columns(rng, rows), np.arange(rows)
        counters = {"frame_index": steps, "episode_index": np.full(rows, episode), "index": first + steps}
        groups.append(pa.table({key: own[key] for key in keys} | counters))
        first += rows
    options |= {
        "compression": choices.choice(["snappy", "zstd", "gzip", "none"]),
        "data_page_version": choices.choice(["1.0", "2.0"]),
    }
    if choices.random() < 0.5:  # many pages for a column, whose dictionary fills up
        options |= {"data_page_size": 8, "write_batch_size": 8, "dictionary_pagesize_limit": 64}
    with pq.ParquetWriter(out := io.BytesIO(), groups[0].schema, **options) as writer:
        for group in groups:
            writer.write_table(group)
    return groups[0].schema, groups, out.getvalue()


def footer_start(content):
    return len(content) - 8 - int.from_bytes(content[-8:-4], "little")


def read(file, schema):
    if (mended := with_footer(file, schema, _WIDTHS, are_steps)) is None:
        return []
    with tables.parquet(mended) as opened:
        return [opened.read_row_group(group).cast(schema) for group in range(opened.num_row_groups)]
