"""SVT-AV1 takes real-time priority where it may, as for root. A browser that inherits it stalls the machine."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from builders.video import moving_frames, write_video
from demoreel.media.video_encoder import Encoding, encode_video


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of threads")
@pytest.mark.parametrize("threads", [1, 2])
def test_encoding_gives_no_thread_a_real_time_priority(tmp_path, threads):
    policies = set()

    def note_policies():
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                policies.add(os.sched_getscheduler(int(thread.name)))

    def frames():
        for frame in moving_frames(4):
            note_policies()
            yield frame

    with (tmp_path / "a.mp4").open("wb") as out:
        encode_video(out, [frames()], (64, 64), 30, Encoding("av1", 30, 2), threads)
    write_video(tmp_path / "b.mp4", moving_frames(2), "av1")
    note_policies()
    assert os.SCHED_FIFO not in policies
