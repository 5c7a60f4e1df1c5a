"""Read-only dicts and lists, for metadata in which a write would be lost. To a reader they are dicts and lists."""

from typing import Any, NoReturn

import numpy as np


def read_only(value: Any) -> Any:
    """Return an equal value that refuses a write at any depth."""
    if isinstance(value, dict):
        return _Dict({key: read_only(item) for key, item in value.items()})
    if isinstance(value, list):
        return _List(map(read_only, value))
    if type(value) is tuple:
        return tuple(map(read_only, value))
    if isinstance(value, np.ndarray):
        value = np.frompyfunc(read_only, 1, 1)(value, out=value.copy()) if value.dtype == object else value.view()
        value.flags.writeable = False
    return value


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "An episode's meta is read-only, since a write would not reach the dataset. Use "
        "data.edit(set_meta={episode.id: {name: value}}), or change a copy.deepcopy of it."
    )


class _Dict(dict[Any, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain dict, which belongs to whoever made it."""
        return dict, (dict(self),)


class _List(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
