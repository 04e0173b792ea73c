"""Augmentation of audio: speed, crop, reverberation, noise, gain, and the user's `transform`.

They apply in that order, in three stages:

    select     Speed and crop are views of the clip, so only the samples of a crop are ever read.
    conform    The samples become floats at the target's rate, of exactly a crop's length.
    apply      The rest changes those samples.

All that is random for an utterance is drawn beforehand, as a `WaveformDraw`, from its key and the
times that it has been served. So the sampler can tell each length without loading anything.
"""

import contextlib
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from featkit._audio.base import Samples
from featkit._corpus.clips import CorpusClip
from featkit._corpus.live import AudioInput, audio_name
from featkit._corpus.views import ProcessedAudio
from featkit._errors import DataError, UsageError
from featkit._frontend.steps.resample import RESAMPLERS, KaldiResampler
from featkit._frontend.steps.transforms import as_float_samples
from featkit._io.inputs import Inputs
from featkit._rows import Array
from featkit.training._augment import SeededAugmentor, noting_record
from featkit.training._datasets.audio_target import RateRules
from featkit.training._datasets.noise import EffectRecordings, ImpulseResponses, Noises
from featkit.training._seeding import KeyedRandom

# Speeds are whole thousandths. The speed 0.9 is a resampling from 900 to 1000 samples.
_USUAL_SPEED = 1000
_NO_RECORDING = -1  # what `KeyedRandom.choice` gives when it chooses nothing
# A `transform` whose result is so many times louder than full scale and than its input has
# probably scaled the samples to 16 bits.
_ABSURD_GAIN = 100


@dataclass(frozen=True, kw_only=True)
class WaveformOptions:
    """The keywords of `AudioDataset` for augmentation. docs/training.md says what each does."""

    speed: float | Sequence[float] | str = 1
    speed_prob: float = 1.0
    crop: float | None = None
    reverb: AudioInput | None = None
    reverb_prob: float = 0.5
    noise: AudioInput | None = None
    snr: float | Sequence[float] = (10, 20)
    noise_prob: float = 0.5
    gain: float | Sequence[float] = 0
    gain_prob: float = 1.0
    transform: Any = None

    def probabilities(self) -> dict[str, float]:
        return {
            "speed_prob": self.speed_prob,
            "reverb_prob": self.reverb_prob,
            "noise_prob": self.noise_prob,
            "gain_prob": self.gain_prob,
        }


class WaveformDraw(NamedTuple):
    """What has been drawn for one utterance, the one time that it is served."""

    times_served: int
    speed: int  # in thousandths
    crop_place: float  # from 0 to 1
    response_row: int  # or _NO_RECORDING
    noise_row: int  # or _NO_RECORDING
    noise_place: float  # from 0 to 1
    snr_db: float
    gain_db: float


