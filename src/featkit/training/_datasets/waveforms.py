"""What happens to an utterance's samples in one turn: speed, crop, reverberation, noise, gain."""

import bisect
import contextlib
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from featkit._audio.base import Samples
from featkit._corpus.indexed import OpenedRow
from featkit._corpus.views import ProcessedAudio
from featkit._errors import DataError, UsageError
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.steps.resample import RESAMPLERS, KaldiResampler
from featkit._frontend.steps.transforms import as_float_samples
from featkit._io.specifiers import PathName
from featkit._rows import Array
from featkit.training._augment import SeededAugmentor
from featkit.training._datasets.noise import ImpulseResponses, Noises
from featkit.training._datasets.skips import naming
from featkit.training._seeding import KeyedRandom

_USUAL = 1000  # A speed is in thousandths.
_ABSURD_GAIN = 100  # over full scale, or over what a transform was given


@dataclass(frozen=True, kw_only=True)
class WaveformOptions:
    speed: float | Sequence[float] | str = 1
    speed_prob: float = 1.0
    crop: float | None = None
    reverb: PathName | None = None
    reverb_prob: float = 0.5
    noise: PathName | None = None
    snr: float | Sequence[float] = (10, 20)
    noise_prob: float = 0.5
    gain: float | Sequence[float] = 0
    gain_prob: float = 1.0
    transform: Any = None


class WaveformDraw(NamedTuple):
    """What has been drawn for one utterance. A recording is a row, or -1 for none."""

    speed: int
    crop_place: float
    response: int
    noise: int
    noise_place: float
    snr: float
    gain: float


def _numbers(name: str, value: Any, low: float, high: float) -> list[float]:
    values = list(value) if np.ndim(value) == 1 else [value]
    if not values or not all(
        isinstance(x, numbers.Real) and low <= float(x) <= high for x in values
    ):
        raise UsageError(f"{name} must be from {low:g} to {high:g}, not {value!r:.60}")
    return [*map(float, values)]


def _check_number(name: str, value: Any, low: float, high: float) -> None:
    if not (isinstance(value, numbers.Real) and low <= float(value) <= high):
        raise UsageError(f"{name} must be one number from {low:g} to {high:g}, not {value!r:.60}")


def _range(name: str, value: Any) -> tuple[float, float]:
    if len(ends := _numbers(name, value, -200, 200)) > 2 or ends[0] > ends[-1]:
        raise UsageError(f"{name} is decibels, or the least and the most, not {value!r:.60}")
    return ends[0], ends[-1]


