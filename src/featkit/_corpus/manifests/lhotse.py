"""lhotse's recordings, cuts and supervisions, which are read without importing lhotse.

- A recording is some audio, which lhotse_recordings.py finds.
- A supervision is a stretch of a recording, with its text and its speaker.
- A cut is a stretch of a recording too. It holds that recording and the supervisions within it.
  A padded or mixed cut holds other cuts instead, and lhotse_mixes.py reads those.

Each of the three becomes one utterance. What featkit cannot reproduce exactly, such as
reverberation, is an `UnsupportedUtterance`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from featkit._audio.segments import ManifestConstraints, Segment
from featkit._audio.sources import AudioSource, join_sources
from featkit._corpus.manifests.fields import ManifestColumns, make_notes
from featkit._corpus.manifests.lhotse_mixes import ANY_CHANNEL, is_padded_or_mixed, source_of_mix
from featkit._corpus.manifests.lhotse_recordings import (
    audio_of_recording,
    channel_numbers_of,
    stretch_of_cut,
    times_of,
)
from featkit._corpus.reading import ManifestPaths, ReadingContext, UnsupportedUtterance
from featkit._corpus.utterances import Annotations, Utterance
from featkit._io.lhotse_records import (
    count,
    objects,
    reach_beyond,
    required,
    speaker_of,
    supervisions_of,
    text_of,
    tracks_of,
)
from featkit._io.record_values import parse_text
from featkit._io.records import RecordFields
from featkit._options.job import NO_COLUMN, ManifestOptions


def is_recording_or_cut(record: RecordFields) -> bool:
    return "sources" in record or "tracks" in record or str(record.get("type")).endswith("Cut")


def is_supervision(record: RecordFields) -> bool:
    return record.keys() >= {"recording_id", "start", "duration"}


def columns_in_use(options: ManifestOptions) -> dict[str, str]:
    """The fields of a cut that hold each role, for `DialectReport.note`."""
    chosen = {"text": options.text_column or "text", "speaker": options.speaker_column or "speaker"}
    notes = {role: f"supervisions.{name}" for role, name in chosen.items() if name != NO_COLUMN}
    return {"key": "id", "audio": "recording", **notes}


def parse_recording_or_cut(
    line: int,
    record: RecordFields,
    paths: ManifestPaths,
    context: ReadingContext,
    shar_audio: AudioSource | None = None,
) -> Utterance:
    """`shar_audio` is the member of a Shar's recording.N.tar, which fills the cut's placeholder."""
    key = parse_text(required(record, "id"), "id")
    if shar_audio and isinstance(record.get("recording"), dict):
        for source in objects(record["recording"], "sources"):
            if source.get("type") == "shar":
                source["source"] = shar_audio
    parse = _parse_whole_recording if "sources" in record else _parse_cut
    try:
        return parse(key, line, record, paths, context)
    except UnsupportedUtterance as error:
        raise error.for_key(key) from None


def parse_supervision(line: int, record: RecordFields, context: ReadingContext) -> Utterance:
    """The utterance's source is blank, until its recording is looked up in AUDIO."""
    key = parse_text(required(record, "id"), "id")
    recording = parse_text(required(record, "recording_id"), "recording_id")
    notes = _notes_of_supervision(record, context.options) if context.wants_notes else None
    if notes and context.wants_cuts:
        # In the cut that is made of it, the supervision starts at 0.
        notes = notes._replace(cut={"supervisions": [record | {"start": 0}]})
    start, duration = times_of(record)
    channels = channel_numbers_of(record.get("channel", 0))
    channel = channels[0] if len(channels) == 1 else None
    constraints = ManifestConstraints(chosen=channels if channel is None else ())
    segment = Segment(key, recording, start, start + duration, channel, line, constraints)
    return Utterance(key, AudioSource(""), segment, None, notes)


def _parse_whole_recording(
    key: str, line: int, recording: RecordFields, paths: ManifestPaths, context: ReadingContext
) -> Utterance:
    sources, constraints = audio_of_recording(recording, paths, wanted_channels=None)
    seconds = count(recording, "num_samples") / constraints.rate
    constraints = constraints._replace(times="whole", recording_seconds=seconds)
    segment = Segment(key, key, 0, seconds, None, line, constraints)
    notes = None
    if context.wants_cuts:
        notes = Annotations(cut={"recording": recording} if _can_be_written(recording) else {})
    return Utterance(key, join_sources(sources), segment, None, notes)


