"""`IndexedCorpus`: the audio of a corpus by row, in any order, from any thread or forked process.

A row is opened and cut by the same `ClipOpener` and `Cutter` as a job's utterances. This module
adds only what a random order needs: recordings that stay open for their next segments, and lengths
that are known before any audio is read.
"""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from featkit._audio.base import Audio, FileSlice
from featkit._audio.formats import stated_length
from featkit._audio.recordings import RecordingOpener, RecordingUses
from featkit._audio.segments import NOMINAL_RATE
from featkit._audio.sources import AudioSource
from featkit._corpus.clips import CorpusClip, Cutter
from featkit._corpus.index import UNKNOWN_LENGTH, IndexRequest, index_corpus
from featkit._corpus.index_cache import IndexCacheFile, stamp_of_files
from featkit._corpus.live import refuse_if_live_stream
from featkit._corpus.opening import ClipConsumer, ClipOpener
from featkit._corpus.unpacker import ShardUnpacker
from featkit._corpus.utterances import Utterance
from featkit._errors import DataError, raise_unless_skippable
from featkit._io.inputs import Inputs, unguarded
from featkit._io.processes import ChildProcesses
from featkit._io.spool import Spool
from featkit._io.stores import FileOpener
from featkit._jit.arena import Arena
from featkit._job.ledger import JobWarnings
from featkit._rows import Array

_log = logging.getLogger(__name__)

# Open recordings that are kept for their next segments. A decoded one holds all its samples.
_KEPT_SEEKABLE = 256
_KEPT_DECODED = 4
_SLOW_SEGMENT_START_SECONDS = 120  # Decoding this far for one segment is worth a warning.
_MANY_COMMANDS = 1000  # Running so many just for their lengths is worth a warning.


class RowLengths(NamedTuple):
    """The length of each row, as a number of samples and the rate that they are counted at."""

    sample_counts: Array  # UNKNOWN_LENGTH for a bad row
    sample_rates: Array  # NOMINAL_RATE if only the seconds are known


