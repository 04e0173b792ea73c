"""A flat record that names its audio, as NeMo, WeNet, SpeechBrain and Common Voice have."""

import re
from collections.abc import Container
from typing import Any

from featkit._audio.segments import NOMINAL_RATE, TO_THE_END, ManifestConstraints, Segment
from featkit._audio.sources import AudioSource, join_sources
from featkit._corpus.manifests.fields import (
    NEMO,
    NUMBER,
    ManifestColumns,
    normal,
    number,
    string,
    whole_number,
)
from featkit._corpus.reading import ManifestPaths, UnsupportedUtterance, path_key, stem
from featkit._corpus.utterances import Utterance
from featkit._errors import DataError
from featkit._io.records import RecordFields

_SIDES = {"A": 0, "B": 1, "L": 0, "R": 1, "LEFT": 0, "RIGHT": 1}
_LIKE_A_CHANNEL = re.compile(r"ch[a-z]*[ _-]?[0-9]+", re.IGNORECASE)
_LIKE_A_START = re.compile("(start|begin|offset)(_|$)")


class ManifestRowParser:
    """For records with these fields. With `comma`, decimals may have one."""

    def __init__(
        self, fields: ManifestColumns, paths: ManifestPaths, *, with_notes: bool, comma: bool
    ) -> None:
        if not fields.paths["audio"]:
            raise fields.lacks("column of audio", "A header must name it, or --audio-column.")
        self._fields, self._paths, self._with_notes, self._comma = fields, paths, with_notes, comma
        audio = normal(fields.name("audio"))
        self._is_nemo = audio in NEMO
        if not (fields.paths["start"] or self._is_nemo or fields.options.start_column):
            for name in (x for x in fields.names if _LIKE_A_START.match(normal(x))):
                hint = (
                    "To cut by it, give --start-column and --end-column; else --start-column none."
                )
                raise DataError(
                    f"its {name} may be a time, in a unit that featkit does not know", hint
                )
        self._is_beside_first = self._is_nemo or audio in ("path", "file_name")
        self._is_whole = not any(
            fields.paths[x] for x in ("start", "end", "stop", "channel", "opts")
        )

    def columns(self, without: Container[str]) -> list[str]:
        """Those that it reads."""
        return [x[0] for role, x in self._fields.paths.items() if x and role not in without]

    def __call__(self, line: int, record: RecordFields) -> Utterance[AudioSource]:
        fields, audio = self._fields, self._fields.get(record, "audio")
        inner = audio if isinstance(audio, dict) else {}
        audio = inner.get("file") or inner.get("files") or inner.get("path") if inner else audio
        if not audio:
            raise DataError(f"its {fields.name('audio')} names no file", "Fix the line.")
        names = [string(x, "audio") for x in (audio if isinstance(audio, list) else [audio])]
        source = join_sources(
            [self._paths.source(x, is_beside_first=self._is_beside_first) for x in names]
        )
        # NeMo has no keys, and its corpora use one stem in many folders.
        recording = path_key(names[0]) if self._is_nemo else stem(names[0])
        span = self._span(record, inner)
        if (key := fields.text(record, "key")) is None:
            key = f"{recording}-{round(1000 * span[0]):09d}" if span and span[0] else recording
        notes = fields.notes(record) if self._with_notes else None
        try:
            channel = None if self._is_whole else self._channel(record)
        except UnsupportedUtterance as error:
            raise error.of(key) from None
        if not span and channel is None:
            return Utterance(key, source._replace(line=line), None, None, notes)
        start, end, constraints = span or (0, TO_THE_END, ManifestConstraints())
        recording = key if constraints.times == "rounded" else path_key(names[0])
        segment = Segment(key, recording, start, end, channel, line, constraints)
        return Utterance(key, source, segment, None, notes)

    def _seconds(self, record: RecordFields, role: str) -> float | None:
        return number(self._fields.get(record, role), self._fields.name(role), comma=self._comma)

    def _span(
        self, record: RecordFields, inner: RecordFields
    ) -> tuple[float, float, ManifestConstraints] | None:
        fields = self._fields
        if inner.keys() & {"start", "stop"}:
            return _in_samples(inner.get("start"), inner.get("stop"))
        if self._is_whole and not self._is_nemo:
            return None
        if fields.paths["stop"] and not fields.paths["end"]:
            return _in_samples(fields.get(record, "start"), fields.get(record, "stop"))
        start, end = self._seconds(record, "start"), self._seconds(record, "end")
        if end is None and (start is not None or self._is_nemo):
            duration = self._seconds(record, "duration") or 0  # NeMo takes 0 for all of it.
            if start is None:
                return (0, duration, ManifestConstraints(times="rounded")) if duration > 0 else None
            if duration < 0 and duration != TO_THE_END:
                raise DataError(f"its duration is {duration:g} s", "Fix the line.")
            end = start + duration if duration > 0 else None
        if start is None and end is None:
            return None
        start, end = start or 0, TO_THE_END if end is None else end
        if start < 0:
            raise DataError(f"it starts at {start:g} s, before its recording does")
        if end <= start and end != TO_THE_END:
            raise DataError(f"it ends at {end:g} s, which is not after its start at {start:g} s")
        return start, end, ManifestConstraints()

    def _channel(self, record: RecordFields) -> int | None:
        fields = self._fields
        if options := fields.get(record, "opts"):
            hint = "Put a range in the columns start and stop, and a conversion in a command."
            raise UnsupportedUtterance(
                f"has the wav_opts {options!r}, which featkit does not apply", hint
            )
        value, name = fields.get(record, "channel"), fields.name("channel")
        if not value or not isinstance(value, str | list) or NUMBER.fullmatch(str(value)):
            return whole_number(value, name)
        if normal(name) != "channel" or isinstance(value, list) or _LIKE_A_CHANNEL.fullmatch(value):
            raise UnsupportedUtterance(
                f"has the {name} {value!r}", "Give its number from 0, or use --channel."
            )
        return _SIDES.get(value.upper())  # Any other word is a broadcaster's name.


def _in_samples(start: Any, stop: Any) -> tuple[float, float, ManifestConstraints] | None:
    """SpeechBrain reads to the end if both are the same."""
    try:
        first, last = whole_number(start, "start") or 0, whole_number(stop, "stop")
    except DataError as error:
        hint = "With a stop, times are samples. For seconds, give --end-column stop."
        raise DataError(error.message, hint) from None
    if last is not None and last < first:
        raise DataError(f"it stops at sample {last}, before its start at {first}")
    end = TO_THE_END if last is None or last == first else last / NOMINAL_RATE
    return (
        (first / NOMINAL_RATE, end, ManifestConstraints(times="samples")) if first or last else None
    )
