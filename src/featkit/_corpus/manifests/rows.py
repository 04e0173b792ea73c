"""From a flat record that names its audio to an utterance.

NeMo          {"audio_filepath": "a.wav", "offset": 1.5, "duration": 2, "text": "..."}
WeNet         {"key": "a", "wav": "a.wav", "txt": "...", "start": 1.5, "end": 3.5}
SpeechBrain   {"wav": {"file": "{data_root}/a.wav", "start": 24000, "stop": 56000}}
Common Voice  a TSV file with the columns client_id, path and sentence
"""

import re
from typing import NamedTuple

from featkit._audio.segments import NOMINAL_RATE, TO_THE_END, ManifestConstraints, Segment
from featkit._audio.sources import join_sources
from featkit._corpus.manifests.fields import (
    NEMO_AUDIO_NAMES,
    NUMBER,
    ManifestColumns,
    normal_name,
    parse_count,
    parse_number,
    parse_text,
)
from featkit._corpus.reading import (
    ManifestPaths,
    UnsupportedUtterance,
    key_from_file_name,
    key_from_path,
)
from featkit._corpus.utterances import Utterance
from featkit._errors import DataError
from featkit._io.records import RecordFields

_CHANNEL_OF_SIDE = {"A": 0, "B": 1, "L": 0, "R": 1, "LEFT": 0, "RIGHT": 1}
# A name such as CH1, which does not say whether it counts from 0 or from 1.
_NAMED_CHANNEL = re.compile(r"ch[a-z]*[ _-]?[0-9]+", re.IGNORECASE)
_NAME_OF_A_START = re.compile("(start|begin|offset)(_|$)")

_PLAIN_TIMES = ManifestConstraints()
_ROUNDED_TIMES = ManifestConstraints(times="rounded")
_TIMES_IN_SAMPLES = ManifestConstraints(times="samples")


class _RowTimes(NamedTuple):
    """The stretch of its audio that a row asks for, as a `Segment` has it."""

    start: float
    end: float
    constraints: ManifestConstraints


_ALL_OF_THE_AUDIO = _RowTimes(0, TO_THE_END, _PLAIN_TIMES)


