"""The record of a finished part: a line `featkit-part VERSION CRC32`, and then JSON."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from featkit._corpus.utterances import UtteranceList
from featkit._errors import DataError, Filtered
from featkit._extraction.written_lists import is_multichannel
from featkit._io.sealed import seal_json, unseal_json
from featkit._io.specifiers import from_bytes, to_bytes
from featkit._job.ledger import Failures
from featkit._run.pieces import Piece
from featkit._run.run import Result, Run

_FORMAT, _VERSION = b"featkit-part %d", 3
_OPTIONAL = "mixed", "recordings", "provisional"
# featkit 0.1 read only the first of joined MP4 files, and shifted the sound of some videos.
_MP4_OR_VIDEO = (
    *(".m4a", ".m4b", ".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".flv", ".wmv"),
    *(".asf", ".ogv", ".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".mxf"),
)


@dataclass(kw_only=True)
class PartRecord:
    # What the part was made from.
    parts: int
    inputs: str
    identity: str = ""  # Version 1 has none.
    options: dict[str, Any]
    provisional: bool = False  # The next run that writes an index takes it without proof.
    # Who made it. The back ends agree within tolerance, so a change here makes no part stale.
    featkit: str
    device: str = ""
    backend: str = ""
    # The lasting stamp of the archive, and of any statistics; or only their sizes and times.
    files: list[list[int]] = field(default_factory=list)
    checksum: int = 0  # the CRC-32 of the statistics
    # What they hold: an item for each utterance.
    columns: int = 0
    keys: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    frames: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    rates: list[int] = field(default_factory=list)
    mixed: int = 0  # how many of them were several channels
    # Which of them are from a recording with several channels. Versions 1 and 2 do not say.
    multichannel: list[int] | None = None
    recordings: dict[str, float] = field(default_factory=dict)  # their seconds, for --speed-dir
    # What they lack: [key, reason], and [key, message, hint].
    filtered: list[list[str]] = field(default_factory=list)
    bad: list[list[str]] = field(default_factory=list)

    def note(self, written: list[Result], offsets: list[int]) -> None:
        several = (n for n, x in enumerate(written, len(self.keys)) if is_multichannel(x))
        self.multichannel = self.multichannel or []
        self.multichannel += several
        self.offsets += offsets
        self.keys += [result.utterance.key for result in written]
        self.frames += [result.frames for result in written]
        self.seconds += [result.seconds for result in written]
        self.rates += [result.rate for result in written]
        self.mixed += sum([result.is_mixed for result in written])
        for piece in (result.utterance.source for result in written):
            if isinstance(piece, Piece) and piece.recording_seconds:
                self.recordings[piece.line.recording] = piece.recording_seconds

    def leave_out(self, failures: Failures) -> None:
        for key, error in failures:
            if isinstance(error, Filtered):
                self.filtered.append([key, error.message])
            else:
                self.bad.append([key, error.message, error.hint])

    def left_out(self) -> Failures:
        filtered = [(key, Filtered(reason)) for key, reason in self.filtered]
        return [*filtered, *((key, DataError(message, hint)) for key, message, hint in self.bad)]

    def is_outdated(self, utterances: UtteranceList, *, has_statistics: bool) -> bool:
        """Whether featkit 0.1 made the part, in a way whose values have been corrected."""
        if not self.featkit.startswith("0.1."):
            return False
        counted_padding = has_statistics and "pad_to" in self.options
        names = (part.name.lower() for x in utterances for part in x.source.parts or [x.source])
        return (
            counted_padding
            or "speed" in self.options  # A mix, or audio of over 16 bits, had no floor.
            or any(name.endswith(_MP4_OR_VIDEO) for name in names)
        )

    def encode(self) -> bytes:
        fields = {name: x for name, x in vars(self).items() if x or name not in _OPTIONAL}
        return seal_json(_FORMAT % _VERSION, fields)


def decode(contents: bytes) -> PartRecord | None:
    """None if it is damaged or of a later version. Its part is then made again."""
    versions = (unseal_json(_FORMAT % version, contents) for version in range(_VERSION, 0, -1))
    try:
        record = PartRecord(**next(filter(None, versions)))
    except (TypeError, StopIteration):
        return None
    record.backend = "cpu" if record.backend == "numba" else record.backend  # in version 1
    return record


def _multichannel(record: PartRecord) -> list[bool]:
    """Where that is not known, any may be."""
    several = set(range(len(record.keys)) if record.multichannel is None else record.multichannel)
    return [item in several for item in range(len(record.keys))]


class JoinedRecords:
    """What the records hold of these keys, as columns in their order."""

    def __init__(self, records: Sequence[PartRecord], keys: list[str]) -> None:
        found = list(itertools.chain.from_iterable(record.keys for record in records))
        by_key = None if keys == found else dict(zip(found, itertools.count()))
        rows = None if by_key is None else [by_key[key] for key in keys if key in by_key]

        def column(lists: Iterable[Iterable[Any]]) -> list[Any]:
            values = list(itertools.chain.from_iterable(lists))
            return values if rows is None else [values[row] for row in rows]

        self.keys, self.offsets, self.frames, self.seconds, self.rates = (
            column(getattr(record, name) for record in records)
            for name in ("keys", "offsets", "frames", "seconds", "rates")
        )
        self.numbers = column([n] * len(record.keys) for n, record in enumerate(records, 1))
        self.items = column(range(len(record.keys)) for record in records)  # within their parts
        self.multichannel = column(map(_multichannel, records))
        self._mixed = sum(record.mixed for record in records)

    def count(self, run: Run) -> None:
        run.count(self.frames, self.seconds, self.rates)
        run.mixed += self._mixed

    def lines(self, form: str, *columns: Iterable[Any]) -> list[bytes]:
        """The text of a list, in which `form` follows each key."""
        return [
            to_bytes("".join(map(f"%s {form}\n".__mod__, zip(self.keys, *columns, strict=True))))
        ]

    def places(self, archive: Callable[[int], str]) -> Iterator[str]:
        names = {number: from_bytes(os.fsencode(archive(number))) for number in set(self.numbers)}
        return map("%s:%d".__mod__, zip(map(names.get, self.numbers), self.offsets, strict=True))

    def index(self, archive: Callable[[int], str]) -> list[bytes]:
        return self.lines("%s", self.places(archive))
