"""lhotse's recordings, cuts and supervisions, which are read without importing lhotse.

- A recording has `sources`, each a file or a command that holds some of its channels. It may have
  `transforms`, such as a change of speed.
- A supervision is a stretch of a recording, with its text and its speaker.
- A cut is a stretch of a recording too. It holds that recording and the supervisions within it.

Each of the three becomes one utterance. What featkit cannot reproduce exactly, such as a mix of
cuts or reverberation, is an `UnsupportedUtterance`.
"""

import dataclasses
from typing import Any

from featkit import _limits as limits
from featkit._audio.segments import ManifestConstraints, Segment, with_recording_constraints
from featkit._audio.sources import AudioSource, join_sources
from featkit._corpus.manifests.fields import (
    NUMBER_LIMIT,
    ManifestColumns,
    make_notes,
    parse_count,
    parse_number,
    parse_text,
)
from featkit._corpus.reading import ManifestPaths, ReadingContext, UnsupportedUtterance
from featkit._corpus.utterances import Annotations, Utterance
from featkit._errors import DataError
from featkit._io.records import RecordFields
from featkit._options.job import NO_COLUMN, ManifestOptions

_SAVE_AUDIO_HINT = "Have lhotse write such audio to files first, with save_audios."
_FIX_LINE_HINT = "Fix the line."
# A supervision may reach this far beyond its cut before the text deserves a warning.
_MAX_OVERHANG_SECONDS = 0.1
_SLOWEST_SPEED = 0.1
_FASTEST_SPEED = 10
# The transforms that featkit applies: the argument of each, and its least and greatest value.
_TRANSFORMS = {
    "Speed": ("factor", _SLOWEST_SPEED, _FASTEST_SPEED),
    "Volume": ("factor", -1e6, 1e6),
    "Resample": ("source_sampling_rate", limits.LOWEST_RATE, limits.HIGHEST_RATE),
}


def is_recording_or_cut(record: RecordFields) -> bool:
    return "sources" in record or "tracks" in record or str(record.get("type")).endswith("Cut")


def is_supervision(record: RecordFields) -> bool:
    return record.keys() >= {"recording_id", "start", "duration"}


def parse_recording_or_cut(
    line: int,
    record: RecordFields,
    paths: ManifestPaths,
    context: ReadingContext,
    shar_audio: AudioSource | None = None,
) -> Utterance:
    """`shar_audio` is the member of a Shar's recording.N.tar, which fills the cut's placeholder."""
    key = parse_text(_required(record, "id"), "id")
    if shar_audio and isinstance(record.get("recording"), dict):
        for source in _objects(record["recording"], "sources"):
            if source.get("type") == "shar":
                source["source"] = shar_audio
    parse = _parse_whole_recording if "sources" in record else _parse_cut
    try:
        return parse(key, line, record, paths, context)
    except UnsupportedUtterance as error:
        raise error.for_key(key) from None


def parse_supervision(line: int, record: RecordFields, context: ReadingContext) -> Utterance:
    """The utterance's source is blank, until its recording is looked up in AUDIO."""
    key = parse_text(_required(record, "id"), "id")
    recording = parse_text(_required(record, "recording_id"), "recording_id")
    notes = _notes_of_supervision(record, context.options) if context.wants_notes else None
    if notes and context.wants_cuts:
        # In the cut that is made of it, the supervision starts at 0.
        notes = notes._replace(cut={"supervisions": [record | {"start": 0}]})
    return Utterance(key, AudioSource(""), _segment_of(key, recording, line, record), None, notes)


def _parse_whole_recording(
    key: str, line: int, recording: RecordFields, paths: ManifestPaths, context: ReadingContext
) -> Utterance:
    source, constraints = _audio_of(recording, paths, wanted_channels=None)
    duration = _count(recording, "num_samples") / constraints.rate
    segment = Segment(key, key, 0, duration, None, line, constraints._replace(times="whole"))
    notes = Annotations(cut={"recording": recording}) if context.wants_cuts else None
    return Utterance(key, source, segment, None, notes)


def _parse_cut(
    key: str, line: int, cut: RecordFields, paths: ManifestPaths, context: ReadingContext
) -> Utterance:
    if "tracks" in cut or cut.get("type") == "PaddingCut":
        cause = f"is a {cut.get('type', 'MixedCut')}, which featkit does not mix"
        raise UnsupportedUtterance(cause, f"To pad, use --pad-to. {_SAVE_AUDIO_HINT}")
    recording = cut.get("recording")
    if not isinstance(recording, dict):
        raise UnsupportedUtterance("is a cut with no recording", "Give cuts that have their audio.")

    segment = _segment_of(key, parse_text(_required(recording, "id"), "id"), line, cut)
    several_channels = segment.constraints.chosen if segment.constraints else ()
    wanted_channels = several_channels if segment.channel is None else (segment.channel,)
    source, constraints = _audio_of(recording, paths, wanted_channels)
    segment = with_recording_constraints(segment, constraints, recording.get("num_samples"))
    notes = _notes_of_cut(cut, several_channels, context) if context.wants_notes else None
    return Utterance(key, source, segment, None, notes)