class WaveformAugmenter:
    noises: Noises | None = None
    responses: ImpulseResponses | None = None

    def __init__(self, options: WaveformOptions, seed: int) -> None:
        self.options, self._seed = options, seed
        self._fitting: dict[int, tuple[int, float]] = {}
        if isinstance(given := options.speed, str):
            with contextlib.suppress(ValueError):
                given = tuple(map(float, given.split(",")))
        speeds = _numbers("speed", given, 0.5, 2)
        if any(round(x, 3) != x for x in speeds):
            raise UsageError(f"speed has up to three decimals, not {options.speed}")
        self._speeds = np.array([*(round(x * _USUAL) for x in speeds), _USUAL])
        self._snr, self._gain = _range("snr", options.snr), _range("gain", options.gain)
        for name in ("speed_prob", "reverb_prob", "noise_prob", "gain_prob"):
            _check_number(name, getattr(options, name), 0, 1)
        if options.crop is not None:
            _check_number("crop", options.crop, 0.001, 86400)
        function = options.transform
        self._transform = None if function is None else SeededAugmentor(function, "transform")
        self.changes_speed = bool((self._speeds != _USUAL).any())

    def facts(self) -> list[object]:
        """All that decides what is drawn."""
        options, lists = (
            self.options,
            [x and x.listing.crc32 for x in (self.noises, self.responses)],
        )
        shares = options.speed_prob, options.reverb_prob, options.noise_prob, options.gain_prob
        sizes = *self._snr, *self._gain, *shares, options.crop or 0
        return [self._speeds.tolist(), lists, [*map(float, sizes)]]

    def settings(self) -> dict[str, Any]:
        options = self.options
        names = "speed_prob", "reverb_prob", "noise_prob", "gain_prob", "crop"
        return {name: float(getattr(options, name) or 0) for name in names} | {
            "speed": ascii(self._speeds.tolist()),
            "snr": ascii(self._snr),
            "gain": ascii(self._gain),
            "noise": self.noises and self.noises.fingerprint(),
            "reverb": self.responses and self.responses.fingerprint(),
            "transform": bool(self._transform),
        }

    def _fits(self, counts: Any, pipeline: Pipeline) -> Any:
        """Of a count or an array of them. A speed must not make a sound utterance a bad one."""
        if (rate := pipeline.input_rate) not in self._fitting:
            longest = pipeline.longest
            least = bisect.bisect_left(range(longest or 2**31), 1, key=pipeline.frame_count)
            self._fitting[rate] = least, longest or math.inf
        least, most = self._fitting[rate]
        return (least <= counts) & (counts <= most)

    def _drawn_speeds(self, dice: KeyedRandom) -> Array:
        return self._speeds[dice.choice("speed", len(self._speeds) - 1, self.options.speed_prob)]

    def turns(self, hashes: Array, turns: Array) -> list[WaveformDraw]:
        dice, options = KeyedRandom(self._seed, hashes, turns), self.options

        def between(name: str, low: float, high: float) -> Array:
            return low + (high - low) * dice.uniform(name)

        def one_of(name: str, some: Noises | ImpulseResponses | None, probability: float) -> Array:
            return (
                dice.choice(name, len(some.listing), probability)
                if some
                else np.full(len(turns), -1)
            )

        gains = between("decibels", *self._gain) * (dice.uniform("gain") < options.gain_prob)
        columns = (
            *(self._drawn_speeds(dice), dice.uniform("crop")),
            one_of("reverb", self.responses, options.reverb_prob),
            one_of("noise", self.noises, options.noise_prob),
            *(dice.uniform("place"), between("snr", *self._snr), gains),
        )
        return list(map(WaveformDraw, *(column.tolist() for column in columns)))

    def counts(self, counts: Array, pipeline: Pipeline, hashes: Array, turns: Array) -> Array:
        """The samples that `cut` leaves of so many at the pipeline's input, with any repeats."""
        if self.options.crop:
            return np.full(len(counts), self._cropped(pipeline))
        if not self.changes_speed:
            return counts
        changed = -(-counts * _USUAL // self._drawn_speeds(KeyedRandom(self._seed, hashes, turns)))
        return np.where(self._fits(changed, pipeline), changed, counts)

    def _cropped(self, pipeline: Pipeline) -> int:
        """At the input's rate, enough for the crop at the front end's."""
        rate = pipeline.options.sample_frequency or pipeline.input_rate
        return -(-round((self.options.crop or 0) * rate) * pipeline.input_rate // rate)

    def cut(self, cut: OpenedRow, pipeline: Pipeline, turn: WaveformDraw) -> OpenedRow:
        """At its speed, and cropped. Nothing is read yet."""
        (first, stop, channel), audio = cut.extent, cut.audio
        if turn.speed != _USUAL:
            step = KaldiResampler(turn.speed, _USUAL)
            count = step.count(cut.length)
            if self.options.crop or self._fits(count, pipeline):
                audio, first, stop = (
                    ProcessedAudio(audio, [step], (first, stop), audio.rate),
                    0,
                    count,
                )
        if self.options.crop and (spare := stop - first - self._cropped(pipeline)) > 0:
            first += int(turn.crop_place * (spare + 1))
            stop = first + self._cropped(pipeline)
        return OpenedRow(cut.utterance, audio, (first, stop, channel))

    def length(self, cut: OpenedRow, pipeline: Pipeline) -> int:
        """That of `fitted`."""
        rate = pipeline.options.sample_frequency or pipeline.input_rate
        if self.options.crop:
            return round(self.options.crop * rate)
        return KaldiResampler(pipeline.input_rate, rate).count(cut.length)

    def changes(self, turn: WaveformDraw) -> bool:
        """Whether there is more to do than `cut` does."""
        drawn = max(turn.response, turn.noise) >= 0 or turn.gain
        return bool(drawn or self._transform or self.options.crop)

    def fitted(self, samples: Samples, pipeline: Pipeline, length: int) -> Array:
        """A new array at the front end's rate. What is too short for its crop goes round."""
        options, rate, own = pipeline.options, pipeline.input_rate, samples
        if options.sample_frequency not in (None, rate):
            own = RESAMPLERS[options.resampler](rate, options.sample_frequency).whole(samples)
        own = as_float_samples(own)
        return np.resize(own, length) if own is samples or len(own) != length else own

    def changed(
        self, samples: Array, rate: int, turn: WaveformDraw, number: int, key: str
    ) -> Array:
        if self.responses and turn.response >= 0:
            samples = self.responses.apply(samples, rate, turn.response)
        if self.noises and turn.noise >= 0:
            self.noises.add(samples, rate, turn.noise, turn.noise_place, turn.snr)
        if turn.gain:
            samples *= np.float32(10 ** (turn.gain / 20))
        if not self._transform:
            return samples
        loudest = _ABSURD_GAIN * max(1, np.abs(samples).max())
        with naming(key, "transform"):
            given = self._transform((self._seed, "transform", number, key), samples, rate)
        if isinstance(given, tuple):
            raise UsageError(f"transform gave a tuple for {key}", "Return only the samples.")
        if (result := np.asarray(given)).ndim != 1 or result.dtype.kind != "f" or not len(result):
            found = f"{result.dtype} {result.shape}"
            raise UsageError(f"transform must give one row of floats, not {found}, as for {key}")
        if not np.isfinite(peak := np.abs(result).max()):
            raise DataError("transform has made NaN or infinity of it")
        if peak > loudest:
            raise UsageError(f"transform gave samples up to {peak:g} for {key}", "Full scale is 1.")
        return np.ascontiguousarray(result, np.float32)
