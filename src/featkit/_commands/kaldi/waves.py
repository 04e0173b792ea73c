"""The programs that read audio and compute no features."""

import itertools
import math
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from featkit._audio.base import ALL_CHANNELS, Audio, BadAudio, Samples
from featkit._audio.recordings import RecordingUses
from featkit._audio.segments import MAX_OVERSHOOT_SECONDS
from featkit._audio.small_files import InMemoryAudio
from featkit._audio.sources import AudioSource
from featkit._audio.wav import SMALLEST_PLACEHOLDER_SIZE
from featkit._commands.kaldi.program import KaldiCall, KaldiProgramOptions, summary, tools
from featkit._commands.kaldi.sizes import NumberOutput
from featkit._corpus.lists import AnnotationRequest, CorpusLists, ErrorLocator, UnusableUtterance
from featkit._corpus.utterances import Utterance, UtteranceList
from featkit._errors import DataError, Filtered, UsageError, with_location
from featkit._frontend.resolver import resolve
from featkit._frontend.settings import ExtractionSettings
from featkit._io.replacing import AUDIO_ARCHIVE_FILE, AUDIO_INDEX_FILE, WAV_FILE
from featkit._io.specifiers import parse_rspecifier, parse_wspecifier
from featkit._jit.arena import Arena
from featkit._job.summaries import TableSummary
from featkit._options.declare import option, option_group
from featkit._rows import LONG_BYTES, Array, Rows
from featkit._run.audio import AudioReader
from featkit._run.cutter import Extent
from featkit._run.run import OVERFLOW, Batch, Destination, Result, Run
from featkit._run.screen import screened
from featkit._tables.ark_writer import ArkWriter
from featkit._tables.writer_base import EncodedArray, TableWriter, copy_rows
from featkit._tables.writers import SingleValueWriter

_HEADER = struct.Struct("<4sI8sIHHIIHH4sI")
# The highest peaks that are clipped to full scale. A lossy codec's noise lifts those of a loud
# recording above it, though the recording had none there, and every 16-bit decoder clips them.
_HIGHEST_PEAK, _HIGHEST_LOSSY_PEAK = 10 ** (0.1 / 20), 10 ** (3 / 20)
_LOSSLESS = re.compile("FLOAT|DOUBLE|PCM|WAVPACK", re.I)

# From an utterance, its audio, which of that is wanted, and memory that lasts as long as the batch.
Take = Callable[[Utterance[AudioSource], Audio, Extent, Arena], Any]


class _Rules(NamedTuple):
    """For segments. The times are in seconds."""

    shortest: float = 0
    overshoot: float = MAX_OVERSHOOT_SECONDS
    too_short: Callable[[str], DataError] = Filtered


class _WaveReader(AudioReader):
    def __init__(
        self,
        take: Take,
        rules: _Rules,
        run: Run,
        places: ErrorLocator,
        uses: RecordingUses,
        settings: ExtractionSettings,
    ) -> None:
        super().__init__(run, places, uses, settings, None, rules.overshoot)
        self._take, self._too_short = take, rules.too_short

    def _each(
        self, batch: Batch, ahead: Sequence[Audio | None], samples: Arena, _: Arena
    ) -> list[Result]:
        results, room = [], OVERFLOW * self.batch_bytes
        for utterance, opened in zip(batch, ahead, strict=True):
            try:
                audio, segment = self._cutter.open(utterance, opened)
                first, stop, _channel = extent = self._cutter.extent(segment, audio)
                value = self._take(utterance, audio, extent, samples)
                results.append(
                    Result(utterance, value, audio, 0, (stop - first) / audio.rate, audio.rate)
                )
            except DataError as error:
                cause = self._too_short(error.message) if isinstance(error, Filtered) else error
                results.append(Result(utterance, cause.with_traceback(None)))
            if (room := room - getattr(results[-1].value, "nbytes", 0)) <= 0:
                break
        return results


