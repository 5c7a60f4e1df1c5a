import errno
import os

import pytest

from demoreel import DataError
from demoreel.storage.outputs import write_whole


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_whole(tmp_path / "file", b"first")
    write_whole(tmp_path / "file", b"second")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="file cannot be written: No space left") as failure:
        write_whole(tmp_path / "file", b"third")
    assert isinstance(failure.value, DataError)
    assert [child.read_bytes() for child in tmp_path.iterdir()] == [b"second"]


def test_only_a_plain_file_is_replaced(tmp_path):
    with pytest.raises(FileExistsError, match="not a plain file"):
        write_whole(tmp_path, b"")
