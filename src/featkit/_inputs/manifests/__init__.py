"""Manifests in JSON and in delimited text, which name files of audio."""

import contextlib
import functools
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator

from featkit._audio.sources import Source
from featkit._errors import DataError, JobError, located, skippable
from featkit._inputs.manifests import lhotse
from featkit._inputs.manifests.fields import Fields, audio_names, normal
from featkit._inputs.manifests.rows import Row
from featkit._inputs.options import ManifestOptions
from featkit._inputs.reading import Objection, Reading
from featkit._inputs.utterances import Utterance, Utterances
from featkit._streams import records
from featkit._streams.contents import Opened
from featkit._streams.inputs import display_name
from featkit._streams.names import from_bytes
from featkit._streams.records import Record, RecordFile

_BY_NAME = re.compile(r'\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\{')


def of_json(file: Opened, reading: Reading) -> Utterances:
    paths, shown = reading.paths(file.name), reading.shown

    @functools.lru_cache(maxsize=64)
    def row(names: tuple[str, ...]) -> Row:
        fields = Fields(names, reading.options)
        return Row(fields, paths, with_notes=reading.wants_notes, comma=False)

    def utterance(line: int, record: Record) -> Utterance[Source]:
        if lhotse.is_lhotses(record) and not _names_audio(record, reading.options):
            return lhotse.recording_or_cut(line, record, paths, reading)
        if lhotse.is_supervision(record) and not _names_audio(record, reading.options):
            hint = "Give lhotse's recordings as AUDIO, and this as --segments."
            raise JobError(f"{shown} holds supervisions, which name no audio", hint)
        return row(tuple(record))(line, record)

    return _checked(_json_records(file, shown, reading), utterance, shown, reading)


def of_supervisions(file: Opened, reading: Reading) -> Utterances:
    shown = display_name(file.name)

    def utterance(line: int, record: Record) -> Utterance[Source]:
        if "recording_id" not in record and (
            lhotse.is_lhotses(record) or _names_audio(record, reading.options)
        ):
            hint = "Give it as AUDIO. JSON in --segments is lhotse's supervisions."
            raise JobError(f"{shown} is a manifest of audio, not of segments", hint)
        return lhotse.supervision(line, record, reading)

    return _checked(_json_records(file, shown, reading), utterance, shown, reading)


def header_of(head: bytes, options: ManifestOptions) -> tuple[int, str] | None:
    return records.find_header(_text(head), lambda cells: _names_audio(cells, options))


def of_table(file: Opened, reading: Reading) -> Utterances:
    shown, options = reading.shown, reading.options
    line, separator = (
        header_of(file.head, options) or records.find_header(_text(file.head), any) or (1, ",")
    )
    row = None

    def utterance(line_of_row: int, record: Record) -> Utterance[Source]:
        nonlocal row
        try:
            row = row or Row(
                Fields(record, options),
                reading.paths(file.name),
                with_notes=reading.wants_notes,
                comma=separator == ";",
            )
        except DataError as error:
            raise JobError(f"{shown}:{line}: {error.message}", error.hint) from None
        if None in record.values():  # An editor may have trimmed the tabs of empty cells.
            needed = row.columns(without=("text", "speaker") if separator == "\t" else ())
            for name in (name for name in needed if record[name] is None):
                raise DataError(f"it ends before its column {name}", "Is the file cut short?")
            record = {name: cell or "" for name, cell in record.items()}
        return row(line_of_row, record)

    rows = records.table_rows(_lines(file, shown, reading), line, separator)
    return _checked(rows, utterance, shown, reading)


def _names_audio(names: Iterable[str], options: ManifestOptions) -> bool:
    return _has_audio(tuple(names), options.audio_column)


@functools.lru_cache(maxsize=64)
def _has_audio(names: tuple[str, ...], chosen: str) -> bool:
    return not set(map(normal, names)).isdisjoint(audio_names(chosen))


def _text(head: bytes) -> str:
    return from_bytes(head).removeprefix("\ufeff")


def _lines(file: Opened, shown: str, reading: Reading) -> RecordFile:
    lines = RecordFile(f"scp:{shown}", "a record", reading.inputs, reading.problems, file.stream)
    lines.name = shown
    return lines


def _json_records(file: Opened, shown: str, reading: Reading) -> Iterator[tuple[int, Record]]:
    lines, start = _lines(file, shown, reading), _text(file.head).lstrip()
    first = start.partition("\n")[0].strip()
    is_by_name = bool(_BY_NAME.match(start))
    with contextlib.suppress(ValueError, RecursionError):
        is_by_name = is_by_name and all(isinstance(x, dict) for x in json.loads(first).values())
        is_by_name = is_by_name and not _names_audio(json.loads(first), reading.options)
    if start[:1] != "[" and first != "{" and not is_by_name:
        return records.json_lines(lines)
    text = io.TextIOWrapper(file.stream, "utf-8-sig", "surrogateescape")
    opening = start[0] if start[0] == "[" or is_by_name else ""
    return records.json_items(iter(lambda: text.read(2**20), ""), lines, opening)


def _checked(
    found: Iterable[tuple[int, Record]],
    utterance: Callable[[int, Record], Utterance[Source]],
    shown: str,
    reading: Reading,
) -> Utterances:
    is_empty = True
    for line, record in found:
        is_empty = False
        try:
            made = utterance(line, record)
        except Objection as objection:
            made = objection.at(f"{shown}:{line}")
        except DataError as error:
            reading.problems.add(located(skippable(error), f"{shown}:{line}").message, error.hint)
            continue
        if reading.is_new(made.key, shown, line):
            yield made
    if is_empty and not reading.problems.count:
        reading.problems.add(f"{shown} lists no utterance")
