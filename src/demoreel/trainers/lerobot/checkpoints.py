"""The file that demoreel adds to a checkpoint: its own flags, what the data was, and where a pool stood.

It lies beside the optimizer's state. The folder of the model, which is what gets shared, is LeRobot's alone.
"""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from demoreel.dataset.field import TASK
from demoreel.dataset.view import View
from demoreel.errors import DataError
from demoreel.sampling.samples import Samples
from demoreel.sampling.window import Window
from demoreel.storage.cache import digest
from demoreel.storage.decoding import Object, blaming, decode
from demoreel.storage.documents import read_json, version_fault
from demoreel.storage.outputs import write_whole
from demoreel.trainers.lerobot.features import COUNTERS

VERSION = 1
FILE = Path("training_state/demoreel.json")
_BLOCK_BYTES = 8 << 20
_FRAMES_COMPARED = 4
_COLOUR_TOLERANCE = 0.02  # of the brightest value; decoders differ by far less


@dataclass(frozen=True)
class RunRecord:
    """What a run needs to resume on the same data.

    Attributes:
        flags: The value of each of demoreel's own flags that was given, by the flag's name.
        data: Named digests of what is trained on. They survive moving or packing the files.
        colours: For each camera, the mean colours of the quarters of a few frames.
        loader: The state of the loader, if the run has a pool.
    """

    flags: Object
    data: dict[str, str]
    colours: dict[str, list[float]]
    loader: Object | None = None

    def save(self, checkpoint: Path) -> None:
        (checkpoint / FILE).parent.mkdir(parents=True, exist_ok=True)
        write_whole(checkpoint / FILE, json.dumps({"version": VERSION, **asdict(self)}, indent=2).encode())

    @staticmethod
    def load(checkpoint: Path) -> "RunRecord | None":
        """Read a checkpoint's record. One that plain LeRobot wrote has none."""
        if not (file := checkpoint / FILE).is_file():
            return None
        document = read_json(file)
        if fault := version_fault(document.pop("version", None), VERSION):
            raise DataError(f"{file} {fault}")
        with blaming(file):
            return decode(RunRecord, document)

    @staticmethod
    def of(flags: Object, data: View, weights: list[float] | None) -> "RunRecord":
        """Describe a run on these episodes, which have LeRobot's names."""
        fields = {key: field for key, field in data.fields.items() if key not in COUNTERS}
        digests = {
            "episodes": data.fingerprint,
            "features": digest(sorted((key, list(field.shape)) for key, field in fields.items()))[:16],
            "weights": digest(weights)[:16],
        }
        digests |= {f"values of {key}": _checksum(data, key) for key, field in fields.items() if not field.is_picture}
        return RunRecord(flags, digests, {key: _colours(data, key) for key, one in fields.items() if one.is_picture})

    def require_same_data(self, saved: "RunRecord", checkpoint: Path) -> None:
        changed = [what for what, own in self.data.items() if saved.data.get(what) != own]
        for key, own in self.colours.items():
            before = saved.colours.get(key, [])
            limit = _COLOUR_TOLERANCE * max(map(abs, [*own, *before]))
            if len(before) != len(own) or not np.allclose(own, before, rtol=0, atol=limit):
                changed.append(f"frames of {key}")
        if changed:
            raise DataError(
                f"{checkpoint} was trained on other data: the {changed[0]} differ. Resume with the same data and "
                f"flags, or start a new run from its weights: --policy.path={checkpoint / 'pretrained_model'}"
            )


def _checksum(data: View, key: str) -> str:
    def build() -> dict[str, Any]:
        # With a fill of zeros, a step whose value is absent is read like any other.
        samples, total = Samples(data, {key: Window(key) if key == TASK else Window(key, [0], fill="zero")}), 0
        size = max(1, _BLOCK_BYTES // max(64, data.fields[key].nbytes))
        for start in range(0, len(samples), size):
            values = samples.take(np.arange(start, min(start + size, len(samples))))[key]
            content = "".join(f"{text!a}" for text in values).encode() if key == TASK else values.tobytes()
            total = zlib.crc32(content, total)
        return {"checksum": f"{total:08x}"}

    return data.remember(("checksum", key), build)["checksum"]


def _colours(data: View, key: str) -> list[float]:
    """Decoders need not agree to the bit, so frames are compared by their colours and not by a checksum."""
    means = []
    for position in np.linspace(0, len(data) - 1, _FRAMES_COMPARED, dtype=int).tolist():
        frame = np.nan_to_num(data[position][key][len(data[position]) // 2], posinf=0, neginf=0)
        quarters = [part for half in np.array_split(frame, 2) for part in np.array_split(half, 2, axis=1)]
        means += [quarter.mean(axis=(0, 1), dtype=np.float64) for quarter in quarters if quarter.size]
    return [float(f"{value:.4g}") for value in np.ravel(means)]
