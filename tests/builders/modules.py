"""Modules with the names that a stand-in looks for in its trainer, so that it can be tested without the trainer."""

import sys
from types import ModuleType


def install(monkeypatch, name, **members):
    """Make a module importable, with its parents."""
    parts = name.split(".")
    for end in range(1, len(parts) + 1):
        if ".".join(parts[:end]) not in sys.modules:
            monkeypatch.setitem(sys.modules, ".".join(parts[:end]), ModuleType(".".join(parts[:end])))
    for key, member in members.items():
        monkeypatch.setattr(sys.modules[name], key, member, raising=False)
    return sys.modules[name]
