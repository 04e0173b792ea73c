"""Recordings that are made of other recordings: of their channels, or of a decoded stretch."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from featkit._audio.base import (
    ALL_CHANNELS,
    ALL_SAMPLES,
    MIX_CHANNELS,
    Audio,
    BadAudio,
    Samples,
    mix_into,
)
from featkit._audio.pcm import PcmAudio, PcmLayout
from featkit._io.spool import SPOOL_BLOCK_BYTES, Spool
from featkit._jit.arena import Arena
from featkit._rows import Array, split_into_spans

# The files that hold the channels of one recording may differ in length by this much.
_MAX_LENGTH_DIFFERENCE_SECONDS = 0.5


class AudioView(Audio):
    """A recording that is read from another, `audio`, and by default has all its properties."""

    def __init__(self, audio: Audio) -> None:
        self.audio = audio
        self.rate = audio.rate
        self.channels = audio.channels
        self.encoding = audio.encoding
        self.decodes_on_each_read = audio.decodes_on_each_read

    @property
    def remark(self) -> str:  # type: ignore[override]
        return self.audio.remark

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        return self.audio.reach(stop)


class GatheredChannels(AudioView):
    """A recording whose channels come from one or more others. It ends with the shortest of them.

    Each of `channels` is a recording and the number of a channel in that recording.
    """

    def __init__(self, channels: Sequence[tuple[Audio, int]]) -> None:
        self._origins = channels
        self._recordings = list({id(audio): audio for audio, _ in channels}.values())
        super().__init__(self._recordings[0])
        self.channels = len(channels)
        self.decodes_on_each_read = any(audio.decodes_on_each_read for audio in self._recordings)

    @classmethod
    def of_all(cls, recordings: Sequence[Audio]) -> "GatheredChannels":
        """Gather every channel of these recordings, which must have the same sample rate."""
        rates = sorted({audio.rate for audio in recordings})
        if len(rates) > 1:
            raise BadAudio(f"its files have the sample rates {rates[0]} and {rates[-1]} Hz")
        return cls([(audio, channel) for audio in recordings for channel in range(audio.channels)])

    def padded_to_longest(self) -> "GatheredChannels":
        """Return the same channels, with zeros after those that end sooner, as lhotse has them."""
        return _PaddedChannels(self._origins)

    @property
    def remark(self) -> str:  # type: ignore[override]
        return next((audio.remark for audio in self._recordings if audio.remark), "")

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        return min(self._lengths(stop))

    def _lengths(self, stop: int) -> list[int]:
        lengths = [audio.reach(stop) for audio in self._recordings]
        difference = (max(lengths) - min(lengths)) / self.rate
        if difference > _MAX_LENGTH_DIFFERENCE_SECONDS:
            raise BadAudio(f"one of its files ends at least {difference:.2f} s before another")
        return lengths

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        if channel >= 0:
            audio, number = self._origins[channel]
            return self._read_one(audio, first, stop, number, arena)
        frames: dict[int, Samples] = {}  # of each recording, with a column for each channel
        for audio in self._recordings:
            samples = self._read_one(audio, first, stop, _every_channel_of(audio), arena)
            frames[id(audio)] = samples.reshape(-1, audio.channels)
        columns = [frames[id(audio)][:, number] for audio, number in self._origins]
        return combine_channels(columns, channel)

    def _read_one(self, audio: Audio, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        return audio.read(first, stop, channel, arena)


class _PaddedChannels(GatheredChannels):
    def reach(self, stop: int = ALL_SAMPLES) -> int:
        return max(self._lengths(stop))

    def _read_one(self, audio: Audio, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        end = audio.reach(stop)
        samples = audio.read(min(first, end), end, channel, arena)
        if missing := stop - first - len(samples):
            return extended(samples, missing, "constant")
        return samples


class SpooledStretch(AudioView):
    """A stretch of a recording, decoded once into the spool so that it is cheap to read again.

    Samples keep the numbers that they have in the recording. Only those from `first` up to `stop`
    can be read.
    """

    def __init__(self, audio: Audio, first: int, stop: int, spool: Spool) -> None:
        super().__init__(audio)
        self.decodes_on_each_read = False
        self._first = first
        coding = "<i2"  # until a block shows the true type

        def decoded_blocks() -> Iterator[bytes]:
            nonlocal coding
            for start, end in split_into_spans(stop - first, SPOOL_BLOCK_BYTES // audio.channels):
                block = audio.read(first + start, first + end, _every_channel_of(audio), Arena())
                coding = block.dtype.str
                yield block.tobytes()

        store = spool.record(decoded_blocks())
        self._stretch = PcmAudio(store, PcmLayout(self.rate, self.channels, coding, 0, store.size))

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        return self._stretch.read(first - self._first, stop - self._first, channel, arena)


def extended(samples: Array, count: int, mode: Literal["constant", "reflect"]) -> Array:
    """Return the samples with `count` more at the end of each channel, as `np.pad` makes them."""
    return np.pad(samples, [(0, count)] + [(0, 0)] * (samples.ndim - 1), mode)


def combine_channels(columns: Sequence[Array], channel: int) -> Samples:
    """Return the samples of several channels as `MIX_CHANNELS` or `ALL_CHANNELS` asks.

    If some are int16 and others float32, all become float32.
    """
    if len({column.dtype for column in columns}) > 1:
        int16_to_float = np.float32(2**-15)
        columns = [x if x.itemsize > 2 else x * int16_to_float for x in columns]
    frames: Samples = np.stack(columns, axis=1)
    if channel != MIX_CHANNELS:
        return frames
    mixed = np.empty(len(frames), np.float32)
    mix_into(mixed, frames)
    return mixed


def _every_channel_of(audio: Audio) -> int:
    """Return what to ask `audio.read` for. A mono recording does not take `ALL_CHANNELS`."""
    return ALL_CHANNELS if audio.channels > 1 else 0