class ManifestRowParser:
    """Makes utterances of records that have these `columns`.

    Raises `DataError` if the columns name no audio, or may hold times that would be ignored.
    """

    def __init__(
        self,
        columns: ManifestColumns,
        paths: ManifestPaths,
        *,
        with_notes: bool,
        has_decimal_commas: bool = False,
    ) -> None:
        if not columns.has("audio"):
            hint = "A header must name it, or --audio-column."
            raise columns.missing_column_error("column of audio", hint)
        self.columns = columns
        self._paths = paths
        self._with_notes = with_notes
        self._has_decimal_commas = has_decimal_commas

        audio_name = normal_name(columns.name("audio"))
        self._is_nemo = audio_name in NEMO_AUDIO_NAMES
        # NeMo, Common Voice and Hugging Face's audio folders have paths from the manifest's folder.
        self._prefers_manifest_folder = self._is_nemo or audio_name in ("path", "file_name")
        self._has_cutting_columns = any(
            map(columns.has, ("start", "end", "stop", "channel", "opts"))
        )
        self._has_times_in_samples = columns.has("stop") and not columns.has("end")
        if not (columns.has("start") or self._is_nemo or columns.options.start_column):
            _check_no_unknown_start(columns.names)

    def parse(self, line: int, record: RecordFields) -> Utterance:
        """Return the record's utterance. Where it has no key, one is made from its audio's name."""
        columns = self.columns
        # The audio is a path, a list with a path for each channel, or an object that holds either.
        audio = columns.get(record, "audio")
        audio_object = audio if isinstance(audio, dict) else {}
        if audio_object:
            audio = audio.get("file") or audio.get("files") or audio.get("path")
        if not audio:
            raise DataError(f"its {columns.name('audio')} names no file", "Fix the line.")
        paths = [parse_text(x, "audio") for x in (audio if isinstance(audio, list) else [audio])]
        prefers = self._prefers_manifest_folder
        source = join_sources(
            [self._paths.source(x, prefers_manifest_folder=prefers) for x in paths]
        )

        times = self._times(record, audio_object)
        key = columns.text(record, "key")
        if key is None:
            key = self._make_key(paths[0], times)
        notes = columns.notes(record) if self._with_notes else None
        try:
            channel = self._channel(record) if self._has_cutting_columns else None
        except UnsupportedUtterance as error:
            raise error.for_key(key) from None
        if not times and channel is None:
            return Utterance(key, source._replace(line=line), None, None, notes)

        start, end, constraints = times or _ALL_OF_THE_AUDIO
        # A clip with only a duration is a whole recording, and so lends that its key.
        recording = key if constraints.times == "rounded" else key_from_path(paths[0])
        segment = Segment(key, recording, start, end, channel, line, constraints)
        return Utterance(key, source, segment, None, notes)

    def _make_key(self, path: str, times: _RowTimes | None) -> str:
        """Return the file's name, and after it any start in milliseconds."""
        # NeMo's corpora use one file name in many folders.
        name = key_from_path(path) if self._is_nemo else key_from_file_name(path)
        return f"{name}-{round(1000 * times.start):09d}" if times and times.start else name

    def _times(self, record: RecordFields, audio_object: RecordFields) -> _RowTimes | None:
        """Return the stretch that the record asks for, or None if it asks for all of the audio."""
        if "start" in audio_object or "stop" in audio_object:
            return _times_in_samples(audio_object.get("start"), audio_object.get("stop"))
        if not self._has_cutting_columns and not self._is_nemo:
            return None
        if self._has_times_in_samples:
            columns = self.columns
            return _times_in_samples(columns.get(record, "start"), columns.get(record, "stop"))

        start = self._seconds(record, "start")
        end = self._seconds(record, "end")
        if end is None and (start is not None or self._is_nemo):
            duration = self._seconds(record, "duration") or 0  # NeMo takes 0 for all of the audio.
            if start is None:
                return _RowTimes(0, duration, _ROUNDED_TIMES) if duration > 0 else None
            if duration > 0:
                end = start + duration
            elif duration not in (0, TO_THE_END):
                raise DataError(f"its duration is {duration:g} s", "Fix the line.")
        if start is None and end is None:
            return None

        start = start or 0
        end = TO_THE_END if end is None else end
        if start < 0:
            raise DataError(f"it starts at {start:g} s, before its recording does")
        if end <= start and end != TO_THE_END:
            raise DataError(f"it ends at {end:g} s, which is not after its start at {start:g} s")
        return _RowTimes(start, end, _PLAIN_TIMES)

    def _seconds(self, record: RecordFields, role: str) -> float | None:
        value = self.columns.get(record, role)
        name = self.columns.name(role)
        return parse_number(value, name, has_decimal_commas=self._has_decimal_commas)

    def _channel(self, record: RecordFields) -> int | None:
        """Return the channel that the record asks for, or None."""
        if wav_opts := self.columns.get(record, "opts"):
            cause = f"has the wav_opts {wav_opts!r}, which featkit does not apply"
            hint = "Put a range in the columns start and stop, and a conversion in a command."
            raise UnsupportedUtterance(cause, hint)
        value = self.columns.get(record, "channel")
        name = self.columns.name("channel")
        if not value or not isinstance(value, str | list) or NUMBER.fullmatch(str(value)):
            return parse_count(value, name)
        if (
            normal_name(name) != "channel"
            or isinstance(value, list)
            or _NAMED_CHANNEL.fullmatch(value)
        ):
            hint = "Give its number from 0, or use --channel."
            raise UnsupportedUtterance(f"has the {name} {value!r}", hint)
        return _CHANNEL_OF_SIDE.get(value.upper())  # Any other word is a broadcaster's name.


def _check_no_unknown_start(names: list[str]) -> None:
    """Refuse a column such as `start_ms`. To ignore it would give the features of whole files."""
    for name in names:
        if _NAME_OF_A_START.match(normal_name(name)):
            cause = f"its {name} may be a time, in a unit that featkit does not know"
            hint = "To cut by it, give --start-column and --end-column; else --start-column none."
            raise DataError(cause, hint)


def _times_in_samples(start_value: object, stop_value: object) -> _RowTimes | None:
    """Parse SpeechBrain's `start` and `stop`. It reads to the end if both are the same."""
    try:
        start = parse_count(start_value, "start") or 0
        stop = parse_count(stop_value, "stop")
    except DataError as error:
        hint = "With a stop, times are samples. For seconds, give --end-column stop."
        raise DataError(error.message, hint) from None
    if stop is not None and stop < start:
        raise DataError(f"it stops at sample {stop}, before its start at {start}")
    if not start and not stop:
        return None
    end = TO_THE_END if stop is None or stop == start else stop / NOMINAL_RATE
    return _RowTimes(start / NOMINAL_RATE, end, _TIMES_IN_SAMPLES)
