"""Recognising and reading manifests in JSON and in delimited text.

The `is_...` and `read_...` functions are rows of the table of forms in `_corpus/forms.py`. A reader
splits its file into records, and hands those to `utterances_of_records` with a function that parses
one.
"""

import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from featkit._corpus.manifests import lhotse
from featkit._corpus.manifests.dialects import DIALECTS, SPEECHBRAIN, Dialect, dialect_of
from featkit._corpus.manifests.fields import ManifestColumns, has_audio_column
from featkit._corpus.manifests.headerless import TableLayout
from featkit._corpus.manifests.lhotse_columns import may_have_usual_cuts, read_cut_lines
from featkit._corpus.manifests.rows import ManifestRows
from featkit._corpus.reading import (
    ReadingContext,
    UnsupportedUtterance,
    first_line_of,
    has_extension,
)
from featkit._corpus.utterances import Utterance, Utterances
from featkit._errors import DataError, Filtered, JobError, raise_unless_skippable, with_location
from featkit._io import records
from featkit._io.file_types import PeekedInput, content_type_of, open_and_peek
from featkit._io.inputs import display_name
from featkit._io.records import NumberedRecords, RecordBlock, RecordFields, RecordFile
from featkit._io.specifiers import from_bytes
from featkit._options.job import ManifestOptions

# Takes the number of a record's line, and the record.
RecordParser = Callable[[int, RecordFields], Utterance]

_STARTS_WITH_NAMED_OBJECT = re.compile(r'\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\{')  # {"name": {
_JSON_BLOCK_CHARACTERS = 2**20


def utterances_of_records(
    numbered_records: Iterable[tuple[int, RecordFields]],
    parse: RecordParser,
    file_name: str,
    context: ReadingContext,
    *,
    key_hint: str = "",
) -> Utterances:
    """Parse each record, and yield the utterances whose keys are valid and new.

    `parse` may raise four kinds of error:

    - `Filtered`, if the record says that it is to be left out. Such records are counted.
    - `DataError`, if the record is malformed. That is noted as a problem, and the reading goes on.
    - `UnsupportedUtterance`, which makes an utterance that fails when its turn comes.
    - `JobError`, if the whole file is wrong. That ends the reading.

    `key_hint` is the remedy for a repeated key, if it is not the usual one.
    """
    is_empty = True
    for line, record in numbered_records:
        is_empty = False
        try:
            utterance = parse(line, record)
        except UnsupportedUtterance as error:
            utterance = error.as_utterance(f"{file_name}:{line}")
        except Filtered:
            context.skipped_rows += 1
            continue
        except DataError as error:
            problem = with_location(raise_unless_skippable(error), f"{file_name}:{line}")
            context.problems.add(problem.message, problem.hint)
            continue
        if context.claim_key(utterance.key, file_name, line, key_hint):
            yield utterance
    if is_empty:
        _note_no_utterance(file_name, context)


def _note_no_utterance(file_name: str, context: ReadingContext) -> None:
    if not context.problems.count:
        context.problems.add(f"{file_name} lists no utterance")


def is_manifest(file: PeekedInput, options: ManifestOptions) -> bool:
    """Whether the file is JSON, or a table that names audio."""
    return starts_as_json(file, options) or _find_table(file, options) is not None


def read_manifest(path: str, context: ReadingContext, dialect: Dialect | None = None) -> Utterances:
    """Read a manifest that is not AUDIO itself, such as the metadata.csv of a folder."""
    with open_and_peek(path, context.inputs) as file:
        is_json = starts_as_json(file, context.options) or has_extension(path, ".json", ".jsonl")
        yield from (read_json if is_json else read_delimited)(file, context, path, dialect)


def _open_lines(file: PeekedInput, file_name: str, context: ReadingContext) -> RecordFile:
    lines = RecordFile(
        f"scp:{file_name}", "a record", context.inputs, context.problems, file.stream
    )
    lines.name = file_name
    return lines


def _start_of_text(file: PeekedInput) -> str:
    return from_bytes(file.head).removeprefix("\ufeff")


# JSON


def starts_as_json(file: PeekedInput, options: ManifestOptions) -> bool:
    return content_type_of(file.head) == "json"


def is_named_as_json(file: PeekedInput, options: ManifestOptions) -> bool:
    """Raises `DataError` for YAML, which lhotse can also write and featkit does not read."""
    if has_extension(file.name, ".yaml", ".yml"):
        raise DataError(f"{file.name} is YAML", "Have lhotse save it as x.jsonl.gz.")
    return has_extension(file.name, ".json", ".jsonl")


