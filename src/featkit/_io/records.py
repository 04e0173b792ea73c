"""The records of a manifest, in JSON or in delimited text, as people save them.

Each reader gives the number of a record's first line, and the record's fields. What the fields mean
is for `_corpus` to say.

    json_lines       one object on each line
    json_items       objects in an array, in an object, or one after another over many lines
    delimited_rows   CSV and TSV with a header, which `find_header` finds
"""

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


class RecordFile(KeyedList):
    """A manifest, whose lines may be far longer than a list's."""

    longest_line = limits.RECORD_CHARACTERS


# JSON

_CLOSING_BRACKETS = {"[": "]", "{": "}", "": ""}
_BETWEEN_ITEMS = re.compile(r"[\s,\ufeff]*")
_MEMBER_NAME = re.compile(r'("(?:[^"\\]|\\.)*")\s*:\s*')
_JSON_DECODER = json.JSONDecoder()


def json_lines(file: RecordFile) -> Iterator[tuple[int, RecordFields]]:
    """The object on each line. A bad line is noted as a problem, and the reading goes on."""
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


def json_items(
    blocks: Iterator[str], file: RecordFile, opening: str
) -> Iterator[tuple[int, RecordFields]]:
    """The objects in JSON that is not written one to a line. `opening` says how they are held:

        "["   [{…}, {…}]
        "{"   {"utt1": {…}, "utt2": {…}}, where each name becomes the field "id"
        ""    {…} {…}

    Only one object is in memory at a time. An error hides where the next one starts, so it ends
    the reading.
    """
    closing = _CLOSING_BRACKETS[opening]  # Each bracket becomes "" once it has been passed.
    buffer = ""
    position = 0
    line = 1
    blank_run = 0
    for block in itertools.chain(blocks, [""]):  # The empty block marks the end.
        buffer = buffer[position:] + block
        position = 0
        while True:
            gap = _BETWEEN_ITEMS.match(buffer, position)
            assert gap  # The pattern matches the empty string too.
            blank_run += gap.end() - position
            if blank_run > limits.BLANK_RUN:
                raise too_blank_error(file.name, line, "characters of white space")
            line += buffer.count("\n", position, gap.end())
            position = gap.end()
            if position == len(buffer):
                break

            if opening:
                opening = ""
                position += 1
                continue
            if buffer[position] == closing:
                closing = ""
                position += 1
                continue

            try:
                record, stop = _decode_item(buffer, position, is_named=closing == "}")
            except (ValueError, RecursionError) as error:
                if block and len(buffer) - position <= limits.RECORD_CHARACTERS:
                    break  # The rest of the object may be in the next block.
                line += buffer.count("\n", position, getattr(error, "pos", position))
                raise DataError(f"{file.name}:{line}: {describe_json_error(error)}") from None
            yield line, record
            line += buffer.count("\n", position, stop)
            position = stop
            blank_run = 0
            file.stop_if_too_many_problems()
    if closing:
        raise DataError(f"{file.name}: truncated: its closing {closing} is missing")


def _decode_item(text: str, start: int, *, is_named: bool) -> tuple[RecordFields, int]:
    """Decode `{…}`, or `"name": {…}`, and say where it ends."""
    name = _MEMBER_NAME.match(text, start) if is_named else None
    record, stop = _JSON_DECODER.raw_decode(text, name.end() if name else start)
    if not isinstance(record, dict) or (is_named and not name):
        raise json.JSONDecodeError("Expecting an object", text, start)
    check_json_depth(record, text[start:stop])
    if name:
        record = {"id": json.loads(name[1]), **record}
    return record, stop


def check_json_depth(value: Any, text: str) -> None:
    """Raise RecursionError as the parser would, but at a depth that `pickle` and `repr` survive.

    `value` was parsed from `text`, whose brackets usually show at once that it is shallow.
    """
    if text.count("{") + text.count("[") <= limits.JSON_DEPTH:
        return
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.JSON_DEPTH):
        containers = [
            item
            for container in containers
            for item in (container.values() if type(container) is dict else container)
            if type(item) in (dict, list)
        ]
        if not containers:
            return
    raise RecursionError


