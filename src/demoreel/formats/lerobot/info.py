"""What meta/info.json declares."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from demoreel.errors import DataError, Problem
from demoreel.formats.lerobot.path_template import PathTemplate
from demoreel.media.video_depth import DepthScale
from demoreel.storage import limits
from demoreel.storage.json_files import expecting_layout, read_json

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_DEPTH_FLAGS = ("is_depth_map", "video.is_depth_map")
# What a depth video's info calls each member of a DepthScale.
DEPTH_ENTRIES = {
    "near": "video.depth_min",
    "far": "video.depth_max",
    "shift": "video.shift",
    "is_logarithmic": "video.use_log",
}
# BEHAVIOR-1K declares no scale. This one is from its loader, in obs_utils.py.
_BEHAVIOR_DEPTH = DepthScale(near=0.0, bits=14)


@dataclass(frozen=True)
class Feature:
    """A declaration. Where the files differ from it, they win."""

    dtype: str
    shape: tuple[int, ...]
    names: tuple[str, ...]
    is_depth: bool
    unit: Literal["m", "mm"] | None = None  # in which depth was recorded
    depth_scale: DepthScale | None = None  # of a depth video, if it is known

    def names_for(self, shape: tuple[int, ...]) -> tuple[str, ...] | None:
        """The names, if they are those of a vector's elements rather than of an array's axes."""
        return self.names if len(shape) <= 1 and self.names and len(self.names) == math.prod(shape) else None

    @property
    def frame_size(self) -> tuple[int, int]:
        """Height and width. Recorders declare the channels first or last."""
        sizes = self.shape[1:] if len(self.shape) == 3 and self.shape[0] <= 4 < self.shape[2] else self.shape
        return (sizes[0], sizes[1]) if len(sizes) >= 2 else (0, 0)


@dataclass(frozen=True)
class Info:
    root: Path
    version: str
    fps: float
    total_episodes: int
    chunk_size: int
    features: dict[str, Feature]
    splits: dict[str, range]
    data_path: PathTemplate
    video_paths: dict[str, PathTemplate]

    @property
    def file_per_episode(self) -> bool:
        return self.version != "v3.0"


def read_info(root: Path) -> Info:
    path = root / "meta" / "info.json"
    declared = read_json(path)
    with expecting_layout(path):
        version = "v" + str(declared["codebase_version"]).removeprefix("v")
        if version not in _VERSIONS:
            raise DataError(
                Problem(
                    f"{path} declares LeRobot {version!r}, and demoreel reads {', '.join(_VERSIONS)}. "
                    "Use a revision of the dataset in one of those.",
                    "unsupported",
                )
            )
        fps, chunk_size = float(declared["fps"]), int(declared.get("chunks_size") or 1000)
        if not 0 < fps < math.inf or chunk_size < 1:
            raise ValueError(f"fps is {fps} and chunks_size is {chunk_size}, and both must be positive")
        features = {key: _feature(f"{path}: {key!r}", entry, version) for key, entry in declared["features"].items()}
        if declared.get("robot_type") == "R1Pro" and str(declared["data_path"]).startswith("data/task-"):
            for key in (key for key in features if key.startswith("observation.images.depth.")):
                features[key] = replace(features[key], is_depth=True, depth_scale=_BEHAVIOR_DEPTH)
        total_episodes = int(declared.get("total_episodes") or 0)
        template = partial(PathTemplate, root, is_shared=version == "v3.0", episodes=total_episodes)
        cameras = [key for key, feature in features.items() if feature.dtype == "video"]
        return Info(
            root,
            version,
            fps,
            total_episodes,
            chunk_size,
            features,
            _splits(declared.get("splits") or {}),
            template(declared["data_path"]),
            {key: template(declared["video_path"], key) for key in cameras},
        )


def _feature(where: str, entry: dict[str, Any], version: str) -> Feature:
    shape = entry.get("shape") or ()
    shape = (shape,) if isinstance(shape, int) else tuple(max(0, int(size or 0)) for size in shape)
    limits.require_step_size(where, shape, 1)
    info = {**(entry.get("video_info") or {}), **(entry.get("info") or {})}
    is_depth = any((entry.get(part) or {}).get(flag) for part in ("info", "video_info") for flag in _DEPTH_FLAGS)
    unit = info["depth_unit"] if info.get("depth_unit") in ("m", "mm") else None
    feature = Feature(str(entry["dtype"]), shape, tuple(_names(where, entry.get("names"), 0)), is_depth, unit)
    scale = {member: info[name] for member, name in DEPTH_ENTRIES.items() if info.get(name) is not None}
    if is_depth and feature.dtype == "video" and (scale or version == "v3.0"):  # where LeRobot has defaults
        return replace(feature, depth_scale=DepthScale(**scale, unit=unit or "m"))
    return feature


def _names(where: str, names: Any, depth: int) -> list[str]:
    """Recorders write ["a", "b"], [["a", "b"]], {"motors": ["a", "b"]} and {"a": 0, "b": 1}."""
    limits.require_depth(where, depth)
    if isinstance(names, dict):
        if all(isinstance(position, int) for position in names.values()):
            return sorted(names, key=names.__getitem__)
        names = list(names.values())
    if isinstance(names, list):
        return [name for part in names for name in _names(where, part, depth + 1)]
    return [] if names is None else [str(names)]


def _splits(declared: dict[str, Any]) -> dict[str, range]:
    """A split that is no range of episodes, such as a share, is left out: asking for it is then an error."""
    spans = {name: re.fullmatch(r"([0-9]{1,18}):([0-9]{1,18})", str(span).strip()) for name, span in declared.items()}
    return {name: range(int(span[1]), int(span[2])) for name, span in spans.items() if span}