def _feed(
    run: Run,
    audio: str,
    segments: str | None,
    take: Take,
    destination: Destination,
    *,
    is_lone: bool = False,
    rules: _Rules | None = None,
) -> None:
    access, rules = run.begin(), rules or _Rules()
    settings = resolve(
        None, (), {"min_segment_length": rules.shortest}, run.inputs, allow_commands=False
    )
    if is_lone:
        listed = UtteranceList([[Utterance("the audio", _lone(run, audio))]])
        places, streamed = ErrorLocator(audio, ""), None
    else:
        corpus = CorpusLists(
            parse_rspecifier(audio), segments, access, settings.manifests, AnnotationRequest()
        )
        is_stream, chunks = corpus.start()
        listed = UtteranceList(() if is_stream else screened(run, corpus, chunks))
        places, streamed = corpus.places, corpus.located(chunks, None) if is_stream else None
    reader = _WaveReader(take, rules, run, places, listed.uses, settings)
    utterances = itertools.chain.from_iterable(streamed) if streamed else listed
    run.feed(reader.split(utterances), reader, destination)


def _lone(run: Run, name: str) -> AudioSource:
    try:
        return AudioSource(name).located(run.inputs.guard)
    except DataError as error:
        raise with_location(error, name) from None


class _Wave(Rows):
    """16-bit samples, with a column for each channel."""

    dtype = np.dtype("<i2")

    def __init__(self, run: Run, audio: Audio, first: int, stop: int, channel: int) -> None:
        self._run, self._audio, self._first = run, audio, first
        self._channel = 0 if audio.channels == 1 else ALL_CHANNELS if channel < 0 else channel
        self.shape = stop - first, audio.channels if self._channel == ALL_CHANNELS else 1

    def read(self, first: int, stop: int, arena: Arena | None = None) -> Array:
        samples = self._as_stored(first, stop, arena or Arena())
        if samples.itemsize > 2:
            self._check_peak(_peak(samples))
            cause = f"Kaldi's WAV has 16 bits, so {self._audio.encoding} audio is rounded to those"
            self._run.warnings.once("rounded", cause)
            samples = np.rint(samples.clip(-1, 32767 / 32768) * 32768).astype(np.int16)
        return samples.reshape(stop - first, self.shape[1])

    def _as_stored(self, first: int, stop: int, arena: Arena) -> Samples:
        return self._audio.read(self._first + first, self._first + stop, self._channel, arena)

    def _check_peak(self, peak: float) -> None:
        encoding = self._audio.encoding
        if peak > (_HIGHEST_PEAK if _LOSSLESS.search(encoding) else _HIGHEST_LOSSY_PEAK):
            # The remedy must also do for the blocks that have not been read yet.
            peak = max(_peak(self._as_stored(*span, Arena())) for span in self.spans())
            decibels = math.ceil(20 * math.log10(peak))
            raise UnusableUtterance(
                f"peaks at {peak:.3g} times full scale, so Kaldi's 16-bit WAV would clip it",
                "Compute features from the audio itself, or turn it down in wav.scp: "
                f"KEY ffmpeg -v error -i FILE -af volume=-{decibels}dB -f wav - |",
            )
        if peak > 1:
            cause = f"{encoding} audio peaks a little above full scale, and is clipped to that"
            self._run.warnings.once("clipped", cause)


def _peak(samples: Samples) -> float:
    if not math.isfinite(peak := float(np.abs(samples).max(initial=0))):
        raise BadAudio("its samples include NaN or infinity")
    return peak


