"""Reverberation and noise, from recordings."""

import contextlib
import math
import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from featkit._audio.base import Audio
from featkit._corpus.index import IndexRequest, index_corpus
from featkit._corpus.indexed import RowReaders
from featkit._corpus.probes import is_folder_of_audio
from featkit._corpus.views import ProcessedAudio
from featkit._errors import DataError, JobError
from featkit._frontend.front_end import FrontEnd
from featkit._frontend.steps.resample import KaldiResampler
from featkit._frontend.steps.transforms import as_float_samples
from featkit._io.inputs import Inputs
from featkit._io.specifiers import to_bytes
from featkit._jit.arena import Arena
from featkit._options.job import ManifestOptions
from featkit._rows import Array, Span

_LONGEST_RESPONSE = 30  # seconds
_COMPARED_BYTES = 2**16


def power(samples: Array) -> float:
    """Not by BLAS, whose sum depends on its threads, and so on whether this is a worker."""
    return float(np.square(samples).sum()) / len(samples)


class _EffectRecordings:
    """Their first channels. A bad one is no utterance's fault, and is never skipped."""

    _argument: str

    def __init__(self, audio: str, allow_commands: bool, inputs: Inputs) -> None:
        keys = ManifestOptions(key_column="path" if is_folder_of_audio(audio) else "")
        settings = replace(FrontEnd()._settings, manifests=keys)
        try:
            self.listing = index_corpus(
                IndexRequest(audio, settings, allow_commands, advice=""), inputs
            )
            if not len(self.listing):
                raise DataError(f"{self.listing.places.audio} has no recordings")
        except DataError as error:
            raise self._fatal(error) from None
        self._readers = RowReaders(self.listing, settings)

    def _fatal(self, error: DataError) -> JobError:
        return JobError(f"{self._argument}: {error.message}", error.hint)

    def fingerprint(self) -> int:
        """Of the keys. For the audio, the starts of three files stand for all."""
        crc, count = self.listing.crc32, len(self.listing)
        for row in (0, count // 2, count - 1):
            name = self.listing.utterance(row).source.name
            with contextlib.suppress(OSError), open(to_bytes(name), "rb") as file:
                crc = zlib.crc32(file.read(_COMPARED_BYTES), crc)
        return crc

    def _read(self, row: int, rate: int, wanted: Callable[[int], Span]) -> Array:
        """The stretch that is `wanted` of so many samples at this rate."""
        reader = self._readers.own()
        if isinstance(cut := reader.cuts([row], is_ranged=True)[0], DataError):
            raise self._fatal(cut)
        audio: Audio = cut.audio
        origin, count = cut.extent[0], cut.length
        try:
            if audio.rate != rate and count:
                reader.pipeline(audio.rate)  # It refuses absurd rates.
                audio = ProcessedAudio(
                    audio, [KaldiResampler(audio.rate, rate)], cut.extent[:2], rate
                )
                origin, count = 0, audio.reach()
            if not count:
                raise DataError("it has no samples")
            first, stop = wanted(count)
            samples = as_float_samples(
                audio.read(origin + first, origin + stop, max(0, cut.extent[2]), Arena())
            )
            if not math.isfinite(power(samples)):
                raise DataError("its samples include NaN or infinity")
        except DataError as error:
            raise self._fatal(reader.blame(cut.utterance, error)) from None
        return samples


class Noises(_EffectRecordings):
    _argument = "noise"

    def add(self, samples: Array, rate: int, row: int, place: float, snr: float) -> None:
        """In place. `place` is from 0 to 1 in the noise, which goes round if it is the shorter."""

        def wanted(count: int) -> Span:
            first = int(place * max(0, count - len(samples) + 1))
            return first, min(count, first + len(samples))

        noise = self._read(row, rate, wanted)
        if len(noise) < len(samples):
            noise = np.resize(np.roll(noise, -int(place * len(noise))), len(samples))
        if strength := power(noise):
            samples += noise * np.float32(math.sqrt(power(samples) / strength / 10 ** (snr / 10)))


class ImpulseResponses(_EffectRecordings):
    _argument = "reverb"

    def apply(self, samples: Array, rate: int, row: int) -> Array:
        """The direct sound stays at its time, and the length and the power stay as they are."""

        def wanted(count: int) -> Span:
            if count > _LONGEST_RESPONSE * rate:
                raise DataError(f"it lasts {count / rate:.0f} s, and is no impulse response")
            return 0, count

        response = self._read(row, rate, wanted)
        if not response[peak := int(np.abs(response).argmax())]:
            name = f"{self.listing.places.audio}: {self.listing.key(row)}"
            raise JobError(f"{name} is silent, and no impulse response", "Remove it.")
        result = convolved(samples, response, peak)
        if strength := power(result):
            result *= np.float32(math.sqrt(power(samples) / strength))
        return result


def convolved(samples: Array, response: Array, first: int) -> Array:
    """As many of the convolution's values as there are samples, from the `first`: overlap-save."""
    taps, count = len(response), len(samples)
    size = 1 << (min(4 * taps, count + taps) - 1).bit_length()
    step = size - taps + 1
    padded = np.zeros(-(-count // step) * step + taps - 1, np.float32)
    kept = samples[: len(padded) - (lead := taps - 1 - first)]
    padded[lead : lead + len(kept)] = kept
    # With its usual norm, NumPy transforms float32 in float64, which takes twice as long.
    spectra = np.fft.rfft(sliding_window_view(padded, size)[::step], norm="ortho")
    spectra *= np.fft.rfft(response * np.float32(size), size, norm="ortho")
    return np.fft.irfft(spectra, size)[:, taps - 1 :].astype(np.float32).reshape(-1)[:count]
