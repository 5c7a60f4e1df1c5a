"""The releases of a trainer that its stand-in was run with, and a clear refusal of one whose interface differs."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from typing import Any, NoReturn

from demoreel.errors import listing


@dataclass(frozen=True)
class Trainer:
    """Another project's trainer. A release that is not listed is accepted as long as it has what is asked of it.

    Attributes:
        name: What its makers call it.
        run_with: The releases or commits that the stand-in was run with.
        install: A command that installs one of those.
    """

    name: str
    run_with: tuple[str, ...]
    install: str

    def load(self, module: str, *members: str) -> Any:
        """Import one of the trainer's modules, which must have these members. A member may be "Class.attribute"."""
        try:
            found = import_module(module)
        except ImportError as error:
            missing = error.name or ""
            if "." in missing and f"{module}.".startswith(f"{missing}."):
                self.refuse(f"it has no module {missing}")
            raise ImportError(f"{self.name} cannot be imported: {error}. Install it: {self.install}") from error
        for member in members:
            try:
                reduce(getattr, member.split("."), found)
            except AttributeError:
                self.refuse(f"{module} has no {member}")
        return found

    def require_parameters(self, function: Callable[..., Any], *names: str) -> None:
        """Require that a function, or a class's constructor, has parameters of these names."""
        if lacking := [name for name in names if name not in inspect.signature(function).parameters]:
            self.refuse(f"{function.__name__} does not take {listing(lacking)}")

    def refuse(self, difference: str) -> NoReturn:
        """Raise ImportError, saying how the installed trainer differs and which one to install."""
        raise ImportError(
            f"demoreel was run with {self.name} {listing(self.run_with)}, and the one that is installed differs: "
            f"{difference}. Upgrade demoreel, or install that one: {self.install}"
        )
