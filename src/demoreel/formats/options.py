"""How a format declares its options, and how their values are checked.

The command line imports this to build its flags, so it imports nothing heavy.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

_TYPE_NAMES = {bool: "True or False", int: "a whole number", float: "a finite number", str: "a string"}


@dataclass(frozen=True)
class Option:
    """An option of a format. It becomes a keyword of `open`, and `--option NAME=VALUE` on the command line.

    Declare it as an attribute of a `Format`, whose methods then find the checked value under the same name.

    Args:
        type: `bool`, `int`, `float` or `str`.
        help: A sentence that says what the option does and which values it takes. Errors show it.
        default: The value when none is given.
        choices: The only values that are allowed, if there are few.
        valid: A function that tells whether a value is allowed.

    Examples:
        >>> from demoreel.plugins import Format, Option
        >>> class Logger(Format):
        ...     gain = Option(float, "What the actions are multiplied by: above 0.", 1.0, valid=lambda gain: gain > 0)
        ...     arm = Option(str, "The arm to read.", "left", choices=["left", "right"])
    """

    type: type
    help: str
    default: Any = None
    choices: Sequence[Any] = ()
    valid: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        if self.type not in _TYPE_NAMES:  # packs and exported indexes store the values as JSON
            raise TypeError(f"The type of an option is bool, int, float or str, not {self.type!r}.")
        if self.default is not None:
            object.__setattr__(self, "default", check_value("The default", self, self.default))

    if TYPE_CHECKING:  # on an instance of a format, the attribute holds the value

        def __get__(self, instance: object, owner: object) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class FlagOption(Option):
    """An option of a built-in format that also has a flag of its own.

    Attributes:
        flag: The flag, with its dashes.
        metavar: What `--help` calls its value.
        advice: A sentence for someone who has probably mistaken it for another keyword.
        parse: Makes a value of the flag's text. The flag may then be repeated, and its texts are joined by commas.
        convert: Checks a value that is not of one simple type, and returns it in a form that can be hashed.
    """

    flag: str
    metavar: str
    advice: str = ""
    parse: Callable[[str], Any] | None = None
    convert: Callable[[Any], Any] | None = None


def check_value(name: str, option: Option, value: Any) -> Any:
    """Return the value as a plain Python one, so that equal values give equal cache keys. Raise if it is refused."""
    if isinstance(option, FlagOption) and option.convert:
        return option.convert(value)
    if hasattr(value, "item") and getattr(value, "shape", None) == ():  # a NumPy scalar
        value = value.item()
    accepted = {int: Integral, float: Real}.get(option.type, option.type)
    refusal = f"{name} must be {_TYPE_NAMES[option.type]}, not {value!r}.{advice_on(option)}"
    if not isinstance(value, accepted) or isinstance(value, bool) != (option.type is bool):
        raise TypeError(refusal)
    value = option.type(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(refusal)
    if option.choices and value not in option.choices:
        raise ValueError(f"{name} must be {joined([repr(one) for one in option.choices], 'or')}, not {value!r}.")
    if option.valid and not option.valid(value):
        raise ValueError(f"{name} cannot be {value!r}. {option.help}")
    return value


def parse_value(name: str, option: Option, text: str) -> Any:
    """Return the value that was typed on the command line."""
    if isinstance(option, FlagOption) and option.parse:
        return option.parse(text)
    try:
        return {"true": True, "false": False}[text.lower()] if option.type is bool else option.type(text)
    except (KeyError, ValueError):
        raise ValueError(f"{name} must be {_TYPE_NAMES[option.type]}, not {text!r}.") from None


def advice_on(option: Option) -> str:
    """Return the option's advice after a space, or "" if it has none."""
    return f" {option.advice}" if isinstance(option, FlagOption) and option.advice else ""


def joined(words: Sequence[str], conjunction: str) -> str:
    """Join words as a sentence does: "a, b and c"."""
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
