"""`featkit.load_audio`, and the reading of a single file that `FrontEnd` shares with it."""

import io
import math
import os
import warnings
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit import _limits as limits
from featkit._audio.base import (
    ALL_CHANNELS,
    ALL_SAMPLES,
    MIX_CHANNELS,
    Audio,
    BadAudio,
    Samples,
    nearest_sample,
)
from featkit._audio.cells import Cast, as_cast, contents_of_cell, is_cell
from featkit._audio.clips import UNCHOSEN_CHANNEL, Clip
from featkit._audio.recordings import open_recording, recording_name
from featkit._audio.segments import MAX_OVERSHOOT_SECONDS
from featkit._errors import DataError, UsageError, with_location
from featkit._frontend.steps.resample import RESAMPLERS
from featkit._frontend.steps.transforms import as_float_samples
from featkit._io.specifiers import PathName
from featkit._jit.arena import Arena
from featkit._options.keywords import explains_type_errors
from featkit._rows import Span

_RATES = range(limits.LOWEST_RATE, limits.HIGHEST_RATE + 1)
_CHANNELS = {None: UNCHOSEN_CHANNEL, "mix": MIX_CHANNELS, "each": ALL_CHANNELS}


class GivenFile(NamedTuple):
    """One audio file, in whichever form the caller had it."""

    file: PathName | bytes
    cast: Cast = ()

    @property
    def name(self) -> str:
        return recording_name(self.file)


def as_given_file(audio: object) -> GivenFile | None:
    """Return a path, a file's contents or a dataset's cell as a file. Anything else gives None."""
    if isinstance(audio, str | os.PathLike | bytes):
        return GivenFile(audio)
    if isinstance(audio, bytearray) or (isinstance(audio, memoryview) and audio.itemsize == 1):
        return GivenFile(bytes(audio))
    if isinstance(audio, io.BytesIO):  # All of it: one that has just been written is at its end.
        return GivenFile(audio.getvalue())
    if isinstance(audio, io.BufferedIOBase | io.RawIOBase):
        return GivenFile(audio.read() or b"")
    if not is_cell(audio):
        return None
    try:
        return GivenFile(*contents_of_cell(audio))
    except DataError as error:
        raise with_location(error, "the audio") from None


@explains_type_errors
def load_audio(
    audio: Any,
    sample_rate: int | None = None,
    *,
    start: float = 0.0,
    end: float | None = None,
    channel: int | Literal["mix", "each"] | None = None,
    resampler: Literal["kaldi", "soxr"] = "kaldi",
) -> tuple[NDArray[np.float32], int]:
    """The samples of a file, as float32 with full scale at ±1; and their rate.

    `audio` is a path; a file's contents, as bytes, a `memoryview` or a `BytesIO`; or an audio cell
    of a Hugging Face dataset.

    The samples are what the commands read from `start` to `end` seconds, resampled to any
    `sample_rate`. `channel` is a number from 0, "mix" for the mean, or "each" for a column each. By
    default it is the first, with a warning if there are more. If that or the mix is silent while
    another channel has sound, it raises DataError.

    >>> import featkit
    >>> samples, rate = featkit.load_audio("clips/spk1-utt1.wav", 8000, start=0.5, end=1.5)
    >>> samples.shape, rate
    ((8000,), 8000)
    """
    given = as_given_file(audio)
    if not given or (isinstance(audio, str | os.PathLike) and "\0" in os.fsdecode(audio)):
        raise UsageError(f"audio must be a path, a file's bytes or a cell, not {audio!r:.60}")
    _check_arguments(start, end, channel)
    check_resampling(sample_rate, resampler)
    number = _CHANNELS[channel] if channel is None or isinstance(channel, str) else int(channel)
    stored, rate = read_file(
        given, number, float(start), end and float(end), may_be_silent=number >= 0, stacklevel=4
    )
    return resampled(stored, rate, sample_rate, resampler, given.name)


