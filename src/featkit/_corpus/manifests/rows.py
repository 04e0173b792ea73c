"""From the flat records of one manifest, which name their audio, to utterances.

NeMo          {"audio_filepath": "a.wav", "offset": 1.5, "duration": 2, "text": "..."}
WeNet         {"key": "a", "wav": "a.wav", "txt": "...", "start": 1.5, "end": 3.5}
SpeechBrain   {"wav": {"file": "{data_root}/a.wav", "start": 24000, "stop": 56000}}
"""

import functools
import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from featkit._audio.base import MIX_CHANNELS
from featkit._audio.segments import NOMINAL_RATE, TO_THE_END, ManifestConstraints, Segment
from featkit._audio.sources import AudioSource, join_sources
from featkit._corpus.manifests.dialects import Dialect, normal_name
from featkit._corpus.manifests.fields import ManifestColumns
from featkit._corpus.manifests.ignored_times import TimeEvidence
from featkit._corpus.manifests.text_files import read_text_file
from featkit._corpus.reading import (
    ManifestPaths,
    ReadingContext,
    UnsupportedUtterance,
    key_from_file_name,
    key_from_path,
    key_from_text,
)
from featkit._corpus.utterances import Annotations, Utterance
from featkit._errors import DataError, Filtered, JobError
from featkit._io.record_values import NUMBER, parse_count, parse_number, parse_text
from featkit._io.records import RecordFields

_CHANNEL_OF_SIDE = {"A": 0, "B": 1, "L": 0, "R": 1, "LEFT": 0, "RIGHT": 1}
# A name such as CH1, which does not say whether it counts from 0 or from 1.
_NAMED_CHANNEL = re.compile(r"ch[a-z]*[ _-]?[0-9]+", re.IGNORECASE)
_PLACEHOLDER_SECONDS = 100_000  # NeMo's `transcribe` writes this duration for any file.
_FALSE_CELLS = ("", "0", "0.0", "false")
_MAX_PARSERS = 64  # JSON may have other names in each record.

_PLAIN_TIMES = ManifestConstraints()
_TIMES_IN_SAMPLES = ManifestConstraints(times="samples")
_BOUNDED_TIMES = ManifestConstraints(end_is_bound=True)
_ROUNDED_DURATION = ManifestConstraints(times="rounded", end_is_bound=True)


class _RowTimes(NamedTuple):
    """The stretch of its audio that a row asks for, as a `Segment` has it."""

    start: float
    end: float
    constraints: ManifestConstraints


_ALL_OF_THE_AUDIO = _RowTimes(0, TO_THE_END, _PLAIN_TIMES)
# The names of a record, and those within its audio.
_RecordShape = tuple[tuple[str, ...], tuple[str, ...]]


@dataclass(repr=False, eq=False)
class _EdgeCells:
    """Which rows of a manifest have a start, or which have an end. It must be all or none."""

    name: str = ""  # of the column in some row that has one
    filled_line: int = 0  # of that row
    empty_lines: "array[int]" = field(default_factory=lambda: array("q"))

    def note(self, line: int, name: str, value: float | None) -> None:
        if value is None:
            self.empty_lines.append(line)
        elif not self.name:
            self.name, self.filled_line = name, line


