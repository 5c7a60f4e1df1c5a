"""The machines of a cluster never write into one file: a shared disk may not keep their bytes apart."""

import demoreel as dr
from builders import hdf5
from demoreel.formats.hdf5 import writer
from demoreel.runtime.executors import Threads, using
from demoreel.storage.remote import uploads


def test_an_hdf5_file_from_a_cluster_is_joined_from_pieces(tmp_path, monkeypatch):
    source = hdf5.robomimic(tmp_path / "demo.hdf5")
    want = dr.convert(source, tmp_path / "local.hdf5", "hdf5").path.read_bytes()
    monkeypatch.setattr(uploads, "CHUNK_BYTES", 1000)
    monkeypatch.delattr(writer, "open_for_filling")
    with using(Threads(2)):
        out = dr.convert(source, tmp_path / "spread" / "out.hdf5", "hdf5").path

    assert out.read_bytes() == want
    assert list(out.parent.iterdir()) == [out]
