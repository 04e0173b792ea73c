"""Manifests in JSON and in delimited text, which name files of audio."""

import contextlib
import functools
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator

from featkit._audio.sources import AudioSource
from featkit._corpus.manifests import lhotse
from featkit._corpus.manifests.fields import ManifestColumns, audio_names, normal
from featkit._corpus.manifests.rows import ManifestRowParser
from featkit._corpus.reading import ReadingContext, UnsupportedUtterance
from featkit._corpus.utterances import Utterance, Utterances
from featkit._errors import DataError, JobError, raise_unless_skippable, with_location
from featkit._io import records
from featkit._io.file_types import PeekedInput
from featkit._io.inputs import display_name
from featkit._io.records import RecordFields, RecordFile
from featkit._io.specifiers import from_bytes
from featkit._options.job import ManifestOptions

_BY_NAME = re.compile(r'\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\{')


def of_json(file: PeekedInput, reading: ReadingContext) -> Utterances:
    paths, audio_name = reading.paths(file.name), reading.audio_name

    @functools.lru_cache(maxsize=64)
    def row(names: tuple[str, ...]) -> ManifestRowParser:
        fields = ManifestColumns(names, reading.options)
        return ManifestRowParser(fields, paths, with_notes=reading.wants_notes, comma=False)

    def utterance(line: int, record: RecordFields) -> Utterance[AudioSource]:
        if lhotse.is_lhotses(record) and not _names_audio(record, reading.options):
            return lhotse.recording_or_cut(line, record, paths, reading)
        if lhotse.is_supervision(record) and not _names_audio(record, reading.options):
            hint = "Give lhotse's recordings as AUDIO, and this as --segments."
            raise JobError(f"{audio_name} holds supervisions, which name no audio", hint)
        return row(tuple(record))(line, record)

    return _checked(_json_records(file, audio_name, reading), utterance, audio_name, reading)


def read_supervisions(file: PeekedInput, reading: ReadingContext) -> Utterances:
    audio_name = display_name(file.name)

    def utterance(line: int, record: RecordFields) -> Utterance[AudioSource]:
        if "recording_id" not in record and (
            lhotse.is_lhotses(record) or _names_audio(record, reading.options)
        ):
            hint = "Give it as AUDIO. JSON in --segments is lhotse's supervisions."
            raise JobError(f"{audio_name} is a manifest of audio, not of segments", hint)
        return lhotse.supervision(line, record, reading)

    return _checked(_json_records(file, audio_name, reading), utterance, audio_name, reading)


def header_of(head: bytes, options: ManifestOptions) -> tuple[int, str] | None:
    return records.find_header(_text(head), lambda cells: _names_audio(cells, options))


def of_table(file: PeekedInput, reading: ReadingContext) -> Utterances:
    audio_name, options = reading.audio_name, reading.options
    line, separator = (
        header_of(file.head, options) or records.find_header(_text(file.head), any) or (1, ",")
    )
    row = None

    def utterance(line_of_row: int, record: RecordFields) -> Utterance[AudioSource]:
        nonlocal row
        try:
            row = row or ManifestRowParser(
                ManifestColumns(record, options),
                reading.paths(file.name),
                with_notes=reading.wants_notes,
                comma=separator == ";",
            )
        except DataError as error:
            raise JobError(f"{audio_name}:{line}: {error.message}", error.hint) from None
        if None in record.values():  # An editor may have trimmed the tabs of empty cells.
            needed = row.columns(without=("text", "speaker") if separator == "\t" else ())
            for name in (name for name in needed if record[name] is None):
                raise DataError(f"it ends before its column {name}", "Is the file cut short?")
            record = {name: cell or "" for name, cell in record.items()}
        return row(line_of_row, record)

    rows = records.delimited_rows(_lines(file, audio_name, reading), line, separator)
    return _checked(rows, utterance, audio_name, reading)


def _names_audio(names: Iterable[str], options: ManifestOptions) -> bool:
    return _has_audio(tuple(names), options.audio_column)


@functools.lru_cache(maxsize=64)
def _has_audio(names: tuple[str, ...], chosen: str) -> bool:
    return not set(map(normal, names)).isdisjoint(audio_names(chosen))


def _text(head: bytes) -> str:
    return from_bytes(head).removeprefix("\ufeff")


def _lines(file: PeekedInput, audio_name: str, reading: ReadingContext) -> RecordFile:
    lines = RecordFile(
        f"scp:{audio_name}", "a record", reading.inputs, reading.problems, file.stream
    )
    lines.name = audio_name
    return lines


def _json_records(
    file: PeekedInput, audio_name: str, reading: ReadingContext
) -> Iterator[tuple[int, RecordFields]]:
    lines, start = _lines(file, audio_name, reading), _text(file.head).lstrip()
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
    found: Iterable[tuple[int, RecordFields]],
    utterance: Callable[[int, RecordFields], Utterance[AudioSource]],
    audio_name: str,
    reading: ReadingContext,
) -> Utterances:
    is_empty = True
    for line, record in found:
        is_empty = False
        try:
            made = utterance(line, record)
        except UnsupportedUtterance as objection:
            made = objection.at(f"{audio_name}:{line}")
        except DataError as error:
            reading.problems.add(
                with_location(raise_unless_skippable(error), f"{audio_name}:{line}").message,
                error.hint,
            )
            continue
        if reading.is_new(made.key, audio_name, line):
            yield made
    if is_empty and not reading.problems.count:
        reading.problems.add(f"{audio_name} lists no utterance")
