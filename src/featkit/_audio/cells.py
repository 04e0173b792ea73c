"""The audio cells of Hugging Face's datasets, and the rate and channels that a column states.

A cell is one of:

    {"bytes": ..., "path": ...}             a file's contents, or if those are None its path
    {"array": ..., "sampling_rate": ...}    samples
    torchcodec's AudioDecoder               which `datasets` makes of the first, and leaves that in

featkit decodes a file itself, and takes samples as if they were a WAV file. So from here on a cell
is a recording like any other, except that it may have a *cast*: `Audio(sampling_rate=16000)` asks
for its files at that rate, whichever they have.
"""

import numbers
import os
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from featkit import _limits as limits
from featkit._audio.base import ALL_CHANNELS, ALL_SAMPLES, MIX_CHANNELS, Audio, BadAudio, Samples
from featkit._audio.views import AudioView, combine_channels
from featkit._jit.arena import Arena
from featkit._rows import Array

# A rate, and a number of channels. Either is 0 if it is the file's own, and both if this is empty.
Cast = tuple[int, ...]

_WAV_HEADER = struct.Struct("<4sI8sIHHIIHH4sI")
WAV_HEADER_BYTES = _WAV_HEADER.size
_PEAK_LIMIT = 16  # Floats may overshoot ±1 a little. Those on the int16 scale go far beyond this.
_PROBED_SECONDS = 0.25
_BLOCK_SECONDS = 30  # that are resampled at a time


class CellContents(NamedTuple):
    """What a cell holds."""

    file: bytes | str  # the contents of an audio file, or its path
    cast: Cast = ()


def is_cell(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "get_all_samples")


def contents_of_cell(cell: Any) -> CellContents:
    """Take the undecoded bytes of a cell if it has any. Raises `BadAudio` if it has no audio."""
    if not isinstance(cell, Mapping):
        return _contents_of_decoder(cell)
    data, samples, path = cell.get("bytes"), cell.get("array"), cell.get("path")
    rate = cell.get("sampling_rate")
    cast = () if rate is None else (checked_rate(rate), 0)
    if isinstance(data, bytes | bytearray | memoryview):
        return CellContents(bytes(data), cast)
    if samples is not None:  # A path beside them is where they once came from.
        return CellContents(samples_as_wav(samples, rate))
    if isinstance(path, str | os.PathLike) and "\0" not in os.fspath(path):
        return CellContents(os.fspath(path), cast)
    cause = f"it has no bytes, path or array, but only {[k for k in cell if cell[k] is not None]}"
    raise BadAudio(cause, 'Give the cell of audio, such as row["audio"], and not the whole row.')


def _contents_of_decoder(decoder: Any) -> CellContents:
    encoded = getattr(decoder, "_hf_encoded", {})
    file: Any = encoded.get("bytes") or encoded.get("path")
    is_at_hand = isinstance(file, bytes) or (isinstance(file, str) and os.path.isfile(file))
    if not is_at_hand or decoder.stream_index:
        decoded = decoder.get_all_samples()
        return CellContents(samples_as_wav(decoded.data, decoded.sample_rate))
    # An empty range tells the decoder's rate, but only some samples tell whether it mixes.
    seconds = 0 if decoder.metadata.num_channels == 1 else _PROBED_SECONDS
    start = decoder.get_samples_played_in_range(0, seconds)
    return CellContents(file, (checked_rate(start.sample_rate), int(len(start.data) == 1)))


def checked_rate(rate: Any) -> int:
    if hasattr(rate, "item") and not rate.shape:  # with_format makes even this a tensor.
        rate = rate.item()
    is_number = isinstance(rate, numbers.Real)
    if not (is_number and limits.LOWEST_RATE <= rate <= limits.HIGHEST_RATE and rate % 1 == 0):
        allowed = f"a whole number from {limits.LOWEST_RATE} to {limits.HIGHEST_RATE}"
        raise BadAudio(f"its sampling_rate is {rate!r:.40}, and must be {allowed}")
    return int(rate)


def samples_as_wav(samples: Any, rate: Any) -> bytes:
    """Make a WAV file of a list, an array or a tensor. Of two axes, the shorter is the channel."""
    rate = checked_rate(rate)
    frames = _as_frames(samples)
    _, channels = frames.shape
    stride = channels * frames.itemsize
    format_tag = 1 if frames.itemsize == 2 else 3
    layout = format_tag, channels, rate, rate * stride, stride, 8 * frames.itemsize
    size = frames.nbytes
    header = _WAV_HEADER.pack(b"RIFF", 36 + size, b"WAVEfmt ", 16, *layout, b"data", size)
    return header + frames.tobytes()


