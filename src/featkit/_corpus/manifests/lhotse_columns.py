"""The batch form of `lhotse.parse_recording_or_cut`, for manifests of millions of cuts.

It takes a block of the usual cuts: each a `MonoCut` of a recording in one file. Their fields are
taken out and checked a column at a time, and what they have in common is parsed once. It refuses
nothing. If any cut of a block is unusual or wrong, the caller parses that block cut by cut, which
gives the errors.
"""

import itertools
import marshal
import operator
from collections.abc import Sequence
from typing import Any

from featkit._audio.segments import ManifestConstraints, Segment, round_as_lhotse
from featkit._columns import Columns
from featkit._corpus.manifests.fields import has_audio_column, make_notes
from featkit._corpus.manifests.lhotse import MAX_OVERHANG_SECONDS, notes_of_cut
from featkit._corpus.manifests.lhotse_recordings import channel_numbers_of, constraints_of
from featkit._corpus.reading import ManifestPaths, ReadingContext
from featkit._corpus.utterances import Annotations, Utterance
from featkit._errors import DataError
from featkit._io.lhotse_records import objects
from featkit._io.record_values import NUMBER_LIMIT, parse_text
from featkit._io.records import RecordFields

Records = Sequence[RecordFields]


class _Unusual(Exception):
    """Some cut of the block needs a closer look."""


def parse_usual_cuts(
    lines: Sequence[int], cuts: Records, paths: ManifestPaths, context: ReadingContext
) -> Sequence[Utterance] | None:
    """Return an utterance for each record, or None unless all are usual cuts."""
    if context.wants_cuts or cuts[0].get("type") != "MonoCut":
        return None
    try:
        return _parse(lines, cuts, paths, context)
    except (_Unusual, DataError, TypeError):  # A TypeError comes from a field of another type.
        return None


def _parse(
    lines: Sequence[int], cuts: Records, paths: ManifestPaths, context: ReadingContext
) -> Sequence[Utterance]:
    names = set().union(*cuts)
    _expect(names.isdisjoint(("tracks", "sources")))
    _expect(not has_audio_column(tuple(sorted(names)), context.options.audio_column))
    _expect(set(_field(cuts, "type")) == {"MonoCut"})
    recordings = _field(cuts, "recording")
    files = _only_items(_field(recordings, "sources"))
    _expect(set(_field(files, "type")) == {"file"})

    keys = _texts(cuts, "id")
    segments = _segments(keys, lines, cuts, recordings, files)
    listed = list(map(str.strip, _texts(files, "source")))
    _expect(all(listed) and "|\0" not in "\0".join([*listed, ""]))
    notes = _notes(cuts, context) if context.wants_notes else [None] * len(cuts)
    # This comes last, since the first path that is found decides where later ones are looked for.
    sources = list(map(paths.source, listed))
    return Columns(Utterance, keys, sources, segments, notes=notes)


def _segments(
    keys: Sequence[str], lines: Sequence[int], cuts: Records, recordings: Records, files: Records
) -> Sequence[Segment]:
    # Few cuts differ in these fields. Their bytes tell them apart, as `True` from 1.
    fields = [_field(recordings, name) for name in ("sampling_rate", "transforms")]
    fields += [_field(cuts, "channel"), _field(files, "channels"), _field(files, "video")]
    kinds = list(map(marshal.dumps, zip(*fields, strict=True), itertools.repeat(2)))
    an_example = dict(zip(kinds, range(len(kinds)), strict=True))
    parsed = {kind: _channel_and_audio(cuts[n], recordings[n]) for kind, n in an_example.items()}
    channels, of_recordings = zip(*map(parsed.__getitem__, kinds), strict=True)

    durations = _seconds(cuts, "duration")
    _expect(all(durations))
    lengths = _field(recordings, "num_samples")
    rounded = map(round_as_lhotse, _seconds(cuts, "start"), durations, of_recordings, lengths)
    starts, ends, constraints = zip(*rounded, strict=True)
    names = _texts(recordings, "id")
    return Columns(Segment, keys, names, starts, ends, channels, lines, constraints)


def _channel_and_audio(
    cut: RecordFields, recording: RecordFields
) -> tuple[int, ManifestConstraints]:
    [file] = objects(recording, "sources")
    numbers = channel_numbers_of(file.get("channels"))
    channel, *others = channel_numbers_of(cut.get("channel"))
    _expect(channel in numbers and not others)
    return channel, constraints_of(recording, numbers)


def _notes(cuts: Records, context: ReadingContext) -> Sequence[Annotations]:
    try:
        return _notes_of_single_supervisions(cuts, context)
    except (_Unusual, TypeError):
        return [notes_of_cut(cut, (), context) for cut in cuts]


def _notes_of_single_supervisions(cuts: Records, context: ReadingContext) -> Sequence[Annotations]:
    _expect(not context.options.text_column and not context.options.speaker_column)
    supervisions = _only_items(_field(cuts, "supervisions"))
    ends = map(operator.add, _seconds(supervisions, "start"), _seconds(supervisions, "duration"))
    _expect(max(map(operator.sub, ends, _field(cuts, "duration"))) <= MAX_OVERHANG_SECONDS)

    texts = _field(supervisions, "text")
    parse_text("".join(texts), "text")
    speakers = _field(supervisions, "speaker")
    _expect(set(map(type, speakers)) <= {str, type(None)})
    as_keys = {x: make_notes(None, x and parse_text(x, "speaker")).speaker for x in set(speakers)}
    return Columns(Annotations, texts, list(map(as_keys.__getitem__, speakers)))


def _expect(is_usual: bool) -> None:
    if not is_usual:
        raise _Unusual


def _field(records: Records, name: str) -> list[Any]:
    """The field of each record, or None where it is missing."""
    return list(map(dict.get, records, itertools.repeat(name)))


def _only_items(lists: Sequence[Any]) -> list[Any]:
    _expect(set(map(list.__len__, lists)) == {1})
    return list(itertools.chain.from_iterable(lists))


def _texts(records: Records, name: str) -> list[str]:
    texts = _field(records, name)
    _expect(all(texts))
    parse_text("".join(texts), name)
    return texts


def _seconds(records: Records, name: str) -> list[float]:
    values = _field(records, name)
    _expect(set(map(type, values)) <= {int, float} and min(values) >= 0)
    _expect(max(values) < NUMBER_LIMIT and sum(values) < NUMBER_LIMIT)  # NaN fails only the sum.
    return values
