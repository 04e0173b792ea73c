"""The programs that read audio and compute no features.

They take their clips from a `Corpus`, as every command does. What they write is Kaldi's only form
of audio: WAV files of 16-bit samples. Where no channel is chosen, they keep all channels.
"""

import functools
import math
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from featkit._audio.base import ALL_CHANNELS, BadAudio, Samples
from featkit._audio.small_files import InMemoryAudio
from featkit._audio.sources import AudioSource
from featkit._audio.wav import SMALLEST_PLACEHOLDER_SIZE
from featkit._commands.kaldi.program import KaldiCall, KaldiProgramOptions
from featkit._corpus.clips import CorpusClip, CorpusOptions, Cutter
from featkit._corpus.corpus import Corpus
from featkit._corpus.lists import AnnotationRequest, ErrorLocator, UnusableUtterance
from featkit._corpus.utterances import Utterance, UtteranceList
from featkit._errors import DataError, Filtered, UsageError, with_location
from featkit._io.replacing import AUDIO_ARCHIVE_FILE, AUDIO_INDEX_FILE, WAV_FILE
from featkit._io.specifiers import parse_wspecifier
from featkit._jit.arena import Arena
from featkit._job.batch import Batch
from featkit._job.job import Job
from featkit._job.ledger import JobWarnings
from featkit._job.summaries import TableSummary
from featkit._options.declare import option, option_group
from featkit._options.job import InputOptions
from featkit._rows import LONG_BYTES, Array, Rows
from featkit._tables.ark_writer import ArkWriter, SingleValueWriter
from featkit._tables.lists import NumberWriter
from featkit._tables.writer_base import EncodedArray, TableWriter, copy_rows

_WAV_HEADER = struct.Struct("<4sI8sIHHIIHH4sI")
_FULL_SCALE = 32768
# Peaks up to so far above full scale are clipped, and higher ones are refused. A lossy codec's
# noise lifts the peaks of a loud recording, and every 16-bit decoder clips them too.
_MOST_LOSSLESS_PEAK = 10 ** (0.1 / 20)
_MOST_LOSSY_PEAK = 10 ** (3 / 20)
_LOSSLESS_ENCODING = re.compile("FLOAT|DOUBLE|PCM|WAVPACK", re.IGNORECASE)


@option_group
class ExtractSegments(KaldiProgramOptions):
    """Cut audio by a segments file, into an archive of WAV files."""

    min_segment_length: float = option(
        0.1, "Under so many seconds, a segment is bad; if this is given, only left out.", low=0
    )
    max_overshoot: float = option(0.5, "Seconds by which one may end too late.", low=0, high=1e9)

    def run(self, call: KaldiCall) -> TableSummary:
        audio, segments, output = call.arguments
        with call.job() as job:
            waves = _WavOutput(job, output)
            corpus = _read_corpus(job, audio, segments, min_segment_length=self.min_segment_length)
            too_short = Filtered if "min_segment_length" in call.given else _too_short_error
            corpus.cutter = Cutter(corpus.options, job.warnings, self.max_overshoot, too_short)
            for batch in job.map(corpus.clips(), _require_one_channel, waves.encode):
                waves.write(batch)
        return job.summary()


def _too_short_error(cause: str) -> UnusableUtterance:
    hint = "Give that option to leave such segments out."
    return UnusableUtterance(f"is too short: {cause}", hint)


def _require_one_channel(batch: Batch[CorpusClip]) -> Batch[CorpusClip]:
    def checked(clip: CorpusClip) -> CorpusClip:
        if clip.is_channel_assumed:
            hint = "Name one, from 0, in the fifth column."
            raise UnusableUtterance(f"is cut from {clip.audio.channels} channels", hint)
        return clip

    return batch.map(checked)


@option_group
class WavCopy(KaldiProgramOptions):
    """Copy audio into an archive of WAV files, or with plain names one recording to one file."""

    def run(self, call: KaldiCall) -> TableSummary:
        audio, output = call.arguments
        with call.job() as job:
            is_one_file = call.names_single_values()
            waves = _WavOutput(job, output, is_one_file=is_one_file)
            corpus = _corpus_of_one_file(job, audio) if is_one_file else _read_corpus(job, audio)
            for batch in job.map(corpus.clips(), waves.encode):
                waves.write(batch)
        return job.summary()


@option_group
class WavToDuration(KaldiProgramOptions):
    """Write the seconds that each recording lasts."""

    read_entire_file: bool = option(False, "No header is taken on trust, with this or without.")

    def run(self, call: KaldiCall) -> TableSummary:
        audio, output = call.arguments
        with call.job() as job:
            writer = NumberWriter(job.outputs, output)
            corpus = _read_corpus(job, audio)
            for batch in job.map(corpus.clips(), lambda batch: batch.map(_key_and_duration)):
                writer.write(batch)
        return job.summary()


def _key_and_duration(clip: CorpusClip) -> tuple[str, float]:
    return clip.key, float(np.float32(clip.length) / np.float32(clip.rate))  # as Kaldi rounds


def _read_corpus(
    job: Job, audio: str, segments: str | None = None, *, min_segment_length: float = 0
) -> Corpus:
    options = CorpusOptions(InputOptions(min_segment_length=min_segment_length))
    return Corpus.read(job, job.begin(), audio, segments, options, AnnotationRequest())


def _corpus_of_one_file(job: Job, name: str) -> Corpus:
    """A plain name is one recording, even if it is a pipe or a command."""
    job.begin()
    try:
        source = AudioSource(name).located(job.inputs.guard)
    except DataError as error:
        raise with_location(error, name) from None
    utterances = UtteranceList([[Utterance("the audio", source)]])
    return Corpus(job, [utterances], ErrorLocator(name, ""), CorpusOptions())


