from contextlib import suppress

import pytest

from demoreel.storage.files import SourceFile
from demoreel.storage.open_files import OpenFile


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_failure_that_a_library_swallows_comes_out(tmp_path, monkeypatch, failure):
    def fail(*_):
        raise failure

    (path := tmp_path / "file").write_bytes(b"content")
    monkeypatch.setattr(OpenFile, "read_into", fail)
    with pytest.raises(failure), SourceFile.at(path).stream() as stream, suppress(failure):
        stream.read(1)
