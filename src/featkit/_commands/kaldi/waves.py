"""The programs that read audio and compute no features."""

import itertools
import math
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from featkit._audio.base import EVERY, Audio, BadAudio, Samples
from featkit._audio.recordings import Uses
from featkit._audio.small_files import InMemory
from featkit._audio.sources import Source
from featkit._audio.wav import UNKNOWN_FROM
from featkit._commands.kaldi.base import Call, ToolOptions, summary, tools
from featkit._commands.kaldi.sizes import Numbers
from featkit._errors import DataError, Filtered, UsageError, located
from featkit._inputs.corpus import Corpus, Places, Unfit
from featkit._inputs.extras import Wanted
from featkit._inputs.segments import MAX_OVERSHOOT_SECONDS
from featkit._inputs.utterances import Utterance, UtteranceList
from featkit._native.arena import Arena
from featkit._options.declare import group, option
from featkit._rows import LONG_BYTES, Array, Rows
from featkit._run.audio import AudioReader
from featkit._run.configs import resolve
from featkit._run.cutter import Extent
from featkit._run.run import OVERFLOW, Batch, Destination, Result, Run
from featkit._run.screen import screened
from featkit._run.settings import Settings
from featkit._run.summaries import TableSummary
from featkit._streams.names import parse_read, parse_write
from featkit._streams.replacing import AUDIO_ARCHIVE, AUDIO_INDEX, WAV
from featkit._tables.ark import ArkWriter
from featkit._tables.base import Layout, TableWriter, copy
from featkit._tables.writers import LoneWriter

_HEADER = struct.Struct("<4sI8sIHHIIHH4sI")
# The highest peaks that are clipped to full scale. A lossy codec's noise lifts those of a loud
# recording above it, though the recording had none there, and every 16-bit decoder clips them.
_HIGHEST_PEAK, _HIGHEST_LOSSY_PEAK = 10 ** (0.1 / 20), 10 ** (3 / 20)
_LOSSLESS = re.compile("FLOAT|DOUBLE|PCM|WAVPACK", re.I)

# From an utterance, its audio, which of that is wanted, and memory that lasts as long as the batch.
Take = Callable[[Utterance[Source], Audio, Extent, Arena], Any]


class _Rules(NamedTuple):
    """For segments. The times are in seconds."""

    shortest: float = 0
    overshoot: float = MAX_OVERSHOOT_SECONDS
    too_short: Callable[[str], DataError] = Filtered