def describe_json_error(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"its JSON is nested more than {limits.JSON_DEPTH} deep"
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON: {error.msg.removesuffix(' at')}, at column {error.colno}"
    return "it is not JSON that can be read"


# CSV and TSV

SEPARATORS = "\t,;|"
_HEADER_SEARCH_ROWS = 10  # A spreadsheet may have a title above its header.
# A line break and then an audio file's name and a separator: a later row, inside a quoted cell.
_SWALLOWED_ROW = re.compile(
    rf"\n.*({'|'.join(map(re.escape, sorted(AUDIO_EXTENSIONS)))})[{SEPARATORS}]"
)


def find_header(text: str, is_header: Callable[[list[str]], bool]) -> tuple[int, str] | None:
    """The line number and the separator of the header, if the start of a file has one."""
    numbered_rows = enumerate(re.split("\r\n?|\n", text), 1)
    filled_rows = ((line, row) for line, row in numbered_rows if row.strip(SEPARATORS + " "))
    for line, row in itertools.islice(filled_rows, _HEADER_SEARCH_ROWS):
        separator = max(SEPARATORS, key=row.count)
        if is_header([cell.strip('" ') for cell in row.split(separator)]):
            return line, separator
    return None


def delimited_rows(
    file: RecordFile, header_line: int, separator: str
) -> Iterator[tuple[int, RecordFields]]:
    """The rows below the header, by its column names. The cells that a short row lacks are None."""
    lines = (
        line for _, block in file.text() for line in re.findall(".*\n", block.replace("\ufeff", ""))
    )
    *titles, header = itertools.islice(lines, header_line)
    _refuse_data_above_header(file, titles, header, separator)

    # Between tabs, quotes are ordinary text, as in Common Voice, unless the header has them too.
    has_quoting = separator != "\t" or '"' in header
    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_CHARACTERS))
    reader = csv.reader(
        itertools.chain([header], lines),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
        strict=True,
        skipinitialspace=True,
    )

    names: list[str] = []
    empty_rows = 0
    while True:
        line = header_line + reader.line_num
        try:
            cells = [cell.strip(" \t") for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            file.refuse(line, f"its quotes do not match: {error}", 'Within quotes, write " as "".')
            if not names:
                return
            continue
        spans_lines = header_line + reader.line_num > line + 1

        if not names:
            names = cells
        elif any(cells[len(names) :]):
            cause = f"it has {len(cells)} columns, and the header {len(names)}"
            file.refuse(line, cause, f"Is there a {separator!r} in one of them?")
        elif spans_lines and any(map(_SWALLOWED_ROW.search, cells)):
            cause = "a quote that opens here takes in the next rows"
            file.refuse(line, cause, 'Put the cell in quotes, and write " in it as "".')
        elif any(cells) and cells != names:  # `cat a b` repeats the header.
            empty_rows = 0
            yield line, dict(itertools.zip_longest(names, cells[: len(names)]))
        else:
            empty_rows += 1
            if empty_rows > limits.BLANK_RUN:
                raise too_blank_error(file.name, line, "empty rows")


def _refuse_data_above_header(
    file: RecordFile, titles: list[str], header: str, separator: str
) -> None:
    """Lines above the header are ignored, so none may be an utterance, as after `sort`."""

    def filled_cells(row: str) -> int:
        return sum(bool(cell.strip()) for cell in row.split(separator))

    for line, title in enumerate(titles, 1):
        if filled_cells(title) >= max(2, filled_cells(header) - 1):
            cause = f"it looks like data, but the header is on line {len(titles) + 1}"
            file.refuse(line, cause, "Put the header first.")
