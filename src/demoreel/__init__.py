"""Open robot demonstration data where it lies, and serve training batches from it.

The names in `__all__` are public, as are those in the `__all__` of `demoreel.presets`, `demoreel.compat` and
`demoreel.plugins`. Nothing else is.

The examples assume `import demoreel as dr` and `import numpy as np`. Their "demos.hdf5" has 4 episodes of 20 steps at
10 steps a second, with an "image" [48, 64, 3], a "state" [7] and an "action" [7], which is the next state.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from demoreel.version import __version__ as __version__

if TYPE_CHECKING:  # for type checkers, editors and the manual, to which `as` says that a name is exported
    from demoreel import presets as presets
    from demoreel.api.checking import Report as Report
    from demoreel.api.checking import check as check
    from demoreel.api.converting import convert as convert
    from demoreel.api.dataset import Dataset as Dataset
    from demoreel.api.dataset import Episode as Episode
    from demoreel.api.opening import merge as merge
    from demoreel.api.opening import open as open
    from demoreel.cluster.connecting import on_ray as on_ray
    from demoreel.cluster.samples import ray_dataset as ray_dataset
    from demoreel.dataset.field import Field as Field
    from demoreel.errors import DataError as DataError
    from demoreel.errors import DataWarning as DataWarning
    from demoreel.loading.loader import Loader as Loader
    from demoreel.sampling.anchors import Anchors as Anchors
    from demoreel.sampling.anchors import Goal as Goal
    from demoreel.sampling.live import Live as Live
    from demoreel.sampling.mix import Mix as Mix
    from demoreel.sampling.recipe import Recipe as Recipe
    from demoreel.sampling.samples import Samples as Samples
    from demoreel.sampling.window import Window as Window
    from demoreel.tools.check.report import Finding as Finding
    from demoreel.tools.diff import diff as diff
    from demoreel.tools.embed import embed as embed
    from demoreel.tools.index import index as index
    from demoreel.tools.pack.packing import pack as pack
    from demoreel.tools.stats.compute import stats as stats
    from demoreel.tools.stats.files import load_stats as load_stats
    from demoreel.tools.stats.files import save_stats as save_stats
    from demoreel.transforms.actions import Gripper as Gripper
    from demoreel.transforms.actions import Relative as Relative
    from demoreel.transforms.actions import Rotation as Rotation
    from demoreel.transforms.actions import WrapAngles as WrapAngles
    from demoreel.transforms.arranging import Concat as Concat
    from demoreel.transforms.arranging import Drop as Drop
    from demoreel.transforms.arranging import Rename as Rename
    from demoreel.transforms.arranging import Slice as Slice
    from demoreel.transforms.arranging import Widen as Widen
    from demoreel.transforms.augment import ColorJitter as ColorJitter
    from demoreel.transforms.augment import Letterbox as Letterbox
    from demoreel.transforms.augment import RandomCrop as RandomCrop
    from demoreel.transforms.augment import RandomFlip as RandomFlip
    from demoreel.transforms.frames import ToFloat as ToFloat
    from demoreel.transforms.functions import Apply as Apply
    from demoreel.transforms.padding import Fill as Fill
    from demoreel.transforms.padding import Mask as Mask
    from demoreel.transforms.scaling import Normalize as Normalize
    from demoreel.transforms.scaling import Rescale as Rescale
    from demoreel.transforms.statistics import Stats as Stats

# Each name is imported on first use, so that `import demoreel` and `demoreel --help` load no heavy library.
_NAMES_IN = {
    "api.checking": ["Report", "check"],
    "api.dataset": ["Dataset", "Episode"],
    "api.opening": ["merge", "open"],
    "dataset.field": ["Field"],
    "errors": ["DataError", "DataWarning"],
    "sampling.anchors": ["Anchors", "Goal"],
    "sampling.live": ["Live"],
    "loading.loader": ["Loader"],
    "sampling.mix": ["Mix"],
    "sampling.recipe": ["Recipe"],
    "sampling.samples": ["Samples"],
    "sampling.window": ["Window"],
    "cluster.connecting": ["on_ray"],
    "cluster.samples": ["ray_dataset"],
    "api.converting": ["convert"],
    "tools.diff": ["diff"],
    "tools.check.report": ["Finding"],
    "tools.embed": ["embed"],
    "tools.index": ["index"],
    "tools.pack.packing": ["pack"],
    "tools.stats.compute": ["stats"],
    "tools.stats.files": ["load_stats", "save_stats"],
    "transforms.actions": ["Gripper", "Relative", "Rotation", "WrapAngles"],
    "transforms.arranging": ["Concat", "Drop", "Rename", "Slice", "Widen"],
    "transforms.augment": ["ColorJitter", "Letterbox", "RandomCrop", "RandomFlip"],
    "transforms.frames": ["ToFloat"],
    "transforms.functions": ["Apply"],
    "transforms.padding": ["Fill", "Mask"],
    "transforms.scaling": ["Normalize", "Rescale"],
    "transforms.statistics": ["Stats"],
}

if not TYPE_CHECKING:  # hidden, as type checkers cannot compute `__all__`, and would accept any misspelt name
    __all__ = sorted(["presets", *(name for names in _NAMES_IN.values() for name in names)])

    def __getattr__(name: str) -> Any:
        if name in ("compat", "plugins", "presets"):
            return import_module(f"demoreel.{name}")
        for module, names in _NAMES_IN.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"demoreel.{module}"), name)
                return value
        raise AttributeError(f"module 'demoreel' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
