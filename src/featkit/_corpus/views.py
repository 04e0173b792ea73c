"""A recording as its manifest describes it, and at another speed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from featkit._audio.base import ALL_CHANNELS, ALL_SAMPLES, Audio, Samples
from featkit._audio.segments import MAX_OVERSHOOT_SECONDS, TO_THE_END, ManifestConstraints, Segment
from featkit._audio.views import AudioView, GatheredChannels, combine_channels
from featkit._corpus.lists import UnusableUtterance
from featkit._frontend.options import INT16_SCALE
from featkit._frontend.steps.base import Step, SteppedRows
from featkit._frontend.steps.resample import KaldiResampler, SpeedChange
from featkit._frontend.steps.transforms import as_float_samples
from featkit._jit.arena import Arena
from featkit._rows import Array, Rows, Span, read_rows

_ROUNDED_SECONDS = 0.05  # A duration with one decimal is that far from the truth.


class Channel(Rows):
    """Its type is known once it has been read."""

    dtype: np.dtype[Any] = np.dtype(np.float32)

    def __init__(self, audio: Audio, first: int, stop: int, channel: int) -> None:
        self._audio, self._first, self._channel = audio, first, channel
        self.shape = (stop - first,)

    def read(self, first: int, stop: int) -> Samples:
        samples = self._audio.read(self._first + first, self._first + stop, self._channel, Arena())
        self.dtype = samples.dtype
        return samples


@dataclass(repr=False, eq=False)
class _Volume(Step):
    factor: float

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        return as_float_samples(read_rows(source, first, stop)) * np.float32(self.factor)


class ProcessedAudio(AudioView):
    """The steps' result on a `stretch` of the audio. It starts at `origin`, after silence."""

    def __init__(
        self, audio: Audio, steps: Sequence[Step], stretch: Span, rate: int, origin: int = 0
    ) -> None:
        super().__init__(audio)
        self._steps, self._stretch, self._origin, self.rate = steps, stretch, origin, rate
        count = stretch[1] - stretch[0]
        for step in steps:
            count = step.count(count)
        self._length = origin + count

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        return min(stop, self._length)

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        if channel == ALL_CHANNELS:
            each = [self.read(first, stop, own, arena) for own in range(self.channels)]
            return combine_channels(each, ALL_CHANNELS)
        if (early := min(stop, self._origin) - first) > 0 or first == stop:
            late = (
                self.read(self._origin, stop, channel, arena)
                if stop > max(first, self._origin)
                else ()
            )
            return np.concatenate([np.zeros(max(0, early)), late], dtype=np.float32)
        rows: Rows = (source := Channel(self.audio, *self._stretch, channel))
        for step in self._steps:
            rows = SteppedRows(step, rows, 1)
        return self._finished(rows.read(first - self._origin, stop - self._origin), source)

    def _finished(self, samples: Array, source: Channel) -> Samples:
        return samples


def channel_numbers(segment: Segment | None, audio: Audio) -> Sequence[int]:
    """What the lists call each channel of audio that is `as_described`."""
    constraints = segment.constraints if segment else None
    return (constraints and (constraints.chosen or constraints.numbers)) or range(audio.channels)


