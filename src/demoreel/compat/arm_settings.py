"""The whole-arm datasets' `cfgs`."""

from typing import Any


class Settings(dict[str, Any]):
    """Read by key or as attributes. The original looks at it for each sample, so a change must not pass unnoticed."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self:
            raise TypeError(f"Changing cfgs.{name} would not change the samples. Make a new dataset with that value.")
        super().__setitem__(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value
