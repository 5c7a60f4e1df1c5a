"""`demoreel demo`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from demoreel.cli.commands.info import show_code, show_info
from demoreel.cli.output import shape_text, show, show_table
from demoreel.runtime.progress import progress_bar

if TYPE_CHECKING:
    from demoreel.dataset.view import View
    from demoreel.sampling.samples import Samples
    from demoreel.tools.bench import Speed

_CAMERA = "obs/camera_image"
_MOST_FRAMES = 4
_SECONDS = 0.5
_VIDEO_EPISODES = 4


def demo(
    folder: Annotated[
        Path | None, typer.Argument(metavar="FOLDER", help="Where to write it. Default: in the cache folder.")
    ] = None,
) -> None:
    """Make a small dataset, inspect it and load batches from it.

    A simulated arm reaches for things on a table, in front of a camera. Batches come from HDF5, and then from video.
    """
    from demoreel.formats.opening import open
    from demoreel.tools.demo.recording import EPISODES, demo_dataset
    from demoreel.tools.info import summarize
    from demoreel.tools.starter import starter_code

    with progress_bar("Recording a simulated arm", EPISODES) as advance:
        path = demo_dataset(folder, advance)
    data = open(path)
    show_info(summarize(data), data.fields)
    _show_episode(data)
    show_code(starter_code(data, str(path), {}, with_task=True))
    _load_batches(open(path, split="train"))
    _load_video(data)
    _suggest(path)


def _show_episode(data: "View") -> None:
    import numpy as np

    from demoreel.cli.pictures import filmstrip, frames_that_fit

    if count := min(_MOST_FRAMES, frames_that_fit()):
        episode = data[0]
        steps = np.linspace(len(episode) - 1, 0, count).round().astype(int)[::-1]
        show()
        show(f"{episode.id}: {episode.task}", "bold")
        show(filmstrip(episode[_CAMERA][steps]))


def _measure(data: "View") -> tuple["Samples", "Speed"]:
    from demoreel.sampling.samples import Samples
    from demoreel.tools.bench import measure_speed
    from demoreel.tools.starter import starter_fields, starter_windows

    samples = Samples(data, starter_windows(data, [*starter_fields(data), "task"]))
    with progress_bar("Loading batches", _SECONDS) as advance:
        return samples, measure_speed(samples, seconds=_SECONDS, advance=advance)


def _load_batches(data: "View") -> None:
    samples, speed = _measure(data)
    rows = [
        [name, len(values), "str"] if isinstance(values, list) else [name, shape_text(values.shape), values.dtype]
        for name, values in samples.take(range(speed.batch_size)).items()
    ]
    show()
    show(f"Loaded {speed.samples:,} shuffled samples, at {speed.samples_per_second:,.0f} a second. A batch:", "bold")
    show_table(None, rows, indent=2)


def _load_video(data: "View") -> None:
    """Convert a few episodes to LeRobot, which encodes their frames and compares them, and load batches from that."""
    from tempfile import TemporaryDirectory

    from demoreel.api.converting import convert
    from demoreel.formats.opening import open

    few = data.select(range(min(_VIDEO_EPISODES, len(data))))
    # Not beside the recording: its folder must open as one dataset. Windows cannot delete a file that is still open.
    with TemporaryDirectory(prefix="demoreel-", ignore_cleanup_errors=True) as folder:
        _, speed = _measure(open(convert(few, Path(folder, "reach"), "lerobot", progress=False)))
    show()
    show(f"Converted {len(few)} episodes to LeRobot, with the camera as AV1 video.", "bold")
    show(f"  Decoded {speed.samples:,} shuffled samples from it, at {speed.samples_per_second:,.0f} a second.")


def _suggest(path: Path) -> None:
    import shutil

    # Outside an activated environment, the bare name would not be found.
    program = "demoreel" if shutil.which("demoreel") else shlex.quote(sys.argv[0])
    if program.endswith("__main__.py"):
        program = f"{shlex.quote(sys.executable)} -m demoreel"
    show()
    show("Next, try", "bold")
    show(f"  {program} bench {shlex.quote(str(path))}")
    show(f"  {program} info PATH/TO/YOUR/DATASET")
    show(f"  {program} --help")