class ManifestRows:
    """Makes the utterances of one manifest. Call `finish` after its last record.

    Without a `dialect`, each record is recognised by its own names. `root` is a folder that the
    manifest says its paths start from. `file_name` is what errors call it, if not as AUDIO.
    """

    def __init__(
        self,
        context: ReadingContext,
        manifest: str,
        dialect: Dialect | None = None,
        *,
        file_name: str = "",
        root: str = "",
        has_decimal_commas: bool = False,
    ) -> None:
        self.context = context
        self.has_decimal_commas = has_decimal_commas
        self.starts = _EdgeCells()
        self.ends = _EdgeCells()
        self._manifest = manifest
        self._dialect = dialect
        self._file_name = file_name or (context.audio_name if context.is_copy else manifest)
        self._root = root
        self._parsers: dict[_RecordShape, _RowParser] = {}
        self._paths: dict[Dialect, ManifestPaths] = {}
        self._empty_text_column = ""  # until some row has a text
        self._has_text = False

    def columns_of(self, names: tuple[str, ...]) -> ManifestColumns:
        """Raises `DataError` if these names have no audio, or leave the times open."""
        return (self._parsers.get((names, ())) or self._add_parser(names, ())).columns

    def parse(
        self, line: int, record: RecordFields, source: AudioSource | None = None
    ) -> Utterance:
        """Return the record's utterance. If `source` is given, its path only makes its key.

        Raises `Filtered` for a record that is marked to be left out.
        """
        names = tuple(record)
        parser = self._parsers.get((names, ())) or self._add_parser(names, ())
        audio = parser.columns.get(record, "audio")
        if isinstance(audio, dict):
            inner = tuple(audio)
            parser = self._parsers.get((names, inner)) or self._add_parser(names, inner)
            audio = audio.get("file") or audio.get("files") or audio.get("path")
        utterance = parser.parse(line, record, audio, source)
        if parser.constant_cells and not parser.evidence:
            parser.watch_again_if_changed(record)
        if evidence := parser.evidence:
            evidence.add(line, record, utterance.source)
            if not evidence.wants_rows:
                self._judge_times(parser)
        return utterance

    def notes(self, columns: ManifestColumns, record: RecordFields) -> Annotations | None:
        """Return the record's text and speaker, if the job wants them."""
        if not self.context.wants_notes:
            return None
        notes = columns.notes(record)
        if not self._has_text and notes.text is not None:
            self._has_text = bool(notes.text.strip())
            self._empty_text_column = columns.name("text")
        return notes

    def text_in_file(self, path: str) -> str | None:
        """Return the transcript in this file. One that cannot be read matters only if text does."""
        try:
            text = read_text_file(self._text_paths.source(path).name, self.context.inputs)
        except UnsupportedUtterance:
            if self.context.uses_text:
                raise
            return None
        self._has_text |= bool(text)
        return text

    @functools.cached_property
    def _text_paths(self) -> ManifestPaths:
        return self.context.paths_of_manifest(self._manifest, ("working", "manifest"))

    def finish(self) -> None:
        """Report what only the rows together show to be wrong."""
        for parser in self._parsers.values():
            self._judge_times(parser)
        hint = "Fill it in. 0 is the start of a recording, and -1 its end."
        for edge in (self.starts, self.ends):
            for line in edge.empty_lines if edge.name else ():
                cause = f"it has no {edge.name}, although line {edge.filled_line} has"
                self.context.problems.add(f"{self._file_name}:{line}: {cause}", hint)
        if self.context.uses_text and self._empty_text_column and not self._has_text:
            raise JobError(
                f"{self._file_name}: its {self._empty_text_column} is empty in every row",
                "Name the column of the transcripts with --text-column, or a list of them with "
                "--text. If there are none, give --text-column none.",
            )

    def _add_parser(self, names: tuple[str, ...], within_audio: tuple[str, ...]) -> "_RowParser":
        columns = ManifestColumns(
            names, self.context.options, dialect=self._dialect, within_audio=within_audio
        )
        if not columns.has("audio"):
            hint = "A header must name it, or --audio-column."
            raise columns.missing_column_error("column of audio", hint)
        columns.check_times()

        dialect = columns.dialect
        if dialect not in self._paths:
            self._paths[dialect] = self.context.paths_of_manifest(
                self._manifest, dialect.folders, root=self._root, is_strict=dialect.is_strict
            )
        if len(self._parsers) >= _MAX_PARSERS:
            self._judge_times(self._parsers.pop(next(iter(self._parsers))))
        parser = _RowParser(self, columns, self._paths[dialect])
        self._parsers[names, within_audio] = parser
        return parser

    def _judge_times(self, parser: "_RowParser") -> None:
        evidence, parser.evidence = parser.evidence, None
        if not evidence:
            return
        if suspicion := evidence.judge():
            line, cause, hint = suspicion
            raise JobError(f"{self._file_name}:{line}: {cause}", hint)
        if parser.constant_cells is None:
            parser.constant_cells = evidence.constant_cells()


