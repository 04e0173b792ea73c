"""`featkit.load_audio`."""

import math
import numbers
import os
import warnings
from typing import Any, Literal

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
from featkit._audio.recordings import open_recording, recording_name
from featkit._audio.segments import MAX_OVERSHOOT_SECONDS
from featkit._audio.silence import find_silent_channel
from featkit._errors import DataError, UsageError
from featkit._frontend.steps.resample import RESAMPLERS
from featkit._frontend.steps.transforms import as_float_samples
from featkit._io.specifiers import PathName
from featkit._jit.arena import Arena

_RATES = range(limits.LOWEST_RATE, limits.HIGHEST_RATE + 1)
_CHANNELS = {None: -1, "mix": MIX_CHANNELS, "each": ALL_CHANNELS}


def load_audio(
    audio: PathName | bytes,
    sample_rate: int | None = None,
    *,
    start: float = 0.0,
    end: float | None = None,
    channel: int | Literal["mix", "each"] | None = None,
    resampler: Literal["kaldi", "soxr"] = "kaldi",
) -> tuple[NDArray[np.float32], int]:
    """The samples of a file, or of its bytes, as float32 with full scale at ±1; and their rate.

    They are what the commands read for a segment from `start` to `end` seconds, resampled to any
    `sample_rate`. `channel` is a number from 0, "mix" for the mean, or "each" for a column each. By
    default it is the first, with a warning if there are more. If that or the mix is silent while
    another channel has sound, it raises DataError.

    >>> import featkit
    >>> samples, rate = featkit.load_audio("clips/spk1-utt1.wav", 8000, start=0.5, end=1.5)
    >>> samples.shape, rate
    ((8000,), 8000)
    """
    _check(audio, sample_rate, start, end, channel, resampler)
    number = _CHANNELS[channel] if channel is None or isinstance(channel, str) else int(channel)
    stored, rate = read_file(
        audio, number, float(start), end and float(end), may_be_silent=number >= 0, stacklevel=3
    )
    samples = as_float_samples(stored)
    if sample_rate is None or sample_rate == rate:
        return samples, rate
    if rate not in _RATES:
        raise DataError(
            f"{recording_name(audio)}: cannot resample its rate of {rate} Hz to sample_rate"
        )
    step = RESAMPLERS[resampler](rate, int(sample_rate))
    if not len(samples):
        return samples, step.new_rate
    if samples.ndim == 1:
        return step.whole(samples), step.new_rate
    return np.stack([step.whole(column.copy()) for column in samples.T], axis=1), step.new_rate


def read_file(
    audio: PathName | bytes,
    channel: int,
    start: float = 0,
    end: float | None = None,
    *,
    may_be_silent: bool = False,
    stacklevel: int,
) -> tuple[Samples, int]:
    """As they are stored, and their rate. Channel -1 is the first, for want of a choice.

    Unless the channel `may_be_silent`, it is refused if it is so while another has sound.
    """
    with open_recording(audio, whole=end is None and not start) as found:
        if channel >= found.channels:
            raise DataError(f"it has no channel {channel}, of {found.channels}")
        first, stop = _extent(found, start, end)
        own = 0 if channel == -1 or found.channels == 1 else channel
        samples = found.read(first, stop, own, Arena())
        if samples.itemsize > 2 and not np.isfinite(samples).all():
            raise BadAudio("its samples include NaN or infinity")
        is_checked = found.channels > 1 and channel != ALL_CHANNELS and not may_be_silent
        if is_checked and (silence := find_silent_channel(found, first, stop, own, samples)):
            channels = range(found.channels)
            raise DataError(f"it {silence.cause(channels)}", silence.hint(channels))
    if found.remark:
        warnings.warn(f"{recording_name(audio)}: {found.remark}", stacklevel=stacklevel)
    if channel == -1 and found.channels > 1:
        advice = "The first is used; choose with channel=."
        warnings.warn(
            f"{recording_name(audio)} has {found.channels} channels. {advice}",
            stacklevel=stacklevel,
        )
    if channel == ALL_CHANNELS:
        samples = samples.reshape(stop - first, found.channels)
    return samples, found.rate


def _extent(audio: Audio, start: float, end: float | None) -> tuple[int, int]:
    """Rounded and clipped as a segment is."""
    if not (rate := audio.rate):
        raise BadAudio("its sample rate is 0")
    wanted = ALL_SAMPLES if end is None else nearest_sample(end, rate)
    if not audio.reach(1):
        raise BadAudio("it holds no samples")
    stop = audio.reach(wanted)
    for keyword, time, slack in ("start", start, 0.0), ("end", end or 0, MAX_OVERSHOOT_SECONDS):
        if stop < wanted and time > stop / rate + slack:
            raise DataError(f"{keyword} is {time:g} s, but it is {stop / rate:.2f} s long")
    return min(stop, nearest_sample(start, rate)), stop


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _check(audio: Any, rate: Any, start: Any, end: Any, channel: Any, resampler: Any) -> None:
    def require(holds: bool, keyword: str, wanted: str, value: object) -> None:
        if not holds:
            raise UsageError(f"{keyword} must be {wanted}, not {value!r:.60}")

    is_path = isinstance(audio, str | os.PathLike) and "\0" not in os.fsdecode(audio)
    require(is_path or isinstance(audio, bytes), "audio", "a path or a file's bytes", audio)
    is_rate = _is(rate, numbers.Real) and _RATES.start <= rate < _RATES.stop and rate % 1 == 0
    rates = f"a whole number from {_RATES.start} to {_RATES[-1]}"
    require(rate is None or is_rate, "sample_rate", rates, rate)
    require(_is(start, numbers.Real) and 0 <= start < math.inf, "start", "seconds from 0", start)
    is_end = end is None or (_is(end, numbers.Real) and start < end < math.inf)
    require(is_end, "end", "None or seconds after start", end)
    is_named = isinstance(channel, str | None) and channel in _CHANNELS
    is_number = _is(channel, numbers.Integral) and channel >= 0
    require(is_named or is_number, "channel", 'a number from 0, "mix" or "each"', channel)
    is_known = isinstance(resampler, str) and resampler in RESAMPLERS
    require(is_known, "resampler", '"kaldi" or "soxr"', resampler)
