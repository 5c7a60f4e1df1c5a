"""Every public name is documented in full, and its examples run."""

import dataclasses
import inspect
import re
import shutil
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec

import pytest

import demoreel as dr
from builders.docstrings import ON_RAY, run_examples, write_datasets
from demoreel.dataset.source import Roles
from demoreel.dataset.view import LazyArray
from demoreel.formats import registry
from demoreel.tools.convert import Conversion, LeftOut, Mapped
from demoreel.tools.diff import Comparison, Difference, FieldComparison
from demoreel.tools.index import Indexed
from demoreel.trainers import groot, lerobot, openpi, robomimic

# Public because a public function returns them. They share that function's example.
RETURNED = [Comparison, Conversion, Difference, FieldComparison, Indexed, LazyArray, LeftOut, Mapped, Roles]
# Users get these from a function, so their constructors are not public.
NOT_CONSTRUCTED = [
    *RETURNED,
    dr.Loss,
    dr.Repair,
    dr.Dataset,
    dr.Episode,
    dr.Field,
    dr.Finding,
    dr.Live,
    dr.RankedEpisode,
    dr.Ranking,
    dr.Reason,
    dr.Recipe,
    dr.Report,
]
NOT_CONSTRUCTED += [dr.DataError, dr.plugins.Location]
NEEDS = {"demoreel.compat.WholeArmDataset.fetch_database": "torch"}
NEEDS |= {"demoreel.trainers.groot.DatasetFactory": "gr00t", "demoreel.trainers.openpi.create_data_loader": "openpi"}
TRAINERS = [groot, lerobot, openpi, robomimic]
TRAINERS += [import_module("demoreel.trainers.openvla_oft")] if find_spec("torch") else []


def public_names():
    """Everything that is public, by name. An inherited member comes once, under the first class that has it."""
    found = {kind: kind.__name__ for kind in RETURNED}
    for module in (dr, dr.presets, dr.compat, dr.plugins, *TRAINERS):
        found |= {getattr(module, name): f"{module.__name__}.{name}" for name in module.__all__}
    for kind, name in list(found.items()):
        if kind is dr.plugins.Location:  # its members are those of pathlib, which documents them
            continue
        for base in kind.__mro__ if inspect.isclass(kind) else ():
            for key, member in vars(base).items() if base.__module__.startswith("demoreel") else ():
                if not key.startswith("_") and (is_property(member) or inspect.isfunction(getattr(base, key))):
                    found.setdefault(getattr(base, key), f"{name}.{key}")
    return {name: thing for thing, name in found.items() if not inspect.ismodule(thing)}


def is_property(thing):
    return isinstance(thing, property | cached_property)


def docstring(thing):
    return inspect.cleandoc(thing.__doc__ or "")


def section(thing, title):
    found = re.search(rf"^{title}:\n((?:    .*\n?)+)", docstring(thing), re.MULTILINE)
    return found[1] if found else ""


def described(thing, title):
    return set(re.findall(r"^    \**(\w+): \S", section(thing, title), re.MULTILINE))


PUBLIC = public_names()


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    write_datasets(folder)
    return folder


@pytest.mark.parametrize("name", [name for name, thing in PUBLIC.items() if ">>>" in docstring(thing)])
def test_the_examples_run(name, datasets, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "registered", {})
    if PUBLIC[name] in ON_RAY:
        pytest.skip("runs with the tests of the cluster, which keep Ray off the network")
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    run_examples(PUBLIC[name], shutil.copytree(datasets, tmp_path / "work"))


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_documented(name):
    thing = PUBLIC[name]
    assert docstring(thing).partition("\n")[0].endswith("."), "It needs a first line that is a whole sentence."
    if is_property(thing):
        return
    if thing in NOT_CONSTRUCTED:
        fields = [one.name for one in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else ()
        assert described(thing, "Attributes") >= {key for key in fields if key[0] != "_"}
    elif inspect.isfunction(thing) or inspect.isfunction(vars(thing).get("__init__")):
        signature = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing)
        assert described(thing, "Args") == {key for key in signature.parameters if key != "self" and key[0] != "_"}
        if signature.return_annotation is not None and not inspect.isgeneratorfunction(inspect.unwrap(thing)):
            assert section(thing, "Returns"), "It does not say what it returns."
    owner, _, own_name = name.rpartition(".")
    is_shown_by_class = owner in PUBLIC and re.search(rf"(\.|def ){own_name}\(", section(PUBLIC[owner], "Examples"))
    assert ">>>" in section(thing, "Examples") or is_shown_by_class or thing in RETURNED, "It has no example."