def _parse_cut(
    key: str, line: int, cut: RecordFields, paths: ManifestPaths, context: ReadingContext
) -> Utterance:
    if is_padded_or_mixed(cut):
        source, segment = source_of_mix(key, line, cut, paths)
    else:
        sources, segment = stretch_of_cut(key, line, cut, paths)
        source = join_sources(sources)
    notes = None
    if context.wants_notes:
        several_channels = segment.constraints.chosen if segment.constraints else ()
        rules = NoteRules(context.options, context.wants_cuts, context.warn_once)
        notes = notes_of_cut(cut, several_channels, rules)
    return Utterance(key, source, segment, None, notes)


# Text and speakers


class NoteRules(NamedTuple):
    """The part of a `ReadingContext` that the notes of a cut depend on."""

    options: ManifestOptions
    wants_cuts: bool
    warn: Callable[[str, str], object]  # takes a topic and a message


def notes_of_cut(cut: RecordFields, channels: tuple[int, ...], rules: NoteRules) -> Annotations:
    """Return the notes of a cut. `channels` are those of the cut if it has several, else none.

    If a supervision is on only some of those channels, as in a telephone call, each channel also
    gets notes of its own.
    """
    supervisions = supervisions_of(cut)
    notes = _join_supervisions(cut, supervisions, rules)
    if not channels:
        return notes
    stated = [supervision.get("channel", 0) for supervision in supervisions]
    heard_on = [channels if x == ANY_CHANNEL else channel_numbers_of(x) for x in stated]
    if not any(set(numbers) < set(channels) for numbers in heard_on):
        return notes

    text_of_silence = None if rules.options.text_column == NO_COLUMN else ""
    by_channel = {}
    for channel in channels:
        pairs = zip(supervisions, heard_on, strict=True)
        heard = [supervision for supervision, numbers in pairs if channel in numbers]
        by_channel[channel] = _join_supervisions(cut, heard, rules, text_of_silence)
    return notes._replace(by_channel=by_channel)


def _join_supervisions(
    cut: RecordFields,
    supervisions: list[RecordFields],
    rules: NoteRules,
    text_if_none: str | None = None,
) -> Annotations:
    """Join the supervisions' texts in order. The result has a speaker only if all have the same."""
    texts = []
    speakers = set()
    for supervision in supervisions:
        notes = _notes_of_supervision(supervision, rules.options)
        speakers.add(notes.speaker)
        if notes.text is not None:
            texts.append(notes.text)
    if reach_beyond(supervisions, cut) and texts:
        message = f"the text of {cut['id']}, and of any like it, goes beyond its audio"
        rules.warn("overhang", message)

    fields = _fields_for_new_cut(cut, supervisions) if rules.wants_cuts else None
    text = " ".join(texts) if texts else text_if_none
    speaker = speakers.pop() if len(speakers) == 1 else None
    return Annotations(text, speaker, fields)


def _notes_of_supervision(supervision: RecordFields, options: ManifestOptions) -> Annotations:
    text = text_of(supervision) if not options.text_column else None
    speaker = speaker_of(supervision) if not options.speaker_column else None
    if options.text_column or options.speaker_column:
        chosen = ManifestColumns(supervision, options, strict=False).notes(supervision)
        text = chosen.text if options.text_column else text
        speaker = chosen.speaker if options.speaker_column else speaker
    return make_notes(text, speaker)


# What --write-cuts passes on


def _fields_for_new_cut(cut: RecordFields, supervisions: list[RecordFields]) -> RecordFields:
    fields: RecordFields = {}
    if "recording" in cut and _can_be_written(cut["recording"]):
        fields["recording"] = cut["recording"]
    if custom := {name: x for name, x in _custom_fields(cut).items() if _can_be_written(x)}:
        fields["custom"] = custom
    return fields | {"supervisions": supervisions}


def _custom_fields(cut: RecordFields) -> RecordFields:
    """A mix has those of all its tracks, as in lhotse. Padding's only tell what to pad with."""
    if "tracks" not in cut:
        custom = cut.get("custom")
        return custom if isinstance(custom, dict) else {}
    sounds = [track.cut for track in tracks_of(cut) if track.is_audible and not track.is_padding]
    return {name: value for sound in sounds for name, value in _custom_fields(sound).items()}


def _can_be_written(value: Any) -> bool:
    """Whether a new manifest can hold it. One cannot point to data in memory or in a Shar."""
    if isinstance(value, list):
        return all(map(_can_be_written, value))
    if isinstance(value, dict):
        if value.get("storage_type") == "shar" or (
            value.get("type") == "shar" and "source" in value
        ):
            return False
        return all(map(_can_be_written, value.values()))
    return isinstance(value, str | int | float | None)
