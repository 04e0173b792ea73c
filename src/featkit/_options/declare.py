"""Declaring options, and checking their values.

An option is declared once, as a field of an `Options` class. That one declaration gives its flag,
its key in a config, its Python keyword, its help and the check of its value:

    @option_group
    class FrameOptions(Options):
        '''Frames'''

        frame_shift: float = option(10.0, "Step between frames, in milliseconds.", low=0)

The docstring of such a class is its heading in `--help`, so explanations go in a comment above it.
"""

import dataclasses
import math
import numbers
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, dataclass_transform

from featkit._errors import UsageError

T = TypeVar("T")
OptionField = dataclasses.Field[Any]
NumberList = tuple[float, ...]  # It is written with commas: --speed=0.9,1,1.1
TextList = tuple[str, ...]  # Its flag may be repeated.

BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
AUTO = "auto"  # how None is written in a flag or a config
FEATKIT_ONLY_PREFIX = "# featkit: "  # starts a config's line for an option that is not `in_kaldi`


class OptionError(UsageError):
    """An option has an impossible value, alone or together with others.

    `names` are the options at fault. The resolver uses them to point to a line of a config.
    """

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
    """Declare an option of type bool, int, float, str, `NumberList` or `TextList`.

    An option whose default is None also accepts None, which is written `auto`.

    Args:
        low, high: The range of a number, with both ends included.
        choices: The values that text may have, or the words that may stand in for a number.
        in_kaldi: Whether Kaldi's program has this option. If not, a printed config puts it in a
            comment, so that Kaldi can still read that config.
        hidden: Leave it out of `--help`.
        if_set: Print it in a config only if it differs from the default.
        metavar: What `--help` calls its value.
    """
    metadata = {
        "help": help,
        "low": low,
        "high": high,
        "choices": choices,
        "in_kaldi": in_kaldi,
        "hidden": hidden,
        "if_set": if_set,
        "metavar": metavar,
    }
    return dataclasses.field(default=default, metadata=metadata)


@dataclass_transform(kw_only_default=True, frozen_default=True)
def option_group(cls: type[T]) -> type[T]:
    """Make a subclass of `Options` a dataclass.

    `Options` supplies the methods. Generating them for each class would add 40 ms to every start.
    """
    return dataclasses.dataclass(kw_only=True, init=False, repr=False, eq=False)(cls)


@option_group
class Options:
    """A frozen group of options. Each value may be given as text, and is checked on the way in."""

    def __init__(self, **values: Any) -> None:
        fields = self.fields()
        if unknown := values.keys() - fields:
            raise TypeError(f"{type(self).__name__} has no option {unknown.pop()}")
        attributes = vars(self)
        for name, field in fields.items():
            is_given = name in values
            attributes[name] = (
                parse_option_value(field, values[name]) if is_given else field.default
            )
        self.__post_init__()

    def __post_init__(self) -> None:
        """Subclasses check here what depends on several values."""

    @classmethod
    def fields(cls) -> dict[str, OptionField]:
        return {field.name: field for field in dataclasses.fields(cls)}

    @classmethod
    def from_matching(cls, values: Mapping[str, Any]) -> Self:
        """Build the group from those `values` that it declares, and ignore the others."""
        return cls(**{name: values[name] for name in values.keys() & cls.fields()})

    def _values(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.fields()}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._values() == other._values()

    def __hash__(self) -> int:
        return hash(tuple(self._values().values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._values()})"

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(name)


def is_boolean(field: OptionField) -> bool:
    return field.type in (bool, bool | None)


def pop_fields(keywords: dict[str, Any], dataclass: Any) -> dict[str, Any]:
    """Remove the keywords that are fields of this dataclass, and return them."""
    names = [field.name for field in dataclasses.fields(dataclass)]
    return {name: keywords.pop(name) for name in names if name in keywords}


def as_flag(name: str) -> str:
    """`num_mel_bins` becomes `--num-mel-bins`."""
    return "--" + name.replace("_", "-")


