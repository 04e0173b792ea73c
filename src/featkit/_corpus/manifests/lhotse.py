"""lhotse's recordings, cuts and supervisions."""

import dataclasses
from typing import Any

from featkit import _limits as limits
from featkit._audio.segments import ManifestConstraints, Segment, with_recording_constraints
from featkit._audio.sources import AudioSource, join_sources
from featkit._corpus.manifests.fields import (
    LARGEST,
    ManifestColumns,
    notes,
    number,
    string,
    whole_number,
)
from featkit._corpus.reading import ManifestPaths, ReadingContext, UnsupportedUtterance
from featkit._corpus.utterances import Annotations, Utterance
from featkit._errors import DataError
from featkit._io.records import RecordFields
from featkit._options.job import NO_COLUMN, ManifestOptions

_SAVE_AUDIO = "Have lhotse write such audio to files first, with save_audios."
_OVERHANG_SECONDS = 0.1
_SLOWEST, _FASTEST = 0.1, 10


def is_lhotses(record: RecordFields) -> bool:
    return "sources" in record or "tracks" in record or str(record.get("type")).endswith("Cut")


def is_supervision(record: RecordFields) -> bool:
    return record.keys() >= {"recording_id", "start", "duration"}


def recording_or_cut(
    line: int, record: RecordFields, paths: ManifestPaths, reading: ReadingContext
) -> Utterance[AudioSource]:
    key = string(_field(record, "id"), "id")
    try:
        if "sources" in record:
            source, constraints = _recording(record, paths, None)
            duration = _count(record, "num_samples") / constraints.rate
            constraints = constraints._replace(times="whole")
            found = Annotations(cut={"recording": record}) if reading.wants_cuts else None
            return Utterance(
                key, source, Segment(key, key, 0, duration, None, line, constraints), None, found
            )
        return _cut(key, line, record, paths, reading)
    except UnsupportedUtterance as error:
        raise error.of(key) from None


def _cut(
    key: str, line: int, cut: RecordFields, paths: ManifestPaths, reading: ReadingContext
) -> Utterance[AudioSource]:
    if "tracks" in cut or cut.get("type") == "PaddingCut":
        hint = f"To pad, use --pad-to. {_SAVE_AUDIO}"
        raise UnsupportedUtterance(
            f"is a {cut.get('type', 'MixedCut')}, which featkit does not mix", hint
        )
    if not isinstance(recording := cut.get("recording"), dict):
        raise UnsupportedUtterance("is a cut with no recording", "Give cuts that have their audio.")
    segment = _segment(key, string(_field(recording, "id"), "id"), line, cut)
    chosen = segment.constraints.chosen if segment.constraints else ()
    wanted = chosen if segment.channel is None else (segment.channel,)
    source, constraints = _recording(recording, paths, wanted)
    segment = with_recording_constraints(segment, constraints, recording.get("num_samples"))
    found = _of_cut(cut, chosen, reading) if reading.wants_notes else None
    return Utterance(key, source, segment, None, found)


def _of_cut(cut: RecordFields, chosen: tuple[int, ...], reading: ReadingContext) -> Annotations:
    listed = sorted(_objects(cut, "supervisions"), key=lambda x: _seconds(x, "start"))
    found, heard = _joined(cut, listed, reading), [_channels(x.get("channel", 0)) for x in listed]
    if chosen and any(set(own) < set(chosen) for own in heard):
        own = {n: [x for x, on in zip(listed, heard, strict=True) if n in on] for n in chosen}
        silence = None if reading.options.text_column == NO_COLUMN else ""
        by_channel = {n: _joined(cut, x, reading, silence) for n, x in own.items()}
        return found._replace(by_channel=by_channel)
    return found


def _joined(
    cut: RecordFields,
    listed: list[RecordFields],
    reading: ReadingContext,
    silence: str | None = None,
) -> Annotations:
    texts, speakers, overhang, duration = [], set(), 0.0, _seconds(cut, "duration")
    for record in listed:
        start, length = _seconds(record, "start"), _seconds(record, "duration")
        text, speaker, _, _ = _notes(record, reading.options)
        texts += [] if text is None else [text]
        speakers.add(speaker)
        overhang = max(overhang, -start, start + length - duration)
    if texts and overhang > _OVERHANG_SECONDS:
        reading.warn_once(f"the text of {cut['id']}, and of any like it, goes beyond its audio")
    kept = None
    if reading.wants_cuts:
        kept = {x: cut[x] for x in ("recording", "custom") if x in cut} | {"supervisions": listed}
    return Annotations(
        " ".join(texts) if texts else silence, speakers.pop() if len(speakers) == 1 else None, kept
    )


def supervision(line: int, record: RecordFields, reading: ReadingContext) -> Utterance[AudioSource]:
    """Its source is yet to be looked up."""
    key, recording = (string(_field(record, name), name) for name in ("id", "recording_id"))
    found = _notes(record, reading.options) if reading.wants_notes else None
    if found and reading.wants_cuts:
        found = found._replace(cut={"supervisions": [record | {"start": 0}]})
    return Utterance(key, AudioSource(""), _segment(key, recording, line, record), None, found)


def _notes(record: RecordFields, options: ManifestOptions) -> Annotations:
    if not options.text_column and "text" not in record:  # as in LibriHeavy
        options = dataclasses.replace(options, text_column="custom.texts")
    if options.text_column or options.speaker_column:
        return ManifestColumns(record, options, strict=False).notes(record)
    text, speaker = record["text"], record.get("speaker")
    return notes(
        None if text is None else string(text, "text"),
        None if speaker is None else string(speaker, "speaker"),
    )


