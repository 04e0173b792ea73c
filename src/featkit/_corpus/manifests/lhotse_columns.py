"""The batch form of `lhotse.parse_recording_or_cut`, for manifests of millions of cuts.

It takes a block of lines that are all *usual* cuts: each a `MonoCut` of a recording in one file.
Their fields are taken out and checked a column at a time, and what they have in common is parsed
once. It refuses nothing. If any cut of a block is unusual or wrong, the caller gets that block's
records and parses them one by one, which gives the errors.

That step needs nothing but the text, so for a large manifest another process takes it over.
"""

import functools
import itertools
import marshal
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from featkit._audio.segments import ManifestConstraints, Segment, round_as_lhotse
from featkit._columns import Columns, column, columns_of
from featkit._corpus.manifests.fields import has_audio_column, make_notes
from featkit._corpus.manifests.lhotse import NoteRules, notes_of_cut
from featkit._corpus.manifests.lhotse_recordings import channel_numbers_of, constraints_of
from featkit._corpus.reading import ManifestPaths, ReadingContext
from featkit._corpus.utterances import Annotations, Utterance
from featkit._errors import DataError
from featkit._io.file_types import PeekedInput
from featkit._io.lhotse_records import MAX_OVERHANG_SECONDS, objects
from featkit._io.record_values import NUMBER_LIMIT, parse_text
from featkit._io.records import (
    RecordBlock,
    RecordFields,
    RecordFile,
    decode_good_lines,
    json_blocks_of_text,
)
from featkit._job.pool import usable_cores
from featkit._options.job import ManifestOptions

Records = Sequence[RecordFields]
_NumberedText = tuple[int, str]  # whole lines, with the number of the first

_FIRST_FIELDS_OF_CUT = re.compile(rb'\{"id": ?"[^\n]*"(MonoCut|supervisions)"')
# About 8 MB. A smaller manifest is done before another process would have started.
_BLOCKS_ON_ONE_CORE = 128


class _UsualCuts(NamedTuple):
    """What a block says, before its paths and keys are compared with those of other blocks."""

    paths: Sequence[str]
    segments: Sequence[Segment]
    notes: Sequence[Annotations | None]
    warnings: list[tuple[str, str]]  # each with its topic


class _Unusual(Exception):
    """Some cut of the block needs a closer look."""


def may_have_usual_cuts(file: PeekedInput, context: ReadingContext) -> bool:
    """Whether it starts as JSON Lines of cuts do. A job that writes new cuts needs all fields."""
    return bool(_FIRST_FIELDS_OF_CUT.match(file.head)) and not context.wants_cuts


def read_cut_lines(
    file: RecordFile, paths: ManifestPaths, context: ReadingContext
) -> Iterator[Iterator[Utterance] | RecordBlock]:
    """Yield the utterances of each block of usual cuts, and the records of any other block."""
    parse = functools.partial(_parse_text, context.options, context.wants_notes)
    for (first_line, text), cuts in _parsed_blocks(parse, file.text(), context):
        try:
            sources = list(map(paths.source, cuts.paths)) if cuts else []
        except DataError:
            cuts = None
        if not cuts:
            yield from json_blocks_of_text(file, first_line, text)
            continue
        for warning in cuts.warnings:
            context.warn_once(*warning)
        keys, lines = column(cuts.segments, Segment.key), column(cuts.segments, Segment.line)
        are_new = map(context.claim_key, keys, itertools.repeat(file.name), lines)
        utterances = Columns(Utterance, keys, sources, cuts.segments, notes=cuts.notes)
        yield itertools.compress(utterances, are_new)


def _parsed_blocks(
    parse: Callable[[_NumberedText], _UsualCuts | None],
    blocks: Iterator[_NumberedText],
    context: ReadingContext,
) -> Iterator[tuple[_NumberedText, _UsualCuts | None]]:
    usual_blocks = 0
    has_second_core = context.may_use_second_core and usable_cores() > 1
    for block in blocks:
        cuts = parse(block)
        yield block, cuts
        usual_blocks += cuts is not None
        if usual_blocks == _BLOCKS_ON_ONE_CORE and cuts and has_second_core:
            from featkit._io.second_core import map_on_second_core  # Few manifests need it.

            yield from map_on_second_core(parse, blocks, context.inputs.commands)


def _parse_text(
    options: ManifestOptions, wants_notes: bool, block: _NumberedText
) -> _UsualCuts | None:
    """Return None unless every line is a usual cut."""
    first_line, text = block
    cuts = None if '"tracks":' in text else decode_good_lines(text)
    if not cuts:
        return None
    try:
        return _parse(range(first_line, first_line + len(cuts)), cuts, options, wants_notes)
    except (_Unusual, DataError, TypeError):  # A TypeError comes from a field of another type.
        return None


def _parse(
    lines: Sequence[int], cuts: Records, options: ManifestOptions, wants_notes: bool
) -> _UsualCuts:
    names = set[str]().union(*cuts)
    _expect(names.isdisjoint(("tracks", "sources")))
    _expect(not has_audio_column(tuple(sorted(names)), options.audio_column))
    _expect(set(_field(cuts, "type")) == {"MonoCut"})
    recordings = _field(cuts, "recording")
    files = _only_items(_field(recordings, "sources"))
    _expect(set(_field(files, "type")) == {"file"})

    segments = _segments(_texts(cuts, "id"), lines, cuts, recordings, files)
    paths = list(map(str.strip, _texts(files, "source")))
    _expect(all(paths) and "|\0" not in "\0".join([*paths, ""]))
    warnings: dict[str, str] = {}
    rules = NoteRules(options, wants_cuts=False, warn=warnings.setdefault)
    notes: Sequence[Annotations | None] = _notes(cuts, rules) if wants_notes else [None] * len(cuts)
    return _UsualCuts(paths, segments, notes, list(warnings.items()))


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


def _notes(cuts: Records, rules: NoteRules) -> Sequence[Annotations]:
    try:
        return _notes_of_single_supervisions(cuts, rules)
    except (_Unusual, TypeError):
        return Columns(Annotations, *columns_of([notes_of_cut(cut, (), rules) for cut in cuts]))


def _notes_of_single_supervisions(cuts: Records, rules: NoteRules) -> Sequence[Annotations]:
    _expect(not rules.options.text_column and not rules.options.speaker_column)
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
