"""Open robot demonstration data where it lies, and serve training batches from it.

The names in `__all__` are public, as are those in the `__all__` of `demoreel.presets` and `demoreel.compat`.
Nothing else is.

The examples assume `import demoreel as dr` and `import numpy as np`. Their "demos.hdf5" has 4 episodes of 20 steps at
10 steps a second, with an "image" [48, 64, 3], a "state" [7] and an "action" [7], which is the next state.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from demoreel.version import __version__ as __version__

if TYPE_CHECKING:
    from demoreel import presets
    from demoreel.cluster.connecting import on_ray
    from demoreel.cluster.samples import ray_dataset
    from demoreel.dataset.dataset import Dataset
    from demoreel.dataset.episode import Episode
    from demoreel.dataset.field import Field
    from demoreel.dataset.merging import merge
    from demoreel.errors import DataError, DataWarning
    from demoreel.formats.opening import open
    from demoreel.loading.loader import Loader
    from demoreel.sampling.anchors import Anchors, Goal
    from demoreel.sampling.live import Live
    from demoreel.sampling.mix import Mix
    from demoreel.sampling.recipe import Recipe
    from demoreel.sampling.samples import Samples
    from demoreel.sampling.window import Window
    from demoreel.tools.check.checking import check
    from demoreel.tools.check.report import Finding, Report
    from demoreel.tools.convert.converting import convert
    from demoreel.tools.diff.compare import diff
    from demoreel.tools.embed.embedding import embed
    from demoreel.tools.index.indexing import index
    from demoreel.tools.pack.packing import pack
    from demoreel.tools.stats.compute import stats
    from demoreel.tools.stats.load import load_stats
    from demoreel.tools.stats.save import save_stats
    from demoreel.transforms.actions import Relative, Rotation, WrapAngles
    from demoreel.transforms.arranging import Concat, Drop, Rename, Slice, Widen
    from demoreel.transforms.augment import ColorJitter, Letterbox, RandomCrop, RandomFlip
    from demoreel.transforms.frames import ToFloat
    from demoreel.transforms.functions import Apply
    from demoreel.transforms.gripper import Gripper
    from demoreel.transforms.padding import Fill, Mask
    from demoreel.transforms.scaling import Normalize, Rescale
    from demoreel.transforms.statistics import Stats

__all__ = [
    "Anchors",
    "Apply",
    "ColorJitter",
    "Concat",
    "DataError",
    "DataWarning",
    "Dataset",
    "Drop",
    "Episode",
    "Field",
    "Fill",
    "Finding",
    "Goal",
    "Gripper",
    "Letterbox",
    "Live",
    "Loader",
    "Mask",
    "Mix",
    "Normalize",
    "RandomCrop",
    "RandomFlip",
    "Recipe",
    "Relative",
    "Rename",
    "Report",
    "Rescale",
    "Rotation",
    "Samples",
    "Slice",
    "Stats",
    "ToFloat",
    "Widen",
    "Window",
    "WrapAngles",
    "check",
    "convert",
    "diff",
    "embed",
    "index",
    "load_stats",
    "merge",
    "on_ray",
    "open",
    "pack",
    "presets",
    "ray_dataset",
    "save_stats",
    "stats",
]

# Each name is imported on first use, so that `import demoreel` and `demoreel --help` load no heavy library.
_NAMES_IN = {
    "dataset.dataset": ["Dataset"],
    "dataset.episode": ["Episode"],
    "dataset.field": ["Field"],
    "dataset.merging": ["merge"],
    "errors": ["DataError", "DataWarning"],
    "formats.opening": ["open"],
    "sampling.anchors": ["Anchors", "Goal"],
    "sampling.live": ["Live"],
    "loading.loader": ["Loader"],
    "sampling.mix": ["Mix"],
    "sampling.recipe": ["Recipe"],
    "sampling.samples": ["Samples"],
    "sampling.window": ["Window"],
    "cluster.connecting": ["on_ray"],
    "cluster.samples": ["ray_dataset"],
    "tools.convert.converting": ["convert"],
    "tools.diff.compare": ["diff"],
    "tools.check.checking": ["check"],
    "tools.check.report": ["Finding", "Report"],
    "tools.embed.embedding": ["embed"],
    "tools.index.indexing": ["index"],
    "tools.pack.packing": ["pack"],
    "tools.stats.compute": ["stats"],
    "tools.stats.load": ["load_stats"],
    "tools.stats.save": ["save_stats"],
    "transforms.actions": ["Relative", "Rotation", "WrapAngles"],
    "transforms.arranging": ["Concat", "Drop", "Rename", "Slice", "Widen"],
    "transforms.augment": ["ColorJitter", "Letterbox", "RandomCrop", "RandomFlip"],
    "transforms.frames": ["ToFloat"],
    "transforms.functions": ["Apply"],
    "transforms.gripper": ["Gripper"],
    "transforms.padding": ["Fill", "Mask"],
    "transforms.scaling": ["Normalize", "Rescale"],
    "transforms.statistics": ["Stats"],
}

if not TYPE_CHECKING:  # hidden, or type checkers would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name in ("compat", "presets"):
            return import_module(f"demoreel.{name}")
        for module, names in _NAMES_IN.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"demoreel.{module}"), name)
                return value
        raise AttributeError(f"module 'demoreel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
