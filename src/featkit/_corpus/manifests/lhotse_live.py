"""A live `CutSet`, eager or lazy, as AUDIO. lhotse is not imported.

Each cut is turned into the record that a manifest would have for it, and is parsed as that. The
one thing that a manifest cannot have is audio in memory, as `from_shar` and `move_to_memory` give.
"""

from collections.abc import Iterator
from typing import Any

from featkit._audio.sources import AudioSource, source_in_memory
from featkit._corpus.manifests import lhotse
from featkit._corpus.manifests.readers import utterances_of_records
from featkit._corpus.reading import ReadingContext
from featkit._corpus.utterances import Utterance, Utterances
from featkit._errors import UsageError
from featkit._io.lhotse_records import is_endless, plain_record
from featkit._io.records import RecordFields

_REMEMBERED_BYTES = 2**26  # of a lazy set's audio, which later cuts may have too


def utterances(cuts: Any, context: ReadingContext) -> Utterances:
    """Pass once over the cuts. Errors give a cut's number from 1, in place of a line."""
    if is_endless(cuts):
        hint = "Give the cuts without repeat() or infinite_mux(). A dataset has epochs and weights."
        raise UsageError(f"{context.audio_name} is repeated without end", hint)
    context.dialect.note("lhotse cuts", lhotse.columns_in_use(context.options))
    paths = context.paths_of_manifest("")
    memory = _AudioInMemory(context, is_lazy=cuts.is_lazy)

    def parse(number: int, record: RecordFields) -> Utterance:
        return lhotse.parse_recording_or_cut(number, record, paths, context)

    records = enumerate(map(memory.record_of, cuts), 1)
    return utterances_of_records(records, parse, context.audio_name, context)


def _sources_within(cut: RecordFields) -> Iterator[RecordFields]:
    yield from cut.get("recording", {}).get("sources", ())
    for track in cut.get("tracks", ()):
        yield from _sources_within(track["cut"])


class _AudioInMemory:
    """Gives the bytes of each "memory" source an `AudioSource`, which all its cuts share.

    The audio of an eager set stays where it is. That of a lazy one may be more than memory holds,
    so either the job takes it as it comes, or it waits in the spool.
    """

    def __init__(self, context: ReadingContext, *, is_lazy: bool) -> None:
        self._context = context
        self._is_lazy = is_lazy
        # By the `id` of the bytes, which are kept so that no others get it. The oldest are first.
        self._known: dict[int, tuple[bytes, AudioSource]] = {}
        self._known_bytes = 0

    def record_of(self, cut: object) -> RecordFields:
        record: RecordFields = plain_record(cut)
        in_memory = [x for x in _sources_within(record) if isinstance(x.get("source"), bytes)]
        context = self._context
        if context.is_streaming_audio is None:  # The first cut decides for all.
            context.is_streaming_audio = self._is_lazy and context.may_stream and bool(in_memory)
        for source in in_memory:
            source["source"] = self._source_of(source["source"])
        return record

    def _source_of(self, data: bytes) -> AudioSource:
        if known := self._known.get(id(data)):
            return known[1]
        source = source_in_memory(data, "the audio in memory")
        if self._is_lazy and not self._context.is_streaming_audio:
            source = source._replace(spooled=self._context.spool.record([data]))
        while self._is_lazy and self._known_bytes > _REMEMBERED_BYTES:
            oldest, _ = self._known.pop(next(iter(self._known)))
            self._known_bytes -= len(oldest)
        self._known[id(data)] = data, source
        self._known_bytes += len(data)
        return source
