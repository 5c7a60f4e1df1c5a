"""Open robot demonstration data where it lies, and serve training batches from it.

The names in `__init__.pyi` are public, as are those in the `__all__` of `demoreel.presets`, `demoreel.compat`,
`demoreel.plugins` and each module of `demoreel.trainers`. Nothing else is.

The examples assume `import demoreel as dr` and `import numpy as np`. Their "demos.hdf5" has 4 episodes of 20 steps at
10 steps a second, with an "image" [48, 64, 3], a "state" [7] and an "action" [7], which is the next state.
"""

import lazy_loader

from demoreel.version import __version__ as __version__

# Each name is imported on first use, so that `import demoreel` and `demoreel --help` load no heavy library.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