def closest_name(name: str, known: Collection[str], cutoff: float = 0.5) -> str:
    """The known name that a misspelled one most resembles, or "" if none is close."""
    import difflib  # Only a mistake waits for this import.

    matches = difflib.get_close_matches(name, known, n=1, cutoff=cutoff)
    return matches[0] if matches else ""


def unknown_option_error(name: str, known: Collection[str]) -> OptionError:
    closest = closest_name(name, known)
    hint = f"Did you mean {as_flag(closest)}?" if closest else "See --help for the options."
    return OptionError(f"there is no option {as_flag(name)}", hint, [name])


def format_option_value(value: object) -> str:
    """Write a value as a config has it, so that `parse_option_value` reads it back exactly."""
    if value is None:
        return AUTO
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, tuple):
        return ",".join(map(format_option_value, value))
    return str(value)


def parse_option_value(field: OptionField, given: object) -> object:
    """Check a value, given as text or as a Python object, and return it in the field's type."""
    if field.default is None and (given is None or (isinstance(given, str) and given == AUTO)):
        return None
    if is_boolean(field):
        return _parse_boolean(field, given)
    if field.type is str:
        return _parse_text(field, given)
    if field.type is TextList:
        return _parse_text_list(field, given)
    if field.type is NumberList:
        return _parse_number_list(field, given)
    if isinstance(given, str) and given in field.metadata["choices"]:
        return given  # a word in place of a number, as in --channel=mix
    return _parse_number(field, given)


def _parse_boolean(field: OptionField, given: object) -> bool:
    text = str(given).lower()
    if text not in BOOLEANS:
        raise _bad_value_error(field, given, "true or false")
    return BOOLEANS[text]


def _parse_text(field: OptionField, given: object) -> str:
    if given is None:
        text = ""
    elif isinstance(given, type):  # as in dtype=np.float16
        text = given.__name__
    elif isinstance(given, os.PathLike):
        text = str(os.fspath(given))
    else:
        text = str(given)
    choices = field.metadata["choices"]
    if choices and text not in (field.default, *choices):
        shown = text if isinstance(given, type) else given
        raise _bad_value_error(field, shown, f"one of {', '.join(choices)}")
    return text


def _parse_text_list(field: OptionField, given: object) -> TextList:
    if given is None:
        return ()
    texts: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise _bad_value_error(field, given, "text, or a list of texts")
    return tuple(text for text in texts if str(text).strip())


def _parse_number_list(field: OptionField, given: object) -> NumberList:
    items: list[object]
    if isinstance(given, str):
        items = [*given.split(",")]
    elif isinstance(given, Iterable):
        items = list(given) or [""]  # An empty list is refused, as empty text is.
    else:
        items = [given]
    return tuple(_parse_number(field, item) for item in items)


def _parse_number(field: OptionField, given: object) -> float:
    try:
        number = float(given) if isinstance(given, str | numbers.Real) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        hint = ""
        if field.type is NumberList and " " in str(given):
            hint = "Separate numbers with commas."
        elif "," in str(given):
            hint = "Write decimals with a point."
        expected = " or ".join(["a number", *field.metadata["choices"]])
        raise _bad_value_error(field, given, expected, hint)

    must_be_whole = field.type not in (float, NumberList)
    if must_be_whole and not number.is_integer():
        raise _bad_value_error(field, given, "a whole number")

    low, high = field.metadata["low"], field.metadata["high"]
    if not low <= number <= high:
        lowest, highest = format_option_value(low), format_option_value(high)
        expected = f"at least {lowest}" if number < low else f"at most {highest}"
        hint = f"It can be {lowest} to {highest}." if math.isfinite(high - low) else ""
        raise _bad_value_error(field, given, expected, hint)
    return int(number) if must_be_whole else number


def _bad_value_error(
    field: OptionField, given: object, expected: str, hint: str = ""
) -> OptionError:
    message = f"{as_flag(field.name)} must be {expected}, not '{format_option_value(given)}'"
    return OptionError(message, hint, [field.name])
