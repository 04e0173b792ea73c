"""Additive noise and reverberation, from corpora of noises and of impulse responses."""

import contextlib
import math
import zlib
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from featkit._audio.clips import Clip
from featkit._corpus.clips import CorpusOptions
from featkit._corpus.index import IndexRequest
from featkit._corpus.indexed import IndexedCorpus
from featkit._corpus.opening import refuse_absurd_rate
from featkit._corpus.probes import is_folder_of_audio
from featkit._corpus.views import ProcessedAudio
from featkit._errors import DataError, JobError
from featkit._frontend.steps.resample import KaldiResampler
from featkit._frontend.steps.transforms import as_float_samples
from featkit._io.inputs import Inputs
from featkit._io.specifiers import to_bytes
from featkit._jit.arena import Arena
from featkit._options.job import ManifestOptions
from featkit._rows import Array

_MAX_RESPONSE_SECONDS = 30
_FINGERPRINTED_BYTES = 2**16  # of a file


class EffectRecordings:
    """The corpus that the keyword `noise` or `reverb` names. Only first channels are used.

    A bad recording here is not the fault of any utterance, so `skip_bad` never passes over it.
    """

    _keyword: str

    def __init__(self, audio: str, allow_commands: bool, inputs: Inputs) -> None:
        # Corpora of impulse responses often have the same file names in every subfolder.
        manifests = ManifestOptions(key_column="path" if is_folder_of_audio(audio) else "")
        request = IndexRequest(
            audio, CorpusOptions(manifests=manifests), allow_commands, hint_for_bad=""
        )
        try:
            self._corpus = IndexedCorpus(request, inputs)
            self.index = self._corpus.index
            if not len(self.index):
                raise DataError(f"{self.index.locator.audio} has no recordings")
        except DataError as error:
            raise self._fatal(error) from None

    def fingerprint(self) -> int:
        """A checksum of the keys and of the audio, for which the starts of three files stand."""
        crc = self.index.crc32
        count = len(self.index)
        for row in (0, count // 2, count - 1):
            name = self.index.utterance(row).source.name
            with contextlib.suppress(OSError), open(to_bytes(name), "rb") as file:
                crc = zlib.crc32(file.read(_FINGERPRINTED_BYTES), crc)
        return crc

    @contextlib.contextmanager
    def _opened(self, row: int, rate: int) -> Iterator[Clip]:
        """Lend a recording at this rate. Any error in the block gets its place, and is fatal."""
        try:
            listed = self._corpus.open(row)
        except DataError as error:
            raise self._fatal(error) from None
        try:
            # As a plain `Clip`, it is spared the checks of speech: a noise may well be silent.
            clip = Clip(listed.audio, listed.first, listed.stop, listed.channel)
            if clip.rate != rate and clip.length:
                refuse_absurd_rate(clip.rate)
                step = KaldiResampler(clip.rate, rate)
                resampled = ProcessedAudio(clip.audio, [step], (clip.first, clip.stop), rate)
                clip = clip.view(audio=resampled, first=0, stop=resampled.reach())
            if not clip.length:
                raise DataError("it has no samples")
            yield clip
        except DataError as error:
            raise self._fatal(self._corpus.blame(listed.utterance, error)) from None

    def _fatal(self, error: DataError) -> JobError:
        return JobError(f"{self._keyword}: {error.message}", error.hint)


class Noises(EffectRecordings):
    _keyword = "noise"

    def add(self, samples: Array, rate: int, row: int, place: float, snr: float) -> None:
        """Add the noise of a row to the samples, in place, at `snr` decibels below them.

        `place`, from 0 to 1, chooses where the noise starts. A noise that is too short repeats.
        """
        with self._opened(row, rate) as clip:
            first = clip.first + int(place * max(0, clip.length - len(samples) + 1))
            stop = min(clip.stop, first + len(samples))
            noise = _read_floats(Clip(clip.audio, first, stop, clip.channel))
        if len(noise) < len(samples):
            noise = np.resize(np.roll(noise, -int(place * len(noise))), len(samples))
        if noise_power := _power(noise):  # Digital silence adds nothing.
            gain = math.sqrt(_power(samples) / noise_power / 10 ** (snr / 10))
            samples += noise * np.float32(gain)


class ImpulseResponses(EffectRecordings):
    _keyword = "reverb"

    def reverberate(self, samples: Array, rate: int, row: int) -> Array:
        """Convolve the samples with the response of a row, keeping their length and their power.

        The result is moved back by the time of the response's peak. So the direct sound stays at
        its time, and any alignments still hold.
        """
        with self._opened(row, rate) as clip:
            if clip.length > _MAX_RESPONSE_SECONDS * rate:
                raise DataError(f"it lasts {clip.seconds:.0f} s, and is no impulse response")
            response = _read_floats(clip)
        peak = int(np.abs(response).argmax())
        if not response[peak]:
            name = f"{self.index.locator.audio}: {self.index.key(row)}"
            raise JobError(f"{name} is silent, and no impulse response", "Remove it.")
        result = _convolve(samples, response, first=peak)
        if result_power := _power(result):
            result *= np.float32(math.sqrt(_power(samples) / result_power))
        return result


def _read_floats(clip: Clip) -> Array:
    samples = as_float_samples(clip.read(Arena()))
    if not math.isfinite(_power(samples)):
        raise DataError("its samples include NaN or infinity")
    return samples


def _power(samples: Array) -> float:
    """The mean square. `np.dot` would use BLAS, whose sum depends on its number of threads."""
    return float(np.square(samples).sum()) / len(samples)


def _convolve(samples: Array, response: Array, first: int) -> Array:
    """Return `np.convolve(samples, response)[first:][: len(samples)]`, by overlap-save."""
    taps = len(response)
    count = len(samples)
    fft_size = 1 << (min(4 * taps, count + taps) - 1).bit_length()
    hop = fft_size - taps + 1  # The other values of each block are spoiled by wrapping round.
    blocks = -(-count // hop)

    padded = np.zeros(blocks * hop + taps - 1, np.float32)
    lead = taps - 1 - first
    needed = samples[: len(padded) - lead]
    padded[lead : lead + len(needed)] = needed

    # With its usual norm, NumPy transforms float32 in float64, which takes twice as long.
    spectra = np.fft.rfft(sliding_window_view(padded, fft_size)[::hop], norm="ortho")
    spectra *= np.fft.rfft(response * np.float32(fft_size), fft_size, norm="ortho")
    valid = np.fft.irfft(spectra, fft_size)[:, taps - 1 :]
    return valid.astype(np.float32).reshape(-1)[:count]