class IndexedCorpus:
    """Opens the rows of a `CorpusIndex` as clips."""

    def __init__(
        self, request: IndexRequest, inputs: Inputs, warnings: JobWarnings | None = None
    ) -> None:
        refuse_if_live_stream(request.audio)
        self.index = index_corpus(request, inputs)
        self._audio = request.audio  # It may carry a live object, whose rows are read from memory.
        self._keeps_bad = request.keeps_bad
        self._cutter = Cutter(request.options, warnings or JobWarnings())
        self._readers = RandomReaders(self._cutter, ClipConsumer())

    def __len__(self) -> int:
        return len(self.index)

    def blame(self, utterance: Utterance, error: DataError) -> DataError:
        """Put the list, the line and the key in front of an error from reading a clip."""
        return self.index.locator.blame(utterance, error)

    def open(self, row: int) -> CorpusClip:
        """Open a row without reading its samples, for example to read only a part of them."""
        reader = self._readers.current()
        return self._open(self._locate(row, reader), reader)

    def open_batch(self, rows: Sequence[int]) -> list[CorpusClip | DataError]:
        """Open rows that will be read whole. A bad row gives its error in place of a clip.

        Small files are read together, into memory that this thread's next batch uses again.
        """
        reader = self._readers.current()
        results: dict[int, CorpusClip | DataError] = {}
        utterances: dict[int, Utterance] = {}
        for place, row in enumerate(rows):
            try:
                utterances[place] = self._locate(row, reader)
            except DataError as error:
                results[place] = raise_unless_skippable(error)

        if utterances:
            reader.memory.clear()
            clips, errors = reader.opener.open_batch(list(utterances.values()), reader.memory)
            next_clips = iter(clips)
            for position, (place, utterance) in enumerate(utterances.items()):
                if position in errors:
                    results[place] = raise_unless_skippable(self.blame(utterance, errors[position]))
                else:
                    results[place] = next(next_clips)
                    self._warn_if_slow(utterance)
        return [results[place] for place in range(len(rows))]

    def _locate(self, row: int, reader: "RandomReader") -> Utterance:
        """Return a row's utterance, with its file as that is now."""
        utterance = self.index.utterance(row)
        try:
            if utterance.source.kind == "member":
                return next(reader.unpacker.attach([utterance]))
            return utterance._replace(source=utterance.source.located(unguarded))
        except DataError as error:
            raise self.blame(utterance, error) from None

    def _open(self, utterance: Utterance, reader: "RandomReader") -> CorpusClip:
        try:
            clip = reader.opener.open(utterance)
        except DataError as error:
            raise self.blame(utterance, error) from None
        self._warn_if_slow(utterance)
        return clip

    def _warn_if_slow(self, utterance: Utterance) -> None:
        segment = utterance.segment
        is_far_in = segment and segment.start > _SLOW_SEGMENT_START_SECONDS
        if is_far_in and utterance.source.is_slow_to_open():
            self._cutter.warnings.once(
                "far",
                f"{utterance.source} is decoded from its start for each of its segments, which is "
                "slow in a random order. WAV and FLAC files are read by range.",
            )

    # Lengths

    def measure(self, row: int) -> tuple[int, int]:
        """Return a row's number of samples and their rate, from its file and not from the lists.

        Where opening the file would mean decoding it, its header is believed. That of a lossy file
        can be a tenth of a second off.
        """
        reader = self._readers.current()
        utterance = self._locate(row, reader)
        source = utterance.source
        if not utterance.segment and (source.spooled or source.kind == "file"):
            with contextlib.suppress(DataError):  # Opening the file explains the error better.
                data = source.spooled or FileSlice(reader.files, source.name)
                if stated := stated_length(data, NOMINAL_RATE):
                    count, rate = stated
                    new_rate = (source.cast and source.cast[0]) or rate
                    return -(-count * new_rate // rate), new_rate
        clip = self._open(utterance, reader)
        return clip.length, clip.rate

    def lengths(self, count: int) -> RowLengths:
        """Return the lengths of the first `count` rows: from the lists, the cache, or the files."""
        index = self.index
        lengths = RowLengths(index.sample_counts[:count].copy(), index.sample_rates[:count].copy())
        unknown_rows = np.flatnonzero(lengths.sample_counts == UNKNOWN_LENGTH).tolist()
        if not unknown_rows:
            return lengths

        cache = self._cache_of_lengths(count)
        cached: _CachedLengths | None = cache.load() if cache else None
        if cached and cached.stamp == stamp_of_files(cached.files):
            return cached.lengths

        files, commands = self._files_and_commands(unknown_rows)
        if commands >= _MANY_COMMANDS:
            _log.warning(
                "%s: %d commands are run for their lengths. "
                "A data directory's utt2dur spares that.",
                index.locator.audio,
                commands,
            )
        # Nothing shows when a command's output changes. Files are stamped before they are read, so
        # that one which changes meanwhile is read again by the next run.
        stamp = stamp_of_files(files) if cache and not commands else None
        self._fill_in(lengths, unknown_rows)
        if cache and stamp and (lengths.sample_counts != UNKNOWN_LENGTH).all():
            cache.store(_CachedLengths(files, stamp, lengths))
        return lengths

    def _fill_in(self, lengths: RowLengths, rows: list[int]) -> None:
        for row in rows:
            try:
                lengths.sample_counts[row], lengths.sample_rates[row] = self.measure(row)
            except DataError as error:
                if not self._keeps_bad:
                    raise
                raise_unless_skippable(error)

    def _cache_of_lengths(self, count: int) -> IndexCacheFile | None:
        key = self.index.cache_key
        if key is None:
            return None
        # A trial run on a few rows has a file of its own, and does not evict the whole corpus's.
        is_whole = count == len(self)
        return IndexCacheFile((key.subject, is_whole), b"%d %s" % (count, key.state))

    def _files_and_commands(self, rows: list[int]) -> tuple[list[str], int]:
        """Return the plain files of these rows, and the number of their commands."""
        files = []
        commands = 0
        for row in rows:
            source = self.index.utterance(row).source
            for part in source.parts or [source]:
                if part.kind == "command":
                    commands += 1
                elif not part.kind:  # The index's own key covers archives and shards.
                    files.append(part.name)
        return files, commands


class _CachedLengths(NamedTuple):
    files: list[str]  # whose headers were read
    stamp: bytes  # of those files
    lengths: RowLengths


class RandomReader:
    """What one thread of one process needs to open utterances in any order, with no job."""

    def __init__(self, cutter: Cutter, consumer: ClipConsumer, timeout: float | None) -> None:
        # No job will end these children. Once stopped, the set has each clean up after itself.
        children = ChildProcesses(timeout)
        children.stop(kill=False)
        self.spool = Spool()
        self.opener = ClipOpener(_RecentRecordings(children, self.spool), cutter, consumer)
        self.unpacker = ShardUnpacker(Inputs(children), self.spool, cutter.options.manifests)
        self.files = FileOpener()
        self.memory = Arena()


class RandomReaders:
    """Gives each thread of each process a `RandomReader`.

    A spool or a child process cannot be shared with a fork, nor an arena with a thread.
    """

    def __init__(
        self, cutter: Cutter, consumer: ClipConsumer, command_timeout: float | None = None
    ) -> None:
        self._new_reader = functools.partial(RandomReader, cutter, consumer, command_timeout)
        self._per_thread = threading.local()

    def current(self) -> RandomReader:
        # A forked child keeps its parent's reader too: freeing that might disturb the parent.
        by_process: dict[int, RandomReader] = vars(self._per_thread).setdefault("readers", {})
        pid = os.getpid()
        if pid not in by_process:
            by_process[pid] = self._new_reader()
        return by_process[pid]


class _RecentRecordings(RecordingOpener):
    """Keeps the recordings open that were used last, since nobody knows which comes next."""

    def __init__(self, children: ChildProcesses, spool: Spool) -> None:
        super().__init__(children, spool, RecordingUses(), threads=1)
        # Both have the least recently used first.
        self._recent_seekable: dict[AudioSource, Audio] = {}
        self._recent_decoded: dict[AudioSource, Audio] = {}

    def open(self, source: AudioSource) -> Audio:
        if source.spooled:
            return super().open(source)
        source = source._replace(line=0)  # A manifest names one recording on many lines.
        for recent in (self._recent_seekable, self._recent_decoded):
            if audio := recent.pop(source, None):
                recent[source] = audio
                return audio

        audio = super().open(source)
        is_seekable = source.kind == "file" and not source.is_slow_to_open()
        recent = self._recent_seekable if is_seekable else self._recent_decoded
        recent[source] = audio
        if len(recent) > (_KEPT_SEEKABLE if is_seekable else _KEPT_DECODED):
            del recent[next(iter(recent))]
        return audio
