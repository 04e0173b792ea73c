"""The values in a manifest's record: texts, numbers and counts.

Each function takes what JSON or a cell holds, and the field's name for its errors.
"""

import re
from typing import Any

from featkit._errors import DataError

NUMBER = re.compile(r"[-+]?([0-9]{1,18}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
NUMBER_LIMIT = 1e15  # No time or count is so large.
# JSON can spell what no file can hold: NUL, and surrogates that do not stand for a byte.
_UNWRITABLE_CHARACTER = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
_MAX_VALUE_SHOWN = 60


def parse_text(value: object, name: str) -> str:
    """Return a string, or the digits of an integer."""
    if type(value) is str and (value.isprintable() or not _UNWRITABLE_CHARACTER.search(value)):
        return value
    if type(value) is int:
        return str(value)
    raise DataError(f"its {name} is {_shown(value)}, which is not text")


def parse_number(value: Any, name: str, *, has_decimal_commas: bool = False) -> float | None:
    """Return a finite number, or None for a field that is missing or empty."""
    if value is None or value == "":
        return None
    if type(value) is str:
        with_point = value.replace(",", ".")
        if NUMBER.fullmatch(with_point):
            if with_point != value and not has_decimal_commas:
                hint = "Write decimals with a point, and no commas."
                raise DataError(f"its {name} is '{value}', which is not a number", hint)
            value = float(with_point)
    if type(value) not in (int, float) or not -NUMBER_LIMIT < value < NUMBER_LIMIT:
        is_clock = type(value) is str and ":" in value
        hint = "Write times in seconds, as 61.5 for 01:01.5." if is_clock else "Fix the line."
        raise DataError(f"its {name} is {_shown(value)}, which is not a number", hint)
    return float(value)


def parse_count(value: object, name: str) -> int | None:
    """Return a whole number that is not negative, or None for a field that is missing or empty."""
    if type(value) is str and value.isascii() and value.isdigit() and len(value) < 16:
        return int(value)
    number = parse_number(value, name)
    if number is None:
        return None
    may_be_thousands = isinstance(value, str) and value[-4:-3] == "."  # 8.000 may be 8000.
    if number < 0 or may_be_thousands or not number.is_integer():
        raise DataError(f"its {name} is {_shown(value)}, which is not a count from 0")
    return int(number)


def _shown(value: object) -> str:
    text = ascii(value)
    return text if len(text) < _MAX_VALUE_SHOWN else text[:_MAX_VALUE_SHOWN] + "..."
