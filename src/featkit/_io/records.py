"""The records of a manifest, in JSON or in delimited text, as people save them.

Each reader gives the number of a record's first line, and the record's fields. What the fields mean
is for `_corpus` to say.

    json_lines       one object on each line; `json_line_blocks` gives many at a time
    json_items       objects in an array, in an object, or one after another over many lines
    delimited_rows   CSV and TSV, with a header that `find_header` finds or with none
"""

import csv
import itertools
import json
import operator
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._io.file_types import AUDIO_EXTENSIONS
from featkit._io.text import KeyedList, too_blank_error, trimmed_lines

RecordFields = dict[str, Any]
NumberedRecords = Iterator[tuple[int, RecordFields]]
RecordBlock = tuple[Sequence[int], Sequence[RecordFields]]  # some lines' numbers, and their records


class RecordFile(KeyedList):
    """A manifest, whose lines may be far longer than a list's."""

    longest_line = limits.RECORD_CHARACTERS


# JSON

_CLOSING_BRACKETS = {"[": "]", "{": "}", "": ""}
_BETWEEN_ITEMS = re.compile(r"[\s,\ufeff]*")
_MEMBER_NAME = re.compile(r'("(?:[^"\\]|\\.)*")\s*:\s*')
_JSON_DECODER = json.JSONDecoder()


def json_lines(file: RecordFile) -> NumberedRecords:
    for lines, block in json_line_blocks(file):
        yield from zip(lines, block, strict=True)


def json_line_blocks(file: RecordFile) -> Iterator[RecordBlock]:
    """The object on each line: many at a time where all lines are good, and otherwise singly.

    A bad line is noted as a problem, and the reading goes on.
    """
    for first_number, block in file.text():
        yield from json_blocks_of_text(file, first_number, block)


def json_blocks_of_text(file: RecordFile, first_number: int, block: str) -> Iterator[RecordBlock]:
    """As `json_line_blocks`, for one block of `file.text()`."""
    if good := decode_good_lines(block):
        yield range(first_number, first_number + len(good)), good
        return
    for line, text in trimmed_lines(first_number, block):
        try:
            record = json.loads(text)
            check_json_depth(record, text)
        except (ValueError, RecursionError) as error:
            file.refuse(line, describe_json_error(error), "Fix the line, or remove it.")
            continue
        if isinstance(record, dict):
            yield [line], [record]
        else:
            file.refuse(line, "it is JSON, but no object", "Each line should be {...}.")


def decode_good_lines(block: str) -> Sequence[RecordFields] | None:
    """Decode a block with no Python code for each line, unless some line needs a closer look."""
    texts = block.split("\n")[:-1]
    scan = _JSON_DECODER.scan_once  # type: ignore[attr-defined]
    try:
        decoded = list(map(scan, texts, itertools.repeat(0)))
    except (ValueError, RecursionError):
        return None
    if len(decoded) < len(texts):  # At a line with no value, the scanner raises StopIteration.
        return None
    found, ends = zip(*decoded, strict=True)
    if list(ends) != list(map(len, texts)) or set(map(type, found)) != {dict}:
        return None
    opened = map(operator.add, *(map(str.count, texts, itertools.repeat(x)) for x in "{["))
    return found if max(opened) <= limits.JSON_DEPTH else None


def json_items(blocks: Iterator[str], file: RecordFile, opening: str) -> NumberedRecords:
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
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"')
_MAX_LINES_OF_CELL = 100  # between tabs, where a lone quote may as well be text

# The number of a row's first line, and its cells.
_NumberedRows = Iterator[tuple[int, list[str]]]


def split_lines(text: str) -> list[str]:
    return re.split("\r\n?|\n", text)


def find_header(
    lines: list[str], is_header: Callable[[list[str]], bool]
) -> tuple[int, str, list[str]] | None:
    """The line number, the separator and the names of the header, if a file's start has one."""
    filled_rows = ((line, row) for line, row in enumerate(lines, 1) if row.strip(SEPARATORS + " "))
    for line, row in itertools.islice(filled_rows, _HEADER_SEARCH_ROWS):
        separator = max(SEPARATORS, key=row.count)
        names = [cell.strip('" ') for cell in row.split(separator)]
        if is_header(names):
            return line, separator, names
    return None


