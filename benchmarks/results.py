"""The figures of a run, kept in a JSON file that is whole after every measurement."""

import json
import platform
import re
import time
from pathlib import Path
from statistics import median

from launch import CORES
from workloads import WORKLOADS

IN_PLACE, POOL = "in place", "pool"


class Results:
    """For each workload, the figures of every run, by subject (a peer, "in place", "raw pack") and kind of run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.workloads = json.loads(path.read_text())["workloads"] if path.exists() else {}

    def names(self) -> list[str]:
        return [name for name in WORKLOADS if name in self.workloads]

    def begin(self, name: str, rounds: int, seconds: float) -> None:
        setting = f"medians of {rounds} x {seconds:g} s, {_machine()}, {time.strftime('%Y-%m-%d')}"
        self.workloads[name] = {"setting": setting, "finished": False, "failures": [], "runs": {}}
        self._save()

    def add(self, name: str, subject: str, kind: str, figures: dict[str, float]) -> None:
        self.workloads[name]["runs"].setdefault(subject, {}).setdefault(kind, []).append(figures)
        self._save()

    def fail(self, name: str, message: str) -> None:
        self.workloads[name]["failures"].append(message)
        self._save()

    def finish(self, name: str) -> None:
        self.workloads[name]["finished"] = not self.workloads[name]["failures"]
        self._save()

    def is_finished(self, name: str) -> bool:
        return self.workloads.get(name, {}).get("finished", False)

    def median(self, name: str, subject: str, kind: str = "speed", figure: str = "samples_per_s") -> float | None:
        """None for what was not measured."""
        runs = self.workloads[name]["runs"].get(subject, {}).get(kind, [])
        values = [run[figure] for run in runs if figure in run]
        return median(values) if values else None

    def speed_up(self, name: str, subject: str, peer: str | None = None) -> float | None:
        return ratio(self.median(name, subject), self.median(name, peer or WORKLOADS[name].peers[0]))

    def _save(self) -> None:
        partial = self.path.with_name(f"{self.path.name}.part")
        partial.write_text(json.dumps({"workloads": self.workloads}, indent=1) + "\n")
        partial.replace(self.path)


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def pack_subject(frames: str) -> str:
    return f"{frames} pack"


def forms_of(name: str) -> list[str]:
    """The subjects that are demoreel reading the workload as it is."""
    return [IN_PLACE, *[POOL] * bool(WORKLOADS[name].pool), *map(pack_subject, WORKLOADS[name].packs)]


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{CORES} cores of {model[1] if model else platform.machine()}, Python {platform.python_version()}"