class WaveformAugmenter:
    """Draws and applies the augmentation that some `WaveformOptions` ask for."""

    def __init__(self, options: WaveformOptions, seed: int) -> None:
        # The last is the speed of an utterance for which none is chosen, whose choice is -1.
        self._speeds = np.array([*_parse_speeds(options.speed), _USUAL_SPEED])
        self._snr_range = _parse_decibels("snr", options.snr)
        self._gain_range = _parse_decibels("gain", options.gain)
        for keyword, probability in options.probabilities().items():
            _check_number(keyword, probability, 0, 1)
        if options.crop is not None:
            _check_number("crop", options.crop, 0.001, 86400)
        self._transform = None
        if options.transform is not None:
            self._transform = SeededAugmentor(options.transform, "transform")

        self._options = options
        self._seed = seed
        self._noises: Noises | None = None
        self._responses: ImpulseResponses | None = None
        self.crop_seconds = options.crop or 0  # 0 for no crop
        self.changes_speed = bool((self._speeds != _USUAL_SPEED).any())

    def open_recordings(self, allow_commands: bool, inputs: Inputs) -> None:
        """List the corpora of `noise` and `reverb`."""
        noise = self._options.noise
        if noise is not None:
            self._noises = Noises(audio_name(noise), allow_commands, inputs)
        reverb = self._options.reverb
        if reverb is not None:
            self._responses = ImpulseResponses(audio_name(reverb), allow_commands, inputs)

    # Drawing, and the lengths that follow from it

    def draw(self, key_hashes: Array, times_served: Array) -> list[WaveformDraw]:
        """Draw for each utterance of a batch."""
        options = self._options
        random = KeyedRandom(self._seed, key_hashes, times_served)

        def between(purpose: str, low: float, high: float) -> Array:
            return low + (high - low) * random.uniform(purpose)

        def row_of(purpose: str, recordings: EffectRecordings | None, probability: float) -> Array:
            if recordings is None:
                return np.full(len(times_served), _NO_RECORDING)
            return random.choice(purpose, len(recordings.index), probability)

        has_gain = random.uniform("gain") < options.gain_prob
        columns = (  # in the order of the fields
            times_served,
            self._draw_speeds(random),
            random.uniform("crop"),
            row_of("reverb", self._responses, options.reverb_prob),
            row_of("noise", self._noises, options.noise_prob),
            random.uniform("place"),
            between("snr", *self._snr_range),
            between("decibels", *self._gain_range) * has_gain,
        )
        return list(map(WaveformDraw, *(column.tolist() for column in columns)))

    def _draw_speeds(self, random: KeyedRandom) -> Array:
        return self._speeds[random.choice("speed", len(self._speeds) - 1, self._options.speed_prob)]

    def selected_lengths(
        self, lengths: Array, rules: RateRules, key_hashes: Array, times_served: Array
    ) -> Array:
        """Predict for many utterances what `select` leaves of them, if a crop is filled up."""
        if self.crop_seconds:
            return np.full(len(lengths), self._crop_length_at_input(rules))
        if not self.changes_speed:
            return lengths
        speeds = self._draw_speeds(KeyedRandom(self._seed, key_hashes, times_served))
        at_speed = -(-lengths * _USUAL_SPEED // speeds)
        is_usable = (rules.min_samples <= at_speed) & (at_speed <= rules.max_samples)
        return np.where(is_usable, at_speed, lengths)

    def conformed_length(self, selected_length: Any, rules: RateRules) -> Any:
        """Predict the length that `conform` gives, for a number or an array of them."""
        if self.crop_seconds:
            return self.crop_length(rules)
        return KaldiResampler(rules.input_rate, rules.output_rate).count(selected_length)

    def crop_length(self, rules: RateRules) -> int:
        """The samples of a crop at the target's rate."""
        return round(self.crop_seconds * rules.output_rate)

    def _crop_length_at_input(self, rules: RateRules) -> int:
        """The samples to read for a crop: enough to give `crop_length` once they are resampled."""
        return -(-self.crop_length(rules) * rules.input_rate // rules.output_rate)

    # The three stages

    def select(
        self, clip: CorpusClip, rules: RateRules, draw: WaveformDraw
    ) -> tuple[CorpusClip, int]:
        """Return the clip at its speed and cropped, and the sample at which the crop starts."""
        if draw.speed != _USUAL_SPEED:
            step = KaldiResampler(draw.speed, _USUAL_SPEED)
            length = step.count(clip.length)
            # A speed must not make a valid utterance too short or too long for the target.
            if self.crop_seconds or rules.min_samples <= length <= rules.max_samples:
                at_speed = ProcessedAudio(clip.audio, [step], (clip.first, clip.stop), clip.rate)
                clip = clip.view(audio=at_speed, first=0, stop=length)
        if not self.crop_seconds:
            return clip, 0
        wanted = self._crop_length_at_input(rules)
        if clip.length <= wanted:
            return clip, 0
        start = int(draw.crop_place * (clip.length - wanted + 1))
        return clip.crop(start, start + wanted), start

    def changes_samples(self, draw: WaveformDraw) -> bool:
        """Whether `select` is not enough. If it is, features come straight from the clip."""
        has_recording = draw.response_row != _NO_RECORDING or draw.noise_row != _NO_RECORDING
        return bool(has_recording or draw.gain_db or self._transform or self.crop_seconds)

    def conform(self, stored: Samples, rules: RateRules, length: int) -> Array:
        """Return a new array of floats at the target's rate. Audio too short for a crop repeats."""
        samples = stored
        if rules.input_rate != rules.output_rate:
            samples = RESAMPLERS[rules.resampler](rules.input_rate, rules.output_rate).whole(stored)
        samples = as_float_samples(samples)
        if samples is stored or len(samples) != length:
            return np.resize(samples, length)  # It copies, and repeats if need be.
        return samples

    def apply(self, samples: Array, rate: int, draw: WaveformDraw, key: str) -> Array:
        """Apply reverberation, noise, gain and `transform`. It may write to the samples."""
        if self._responses and draw.response_row != _NO_RECORDING:
            samples = self._responses.reverberate(samples, rate, draw.response_row)
        if self._noises and draw.noise_row != _NO_RECORDING:
            self._noises.add(samples, rate, draw.noise_row, draw.noise_place, draw.snr_db)
        if draw.gain_db:
            samples *= np.float32(10 ** (draw.gain_db / 20))
        if not self._transform:
            return samples
        max_peak = _ABSURD_GAIN * max(1, np.abs(samples).max())  # The function may work in place.
        purpose = self._seed, "transform", draw.times_served, key
        with noting_record(key, "transform"):
            result = self._transform(purpose, samples, rate)
        return _checked_transform_result(result, key, max_peak)

    # What a loader's state stores

    def identity(self) -> list[object]:
        """All that decides the draws. It is part of a stored fingerprint, so it must not change."""
        corpora = [x and x.index.crc32 for x in (self._noises, self._responses)]
        probabilities = self._options.probabilities().values()
        amounts = *self._snr_range, *self._gain_range, *probabilities, self.crop_seconds
        return [self._speeds.tolist(), corpora, list(map(float, amounts))]

    def named_settings(self) -> dict[str, object]:
        return {
            **{keyword: float(value) for keyword, value in self._options.probabilities().items()},
            "crop": float(self.crop_seconds),
            "speed": ascii(self._speeds.tolist()),
            "snr": ascii(self._snr_range),
            "gain": ascii(self._gain_range),
            "noise": self._noises and self._noises.fingerprint(),
            "reverb": self._responses and self._responses.fingerprint(),
            "transform": bool(self._transform),
        }


def _checked_transform_result(result: object, key: str, max_peak: float) -> Array:
    if isinstance(result, tuple):
        raise UsageError(f"transform gave a tuple for {key}", "Return only the samples.")
    samples = np.asarray(result)
    if samples.ndim != 1 or samples.dtype.kind != "f" or not len(samples):
        found = f"{samples.dtype} {samples.shape}"
        raise UsageError(f"transform must give one row of floats, not {found}, as for {key}")
    peak = np.abs(samples).max()
    if not np.isfinite(peak):
        raise DataError("transform has made NaN or infinity of it")
    if peak > max_peak:
        raise UsageError(f"transform gave samples up to {peak:g} for {key}", "Full scale is 1.")
    return np.ascontiguousarray(samples, np.float32)


def _parse_speeds(given: float | Sequence[float] | str) -> list[int]:
    """Return the speeds in thousandths. Text such as "0.9,1.1" is taken as for `--speed`."""
    values = given
    if isinstance(given, str):
        with contextlib.suppress(ValueError):  # The check below explains it.
            values = tuple(map(float, given.split(",")))
    speeds = _parse_numbers("speed", values, 0.5, 2)
    if any(round(speed, 3) != speed for speed in speeds):
        raise UsageError(f"speed has up to three decimals, not {given}")
    return [round(speed * _USUAL_SPEED) for speed in speeds]


def _parse_decibels(keyword: str, given: float | Sequence[float]) -> tuple[float, float]:
    """Return the least and the most. One number is both."""
    ends = _parse_numbers(keyword, given, -200, 200)
    if len(ends) > 2 or ends[0] > ends[-1]:
        raise UsageError(f"{keyword} is decibels, or the least and the most, not {given!r:.60}")
    return ends[0], ends[-1]


def _parse_numbers(keyword: str, given: Any, low: float, high: float) -> list[float]:
    values = list(given) if np.ndim(given) == 1 else [given]
    if not values or not all(_is_within(value, low, high) for value in values):
        raise UsageError(f"{keyword} must be from {low:g} to {high:g}, not {given!r:.60}")
    return list(map(float, values))


def _check_number(keyword: str, given: object, low: float, high: float) -> None:
    if not _is_within(given, low, high):
        raise UsageError(
            f"{keyword} must be one number from {low:g} to {high:g}, not {given!r:.60}"
        )


def _is_within(value: object, low: float, high: float) -> bool:
    return isinstance(value, numbers.Real) and low <= float(value) <= high