class _Waves:
    """The destination of WAV files, in an archive or alone."""

    def __init__(self, run: Run, name: str, *, is_lone: bool = False) -> None:
        self._run, specifier = run, parse_wspecifier(name)
        self._writer: TableWriter = (
            SingleValueWriter(run.outputs, name, WAV_FILE)
            if is_lone
            else ArkWriter(run.outputs, specifier, AUDIO_ARCHIVE_FILE, AUDIO_INDEX_FILE)
        )
        if specifier.text:
            raise UsageError("audio has no text form", "Drop the ,t.")

    def samples(self, _: object, audio: Audio, extent: Extent, arena: Arena) -> Array | Rows:
        wave = _Wave(self._run, audio, *extent)
        if not wave.size:
            raise UnusableUtterance("has no samples")
        if wave.nbytes + _HEADER.size >= SMALLEST_PLACEHOLDER_SIZE:
            raise UnusableUtterance(
                "is too long for a WAV file in an archive", "Cut it with segments."
            )
        is_long = wave.nbytes > LONG_BYTES and not isinstance(audio, InMemoryAudio)
        return wave if is_long else wave.read(0, wave.shape[0], arena)

    def prepare(self, results: list[Result]) -> None:
        pass

    def take(self, results: list[Result]) -> None:
        self._writer.write([(x.utterance.key, _as_file(x)) for x in results])

    def take_long(self, result: Result) -> None:
        with self._writer.reserve(result.utterance.key, _as_file(result), self._run.spool) as fill:
            copy_rows(result.value, fill, self._run.pool.map)


def _as_file(result: Result) -> EncodedArray:
    size, channels, rate = result.value.nbytes, result.value.shape[1], result.rate
    form = 16, 1, channels, rate, 2 * channels * rate, 2 * channels, 16
    return EncodedArray(
        _HEADER.pack(b"RIFF", size + 36, b"WAVEfmt ", *form, b"data", size), result.value
    )


@option_group
class ExtractSegments(KaldiProgramOptions):
    """Cut audio by a segments file, into an archive of WAV files."""

    min_segment_length: float = option(
        0.1, "Under so many seconds, a segment is bad; if this is given, only left out.", low=0
    )
    max_overshoot: float = option(0.5, "Seconds by which one may end too late.", low=0, high=1e9)

    def run(self, call: KaldiCall) -> TableSummary:
        audio, segments, output = call.arguments

        def take(cut: Utterance[AudioSource], audio: Audio, extent: Extent, arena: Arena) -> Any:
            if extent[2] < 0 and audio.channels > 1:
                hint = "Name one, from 0, in the fifth column."
                raise UnusableUtterance(f"is cut from {audio.channels} channels", hint)
            return waves.samples(cut, audio, extent, arena)

        with call.running() as run:
            waves = _Waves(run, output)
            too_short = Filtered if "min_segment_length" in call.given else _too_short
            rules = _Rules(self.min_segment_length, self.max_overshoot, too_short)
            _feed(run, audio, segments, take, waves, rules=rules)
        return summary(run)


def _too_short(cause: str) -> UnusableUtterance:
    return UnusableUtterance(
        f"is too short: {cause}", "Give that option to leave such segments out."
    )


@option_group
class WavCopy(KaldiProgramOptions):
    """Copy audio into an archive of WAV files, or with plain names one recording to one file."""

    def run(self, call: KaldiCall) -> TableSummary:
        audio, output = call.arguments
        with call.running() as run:
            waves = _Waves(run, output, is_lone=call.is_lone)
            _feed(run, audio, None, waves.samples, waves, is_lone=call.is_lone)
        return summary(run)


@option_group
class WavToDuration(KaldiProgramOptions):
    """Write the seconds that each recording lasts."""

    read_entire_file: bool = option(False, "No header is taken on trust, with this or without.")

    def run(self, call: KaldiCall) -> TableSummary:
        def seconds(_: object, audio: Audio, extent: Extent, __: Arena) -> float:
            return float(np.float32(extent[1] - extent[0]) / np.float32(audio.rate))  # as Kaldi's

        with call.running() as run:
            _feed(run, call.arguments[0], None, seconds, NumberOutput(run, call.arguments[1]))
        return summary(run)


PROGRAMS = tools(
    ("extract-segments WAV SEGMENTS OUT", ExtractSegments),
    ("wav-copy WAV OUT", WavCopy),
    ("wav-to-duration WAV OUT", WavToDuration),
)
