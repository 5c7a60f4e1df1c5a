import os

import numpy as np
import pytest

from demoreel.storage import batched_reads


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
def test_files_that_lie_in_memory_are_read_in_one_call():
    if batched_reads._take_queue() is None:
        pytest.skip("this system refuses io_submit")
    with os.fdopen(os.memfd_create("data"), "wb", buffering=0) as file:
        file.write(b"abcdefgh")
        out, stretches = np.zeros(9, np.uint8), np.array([(4, 0, 3), (0, 3, 5), (6, 5, 9)])
        done = batched_reads.read_cached(np.full(3, file.fileno()), stretches, out)
    assert done.tolist() == [True, True, False]  # the last goes past the end
    assert out[:5].tobytes() == b"efgab"
