"""Any AUDIO by row, in a few arrays: forked workers share them, and a later run loads them."""

import marshal
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from featkit._audio.sources import Source
from featkit._inputs.corpus import Places
from featkit._inputs.segments import Segment, Terms
from featkit._inputs.utterances import Notes, Utterance
from featkit._rows import Array
from featkit._streams.stores import Handle, pread_into

UNKNOWN_LENGTH = -1


def encode_row(utterance: Utterance[Source], notes: Notes) -> bytes:
    key, source, segment, *_ = utterance
    cut = segment and (*segment[1:6], segment.terms and tuple(segment.terms))
    return marshal.dumps((key, notes.text, notes.speaker, _plain(source), cut))


def _plain(source: Source) -> tuple[Any, ...]:
    """A file is looked at again when its turn comes."""
    if source.kind == "file":
        return source[:2]
    start = source.spooled.start if isinstance(source.spooled, Held) else None
    return (*source[:5], start, tuple(map(_plain, source.parts)), source.fault)


def _source(fields: tuple[Any, ...], held: Handle | None) -> Source:
    source = Source(*fields[:5])
    if len(fields) == 2:
        return source
    start, parts, fault = fields[5:]
    spooled = Held(held, start, source.size) if held and start is not None else None
    return source._replace(
        spooled=spooled, parts=tuple(_source(x, held) for x in parts), fault=fault
    )


class Held:
    """A stretch of the file in which the audio of streams and of compressed shards waits."""

    def __init__(self, file: Handle, start: int, size: int) -> None:
        self._file, self.start, self.size = file, start, size

    def read_into(self, offset: int, target: memoryview) -> int:
        target = target[: max(0, self.size - offset)]
        return pread_into(self._file.descriptor, self.start + offset, target)


@dataclass(eq=False)
class Listing:
    places: Places
    rows: Array  # their bytes, one after another
    ends: Array
    hashes: Array  # of the keys
    counts: Array  # of samples, where the lists tell them
    rates: Array  # of those counts
    speakers: list[str]
    having: dict[str, int]  # how many have a text, and a label
    crc32: int  # of all but where the audio is, which may be moved
    held: Handle | None = None
    has_label_sequences: bool = False  # in place of speakers
    subject: object = None  # its name in the cache, if it is large enough for that
    state: bytes = b""

    def __len__(self) -> int:
        return len(self.hashes)

    def _row(self, row: int) -> Any:
        return marshal.loads(self.rows[self.ends[row] : self.ends[row + 1]].data)

    def utterance(self, row: int) -> Utterance[Source]:
        key, text, speaker, fields, cut = self._row(row)
        source, segment = _source(fields, self.held), None
        if cut:
            segment = Segment(key, *cut[:5], cut[5] and Terms(*cut[5]))  # type: ignore[call-arg]
        return Utterance(key, source, segment, None, Notes(text, speaker))

    def key(self, row: int) -> str:
        return str(self._row(row)[0])

    def glance(self, row: int) -> dict[str, Any]:
        return fields_of(Notes(*self._row(row)[1:3]))

    def fingerprint(self, count: int) -> int:
        return self.crc32

    def labels(self) -> Iterable[Hashable]:
        return self.speakers

    def stored_label_ids(self) -> Mapping[Any, int]:
        return {}


def fields_of(notes: Notes | None) -> dict[str, Any]:
    found = {"text": notes.text, "label": notes.speaker} if notes else {}
    return {name: value for name, value in found.items() if value is not None}