def _segment_of(key: str, recording: str, line: int, record: RecordFields) -> Segment:
    """Return the stretch and the channels of a cut or a supervision."""
    start = _number(record, "start")
    duration = _number(record, "duration")
    if start < 0 or duration <= 0:
        raise DataError(f"it starts at {start:g} s and lasts {duration:g} s", _FIX_LINE_HINT)
    channels = _channel_numbers(record.get("channel", 0))
    end = start + duration
    if len(channels) == 1:
        return Segment(key, recording, start, end, channels[0], line, ManifestConstraints())
    return Segment(key, recording, start, end, None, line, ManifestConstraints(chosen=channels))


# Text and speakers


def _notes_of_cut(
    cut: RecordFields, channels: tuple[int, ...], context: ReadingContext
) -> Annotations:
    """Return the notes of a cut. `channels` are those of the cut if it has several, else none.

    If a supervision is on only some of those channels, as in a telephone call, each channel also
    gets notes of its own.
    """
    supervisions = sorted(_objects(cut, "supervisions"), key=lambda x: _number(x, "start"))
    notes = _join_supervisions(cut, supervisions, context)
    heard_on = [_channel_numbers(x.get("channel", 0)) for x in supervisions]
    if not channels or not any(set(numbers) < set(channels) for numbers in heard_on):
        return notes

    text_of_silence = None if context.options.text_column == NO_COLUMN else ""
    by_channel = {}
    for channel in channels:
        pairs = zip(supervisions, heard_on, strict=True)
        heard = [supervision for supervision, numbers in pairs if channel in numbers]
        by_channel[channel] = _join_supervisions(cut, heard, context, text_of_silence)
    return notes._replace(by_channel=by_channel)


def _join_supervisions(
    cut: RecordFields,
    supervisions: list[RecordFields],
    context: ReadingContext,
    text_if_none: str | None = None,
) -> Annotations:
    """Join the supervisions' texts in order. The result has a speaker only if all have the same."""
    cut_duration = _number(cut, "duration")
    texts = []
    speakers = set()
    overhang = 0.0
    for supervision in supervisions:
        start = _number(supervision, "start")
        duration = _number(supervision, "duration")
        overhang = max(overhang, -start, start + duration - cut_duration)
        notes = _notes_of_supervision(supervision, context.options)
        speakers.add(notes.speaker)
        if notes.text is not None:
            texts.append(notes.text)
    if texts and overhang > _MAX_OVERHANG_SECONDS:
        context.warn_once(f"the text of {cut['id']}, and of any like it, goes beyond its audio")

    fields_for_new_cut: RecordFields | None = None
    if context.wants_cuts:
        fields_for_new_cut = {name: cut[name] for name in ("recording", "custom") if name in cut}
        fields_for_new_cut["supervisions"] = supervisions
        if cut["recording"]["sources"][0].get("type") == "shar":
            del fields_for_new_cut["recording"]
    text = " ".join(texts) if texts else text_if_none
    speaker = speakers.pop() if len(speakers) == 1 else None
    return Annotations(text, speaker, fields_for_new_cut)


def _notes_of_supervision(supervision: RecordFields, options: ManifestOptions) -> Annotations:
    if not options.text_column and "text" not in supervision:  # as in LibriHeavy
        options = dataclasses.replace(options, text_column="custom.texts")
    if options.text_column or options.speaker_column:
        return ManifestColumns(supervision, options, strict=False).notes(supervision)
    text = supervision["text"]
    speaker = supervision.get("speaker")
    return make_notes(
        None if text is None else parse_text(text, "text"),
        None if speaker is None else parse_text(speaker, "speaker"),
    )


# The audio of a recording


