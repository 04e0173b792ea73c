"""Views of a recording that compute their samples: as its manifest describes it, or at a speed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from featkit._audio.base import ALL_CHANNELS, ALL_SAMPLES, Audio, Samples, nearest_sample
from featkit._audio.clips import Clip, ClipRows
from featkit._audio.segments import (
    MAX_OVERSHOOT_SECONDS,
    TO_THE_END,
    ManifestConstraints,
    Segment,
    lhotse_samples,
)
from featkit._audio.small_files import InMemoryAudio
from featkit._audio.views import AudioView, GatheredChannels, combine_channels, extended
from featkit._corpus.lists import UnusableUtterance
from featkit._engines.constants import INT16_SCALE
from featkit._frontend.steps.base import Step, SteppedRows
from featkit._frontend.steps.resample import KaldiResampler, SpeedChange, exact_ratio
from featkit._frontend.steps.transforms import as_float_samples
from featkit._jit.arena import Arena
from featkit._rows import Array, Rows, Span, read_rows

_ROUNDED_SECONDS = 0.05  # A duration that is listed with one decimal may be this far out.
_WRONG_FILE_HINT = "Is this the right file?"


class ProcessedAudio(AudioView):
    """A `stretch` of a recording after some steps on its samples, such as a resampler.

    The result starts at the sample `origin`, with silence before it, so that a segment's times
    still hold although only its own samples are processed.
    """

    def __init__(
        self, audio: Audio, steps: Sequence[Step], stretch: Span, rate: int, origin: int = 0
    ) -> None:
        super().__init__(audio)
        self.rate = rate
        self._steps = steps
        self._stretch = stretch
        self._origin = origin
        count = stretch[1] - stretch[0]
        for step in steps:
            count = step.count(count)
        self._length = origin + count

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        return min(stop, self._length)

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        if channel == ALL_CHANNELS:
            each = [self.read(first, stop, number, arena) for number in range(self.channels)]
            return combine_channels(each, ALL_CHANNELS)
        if stop <= max(first, self._origin):
            return np.zeros(stop - first, np.float32)
        if first < self._origin:
            processed = self.read(self._origin, stop, channel, arena)
            return np.concatenate([np.zeros(self._origin - first), processed], dtype=np.float32)
        source = ClipRows(Clip(self.audio, *self._stretch, channel))
        rows: Rows = source
        for step in self._steps:
            rows = SteppedRows(step, rows, 1)
        samples = rows.read(first - self._origin, stop - self._origin)
        return self._round(samples, is_from_int16=source.dtype == np.int16)

    def _round(self, samples: Array, *, is_from_int16: bool) -> Samples:
        return samples


class SpeedChangedAudio(ProcessedAudio):
    """The recording up to the sample `stop`, as `sox -D IN OUT speed FACTOR` gives it.

    Slower audio has nothing at the top of its band. When sox writes 16 bits, the noise of that
    rounding is a floor that keeps the top bins near the others. So all audio is rounded to the
    steps of 16 bits here, also a mix or audio of more bits.
    """

    def __init__(self, audio: Audio, factor: float, stop: int) -> None:
        step = SpeedChange(exact_ratio(round(factor * 1000), 1000), audio.rate)
        super().__init__(audio, [step], (0, stop), audio.rate)

    def _round(self, samples: Array, *, is_from_int16: bool) -> Samples:
        with np.errstate(over="ignore"):  # Absurdly large floats are refused later.
            samples *= INT16_SCALE
        np.rint(samples, out=samples)
        if is_from_int16:
            return samples.clip(-32768, 32767, out=samples).astype(np.int16)
        samples /= INT16_SCALE  # Floats may go beyond full scale, so they are not clipped.
        return samples


class _PaddedAudio(AudioView):
    """A recording that ends at the sample `end`, and then goes on up to `stop`.

    Those samples are zeros, or else the reflection of the stretch from `first` on.
    """

    def __init__(self, audio: Audio, first: int, end: int, stop: int, with_zeros: bool) -> None:
        super().__init__(audio)
        self._end = end
        self._stop = stop
        self._first_reflected = max(first, end - (stop - end) - 1)
        self._with_zeros = with_zeros

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        return min(stop, self._stop)

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        if stop <= self._end:
            return self.audio.read(first, stop, channel, arena)
        low = min(first, self._first_reflected)
        samples = self.audio.read(low, self._end, channel, arena)
        missing = self._stop - self._end
        padded = extended(samples, missing, "constant" if self._with_zeros else "reflect")
        return padded[first - low : stop - low]


def padded_at_end(audio: Audio, first: int, stop: int, *, with_zeros: bool = False) -> Audio:
    """Return the audio with the samples from `first` up to `stop`, if it lacks only a few of them.

    This is how lhotse treats a recording that is a little shorter than it says.
    """
    end = audio.reach(stop)
    if not (first < end < stop and stop - end <= math.ceil(MAX_OVERSHOOT_SECONDS * audio.rate)):
        return audio
    padded = _PaddedAudio(audio, first, end, stop, with_zeros)
    if isinstance(audio, InMemoryAudio):  # A view might outlive the batch, which owns that memory.
        samples = padded.read(first, stop, 0, Arena())
        return InMemoryAudio(samples, -first, stop, audio.rate, audio.encoding)
    return padded


def channel_numbers(segment: Segment | None, audio: Audio) -> Sequence[int]:
    """The number that the lists give to each channel of audio that is `as_described`."""
    constraints = segment.constraints if segment else None
    if constraints and (numbers := constraints.chosen or constraints.numbers):
        return numbers
    return range(audio.channels)


def as_described(
    audio: Audio, segment: Segment, constraints: ManifestConstraints
) -> tuple[Audio, Segment]:
    """Apply what a manifest says of a recording, and refuse a file that contradicts it.

    Returns the audio with the manifest's channels and transforms, and the segment with its times in
    seconds of that audio.
    """
    if constraints.rate and isinstance(audio, GatheredChannels):
        audio = audio.padded_to_longest()
    audio = _with_chosen_channels(audio, constraints)
    if constraints.rate:
        audio = _with_lhotse_transforms(audio, segment, constraints)
    segment = segment.at(audio.rate)
    if constraints.times == "whole" and _lasts_beyond(audio, segment.end + MAX_OVERSHOOT_SECONDS):
        cause = f"lasts {segment.end:.2f} s by its manifest, but its audio is longer"
        raise UnusableUtterance(cause, _WRONG_FILE_HINT)
    if constraints.rate and constraints.times in ("exact", "whole"):
        end = min(segment.end, constraints.recording_seconds or math.inf)
        first, stop = (nearest_sample(time, audio.rate) for time in (segment.start, end))
        audio = padded_at_end(audio, first, stop, with_zeros=constraints.has_video)
    if constraints.end_is_bound and segment.end != TO_THE_END:
        stop = nearest_sample(segment.end, audio.rate)
        if audio.reach(stop) < stop:
            return audio, segment._replace(end=TO_THE_END)
    if constraints.times == "rounded" and not _lasts_beyond(audio, segment.end + _ROUNDED_SECONDS):
        duration = audio.reach() / audio.rate
        if not segment.why_outside(duration):  # The rounded end stands for that of the recording.
            segment = segment._replace(end=TO_THE_END)
    return audio, segment


def _lasts_beyond(audio: Audio, seconds: float) -> bool:
    stop = math.ceil(seconds * audio.rate) + 1
    return audio.reach(stop) == stop


def _with_chosen_channels(audio: Audio, constraints: ManifestConstraints) -> Audio:
    numbers = constraints.numbers or range(audio.channels)
    if len(numbers) != audio.channels:
        cause = f"has {len(numbers)} channels by its manifest, but its audio {audio.channels}"
        raise UnusableUtterance(cause)
    if missing := set(constraints.chosen) - set(numbers):
        cause = f"has no channel {min(missing)}, of {audio.channels}"
        raise UnusableUtterance(cause, "They count from 0.")
    if constraints.chosen and list(constraints.chosen) != list(numbers):
        return GatheredChannels([(audio, numbers.index(number)) for number in constraints.chosen])
    return audio


def _with_lhotse_transforms(
    audio: Audio, segment: Segment, constraints: ManifestConstraints
) -> Audio:
    """Apply the changes of speed, volume and rate that a lhotse recording lists.

    As in lhotse, the cut's times are traced back through the transforms to the file's samples, and
    only those samples are transformed.
    """
    final_rate = rate = constraints.rate
    start = segment.start
    duration = ALL_SAMPLES / rate if segment.end == TO_THE_END else segment.end - start
    start, duration = constraints.stated_times or (start, duration)
    transforms = constraints.changes
    if "OPUS" in audio.encoding.upper():  # Opus has no rate of its own, and lhotse asks for one.
        transforms = (("Resample", audio.rate), *transforms)
    steps: list[Step] = []
    for name, value in reversed(transforms):
        if name == "Volume":
            steps.insert(0, _Volume(value))
        elif name == "Speed" and round(final_rate * value) != final_rate:
            steps.insert(0, KaldiResampler(round(final_rate * value), final_rate))
            start = _before_speed(start, value, final_rate)
            duration = _before_speed(duration, value, final_rate)
        elif name == "Resample" and value != rate:
            steps.insert(0, KaldiResampler(int(value), rate))
            rate = int(value)
            start = lhotse_samples(start, rate) / rate
            duration = lhotse_samples(duration, rate) / rate
    if rate != audio.rate:
        cause = f"is at {rate} Hz by its manifest, but its audio at {audio.rate} Hz"
        raise UnusableUtterance(cause, _WRONG_FILE_HINT)
    if not steps:
        return audio
    first = lhotse_samples(start, rate)
    if constraints.times == "whole":
        stop = audio.reach()
    else:
        stop = audio.reach(min(ALL_SAMPLES, first + lhotse_samples(duration, rate)))
    if stop < first:  # The cut starts after the end. The error will say how long the audio is.
        return ProcessedAudio(audio, steps, (0, stop), final_rate)
    origin = lhotse_samples(segment.start, final_rate)
    return ProcessedAudio(audio, steps, (first, stop), final_rate, origin)


def _before_speed(seconds: float, speed: float, rate: int) -> float:
    """The time before a change of speed. lhotse rounds a half down when it speeds audio up."""
    half = 0.5 if speed <= 1 else 0.499999
    return int(round(lhotse_samples(seconds, rate) * speed, 8) + half) / rate


@dataclass(repr=False, eq=False)
class _Volume(Step):
    factor: float

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        return as_float_samples(read_rows(source, first, stop)) * np.float32(self.factor)