def read_json(
    file: PeekedInput, context: ReadingContext, file_name: str = "", dialect: Dialect | None = None
) -> Utterances:
    """Read a manifest of audio. Each record is told apart by its own fields."""
    file_name = file_name or context.audio_name
    audio_column = context.options.audio_column
    paths = context.paths_of_manifest(file.name)
    dialect = dialect or _dialect_of_json(file, context)
    rows = ManifestRows(context, file.name, dialect, file_name=file_name)

    def parse(line: int, record: RecordFields) -> Utterance:
        if lhotse.is_recording_or_cut(record) and not has_audio_column(tuple(record), audio_column):
            if not context.dialect.names:
                _note_lhotse(record, context)
            return lhotse.parse_recording_or_cut(line, record, paths, context)
        if lhotse.is_supervision(record) and not has_audio_column(tuple(record), audio_column):
            hint = "Give lhotse's recordings as AUDIO, and this as --segments."
            raise JobError(f"{file_name} holds supervisions, which name no audio", hint)
        return rows.parse(line, record)

    blocks: Iterator[Utterances | RecordBlock]
    if may_have_usual_cuts(file, context):
        blocks = read_cut_lines(_open_lines(file, file_name, context), paths, context)
    else:
        blocks = _json_blocks(file, file_name, context)
    is_empty = True
    for block in blocks:
        is_empty = False
        if isinstance(block, tuple):
            yield from utterances_of_records(zip(*block, strict=True), parse, file_name, context)
        else:
            context.dialect.note("lhotse cuts", lhotse.columns_in_use(context.options))
            yield from block
    if is_empty:
        _note_no_utterance(file_name, context)
    rows.finish()


def _note_lhotse(record: RecordFields, context: ReadingContext) -> None:
    if "sources" in record:
        context.dialect.note("lhotse recordings", {"key": "id", "audio": "sources"})
    else:
        context.dialect.note("lhotse cuts", lhotse.columns_in_use(context.options))


def _dialect_of_json(file: PeekedInput, context: ReadingContext) -> Dialect | None:
    """Records by their keys, each with a `wav`, are SpeechBrain's whatever else they have."""
    start = _start_of_text(file).lstrip()
    is_by_key = _has_records_by_key(start, context.options)
    return SPEECHBRAIN if is_by_key and re.search(r'"wav"\s*:', start) else None


def read_supervisions(file: PeekedInput, context: ReadingContext) -> Utterances:
    """Read lhotse's supervisions, given as --segments. Their sources are yet to be looked up."""
    file_name = display_name(file.name)
    audio_column = context.options.audio_column

    def parse(line: int, record: RecordFields) -> Utterance:
        if "recording_id" not in record and (
            lhotse.is_recording_or_cut(record) or has_audio_column(tuple(record), audio_column)
        ):
            hint = "Give it as AUDIO. JSON in --segments is lhotse's supervisions."
            raise JobError(f"{file_name} is a manifest of audio, not of segments", hint)
        return lhotse.parse_supervision(line, record, context)

    return utterances_of_records(json_records(file, file_name, context), parse, file_name, context)


def json_records(file: PeekedInput, file_name: str, context: ReadingContext) -> NumberedRecords:
    for lines, block in _json_blocks(file, file_name, context):
        yield from zip(lines, block, strict=True)


def _json_blocks(
    file: PeekedInput, file_name: str, context: ReadingContext
) -> Iterator[RecordBlock]:
    """Return the records of a JSON file, which may be laid out in four ways.

    They are JSON Lines; one array; one object that has the records by their keys, as SpeechBrain
    writes it; and indented objects one after another, as jq writes them.
    """
    lines = _open_lines(file, file_name, context)
    start = _start_of_text(file).lstrip()
    first_line = start.partition("\n")[0].strip()
    if start.startswith("["):
        opening = "["
    elif _has_records_by_key(start, context.options):
        opening = "{"
    elif first_line == "{":
        opening = ""
    else:
        return records.json_line_blocks(lines)
    text = io.TextIOWrapper(file.stream, "utf-8-sig", "surrogateescape")
    blocks = iter(lambda: text.read(_JSON_BLOCK_CHARACTERS), "")
    return (([line], [record]) for line, record in records.json_items(blocks, lines, opening))


def _has_records_by_key(start: str, options: ManifestOptions) -> bool:
    """Tell `{"utt1": {...}, ...}` from JSON Lines whose first field happens to be an object."""
    if not _STARTS_WITH_NAMED_OBJECT.match(start):
        return False
    try:
        outer = json.loads(start.partition("\n")[0])
    except (ValueError, RecursionError):
        return True  # The object goes on beyond its first line.
    has_only_objects = all(isinstance(value, dict) for value in outer.values())
    return has_only_objects and not has_audio_column(tuple(outer), options.audio_column)