class _RowParser:
    """Makes utterances of those records of a manifest that have these `columns`."""

    def __init__(self, rows: ManifestRows, columns: ManifestColumns, paths: ManifestPaths) -> None:
        self.columns = columns
        evidence = TimeEvidence(columns)
        self.evidence = evidence if evidence.wants_rows else None  # until it has been judged
        self.constant_cells: RecordFields | None = None  # as the first evidence found them
        self._rows = rows
        self._paths = paths
        self._is_reported = False

        dialect = columns.dialect
        self._source_of_path = dialect.source_of_path
        self._duration_is_bound = dialect.duration_is_bound
        self._skip_name = columns.spelled(dialect.skip_column)
        has_own_text = columns.options.text_column or columns.spelled("text")
        self._text_file_name = "" if has_own_text else columns.spelled(dialect.text_file_column)
        self._start_name = columns.name("start")
        self._end_name = columns.name("end") or columns.name("stop") or columns.name("duration")
        self._has_edges = any(map(columns.has, ("start", "end", "stop")))
        self._has_channel = columns.has("channel") or columns.has("opts")
        self._has_made_keys = not columns.has("key") or columns.path("key") == columns.path("audio")
        self._key_of_path: Callable[[str], str]
        if columns.has_keys_from_paths:
            self._key_of_path = key_from_path
        elif normal_name(columns.name("audio")) in dialect.names_of("audio"):
            self._key_of_path = dialect.key_of_path
        else:
            self._key_of_path = key_from_file_name

    def parse(
        self, line: int, record: RecordFields, audio: object, source: AudioSource | None
    ) -> Utterance:
        """`audio` is a path, or a list with a path for each channel."""
        columns = self.columns
        if not self._is_reported:
            self._report()
        if self._skip_name and _is_true(record[self._skip_name]):
            raise Filtered(f"it has {self._skip_name}")
        if not audio:
            raise DataError(f"its {columns.name('audio')} names no file", "Fix the line.")
        if isinstance(audio, list):
            path, *others = (parse_text(item, "audio") for item in audio)
            source = source or join_sources(
                [self._source_of_path(self._paths, item) for item in (path, *others)]
            )
        else:
            path = parse_text(audio, "audio")
            source = source or self._source_of_path(self._paths, path)

        times = self._times(line, record) if self._has_edges or self._duration_is_bound else None
        key = listed_key = columns.text(record, "key")
        if key is None:
            key = self._key_of_path(path)
            if times and times.start:
                key += f"-{_milliseconds(times.start)}"
        elif self._has_made_keys:
            key = key_from_text(key)
        notes = self._rows.notes(columns, record)
        try:
            if notes and self._text_file_name and (text_file := record[self._text_file_name]):
                text = self._rows.text_in_file(parse_text(text_file, self._text_file_name))
                notes = notes._replace(text=text)
            channels = self._channels(record) if self._has_channel else ()
        except UnsupportedUtterance as error:
            raise error.for_key(key) from None

        if self._has_made_keys or listed_key is None:
            key = self._distinct_key(key, times, channels, has_start=listed_key is None)
        if not times and not channels:
            source = source._replace(line=line) if source.kind else AudioSource(source.name, line)
            return Utterance(key, source, None, None, notes)

        start, end, constraints = times or _ALL_OF_THE_AUDIO
        # A clip with only a duration is a whole recording, and so lends that its key.
        recording = key if constraints.times == "rounded" else key_from_path(path)
        if len(channels) > 1:
            constraints = constraints._replace(chosen=channels)
        channel = channels[0] if len(channels) == 1 else None
        segment = Segment(key, recording, start, end, channel, line, constraints)
        return Utterance(key, source, segment, None, notes)

    def watch_again_if_changed(self, record: RecordFields) -> None:
        """Collect new evidence from this row on, if a cell that was constant has changed in it."""
        cells = self.constant_cells
        if cells and not cells.items() <= record.items():
            self.constant_cells = {name: x for name, x in cells.items() if record[name] == x}
            self.evidence = TimeEvidence(self.columns)

    def _report(self) -> None:
        columns = self.columns
        roles = ["key", "audio", "text", "speaker", "start", "end", "stop", "channel"]
        has_end = columns.has("end") or columns.has_times_in_samples
        if self._duration_is_bound or (columns.has("start") and not has_end):
            roles.insert(-1, "duration")
        used = columns.used(*roles)
        if self._text_file_name:
            used["text"] = self._text_file_name
        if columns.has_times_in_samples:
            used["unit"] = "samples"
        self._rows.context.dialect.note(columns.dialect.name, used)
        self._is_reported = True

    def _distinct_key(
        self, key: str, times: _RowTimes | None, channels: tuple[int, ...], *, has_start: bool
    ) -> str:
        """Where an earlier row has this made key but other audio, add the channel and the end.

        The earlier row keeps its key. A row that differs in neither is left to be refused.
        """
        context = self._rows.context
        stretch = hash((times, channels)) if times or channels else None
        if not context.has_key(key):
            if stretch is not None:
                context.stretch_of_key[key] = stretch
            return key
        if context.stretch_of_key.get(key) == stretch:
            return key
        start, end, _ = times or _ALL_OF_THE_AUDIO
        parts = [key]
        if start and not has_start:
            parts.append(_milliseconds(start))
        if end != TO_THE_END:
            parts.append(f"to{_milliseconds(end)}")
        parts += ("mix" if number == MIX_CHANNELS else f"ch{number}" for number in channels)
        return "-".join(parts) if len(parts) > 1 else f"{key}-all"

    # Times

    def _times(self, line: int, record: RecordFields) -> _RowTimes | None:
        """Return the stretch that the record asks for, or None if it asks for all of the audio."""
        if self.columns.has_times_in_samples:
            return self._times_in_samples(line, record)
        start = self._seconds(record, "start")
        end = self._seconds(record, "end")
        duration = None
        if end is None and (start is not None or self._duration_is_bound):
            duration = self._seconds(record, "duration")
        if not self._duration_is_bound:
            self._note_edges(line, start, duration if end is None else end)
        elif start is not None or self.columns.get(record, "start") == "":  # NeMo allows a null.
            self._rows.starts.note(line, self._start_name, start)

        if duration is not None and duration < 0 and duration != TO_THE_END and start is not None:
            raise DataError(f"its duration is {duration:g} s", "Fix the line.")
        constraints = _PLAIN_TIMES
        if duration is not None and duration > 0:  # NeMo takes 0 for all of the audio.
            if not self._duration_is_bound:
                end = (start or 0) + duration
            elif duration < _PLACEHOLDER_SECONDS:
                end = (start or 0) + duration
                constraints = _ROUNDED_DURATION if start is None else _BOUNDED_TIMES
        if start is None and end is None:
            return None

        start = start or 0
        end = TO_THE_END if end is None else end
        if start < 0:
            raise DataError(f"it starts at {start:g} s, before its recording does")
        if end <= start and end != TO_THE_END:
            raise DataError(f"it ends at {end:g} s, which is not after its start at {start:g} s")
        return _RowTimes(start, end, constraints)

    def _seconds(self, record: RecordFields, role: str) -> float | None:
        value = self.columns.get(record, role)
        if value is None:
            return None
        name = self.columns.name(role)
        return parse_number(value, name, has_decimal_commas=self._rows.has_decimal_commas)

    def _times_in_samples(self, line: int, record: RecordFields) -> _RowTimes | None:
        """Parse SpeechBrain's `start` and `stop`. It reads to the end if both are the same."""
        columns = self.columns
        try:
            start = parse_count(columns.get(record, "start"), "start")
            stop = parse_count(columns.get(record, "stop"), "stop")
        except DataError as error:
            name = columns.name("stop") or "stop"
            hint = f"With a stop, times are samples. For seconds, give --end-column {name}."
            raise DataError(error.message, hint) from None
        if not columns.has_times_within_audio:  # There, SpeechBrain lets a row leave out either.
            self._note_edges(line, start, stop)
        start = start or 0
        if stop is not None and stop < start:
            raise DataError(f"it stops at sample {stop}, before its start at {start}")
        if not start and not stop:
            return None
        end = TO_THE_END if stop is None or stop == start else stop / NOMINAL_RATE
        return _RowTimes(start / NOMINAL_RATE, end, _TIMES_IN_SAMPLES)

    def _note_edges(self, line: int, start: float | None, end: float | None) -> None:
        self._rows.starts.note(line, self._start_name, start)
        self._rows.ends.note(line, self._end_name, end)

    # Channels

    def _channels(self, record: RecordFields) -> tuple[int, ...]:
        """Return the channels that the record asks for: usually none or one."""
        if wav_opts := self.columns.get(record, "opts"):
            cause = f"has the wav_opts {wav_opts!r}, which featkit does not apply"
            hint = "Put a range in the columns start and stop, and a conversion in a command."
            raise UnsupportedUtterance(cause, hint)
        value = self.columns.get(record, "channel")
        name = self.columns.name("channel")
        if not value or not isinstance(value, str | list) or NUMBER.fullmatch(str(value)):
            number = parse_count(value, name)
            return () if number is None else (number,)
        if normal_name(name) == "channel_selector":
            if value == "average":
                return (MIX_CHANNELS,)
            if isinstance(value, list) and all(type(item) is int and item >= 0 for item in value):
                return tuple(dict.fromkeys(value))
        elif isinstance(value, str) and not _NAMED_CHANNEL.fullmatch(value):
            side = _CHANNEL_OF_SIDE.get(value.upper())
            return () if side is None else (side,)  # Any other word is a broadcaster's name.
        hint = "Give its number from 0, or use --channel."
        raise UnsupportedUtterance(f"has the {name} {value!r}", hint)


def _is_true(value: object) -> bool:
    """Any text counts, such as a reason, unless it is how a table spells false."""
    return value.lower() not in _FALSE_CELLS if isinstance(value, str) else bool(value)


def _milliseconds(seconds: float) -> str:
    return f"{round(1000 * seconds):09d}"
