"""Records in JSON and in delimited text, as people save them, each with its line."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._io.file_types import AUDIO_EXTENSIONS
from featkit._io.text import KeyedList, too_blank_error

RecordFields = dict[str, Any]

SEPARATORS = "\t,;|"
_TITLE_ROWS = 10  # the most that may stand above a header
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_NAME = re.compile(r'("(?:[^"\\]|\\.)*")\s*:\s*')
_SWALLOWED = re.compile(
    rf"\n.*({'|'.join(map(re.escape, sorted(AUDIO_EXTENSIONS)))})[{SEPARATORS}]"
)
_DECODER = json.JSONDecoder()


class RecordFile(KeyedList):
    longest_line = limits.RECORD_CHARACTERS


def json_lines(file: RecordFile) -> Iterator[tuple[int, RecordFields]]:
    for line, text in file.lines():
        try:
            record = json.loads(text)
            check_json_depth(record, text)
        except (ValueError, RecursionError) as error:
            file.refuse(line, describe_json_error(error), "Fix the line, or remove it.")
            continue
        if isinstance(record, dict):
            yield line, record
        else:
            file.refuse(line, "it is JSON, but no object", "Each line should be {...}.")


def check_json_depth(value: Any, text: str) -> None:
    """Raise RecursionError as the parser would, but at a depth that `pickle` and `repr` survive."""
    if text.count("{") + text.count("[") <= limits.JSON_DEPTH:
        return
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.JSON_DEPTH):
        contents = (x.values() if type(x) is dict else x for x in level)
        if not (level := [x for items in contents for x in items if type(x) in (dict, list)]):
            return
    raise RecursionError


def describe_json_error(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"its JSON is nested more than {limits.JSON_DEPTH} deep"
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON: {error.msg.removesuffix(' at')}, at column {error.colno}"
    return "it is not JSON that can be read"


def json_items(
    text: Iterator[str], file: RecordFile, opening: str
) -> Iterator[tuple[int, RecordFields]]:
    """The objects of one `[`, those of one `{` with their names as "id", or else one after another.

    No more than one is held. An error hides where the next starts, so it ends the reading.
    """
    buffer, at, line, closing = "", 0, 1, {"[": "]", "{": "}", "": ""}[opening]
    blank = 0
    for block in itertools.chain(text, [""]):
        buffer, at = buffer[at:] + block, 0
        while True:
            start = _BETWEEN.match(buffer, at).end()  # type: ignore[union-attr]
            if (blank := blank + start - at) > limits.BLANK_RUN:
                raise too_blank_error(file.name, line, "characters of white space")
            line, at = line + buffer.count("\n", at, start), start
            if at == len(buffer):
                break
            if opening or buffer[at] == closing:
                at, opening, closing = at + 1, "", closing if opening else ""
                continue
            name = _NAME.match(buffer, at) if closing == "}" else None
            try:
                record, stop = _DECODER.raw_decode(buffer, name.end() if name else at)
                if not isinstance(record, dict) or (closing == "}" and not name):
                    raise json.JSONDecodeError("Expecting an object", buffer, at)
                check_json_depth(record, buffer[at:stop])
                record = {"id": json.loads(name[1]), **record} if name else record
            except (ValueError, RecursionError) as error:
                if block and len(buffer) - at <= limits.RECORD_CHARACTERS:
                    break  # The rest of it may be yet to come.
                line += buffer.count("\n", at, getattr(error, "pos", at))
                raise DataError(f"{file.name}:{line}: {describe_json_error(error)}") from None
            yield line, record
            line, at, blank = line + buffer.count("\n", at, stop), stop, 0
            file.stop_if_too_many_problems()
    if closing:
        raise DataError(f"{file.name}: truncated: its closing {closing} is missing")


def find_header(text: str, is_header: Callable[[list[str]], bool]) -> tuple[int, str] | None:
    """Its line and its separator, from the start of a file."""
    rows = (
        (n, x) for n, x in enumerate(re.split("\r\n?|\n", text), 1) if x.strip(SEPARATORS + " ")
    )
    for number, row in itertools.islice(rows, _TITLE_ROWS):
        separator = max(SEPARATORS, key=row.count)
        if is_header([cell.strip('" ') for cell in row.split(separator)]):
            return number, separator
    return None


def delimited_rows(
    file: RecordFile, header: int, separator: str
) -> Iterator[tuple[int, RecordFields]]:
    """Between tabs, quotes are text, as in Common Voice, unless the header has them too.

    The cells that a row lacks are None.
    """
    lines = (x for _, block in file.text() for x in re.findall(".*\n", block.replace("\ufeff", "")))
    *titles, first = itertools.islice(lines, header)

    def filled(row: str) -> int:
        return sum(bool(cell.strip()) for cell in row.split(separator))

    for line, title in enumerate(titles, 1):
        if filled(title) >= max(2, filled(first) - 1):
            cause = f"it looks like data, but the header is on line {header}"
            file.refuse(line, cause, "Put the header first.")
    quoting = csv.QUOTE_NONE if separator == "\t" and '"' not in first else csv.QUOTE_MINIMAL
    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_CHARACTERS))
    rules: RecordFields = {"quoting": quoting, "strict": True, "skipinitialspace": True}
    reader = csv.reader(itertools.chain([first], lines), delimiter=separator, **rules)
    names: list[str] = []
    empty_rows = 0
    while True:
        line = header + reader.line_num
        try:
            cells = [cell.strip(" \t") for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            file.refuse(line, f"its quotes do not match: {error}", 'Within quotes, write " as "".')
            if not names:
                return
            continue
        if not names:
            names = cells
        elif any(cells[len(names) :]):
            cause = f"it has {len(cells)} columns, and the header {len(names)}"
            file.refuse(line, cause, f"Is there a {separator!r} in one of them?")
        elif header + reader.line_num > line + 1 and any(map(_SWALLOWED.search, cells)):
            cause = "a quote that opens here takes in the next rows"
            file.refuse(line, cause, 'Put the cell in quotes, and write " in it as "".')
        elif any(cells) and cells != names:  # `cat a b` repeats the header.
            empty_rows = 0
            yield line, dict(itertools.zip_longest(names, cells[: len(names)]))
        elif (empty_rows := empty_rows + 1) > limits.BLANK_RUN:
            raise too_blank_error(file.name, line, "empty rows")