def _audio_of(
    recording: RecordFields, paths: ManifestPaths, wanted_channels: tuple[int, ...] | None
) -> tuple[AudioSource, ManifestConstraints]:
    """Return the sources of the wanted channels, as one, and what the recording says of them.

    Every file's path is resolved in the record itself, so that new cuts name it where it was found.
    """
    rate = _count(recording, "sampling_rate")
    if not limits.LOWEST_RATE <= rate <= limits.HIGHEST_RATE:
        raise DataError(f"its sampling_rate is {rate}", _FIX_LINE_HINT)

    sources = []
    numbers: list[int] = []  # of the channels of those sources
    for source in _objects(recording, "sources"):
        channels = _channel_numbers(_required(source, "channels"))
        path = source.get("source")
        if source.get("type") == "file" and isinstance(path, str):
            source["source"] = paths.source(parse_text(path, "source").strip()).name
        if wanted_channels is None or not set(channels).isdisjoint(wanted_channels):
            sources.append(_parse_source(source))
            numbers += channels
    if not sources:
        raise DataError("none of its recording's sources has its channel", _FIX_LINE_HINT)

    transforms = _objects(recording, "transforms")
    changes = _parse_transforms(transforms) if transforms else ()
    counts_from_zero = numbers == list(range(len(numbers)))
    constraints = ManifestConstraints(rate, changes, () if counts_from_zero else tuple(numbers))
    return join_sources(sources), constraints


def _parse_source(source: RecordFields) -> AudioSource:
    kind = source.get("type")
    if isinstance(in_shar := source.get("source"), AudioSource):
        return in_shar
    if kind not in ("file", "command", "url"):
        hint = "Give the Shar folder as AUDIO." if "shar" in str(kind) else _SAVE_AUDIO_HINT
        raise UnsupportedUtterance(f"has a source of the type {kind!r}", hint)
    name = parse_text(_required(source, "source"), "source").strip()
    if kind == "command":
        return AudioSource(f"{name.removesuffix('|').rstrip()} |")
    if not name or name.endswith("|"):
        raise DataError(f"its source is the {kind} {name!r}", "A command has the type command.")
    return AudioSource(name)


def _parse_transforms(transforms: list[RecordFields]) -> tuple[tuple[str, float], ...]:
    if len(transforms) > limits.TRANSFORMS:
        cause = f"has {len(transforms)} transforms, and the most is {limits.TRANSFORMS}"
        raise UnsupportedUtterance(cause, _SAVE_AUDIO_HINT)
    changes = tuple(map(_parse_transform, transforms))
    # From the last step back, this is how many samples a step must give for one of the result's.
    speed = 1.0
    for name, factor in reversed(changes):
        if name == "Speed":
            speed *= factor
        if not _SLOWEST_SPEED <= speed <= _FASTEST_SPEED:
            cause = f"has Speeds that come to a factor of {speed:g}"
            raise UnsupportedUtterance(cause, f"It can be {_SLOWEST_SPEED} to {_FASTEST_SPEED}.")
    return changes


def _parse_transform(transform: RecordFields) -> tuple[str, float]:
    name = transform.get("name")
    arguments = transform.get("kwargs")
    if not (isinstance(name, str) and name in _TRANSFORMS and isinstance(arguments, dict)):
        cause = f"has the transform {name}, which featkit does not apply"
        hint = f"It applies Speed, Volume and Resample. {_SAVE_AUDIO_HINT}"
        raise UnsupportedUtterance(cause, hint)
    argument, least, greatest = _TRANSFORMS[name]
    value = _number(arguments, argument)
    if not least <= value <= greatest:
        cause = f"has a {name} with the {argument} {value:g}"
        raise UnsupportedUtterance(cause, f"It can be {least} to {greatest}.")
    return name, value


# Fields. A million cuts make ten million calls of these, so each first takes what is plainly right.


def _required(record: RecordFields, name: str) -> Any:
    value = record.get(name)
    if value is None or value == "":
        raise DataError(f"it has no {name}", _FIX_LINE_HINT)
    return value


def _number(record: RecordFields, name: str) -> float:
    value: Any = record.get(name)
    if type(value) in (float, int) and 0 <= value < NUMBER_LIMIT:
        return float(value) or 0.0  # never -0.0
    return parse_number(_required(record, name), name) or 0.0


def _count(record: RecordFields, name: str) -> int:
    value = record.get(name)
    if type(value) is int and 0 <= value < NUMBER_LIMIT:
        return value
    return parse_count(_required(record, name), name) or 0


def _channel_numbers(value: object) -> tuple[int, ...]:
    """Parse the number of one channel, or a list of them."""
    numbers = value if isinstance(value, list) and value else [value]
    if numbers == [0] and numbers[0] is not False:
        return (0,)
    return tuple([_count({"channel": number}, "channel") for number in numbers])


def _objects(record: RecordFields, name: str) -> list[RecordFields]:
    """Return a list of objects, which may be missing."""
    objects = record.get(name) or []
    if not isinstance(objects, list) or (objects and set(map(type, objects)) != {dict}):
        raise DataError(f"its {name} are not a list of objects", _FIX_LINE_HINT)
    return objects
