import io
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from builders import footerless
from demoreel.storage.files import SourceFile


def written(path, content):
    path.write_bytes(content)
    return SourceFile.at(path)


def group_ends(content):
    footer = pq.read_metadata(io.BytesIO(content))
    lasts = [footer.row_group(group).column(footer.num_columns - 1) for group in range(footer.num_row_groups)]
    return [last.dictionary_page_offset + last.total_compressed_size for last in lasts]


@pytest.mark.parametrize("seed", range(8))
def test_a_file_that_is_cut_at_any_byte_gives_just_its_whole_row_groups(tmp_path, seed):
    schema, groups, content = footerless.write(choices := random.Random(seed))
    ends = group_ends(content)
    for size in {0, *ends, *(end - 1 for end in ends), *choices.sample(range(len(content)), 6)}:
        found = footerless.read(written(tmp_path / str(size), content[:size]), schema)
        assert found == groups[: sum(end <= size for end in ends)], size


@pytest.mark.parametrize("seed", range(4))
def test_zeros_after_a_power_cut_give_no_row(tmp_path, seed):
    schema, groups, content = footerless.write(choices := random.Random(seed))
    for size in choices.sample(range(footerless.footer_start(content)), 6):
        found = footerless.read(written(tmp_path / str(size), content[:size].ljust(len(content), b"\0")), schema)
        assert found == groups[: len(found)] and len(found) >= sum(end <= size for end in group_ends(content))


@pytest.mark.parametrize(
    "stored",
    [
        {"a": pa.array([1.5, 2.5], pa.float64())},
        {"a": pa.array([[1.5, 2.5]] * 2, pa.list_(pa.float32(), 2))},
        {"a": pa.array([1.5, None], pa.float32())},
        {"other": pa.array([7, 8], pa.float32()), "a": pa.array([1.5, 2.5], pa.float32())},
        {},
    ],
)
def test_other_columns_than_the_expected_give_no_row(tmp_path, stored):
    counters = {"frame_index": pa.array([0, 1]), "episode_index": pa.array([0, 0])}
    pq.write_table(pa.table(stored | counters), out := io.BytesIO())
    schema = pa.table({"a": pa.array([1, 2], pa.float32())} | counters).schema
    assert footerless.read(written(tmp_path / "x", out.getvalue()[:-9]), schema) == []
