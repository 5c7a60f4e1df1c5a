import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from demoreel import DataError
from demoreel.storage import limits
from demoreel.storage.decoding import blaming, get_entry
from demoreel.storage.documents import read_json, read_json_lines
from demoreel.storage.files import SourceFile, children, content_file, natural_key
from demoreel.storage.open_files import MAX_OPEN_FILES

CONTENT = bytes(range(200))
DESCRIPTORS = Path("/dev/fd")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data.bin").write_bytes(CONTENT)
    return tmp_path / "data.bin"


@pytest.fixture(params=["preadv", "seek"])
def opened(request, path, monkeypatch):
    if request.param == "seek":
        monkeypatch.delattr(os, "preadv", raising=False)
    return SourceFile.at(path).open()


def test_threads_read_by_offset_from_one_descriptor(opened):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda offset: opened.read(offset, 9), range(190)))
    assert found == [CONTENT[offset : offset + 9] for offset in range(190)]
    assert opened.read(200, 0) == b""


@pytest.mark.parametrize(("offset", "size"), [(195, 6), (500, 1), (0, 1 << 50), (0, -1), (-1, 4), (1 << 64, 4)])
def test_a_read_outside_the_file_is_refused(opened, offset, size):
    with pytest.raises(DataError, match=r"data\.bin is (cut off|corrupt)"):
        opened.read(offset, size)


def test_an_array_of_any_shape_is_filled_whole_or_refused(opened):
    out = np.empty((5, 4), np.uint16)
    opened.read_into(160, out.data)
    assert out.tobytes() == CONTENT[160:]
    with pytest.raises(DataError, match="10 bytes are missing"):
        opened.read_into(170, out.data)


def test_a_file_that_shrinks_while_open_gives_an_error(opened, path):
    os.truncate(path, 10)
    with pytest.raises(DataError, match="cut off"):
        opened.read(100, 1)


def test_a_changed_or_removed_file_is_refused(path):
    file = SourceFile.at(path)
    file.open()
    path.write_bytes(CONTENT * 2)
    for use in (file.open, file.require_unchanged):
        with pytest.raises(DataError, match="has changed since"):
            use()
    path.unlink()
    with pytest.raises(DataError, match="is missing"):
        file.require_unchanged()


@pytest.mark.skipif(not DESCRIPTORS.is_dir(), reason="cannot count descriptors")
def test_the_pool_bounds_descriptors_but_never_closes_one_in_use(path, tmp_path):
    held = SourceFile.at(path).open()
    assert SourceFile.at(path).open() is held
    before = len(list(DESCRIPTORS.iterdir()))
    for number in range(3 * MAX_OPEN_FILES):
        (tmp_path / str(number)).write_bytes(bytes([number]))
        assert SourceFile.at(tmp_path / str(number)).open().read(0, 1) == bytes([number])
    assert len(list(DESCRIPTORS.iterdir())) <= before + MAX_OPEN_FILES
    assert held.read(0, 200) == CONTENT


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull")],
)
def test_stand_ins_for_data_are_named(path, content, message):
    path.write_bytes(content)
    with pytest.raises(DataError, match=message):
        content_file(path)


def test_an_impossible_name_is_bad_data():
    with pytest.raises(DataError, match="not a possible file name"):
        SourceFile.at("a\0b")


def test_names_sort_naturally_and_hidden_ones_are_left_out(tmp_path):
    for name in ("demo_10", "._demo_1", "demo_2", "9", "demo_02"):
        (tmp_path / name).touch()
    assert [child.name for child in children(tmp_path)] == ["9", "demo_02", "demo_2", "demo_10"]
    assert natural_key("1") < natural_key("9" * 5000)


def test_json_may_have_a_byte_order_mark_and_blank_lines(path):
    path.write_bytes(b'\xef\xbb\xbf{"a": 1}\r\n')
    assert read_json(path) == {"a": 1}
    path.write_bytes(b'{"a": 1}\n\n{"a": 2}\n{"a"')
    lines = read_json_lines(path)
    assert [next(lines), next(lines)] == [{"a": 1}, {"a": 2}]
    with pytest.raises(DataError, match="line 4, is not valid JSON"):
        next(lines)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"[" * 200_000, "nested past"), (b"[]", "JSON list"), (b'{"a": "\xff"}', "not valid JSON")],
    ids=["deep", "list", "bytes"],
)
def test_bad_json_names_its_file(path, content, message):
    path.write_bytes(content)
    with pytest.raises(DataError, match=f"data.bin.*{message}"):
        read_json(path)


def test_metadata_of_an_unexpected_shape_names_its_file(path):
    with pytest.raises(DataError, match=r"data\.bin lacks the entry 'fps'"), blaming(path):
        get_entry({}, "fps", float)
    with pytest.raises(DataError, match=r"data\.bin holds an unexpected value"), blaming(path):
        int("many")


@pytest.mark.parametrize("bug", [KeyError, TypeError, AttributeError, IndexError])
def test_a_bug_is_not_blamed_on_the_file(path, bug):
    with pytest.raises(bug), blaming(path):
        raise bug


@pytest.mark.parametrize("shape", [(1 << 20, 1 << 20), (-2, -2), np.array([1 << 32, 1 << 32]), (1,) * 40])
def test_absurd_steps_are_refused(shape):
    with pytest.raises(DataError, match="file claims"):
        limits.require_step_size("file", shape, 1)