def delimited_rows(
    file: RecordFile,
    separator: str,
    rows_above: int,
    names: tuple[str, ...] | None = None,
    *,
    has_quoting: bool = True,
) -> NumberedRecords:
    """The rows of a table, by its columns' names. The cells that a short row lacks are None.

    Below the `rows_above` comes the header, unless the `names` are given. Without `has_quoting`,
    quotes are ordinary text, unless the very first cell has them, as when a program quotes all.
    """
    lines = (
        line for _, block in file.text() for line in re.findall(".*\n", block.replace("\ufeff", ""))
    )
    *titles, first = list(itertools.islice(lines, rows_above + 1)) or ["\n"]
    if not names:
        _refuse_data_above_header(file, titles, first, separator)
    from_first = itertools.chain([first], lines)
    quotes_all = first.startswith('"') or (not names and '"' in first)
    if quotes_all or (has_quoting and separator != "\t"):
        rows = _quoted_rows(file, from_first, rows_above + 1, separator)
    elif has_quoting:
        rows = _partly_quoted_rows(from_first, rows_above + 1, first.count("\t") + 1)
    else:
        rows = enumerate((line[:-1].split(separator) for line in from_first), rows_above + 1)

    header = list(names or ())
    if not names:
        line, cells = next(rows, (0, []))
        if line != rows_above + 1:  # Its quotes do not match.
            return
        header = [cell.strip(" \t") for cell in cells]
    width = len(header)
    # A spreadsheet pads the header to its longest row, so the last columns may have no name.
    named = max((number for number, name in enumerate(header, 1) if name), default=0)
    empty_rows = 0
    for line, cells in rows:
        cells = [cell.strip(" \t") for cell in cells]
        if not any(cells) or cells == header:  # `cat a b` repeats the header.
            empty_rows += 1
            if empty_rows > limits.BLANK_RUN:
                raise too_blank_error(file.name, line, "empty rows")
        elif len(cells) == named == width:
            empty_rows = 0
            yield line, dict(zip(header, cells, strict=True))
        elif len(cells) > width or any(cells[named:]):
            limit = f"should have {width}" if names else f"the header {named}"
            hint = f"Is there a {separator!r} in one of them? Remove it, or quote the cell."
            if not has_quoting:
                hint = f"Is there a {separator!r} in one of them? Remove it."
            file.refuse(line, f"it has {len(cells)} columns, and {limit}", hint)
        else:
            empty_rows = 0
            yield line, dict(itertools.zip_longest(header[:named], cells[:named]))


def _csv_reader(lines: Iterator[str], separator: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_CHARACTERS))
    return csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)


def _quoted_rows(
    file: RecordFile, lines: Iterator[str], first_line: int, separator: str
) -> _NumberedRows:
    """Rows in which a quote at the start of a cell always opens it, as in any CSV."""
    reader = _csv_reader(lines, separator)
    while True:
        lines_before = reader.line_num
        line = first_line + lines_before
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            file.refuse(line, f"its quotes do not match: {error}", 'Within quotes, write " as "".')
            continue
        if reader.line_num > lines_before + 1 and any(map(_SWALLOWED_ROW.search, cells)):
            cause = "a quote that opens here takes in the next rows"
            file.refuse(line, cause, 'Put the cell in quotes, and write " in it as "".')
        else:
            yield line, cells


def _partly_quoted_rows(lines: Iterator[str], line: int, width: int) -> _NumberedRows:
    """Rows of `width` cells between tabs, which may have been written in either of two ways.

    pandas and spreadsheets quote a cell that needs it, and a script that joins cells with tabs
    quotes none. So quotes are taken off where they were needed: around a doubled quote, a tab or a
    line break. If the first rows show such a writer, they are taken off any cell.
    """
    ahead: deque[str] = deque()
    _read_ahead(lines, ahead)
    first_cells = [cell for text in ahead for cell in text[:-1].split("\t")]
    is_writer_known = any(map(_is_surely_quoted, first_cells)) or _quotes_commas(first_cells)
    while text := ahead.popleft() if ahead else next(lines, ""):
        cells = text[:-1].split("\t")
        count = 1
        if '"' in text:
            if any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells):
                _read_ahead(lines, ahead)
                cells, count = _row_with_open_quote(text, ahead, width) or (cells, 1)
            else:
                cells = [_unquoted(cell, is_writer_known) for cell in cells]
        yield line, cells
        line += count


def _read_ahead(lines: Iterator[str], ahead: deque[str]) -> None:
    characters = sum(map(len, ahead))
    while len(ahead) < _MAX_LINES_OF_CELL and characters < limits.RECORD_CHARACTERS:
        if not (text := next(lines, "")):
            return
        ahead.append(text)
        characters += len(text)


def _is_surely_quoted(cell: str) -> bool:
    quoted = _QUOTED_CELL.fullmatch(cell)
    return bool(quoted and ('""' in quoted[1] or quoted[1].endswith(tuple(AUDIO_EXTENSIONS))))


def _quotes_commas(cells: list[str]) -> bool:
    """Excel quotes just the cells that have a comma, even between tabs."""
    special = [cell for cell in cells if "," in cell or '"' in cell]
    return bool(special) and all("," in x and _QUOTED_CELL.fullmatch(x) for x in special)


def _unquoted(cell: str, is_writer_known: bool) -> str:
    quoted = _QUOTED_CELL.fullmatch(cell)
    if quoted and (is_writer_known or '""' in quoted[1]):
        return quoted[1].replace('""', '"')
    return cell


def _row_with_open_quote(first: str, ahead: deque[str], width: int) -> tuple[list[str], int] | None:
    """Read a row whose quotes hold a tab or a line break, and take its lines from those `ahead`.

    Returns its cells and its number of lines, or None if the lines are whole rows as they stand.
    """
    reader = _csv_reader(itertools.chain([first], ahead), "\t")
    try:
        cells = next(reader)
    except csv.Error:
        return None
    following = list(itertools.islice(ahead, reader.line_num - 1))
    are_rows = all(text.count("\t") + 1 == width for text in (first, *following))
    if are_rows or len(cells) != width or any(map(_SWALLOWED_ROW.search, cells)):
        return None
    for _ in following:
        ahead.popleft()
    return cells, reader.line_num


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