def _as_frames(samples: Any) -> Array:
    """Return int16 or float32, with a column for each channel."""
    try:
        frames = np.asarray(samples.detach().cpu() if hasattr(samples, "detach") else samples)
    except ValueError:
        raise BadAudio("the channels of its array differ in length") from None
    if not frames.size:
        raise BadAudio("it holds no samples")
    if frames.ndim == 1:
        frames = frames[:, None]
    if frames.ndim != 2 or min(frames.shape) > limits.CHANNELS or frames.size >= 2**29:
        raise BadAudio(f"its array has the shape {frames.shape}, and is no recording")
    if frames.shape[0] < frames.shape[1]:
        frames = frames.T
    if frames.dtype == np.int16:
        return frames
    hint = "Divide them by their full scale, such as 32768, to get floats within ±1."
    if frames.dtype.kind != "f":
        raise BadAudio(f"its samples are {frames.dtype}, whose scale is not known", hint)
    if _PEAK_LIMIT < (peak := max(frames.max(), -frames.min())) < np.inf:
        raise BadAudio(f"its float samples reach {peak:g}", hint)
    return frames.astype("<f4", copy=False)


def is_changed_by_cast(audio: Audio, cast: Cast) -> bool:
    rate, channels = cast or (0, 0)
    return rate not in (0, audio.rate) or channels == 1 < audio.channels


def as_cast(audio: Audio, cast: Cast) -> Audio:
    """Return the recording at the rate of the cast, and mixed if that has one channel."""
    if not is_changed_by_cast(audio, cast):
        return audio
    rate, channels = cast
    if channels == 1 < audio.channels:
        audio = _MonoAudio(audio)
    return _ResampledAudio(audio, rate) if rate not in (0, audio.rate) else audio


class _MonoAudio(AudioView):
    """The mean of the channels. Of stereo, `datasets` gives FFmpeg's mix, which is 3 dB louder."""

    def __init__(self, audio: Audio) -> None:
        super().__init__(audio)
        self.channels = 1

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        mean = self.audio.read(first, stop, MIX_CHANNELS, arena)
        return mean * np.float32(2**0.5) if self.audio.channels == 2 else mean


class _ResampledAudio(AudioView):
    """A recording after soxr, which `datasets` itself used until it took to FFmpeg.

    soxr cannot start in the middle. So it is run on fixed blocks with a second of margin, and a
    sample has the same value however it is asked for.
    """

    def __init__(self, audio: Audio, rate: int) -> None:
        if not limits.LOWEST_RATE <= audio.rate <= limits.HIGHEST_RATE:
            raise BadAudio(f"cannot resample its rate of {audio.rate} Hz to its column's")
        super().__init__(audio)
        self.rate = rate

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        old_rate = self.audio.rate
        available = self.audio.reach(min(ALL_SAMPLES, stop * old_rate // self.rate + 1))
        return min(stop, -(-available * self.rate // old_rate))

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        if channel == ALL_CHANNELS:
            each = [self.read(first, stop, number, arena) for number in range(self.channels)]
            return combine_channels(each, ALL_CHANNELS)
        samples = np.zeros(stop - first, np.float32)  # soxr may give one too few, as in librosa.
        block_length = _BLOCK_SECONDS * self.rate
        for start in range(first - first % block_length, stop, block_length):
            skipped = max(0, first - start)
            piece = self._block(start // self.rate, channel)[skipped : stop - start]
            samples[start + skipped - first :][: len(piece)] = piece
        return samples

    def _block(self, second: int, channel: int) -> Array:
        """Return the block that starts at this second."""
        import soxr

        old_rate = self.audio.rate
        lead = min(1, second)
        stop = self.audio.reach((second + _BLOCK_SECONDS + 1) * old_rate)
        old = self.audio.read((second - lead) * old_rate, stop, channel, Arena())
        floats = old * np.float32(2**-15) if old.itemsize == 2 else np.ascontiguousarray(old)
        new: Array = soxr.resample(floats, old_rate, self.rate, "HQ")
        return new[lead * self.rate :][: _BLOCK_SECONDS * self.rate]