class _Reader(AudioReader):
    def __init__(
        self, take: Take, rules: _Rules, run: Run, places: Places, uses: Uses, settings: Settings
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
        places, streamed = Places(audio, ""), None
    else:
        corpus = Corpus(parse_read(audio), segments, access, settings.manifests, Wanted())
        is_stream, chunks = corpus.start()
        listed = UtteranceList(() if is_stream else screened(run, corpus, chunks))
        places, streamed = corpus.places, corpus.located(chunks, None) if is_stream else None
    reader = _Reader(take, rules, run, places, listed.uses, settings)
    utterances = itertools.chain.from_iterable(streamed) if streamed else listed
    run.feed(reader.split(utterances), reader, destination)


def _lone(run: Run, name: str) -> Source:
    try:
        return Source(name).located(run.inputs.guard)
    except DataError as error:
        raise located(error, name) from None


class _Wave(Rows):
    """16-bit samples, with a column for each channel."""

    dtype = np.dtype("<i2")

    def __init__(self, run: Run, audio: Audio, first: int, stop: int, channel: int) -> None:
        self._run, self._audio, self._first = run, audio, first
        self._channel = 0 if audio.channels == 1 else EVERY if channel < 0 else channel
        self.shape = stop - first, audio.channels if self._channel == EVERY else 1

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
            raise Unfit(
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
        self._run, specifier = run, parse_write(name)
        self._writer: TableWriter = (
            LoneWriter(run.outputs, name, WAV)
            if is_lone
            else ArkWriter(run.outputs, specifier, AUDIO_ARCHIVE, AUDIO_INDEX)
        )
        if specifier.text:
            raise UsageError("audio has no text form", "Drop the ,t.")

    def samples(self, _: object, audio: Audio, extent: Extent, arena: Arena) -> Array | Rows:
        wave = _Wave(self._run, audio, *extent)
        if not wave.size:
            raise Unfit("has no samples")
        if wave.nbytes + _HEADER.size >= UNKNOWN_FROM:
            raise Unfit("is too long for a WAV file in an archive", "Cut it with segments.")
        is_long = wave.nbytes > LONG_BYTES and not isinstance(audio, InMemory)
        return wave if is_long else wave.read(0, wave.shape[0], arena)

    def prepare(self, results: list[Result]) -> None:
        pass

    def take(self, results: list[Result]) -> None:
        self._writer.write([(x.utterance.key, _as_file(x)) for x in results])

    def take_long(self, result: Result) -> None:
        with self._writer.reserve(result.utterance.key, _as_file(result), self._run.spool) as fill:
            copy(result.value, fill, self._run.pool.map)


def _as_file(result: Result) -> Layout:
    size, channels, rate = result.value.nbytes, result.value.shape[1], result.rate
    form = 16, 1, channels, rate, 2 * channels * rate, 2 * channels, 16
    return Layout(_HEADER.pack(b"RIFF", size + 36, b"WAVEfmt ", *form, b"data", size), result.value)


@group
class ExtractSegments(ToolOptions):
    """Cut audio by a segments file, into an archive of WAV files."""

    min_segment_length: float = option(
        0.1, "Under so many seconds, a segment is bad; if this is given, only left out.", low=0
    )
    max_overshoot: float = option(0.5, "Seconds by which one may end too late.", low=0, high=1e9)

    def run(self, call: Call) -> TableSummary:
        audio, segments, output = call.arguments

        def take(cut: Utterance[Source], audio: Audio, extent: Extent, arena: Arena) -> Any:
            if extent[2] < 0 and audio.channels > 1:
                hint = "Name one, from 0, in the fifth column."
                raise Unfit(f"is cut from {audio.channels} channels", hint)
            return waves.samples(cut, audio, extent, arena)

        with call.running() as run:
            waves = _Waves(run, output)
            too_short = Filtered if "min_segment_length" in call.given else _too_short
            rules = _Rules(self.min_segment_length, self.max_overshoot, too_short)
            _feed(run, audio, segments, take, waves, rules=rules)
        return summary(run)


def _too_short(cause: str) -> Unfit:
    return Unfit(f"is too short: {cause}", "Give that option to leave such segments out.")


@group
class WavCopy(ToolOptions):
    """Copy audio into an archive of WAV files, or with plain names one recording to one file."""

    def run(self, call: Call) -> TableSummary:
        audio, output = call.arguments
        with call.running() as run:
            waves = _Waves(run, output, is_lone=call.is_lone)
            _feed(run, audio, None, waves.samples, waves, is_lone=call.is_lone)
        return summary(run)


@group
class WavToDuration(ToolOptions):
    """Write the seconds that each recording lasts."""

    read_entire_file: bool = option(False, "No header is taken on trust, with this or without.")

    def run(self, call: Call) -> TableSummary:
        def seconds(_: object, audio: Audio, extent: Extent, __: Arena) -> float:
            return float(np.float32(extent[1] - extent[0]) / np.float32(audio.rate))  # as Kaldi's

        with call.running() as run:
            _feed(run, call.arguments[0], None, seconds, Numbers(run, call.arguments[1]))
        return summary(run)


TOOLS = tools(
    ("extract-segments WAV SEGMENTS OUT", ExtractSegments),
    ("wav-copy WAV OUT", WavCopy),
    ("wav-to-duration WAV OUT", WavToDuration),
)