class _WavFile(NamedTuple):
    key: str
    contents: EncodedArray  # The body of a long one is still unread.

    @property
    def is_long(self) -> bool:
        return isinstance(self.contents.body, Rows)


class _WavOutput:
    """Writes the clips of a job as WAV files, in an archive or as one plain file."""

    def __init__(self, job: Job, name: str, *, is_one_file: bool = False) -> None:
        self._job = job
        self._writer: TableWriter
        specifier = parse_wspecifier(name)
        if is_one_file:
            self._writer = SingleValueWriter(job.outputs, name, WAV_FILE)
        else:
            self._writer = ArkWriter(job.outputs, specifier, AUDIO_ARCHIVE_FILE, AUDIO_INDEX_FILE)
        if specifier.text:
            raise UsageError("audio has no text form", "Drop the ,t.")

    def encode(self, batch: Batch[CorpusClip]) -> Batch[_WavFile]:
        """The stage before `write`."""
        return batch.map(functools.partial(self._encode, batch.memory.results))

    def write(self, batch: Batch[_WavFile]) -> None:
        batch.deliver(self._write_short, self._write_long)

    def _encode(self, memory: Arena, clip: CorpusClip) -> _WavFile:
        samples = _Int16Samples(clip, self._job.warnings)
        if not samples.size:
            raise UnusableUtterance("has no samples")
        # A reader would take so large a size for a placeholder, and read on into the next file.
        if samples.nbytes + _WAV_HEADER.size >= SMALLEST_PLACEHOLDER_SIZE:
            cause = "is too long for a WAV file in an archive"
            raise UnusableUtterance(cause, "Cut it with segments.")
        is_long = samples.nbytes > LONG_BYTES and not isinstance(clip.audio, InMemoryAudio)
        body = samples if is_long else samples.read(0, clip.length, memory)
        header = _wav_header(clip.rate, samples.shape[1], samples.nbytes)
        return _WavFile(clip.key, EncodedArray(header, body))

    def _write_short(self, files: Sequence[_WavFile]) -> None:
        self._writer.write(files)

    def _write_long(self, file: _WavFile) -> None:
        key, contents = file
        assert isinstance(contents.body, Rows)
        with self._writer.reserve(key, contents, self._job.spool) as fill:
            copy_rows(contents.body, fill, self._job.pool.map)


def _wav_header(rate: int, channels: int, data_bytes: int) -> bytes:
    """The 44 bytes before 16-bit PCM samples."""
    frame_bytes = 2 * channels
    return _WAV_HEADER.pack(
        b"RIFF",
        _WAV_HEADER.size - 8 + data_bytes,  # all that follows this number
        b"WAVEfmt ",
        16,  # the size of the format chunk
        1,  # the format is PCM
        channels,
        rate,
        rate * frame_bytes,
        frame_bytes,
        16,  # bits in a sample
        b"data",
        data_bytes,
    )


class _Int16Samples(Rows):
    """The samples of a clip as 16-bit integers, with a column for each channel."""

    dtype = np.dtype("<i2")

    def __init__(self, clip: CorpusClip, warnings: JobWarnings) -> None:
        self._audio = clip.audio
        self._first = clip.first
        self._warnings = warnings
        if clip.is_channel_assumed:
            self._channel = ALL_CHANNELS
            self.shape = clip.length, clip.audio.channels
        else:
            self._channel = clip.channel_to_read
            self.shape = clip.length, 1

    def read(self, first: int, stop: int, memory: Arena | None = None) -> Array:
        samples = self._read_as_stored(first, stop, memory or Arena())
        if samples.itemsize > 2:  # They are floats within about ±1.
            self._check_peak(_peak(samples))
            cause = f"Kaldi's WAV has 16 bits, so {self._audio.encoding} audio is rounded to those"
            self._warnings.once("rounded", cause)
            clipped = samples.clip(-1, (_FULL_SCALE - 1) / _FULL_SCALE)
            samples = np.rint(clipped * _FULL_SCALE).astype(np.int16)
        return samples.reshape(stop - first, self.shape[1])

    def _read_as_stored(self, first: int, stop: int, memory: Arena) -> Samples:
        return self._audio.read(self._first + first, self._first + stop, self._channel, memory)

    def _check_peak(self, peak: float) -> None:
        encoding = self._audio.encoding
        is_lossless = _LOSSLESS_ENCODING.search(encoding)
        if peak > (_MOST_LOSSLESS_PEAK if is_lossless else _MOST_LOSSY_PEAK):
            # The gain in the hint must also do for the blocks that have not been read yet.
            peak = max(_peak(self._read_as_stored(*span, Arena())) for span in self.spans())
            decibels = math.ceil(20 * math.log10(peak))
            raise UnusableUtterance(
                f"peaks at {peak:.3g} times full scale, so Kaldi's 16-bit WAV would clip it",
                "Compute features from the audio itself, or turn it down in wav.scp: "
                f"KEY ffmpeg -v error -i FILE -af volume=-{decibels}dB -f wav - |",
            )
        if peak > 1:
            cause = f"{encoding} audio peaks a little above full scale, and is clipped to that"
            self._warnings.once("clipped", cause)


def _peak(samples: Samples) -> float:
    peak = float(np.abs(samples).max(initial=0))
    if not math.isfinite(peak):
        raise BadAudio("its samples include NaN or infinity")
    return peak


PROGRAMS = [
    ExtractSegments.as_program("extract-segments", "WAV SEGMENTS OUT"),
    WavCopy.as_program("wav-copy", "WAV OUT"),
    WavToDuration.as_program("wav-to-duration", "WAV OUT"),
]