# Delimited text, such as CSV and TSV


def is_headerless(file: PeekedInput, options: ManifestOptions) -> bool:
    """Whether it is a table of a dialect that has no header. A line of one may end in a bar."""
    return b"\0" not in file.head and _find_headerless(file, options) is not None


def is_delimited(file: PeekedInput, options: ManifestOptions) -> bool:
    """Whether a header names a column of audio, or the file is named as a table and looks so."""
    if _find_table(file, options):
        return True
    first_line = first_line_of(file)
    # One tab makes no table, since a wav.scp may have that after its key.
    min_separators = 2 if "\t" in first_line else 1
    has_cells = sum(map(first_line.count, "\t,;|")) >= min_separators
    return has_cells and has_extension(file.name, ".csv", ".tsv")


def read_delimited(
    file: PeekedInput, context: ReadingContext, file_name: str = "", dialect: Dialect | None = None
) -> Utterances:
    """Read a table that has a row for each utterance."""
    file_name = file_name or context.audio_name
    # If no row names a column of audio, the first is taken, and the error then lists its names.
    recognised, layout = (
        _find_table(file, context.options)
        or _find_header(file, any)
        or (dialect_of(()), TableLayout(",", 0, (), has_header=True))
    )
    dialect = dialect or recognised
    separator = layout.separator
    rows = ManifestRows(
        context,
        file.name,
        dialect,
        file_name=file_name,
        root=layout.root,
        has_decimal_commas=separator == ";",
    )
    columns: ManifestColumns | None = None

    def checked_columns(names: tuple[str, ...]) -> ManifestColumns:
        try:
            columns = rows.columns_of(names)
            counts = Counter(layout.names)
            if repeated := [name for name in columns.names_in_use() if counts[name] > 1]:
                raise DataError(f"it has two columns named {repeated[0]}", "Rename one.")
        except DataError as error:  # The fault is the header's, and so of every row.
            place = f"{file_name}:{layout.rows_above + 1}"
            raise JobError(f"{place}: {error.message}", error.hint) from None
        return columns

    def parse(line: int, record: RecordFields) -> Utterance:
        nonlocal columns
        columns = columns or checked_columns(tuple(record))
        if None in record.values():
            record = _fill_short_row(record, columns, separator)
        return rows.parse(line, record)

    numbered_records = records.delimited_rows(
        _open_lines(file, file_name, context),
        separator,
        layout.rows_above,
        None if layout.has_header else layout.names,
        has_quoting=separator != dialect.unquoted_between,
    )
    if layout.complete:
        numbered_records = layout.complete(numbered_records, file.name, context)
    yield from utterances_of_records(numbered_records, parse, file_name, context)
    rows.finish()


def _find_table(file: PeekedInput, options: ManifestOptions) -> tuple[Dialect, TableLayout] | None:
    """Return the dialect and the layout of a table that names audio."""
    return _find_headerless(file, options) or _find_header(
        file, lambda names: has_audio_column(tuple(names), options.audio_column)
    )


def _find_headerless(
    file: PeekedInput, options: ManifestOptions
) -> tuple[Dialect, TableLayout] | None:
    lines = records.split_lines(_start_of_text(file))

    def is_header(names: list[str]) -> bool:
        return len(names) > 1 and has_audio_column(tuple(names), options.audio_column)

    for dialect in DIALECTS:
        layout = dialect.find_layout and dialect.find_layout(lines, file.name, options.audio_root)
        if layout and not records.find_header(lines, is_header):
            return dialect, layout
    return None


def _find_header(
    file: PeekedInput, is_header: Callable[[list[str]], bool]
) -> tuple[Dialect, TableLayout] | None:
    header = records.find_header(records.split_lines(_start_of_text(file)), is_header)
    if not header:
        return None
    line, separator, names = header
    return dialect_of(names), TableLayout(separator, line - 1, tuple(names), has_header=True)


def _fill_short_row(record: RecordFields, columns: ManifestColumns, separator: str) -> RecordFields:
    """Give empty cells to a row that ends early, unless it lacks one that is needed."""
    # An editor may have trimmed the tabs before an empty text or speaker.
    may_lack = ("text", "speaker") if separator == "\t" else ()
    for name in columns.names_in_use(except_for=may_lack):
        if record[name] is None:
            raise DataError(f"it ends before its column {name}", "Is the file cut short?")
    return {name: cell or "" for name, cell in record.items()}