def as_described(
    audio: Audio, segment: Segment, constraints: ManifestConstraints
) -> tuple[Audio, Segment]:
    """The segment's times are then seconds in that audio."""
    numbers = constraints.numbers or range(audio.channels)
    if len(numbers) != audio.channels:
        raise UnusableUtterance(
            f"has {len(numbers)} channels by its manifest, but its audio {audio.channels}"
        )
    for number in set(constraints.chosen) - set(numbers):
        raise UnusableUtterance(
            f"has no channel {number}, of {audio.channels}", "They count from 0."
        )
    if constraints.chosen and list(constraints.chosen) != list(numbers):
        audio = GatheredChannels([(audio, numbers.index(number)) for number in constraints.chosen])
    if constraints.rate:
        audio = _transformed(audio, segment, constraints)
    segment, rate = segment.at(audio.rate), audio.rate
    if constraints.times in ("rounded", "whole"):
        slack = _ROUNDED_SECONDS if constraints.times == "rounded" else MAX_OVERSHOOT_SECONDS
        is_longer = audio.reach(limit := math.ceil((segment.end + slack) * rate) + 1) == limit
        if is_longer and constraints.times == "whole":
            cause = f"lasts {segment.end:.2f} s by its manifest, but its audio is longer"
            raise UnusableUtterance(cause, "Is this the right file?")
        if (
            not is_longer
            and constraints.times == "rounded"
            and not segment.why_outside(audio.reach() / rate)
        ):
            segment = segment._replace(end=TO_THE_END)
    return audio, segment


def _transformed(audio: Audio, segment: Segment, constraints: ManifestConstraints) -> Audio:
    """As in lhotse: the cut is traced back to its samples, and only those are changed."""
    rate, steps = constraints.rate, list[Step]()
    times = [
        segment.start,
        ALL_SAMPLES / rate if segment.end == TO_THE_END else segment.end - segment.start,
    ]
    changes = constraints.changes
    if "OPUS" in audio.encoding.upper():  # It has no rate of its own, and lhotse asks for one.
        changes = (("Resample", audio.rate), *changes)
    for name, value in reversed(changes):
        if name == "Volume":
            steps.append(_Volume(value))
        elif name == "Speed" and (old := round(constraints.rate * value)) != constraints.rate:
            steps.append(KaldiResampler(old, constraints.rate))
            half = 0.5 if value <= 1 else 0.499999
            times = [
                int(round(_samples(x, constraints.rate) * value, 8) + half) / constraints.rate
                for x in times
            ]
        elif name == "Resample" and value != rate:
            steps.append(KaldiResampler(int(value), rate))
            rate = int(value)
            times = [_samples(x, rate) / rate for x in times]
    if rate != audio.rate:
        cause = f"is at {rate} Hz by its manifest, but its audio at {audio.rate} Hz"
        raise UnusableUtterance(cause, "Is this the right file?")
    if not steps:
        return audio
    first, count = (_samples(x, rate) for x in times)
    stop = audio.reach(
        ALL_SAMPLES if constraints.times == "whole" else min(ALL_SAMPLES, first + count)
    )
    if stop < first:  # For the message that says how long it is.
        return ProcessedAudio(audio, steps[::-1], (0, stop), constraints.rate)
    return ProcessedAudio(
        audio,
        steps[::-1],
        (first, stop),
        constraints.rate,
        _samples(segment.start, constraints.rate),
    )


def _samples(seconds: float, rate: int) -> int:
    """As lhotse rounds, which unlike Kaldi takes what is nearly a half for one."""
    return int(round(seconds * rate, 8) + 0.5)


class SpeedChangedAudio(ProcessedAudio):
    """The audio up to `stop`, as `sox -D IN OUT speed FACTOR` gives it.

    Slower audio has nothing at the top of its band. When sox writes 16 bits, the noise of that
    rounding is a floor that keeps the top bins near the others. So all audio is rounded to the
    steps of 16 bits here, also a mix or audio of more bits.
    """

    def __init__(self, audio: Audio, factor: float, stop: int) -> None:
        step = SpeedChange(Fraction(round(factor * 1000), 1000), audio.rate)
        super().__init__(audio, [step], (0, stop), audio.rate)

    def _finished(self, samples: Array, source: Channel) -> Samples:
        with np.errstate(over="ignore"):  # Absurdly large floats are refused later.
            samples *= INT16_SCALE
        np.rint(samples, out=samples)
        if source.dtype == np.int16:
            return samples.clip(-32768, 32767, out=samples).astype(np.int16)
        samples /= INT16_SCALE  # Floats may go beyond full scale, so they are not clipped.
        return samples
