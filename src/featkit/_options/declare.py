"""An option is declared once, as a dataclass field. That gives its flag, config key and help."""

import dataclasses
import math
import numbers
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, dataclass_transform

from featkit._errors import UsageError

T = TypeVar("T")
OptionField = dataclasses.Field[Any]
NumberList = tuple[float, ...]
TextList = tuple[str, ...]  # Its flag may be repeated.

BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
AUTO = "auto"


class OptionError(UsageError):
    """`names` are the options at fault, so that a caller can say where they were set."""

    def __init__(self, message: str, hint: str = "", names: Sequence[str] = ()) -> None:
        super().__init__(message, hint)
        self.names = self._names = names


def option(
    default: T,
    help: str,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    choices: Sequence[str] = (),
    in_kaldi: bool = True,
    hidden: bool = False,
    if_set: bool = False,
    metavar: str = "",
) -> T:
    """A field of type bool, int, float, str, `NumberList` or `TextList`.

    The first two may allow None, spelled `auto`, and a number may allow `choices` as well.
    A printed config hides it from Kaldi unless it is `in_kaldi`, and may have it only `if_set`.
    """
    rules = {"low": low, "high": high, "choices": choices}
    about = {"help": help, "in_kaldi": in_kaldi, "hidden": hidden, "if_set": if_set}
    return dataclasses.field(default=default, metadata=rules | about | {"metavar": metavar})


@dataclass_transform(kw_only_default=True, frozen_default=True)
def option_group(cls: type[T]) -> type[T]:
    """For a class of `Options`. To generate its methods would add 40 ms to every start."""
    return dataclasses.dataclass(kw_only=True, init=False, repr=False, eq=False)(cls)


def is_boolean(field: OptionField) -> bool:
    return field.type in (bool, bool | None)


def pop_fields(flags: dict[str, Any], kind: Any) -> dict[str, Any]:
    """Remove the flags that are fields of this dataclass, and return them."""
    return {x.name: flags.pop(x.name) for x in dataclasses.fields(kind) if x.name in flags}


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_option_value(value: object) -> str:
    """A value as it is written in a config."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, tuple):
        return ",".join(map(format_option_value, value))
    return AUTO if value is None else str(value)


def closest_name(name: str, known: Collection[str], cutoff: float = 0.5) -> str:
    import difflib  # Only a mistake waits for it.

    return "".join(difflib.get_close_matches(name, known, n=1, cutoff=cutoff))


def unknown_option_error(name: str, known: Collection[str]) -> OptionError:
    close = closest_name(name, known)
    hint = f"Did you mean {as_flag(close)}?" if close else "See --help for the options."
    return OptionError(f"there is no option {as_flag(name)}", hint, [name])


def parse_option_value(field: OptionField, given: object, *, is_item: bool = False) -> object:
    """Check a value, given as text or as a Python object, and return it in the field's type."""

    def refuse(expected: str, hint: str = "") -> OptionError:
        message = f"{as_flag(field.name)} must be {expected}, not '{format_option_value(given)}'"
        return OptionError(message, hint, [field.name])

    if field.default is None and (given is None or (isinstance(given, str) and given == AUTO)):
        return None
    if is_boolean(field):
        if (text := str(given).lower()) not in BOOLEANS:
            raise refuse("true or false")
        return BOOLEANS[text]
    if field.type is str:
        given = given.__name__ if isinstance(given, type) else given  # such as np.float16
        text = (
            ""
            if given is None
            else str(os.fspath(given) if isinstance(given, os.PathLike) else given)
        )
        if (choices := field.metadata["choices"]) and text not in (field.default, *choices):
            raise refuse(f"one of {', '.join(choices)}")
        return text
    if field.type is TextList:
        texts = given if isinstance(given, list | tuple) else ["" if given is None else given]
        if not all(isinstance(text, str) for text in texts):
            raise refuse("text, or a list of texts")
        return tuple(text for text in texts if str(text).strip())
    if field.type is NumberList and not is_item:
        items = given.split(",") if isinstance(given, str) else given
        items = list(items) if isinstance(items, Iterable) else [items]
        return tuple(parse_option_value(field, item, is_item=True) for item in items or [""])
    if (words := field.metadata["choices"]) and isinstance(given, str) and given in words:
        return given
    try:
        number = float(given) if isinstance(given, str | numbers.Real) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        hint = "Write decimals with a point." if "," in str(given) else ""
        hint = "Separate numbers with commas." if is_item and " " in str(given) else hint
        raise refuse(" or ".join(["a number", *words]), hint)
    is_whole = field.type not in (float, NumberList)
    if is_whole and not number.is_integer():
        raise refuse("a whole number")
    low, high = field.metadata["low"], field.metadata["high"]
    if not low <= number <= high:
        hint = (
            f"It can be {format_option_value(low)} to {format_option_value(high)}."
            if math.isfinite(high - low)
            else ""
        )
        raise refuse(
            f"at least {format_option_value(low)}"
            if number < low
            else f"at most {format_option_value(high)}",
            hint,
        )
    return int(number) if is_whole else number


@option_group
class Options:
    """Base of the option classes, which are frozen. Every value is checked on the way in."""

    def __init__(self, **values: Any) -> None:
        fields = self.fields()
        for name in values.keys() - fields:
            raise TypeError(f"{type(self).__name__} has no option {name}")
        for name, field in fields.items():
            vars(self)[name] = (
                parse_option_value(field, values[name]) if name in values else field.default
            )
        self.__post_init__()

    def __post_init__(self) -> None:
        """For what depends on several values."""

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.fields()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and (type(self), self._values()) == (
            type(other),
            other._values(),
        )

    def __hash__(self) -> int:
        return hash(tuple(self._values().values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._values()})"

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(name)

    @classmethod
    def picked(cls, values: Mapping[str, Any]) -> Self:
        """From those of the values that are its own."""
        return cls(**{name: values[name] for name in values.keys() & cls.fields()})

    @classmethod
    def fields(cls) -> dict[str, OptionField]:
        return {field.name: field for field in dataclasses.fields(cls)}
