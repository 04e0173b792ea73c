"""The record of a finished part, and the records of all parts joined into one table.

A record says what its part was made from, so that a later run can keep the part. It also lists what
the archive holds, so that the index and the other lists can be written without reading features.

On the disk it is a line `featkit-part VERSION CRC32`, and then the fields of `PartRecord` as JSON.
Their names and their order are therefore a stored format, which docs/formats.md describes. Version
2 lacks `multichannel`. Version 1 also lacks `identity`, `checksum` and `provisional`.
"""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

from featkit._corpus.clips import CorpusClip
from featkit._corpus.corpus import AudioTotals
from featkit._errors import DataError, Filtered
from featkit._extraction.extractor import ComputedMatrix
from featkit._io.sealed import seal_json, unseal_json
from featkit._io.specifiers import from_bytes, to_bytes
from featkit._job.ledger import Failures
from featkit._job.matrices import Matrix

T = TypeVar("T")

RecordOptions = dict[str, object]  # by name, with values that JSON gives back unchanged
StoredStamps = list[list[int]]  # a `lasting_stamp` for each file, as JSON gives it back

_HEADING = b"featkit-part %d"
_VERSION = 3
_OMITTED_IF_EMPTY = "mixed", "recordings", "provisional"


@dataclass(kw_only=True)
class PartRecord:
    """What one part was made from, and what it holds."""

    # What the part was made from.
    parts: int  # how many the job had
    inputs: str  # as in `PartFingerprint`
    identity: str = ""  # as in `PartFingerprint`
    options: RecordOptions  # those that shape the archive, and are not at their defaults
    provisional: bool = False  # If so, the next run that writes an index keeps it without proof.

    # Who made it. The back ends agree within tolerance, so a change here makes no part stale.
    featkit: str
    device: str = ""
    backend: str = ""

    # The part's own files: the archive, and any statistics. Old records have only size and mtime.
    files: StoredStamps = field(default_factory=list)
    checksum: int = 0  # the CRC-32 of the statistics

    # What the archive holds. These five lists have an item for each of its entries.
    columns: int = 0
    keys: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    frames: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # of the audio, or 0 if there was none
    rates: list[int] = field(default_factory=list)  # of the audio, or 0 if there was none
    mixed: int = 0  # how many entries are the mean of several channels
    # The positions of the entries whose recordings have several channels. None if not known.
    multichannel: list[int] | None = None
    recordings: dict[str, float] = field(default_factory=dict)  # their seconds, for --speed-dir

    # What the archive lacks.
    filtered: list[list[str]] = field(default_factory=list)  # each is [key, reason]
    bad: list[list[str]] = field(default_factory=list)  # each is [key, message, hint]

    def add_entries(self, matrices: Sequence[Matrix], offsets: Sequence[int]) -> None:
        """Note matrices that have just been written at these offsets."""
        clips = [matrix.clip for matrix in matrices if isinstance(matrix, ComputedMatrix)]
        self.multichannel = self.multichannel or []
        if clips:
            numbered = enumerate(clips, len(self.keys))
            self.multichannel += [n for n, clip in numbered if clip.audio.channels > 1]
            self._add_audio(clips)
        else:
            self.seconds += [0.0] * len(matrices)
            self.rates += [0] * len(matrices)
        self.keys += [matrix.key for matrix in matrices]
        self.offsets += offsets
        self.frames += [matrix.frames for matrix in matrices]

    def _add_audio(self, clips: Sequence[CorpusClip]) -> None:
        self.seconds += [clip.seconds for clip in clips]
        self.rates += [clip.audio.rate for clip in clips]
        self.mixed += sum([clip.is_mixed for clip in clips])
        for clip in clips:
            if clip.recording_seconds:
                self.recordings[clip.utterance.recording] = clip.recording_seconds

    def add_failures(self, failures: Failures) -> None:
        for key, error in failures:
            if isinstance(error, Filtered):
                self.filtered.append([key, error.message])
            else:
                self.bad.append([key, error.message, error.hint])

    def failures(self) -> Failures:
        """The utterances that were left out, with their errors made anew."""
        filtered = [(key, Filtered(reason)) for key, reason in self.filtered]
        bad = [(key, DataError(message, hint)) for key, message, hint in self.bad]
        return [*filtered, *bad]

    def multichannel_flags(self) -> list[bool]:
        """Whether each entry's recording has several channels. In an old record, any may have."""
        if self.multichannel is None:
            return [True] * len(self.keys)
        positions = set(self.multichannel)
        return [position in positions for position in range(len(self.keys))]

    def encode(self) -> bytes:
        fields = {
            name: value
            for name, value in vars(self).items()
            if value or name not in _OMITTED_IF_EMPTY
        }
        return seal_json(_HEADING % _VERSION, fields)

    @classmethod
    def decode(cls, contents: bytes) -> Self | None:
        """None if the record is damaged or of a later version. Its part is then made again."""
        for version in range(_VERSION, 0, -1):
            if fields := unseal_json(_HEADING % version, contents):
                try:
                    record = cls(**fields)
                except TypeError:
                    return None
                if record.backend == "numba":  # the name of the CPU's back end in version 1
                    record.backend = "cpu"
                return record
        return None


class JoinedRecords:
    """The entries of all parts as columns, in the order that the index is to have.

    That order is given by `keys`. A key that no part holds is passed over, and so is an entry
    whose key is not given.
    """

    def __init__(self, records: Sequence[PartRecord], keys: list[str]) -> None:
        stored_keys = [key for record in records for key in record.keys]
        rows: list[int] | None = None  # None in the usual case, that the order is right already
        if keys != stored_keys:
            row_of = dict(zip(stored_keys, itertools.count()))
            rows = [row_of[key] for key in keys if key in row_of]

        def joined(of_each_part: Iterable[Iterable[T]]) -> list[T]:
            values = list(itertools.chain.from_iterable(of_each_part))
            return values if rows is None else [values[row] for row in rows]

        self.keys = joined([stored_keys])
        self.offsets = joined(record.offsets for record in records)
        self.frames = joined(record.frames for record in records)
        self.seconds = joined(record.seconds for record in records)
        self.rates = joined(record.rates for record in records)
        self.multichannel = joined(record.multichannel_flags() for record in records)
        self.part_numbers = joined([n] * len(record.keys) for n, record in enumerate(records, 1))
        self.positions_in_parts = joined(range(len(record.keys)) for record in records)
        self.audio_totals = AudioTotals(
            seconds=sum(self.seconds, 0.0),
            rates=Counter(self.rates),
            mixed=sum(record.mixed for record in records),
        )

    def places(self, archive_name: Callable[[int], str]) -> list[str]:
        """Each entry's place as an scp has it. `archive_name` takes the number of a part."""
        names = {n: from_bytes(os.fsencode(archive_name(n))) for n in set(self.part_numbers)}
        pairs = zip(self.part_numbers, self.offsets, strict=True)
        return [f"{names[number]}:{offset}" for number, offset in pairs]

    def as_list(self, value_format: str, values: Iterable[object]) -> bytes:
        """The text of a list such as utt2dur: each key, and its value in a format such as "%d"."""
        line = f"%s {value_format}\n"
        return to_bytes("".join([line % pair for pair in zip(self.keys, values, strict=True)]))

    def as_index(self, archive_name: Callable[[int], str]) -> bytes:
        return self.as_list("%s", self.places(archive_name))