def _segment(key: str, recording: str, line: int, record: RecordFields) -> Segment:
    start, duration = _seconds(record, "start"), _seconds(record, "duration")
    if start < 0 or duration <= 0:
        raise DataError(f"it starts at {start:g} s and lasts {duration:g} s", "Fix the line.")
    chosen = _channels(record.get("channel", 0))
    channel, chosen = (chosen[0], ()) if len(chosen) == 1 else (None, chosen)
    return Segment(
        key, recording, start, start + duration, channel, line, ManifestConstraints(chosen=chosen)
    )


def _recording(
    record: RecordFields, paths: ManifestPaths, wanted: tuple[int, ...] | None
) -> tuple[AudioSource, ManifestConstraints]:
    """Of its files, those that hold any of the `wanted` channels."""
    if not limits.LOWEST_RATE <= (rate := _count(record, "sampling_rate")) <= limits.HIGHEST_RATE:
        raise DataError(f"its sampling_rate is {rate}", "Fix the line.")
    sources, numbers = [], list[int]()
    for source in _objects(record, "sources"):
        own = _channels(_field(source, "channels"))
        if source.get("type") == "file" and isinstance(name := source.get("source"), str):
            source["source"] = paths.source(string(name, "source").strip()).name  # for new cuts too
        if wanted is None or not set(own).isdisjoint(wanted):
            sources.append(_source(source))
            numbers += own
    if not sources:
        raise DataError("none of its recording's sources has its channel", "Fix the line.")
    changes = _changes(listed) if (listed := _objects(record, "transforms")) else ()
    is_usual = numbers == list(range(len(numbers)))
    return join_sources(sources), ManifestConstraints(
        rate, changes, () if is_usual else tuple(numbers)
    )


def _source(record: RecordFields) -> AudioSource:
    if (kind := record.get("type")) not in ("file", "command", "url"):
        hint = "Give its recording.*.tar as AUDIO." if "shar" in str(kind) else _SAVE_AUDIO
        raise UnsupportedUtterance(f"has a source of the type {kind!r}", hint)
    name = string(_field(record, "source"), "source").strip()
    if kind == "command":
        return AudioSource(f"{name.removesuffix('|').rstrip()} |")
    if not name or name.endswith("|"):
        raise DataError(f"its source is the {kind} {name!r}", "A command has the type command.")
    return AudioSource(name)


def _changes(transforms: list[RecordFields]) -> tuple[tuple[str, float], ...]:
    if len(transforms) > limits.TRANSFORMS:
        cause = f"has {len(transforms)} transforms, and the most is {limits.TRANSFORMS}"
        raise UnsupportedUtterance(cause, _SAVE_AUDIO)
    changes, speed = tuple(map(_change, transforms)), 1.0
    # From the last back, this is how many samples a step must give for one of the result's.
    for name, factor in reversed(changes):
        speed *= factor if name == "Speed" else 1
        if not _SLOWEST <= speed <= _FASTEST:
            cause = f"has Speeds that come to a factor of {speed:g}"
            raise UnsupportedUtterance(cause, f"It can be {_SLOWEST} to {_FASTEST}.")
    return changes


def _change(transform: RecordFields) -> tuple[str, float]:
    name, arguments = transform.get("name"), transform.get("kwargs")
    if name not in ("Speed", "Volume", "Resample") or not isinstance(arguments, dict):
        hint = f"It applies Speed, Volume and Resample. {_SAVE_AUDIO}"
        raise UnsupportedUtterance(f"has the transform {name}, which featkit does not apply", hint)
    argument = "source_sampling_rate" if name == "Resample" else "factor"
    low, high = {
        "Speed": (_SLOWEST, _FASTEST),
        "Volume": (-1e6, 1e6),
        "Resample": (limits.LOWEST_RATE, limits.HIGHEST_RATE),
    }[name]
    if not low <= (value := _seconds(arguments, argument)) <= high:
        raise UnsupportedUtterance(
            f"has a {name} with the {argument} {value:g}", f"It can be {low} to {high}."
        )
    return name, value


# A million cuts make ten million calls of these, so each first takes what is plainly right.


def _field(record: RecordFields, name: str) -> Any:
    if (value := record.get(name)) is None or value == "":
        raise DataError(f"it has no {name}", "Fix the line.")
    return value


def _seconds(record: RecordFields, name: str) -> float:
    value: Any = record.get(name)
    if type(value) in (float, int) and 0 <= value < LARGEST:
        return float(value) or 0.0
    return number(_field(record, name), name) or 0.0


def _count(record: RecordFields, name: str) -> int:
    if type(value := record.get(name)) is int and 0 <= value < LARGEST:
        return value
    return whole_number(_field(record, name), name) or 0


def _channels(value: Any) -> tuple[int, ...]:
    listed = value if isinstance(value, list) and value else [value]
    if listed == [0] and listed[0] is not False:
        return (0,)
    return tuple([_count({"channel": number}, "channel") for number in listed])


def _objects(record: RecordFields, name: str) -> list[RecordFields]:
    found = record.get(name) or []
    if not isinstance(found, list) or (found and set(map(type, found)) != {dict}):
        raise DataError(f"its {name} are not a list of objects", "Fix the line.")
    return found