def read_file(
    given: GivenFile,
    channel: int,
    start: float = 0,
    end: float | None = None,
    *,
    may_be_silent: bool = False,
    stacklevel: int,
) -> tuple[Samples, int]:
    """Read the samples of one file as they are stored, and return them with their rate.

    `channel` is as for a `Clip`. It is refused if it is silent while another channel has sound,
    unless it `may_be_silent`. `stacklevel` points the warnings at the user's own call.
    """
    with open_recording(given.file, whole=end is None and not start) as stored:
        recording = as_cast(stored, given.cast)
        if channel >= recording.channels:
            raise DataError(f"it has no channel {channel}, of {recording.channels}")
        clip = Clip(recording, *_samples_between(recording, start, end), channel)
        samples = clip.read(Arena())
        if samples.itemsize > 2 and not np.isfinite(samples).all():
            raise BadAudio("its samples include NaN or infinity")
        is_checked = channel != ALL_CHANNELS and not may_be_silent
        if is_checked and (silence := clip.find_silent_channel(samples)):
            numbers = range(recording.channels)
            raise DataError(f"it {silence.cause(numbers)}", silence.hint(numbers))
    if recording.remark:
        warnings.warn(f"{given.name}: {recording.remark}", stacklevel=stacklevel)
    if clip.is_channel_assumed:
        warnings.warn(
            f"{given.name} has {recording.channels} channels. "
            "The first is used; choose with channel=.",
            stacklevel=stacklevel,
        )
    if channel == ALL_CHANNELS:
        samples = samples.reshape(clip.length, recording.channels)
    return samples, clip.rate


def _samples_between(audio: Audio, start: float, end: float | None) -> Span:
    """Round the times, and cut an end that is slightly too late, as for a line of `segments`."""
    rate = audio.rate
    if not rate:
        raise BadAudio("its sample rate is 0")
    if not audio.reach(1):
        raise BadAudio("it holds no samples")
    wanted = ALL_SAMPLES if end is None else nearest_sample(end, rate)
    stop = audio.reach(wanted)
    if stop < wanted:
        duration = stop / rate
        if start > duration:
            raise DataError(f"start is {start:g} s, but it is {duration:.2f} s long")
        if end and end > duration + MAX_OVERSHOOT_SECONDS:
            raise DataError(f"end is {end:g} s, but it is {duration:.2f} s long")
    return min(stop, nearest_sample(start, rate)), stop


def resampled(
    stored: Samples, rate: int, new_rate: int | None, resampler: str, name: str
) -> tuple[NDArray[np.float32], int]:
    """Turn stored samples into floats at `new_rate`, or at their own rate if that is None."""
    samples = as_float_samples(stored)
    if new_rate is None or new_rate == rate:
        return samples, rate
    if rate not in _RATES:
        raise DataError(f"{name}: cannot resample its rate of {rate} Hz to sample_rate")
    step = RESAMPLERS[resampler](rate, int(new_rate))
    if not len(samples):
        return samples, step.new_rate
    if samples.ndim == 1:
        return step.whole(samples), step.new_rate
    return np.stack([step.whole(channel.copy()) for channel in samples.T], axis=1), step.new_rate


def check_resampling(rate: Any, resampler: Any) -> None:
    """Check the keywords `sample_rate` and `resampler`."""
    is_rate = _is_number(rate) and _RATES.start <= rate < _RATES.stop and rate % 1 == 0
    rates = f"a whole number from {_RATES.start} to {_RATES[-1]}"
    _require(rate is None or is_rate, "sample_rate", rates, rate)
    is_known = isinstance(resampler, str) and resampler in RESAMPLERS
    _require(is_known, "resampler", '"kaldi" or "soxr"', resampler)


def _check_arguments(start: Any, end: Any, channel: Any) -> None:
    _require(_is_number(start) and 0 <= start < math.inf, "start", "seconds from 0", start)
    is_end = end is None or (_is_number(end) and start < end < math.inf)
    _require(is_end, "end", "None or seconds after start", end)
    is_named = isinstance(channel, str | None) and channel in _CHANNELS
    is_numbered = _is_number(channel, Integral) and channel >= 0
    _require(is_named or is_numbered, "channel", 'a number from 0, "mix" or "each"', channel)


def _is_number(value: object, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _require(holds: bool, keyword: str, wanted: str, value: object) -> None:
    if not holds:
        raise UsageError(f"{keyword} must be {wanted}, not {value!r:.60}")
