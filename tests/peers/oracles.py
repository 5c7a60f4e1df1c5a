"""The reference programs, which lie beside the checkout and are no part of it."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

_FOLDER = Path(__file__).parents[3] / "shared" / "reference"


def reference_program(name):
    if not (_FOLDER / name).exists():
        pytest.skip(f"needs {_FOLDER / name}", allow_module_level=True)
    return SimpleNamespace(**runpy.run_path(str(_FOLDER / name)))
