"""Turn parsed JSON into typed values, so that code which reads a file never meets a value of another shape."""

import dataclasses
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import repeat
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from demoreel.errors import DamageError, Problem

Count = Annotated[int, "a count"]  # not negative, and small enough for NumPy's arithmetic
Object = dict[str, Any]
_Decoder = Callable[[Any, str], Any]  # takes a value, and its name for messages
_PLAIN = {bool: "true or false", int: "a whole number", str: "text", NoneType: "null"}
_COUNT_LIMIT = 1 << 62
_REQUIRED: Any = dataclasses.MISSING


class MissingEntryError(ValueError):
    """An object lacks an entry that it must have."""


def decode(kind: Any, value: object, name: str = "the content") -> Any:
    """Return `value` as a `kind`, or raise a ValueError that names the part which does not fit.

    `kind` is made of plain types, `Count`, `Literal`, unions, lists, tuples and dicts. A NamedTuple is stored as a
    list, a Problem as its text, and a dataclass as an object, unless it has a class method `from_json`.
    """
    return _decoder(kind)(value, name)


def get_entry(document: object, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
    """Decode one entry of an object. With a `default`, the entry may be null or left out."""
    if not isinstance(document, dict):
        raise _misfit(document, f"what holds {key!r}", "an object")
    if default is not _REQUIRED and document.get(key) is None:
        return default
    if key not in document:
        raise MissingEntryError(f"lacks the entry {key!r}")
    return _decoder(kind)(document[key], key)


def as_numbers(value: object, name: str) -> np.ndarray:
    """Decode a number, or nested lists of them, as float64."""
    try:
        return np.array(value, np.float64)
    except TypeError:
        raise _misfit(value, name, "an array of numbers") from None


def as_dtype(value: Any) -> np.dtype:
    """Decode a dtype from NumPy's description of it, such as "<f4"."""
    try:
        return np.lib.format.descr_to_dtype(value)
    except (TypeError, LookupError, SyntaxError):
        raise _misfit(value, "dtype", "a NumPy type") from None


@contextmanager
def blaming(path: object) -> Iterator[None]:
    """Report a value that is refused in the block as damage to this file. Any other error is a bug, and passes."""
    try:
        yield
    except (ValueError, OverflowError) as error:
        fault = error if isinstance(error, MissingEntryError) else f"holds an unexpected value ({error})"
        raise DamageError(
            f"{path} {fault}. Restore the file that the recorder wrote.", "bad-metadata", file=path
        ) from error


def _misfit(value: object, name: str, expected: str) -> ValueError:
    return ValueError(f"{name} has {reprlib.repr(value)} where {expected} belongs")


@cache
def _decoder(kind: Any) -> _Decoder:
    origin, parts = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value, _: value
    if kind in _PLAIN:
        return _checked(lambda value: type(value) is kind, _PLAIN[kind])
    if kind is float:
        return _checked(lambda value: type(value) is float or (type(value) is int and abs(value) < 1 << 64), "a number")
    if kind == Count:
        return _count
    if kind is Problem:
        return lambda value, name: Problem(decode(str, value, name))
    if origin is Literal:
        return _checked(lambda value: value in parts, " or ".join(map(repr, parts)))
    if origin in (Union, UnionType) and len(parts) == 2 and parts[1] is NoneType:
        item = _decoder(parts[0])
        return lambda value, name: None if value is None else item(value, name)
    if origin in (Union, UnionType):
        return _first_of(list(map(_decoder, parts)))
    if origin is dict:
        item = _decoder(parts[1])
        return _checked(_is_object, "an object", lambda value, _: {key: item(one, key) for key, one in value.items()})
    if origin is list or parts[1:] == (...,):
        return _checked(_is_list, "a list", lambda value, name: origin(_items(parts[0], value, name)))
    if origin is tuple:
        return _row(list(map(_decoder, parts)), tuple)
    if hasattr(kind, "from_json"):
        return lambda value, name: kind.from_json(decode(Object, value, name))
    hints = _hints(kind)
    if issubclass(kind, tuple):
        return _row(list(map(_decoder, hints.values())), kind._make)
    required = {one.name for one in dataclasses.fields(kind) if one.default is one.default_factory is _REQUIRED}
    return _checked(
        _is_object,
        "an object",
        lambda value, _: kind(
            **{key: get_entry(value, key, hints[key]) for key in hints if key in value or key in required}
        ),
    )


def _checked(fits: Callable[[Any], bool], expected: str, convert: _Decoder | None = None) -> _Decoder:
    def decoder(value: Any, name: str) -> Any:
        if not fits(value):
            raise _misfit(value, name, expected)
        return convert(value, name) if convert else value

    return decoder


def _count(value: Any, name: str) -> int:
    if type(value) is not int or not 0 <= value < _COUNT_LIMIT:
        raise _misfit(value, name, "a count")
    return value


def _items(kind: Any, values: Sequence[Any], name: str) -> Iterable[Any]:
    """Decode many values. A pack lists its episodes and blocks in thousands, so a call for each is avoided."""
    types = set(map(type, values))
    if types == {kind} or (kind == Count and types == {int} and min(values) >= 0 and max(values) < _COUNT_LIMIT):
        return values
    if hasattr(kind, "_fields") and types == {list} and set(map(len, values)) == {len(kind._fields)}:
        columns = zip(_hints(kind).values(), zip(*values, strict=True), strict=True)
        return map(kind._make, zip(*(_items(own, column, name) for own, column in columns), strict=True))
    return map(_decoder(kind), values, repeat(name))


@cache
def _hints(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def _first_of(decoders: list[_Decoder]) -> _Decoder:
    def decoder(value: Any, name: str) -> Any:
        errors = []
        for one in decoders:
            try:
                return one(value, name)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    return decoder


def _row(decoders: list[_Decoder], make: Callable[[Any], Any]) -> _Decoder:
    return _checked(
        lambda value: _is_list(value) and len(value) == len(decoders),
        f"a list of {len(decoders)}",
        lambda value, name: make([one(item, name) for one, item in zip(decoders, value, strict=True)]),
    )


def _is_object(value: object) -> bool:
    return isinstance(value, dict)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)
