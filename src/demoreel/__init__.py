"""Open robot demonstration data where it lies, and serve training batches from it.

The names in `__all__` are public. Nothing else is.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from demoreel.dataset.dataset import Dataset
    from demoreel.dataset.episode import Episode
    from demoreel.dataset.field import Field
    from demoreel.errors import DataError, DataWarning
    from demoreel.formats.opening import open
    from demoreel.sampling.loader import Loader
    from demoreel.sampling.samples import Samples
    from demoreel.sampling.window import Window

__all__ = ["DataError", "DataWarning", "Dataset", "Episode", "Field", "Loader", "Samples", "Window", "open"]
__version__ = "0.1.0"

# Each name is imported on first use, so that `import demoreel` and `demoreel --help` load no heavy library.
_MODULES = {
    "DataError": "errors",
    "DataWarning": "errors",
    "Dataset": "dataset.dataset",
    "Episode": "dataset.episode",
    "Field": "dataset.field",
    "Loader": "sampling.loader",
    "Samples": "sampling.samples",
    "Window": "sampling.window",
    "open": "formats.opening",
}

if not TYPE_CHECKING:  # hidden, or type checkers would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'demoreel' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"demoreel.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
