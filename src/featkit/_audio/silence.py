"""Whether a channel, or the mix, is silent while the sound is on another channel.

That happens when only one input of a recorder was connected, or when two channels have opposite
polarity and cancel. Such silence is seldom all zeros: dither, a constant offset and what a lossy
codec leaks from the other channel are left. So levels are compared. A level is the standard
deviation of the loudest block of samples, with full scale at 1.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from featkit._audio.base import ALL_CHANNELS, MIX_CHANNELS, Audio, Samples
from featkit._jit.arena import Arena
from featkit._rows import Array, split_into_spans

_BLOCK_SAMPLES = 2**14
_LOUDEST_SILENCE = 1e-3  # -60 dB
_FAINTEST_SOUND = 1e-4  # -80 dB, which is above the dither of 16 bits
_LEAST_CONTRAST = 100  # 40 dB, so that a quiet recording is not taken for a silent one


class SilentChannel(NamedTuple):
    """A silent channel, and the channel that has the sound.

    Both count from 0. The methods take `numbers`, which are what the user calls the channels.
    """

    channel: int  # or MIX_CHANNELS
    loudest: int

    def cause(self, numbers: Sequence[int]) -> str:
        """Describe the silence. The text starts with a verb, so that a key can stand before it."""
        if self.channel == MIX_CHANNELS:
            return "has channels of opposite polarity, so their mix is silent"
        silent, loudest = numbers[self.channel], numbers[self.loudest]
        return f"is silent on channel {silent}, but has sound on channel {loudest}"

    def hint(self, numbers: Sequence[int]) -> str:
        return f"Choose a channel that has sound, as with --channel {numbers[self.loudest]}."


def find_silent_channel(
    audio: Audio, first: int, stop: int, channel: int, samples: Samples | None = None
) -> SilentChannel | None:
    """Tell whether `channel` is silent from `first` up to `stop` while another channel is not.

    The audio must have several channels. Pass the channel's `samples` if they have been read.
    The search ends at the channel's first sound, so as a rule it needs only one block.
    """
    blocks: Iterable[Samples]
    if samples is None:
        blocks = _read_blocks(audio, first, stop, channel)
    else:
        spans = split_into_spans(len(samples), _BLOCK_SAMPLES)
        blocks = (samples[start:end] for start, end in spans)
    level = 0.0
    for block in blocks:
        level = max(level, _standard_deviation(block))
        if level > _LOUDEST_SILENCE:
            return None

    threshold = max(_FAINTEST_SOUND, _LEAST_CONTRAST * level)
    for block in _read_blocks(audio, first, stop, ALL_CHANNELS):
        levels = [_standard_deviation(column) for column in block.T]
        if max(levels) > threshold:
            return SilentChannel(channel, loudest=levels.index(max(levels)))
    return None


def is_silent_throughout(audio: Audio, channel: int) -> bool:
    """Whether a channel has no sound at all. The audio is decoded only up to its first sound."""
    first = 0
    while (stop := audio.reach(first + _BLOCK_SAMPLES)) > first:
        if _standard_deviation(audio.read(first, stop, channel, Arena())) > _LOUDEST_SILENCE:
            return False
        first = stop
    return True


def _read_blocks(audio: Audio, first: int, stop: int, channel: int) -> Iterator[Samples]:
    for start, end in split_into_spans(stop - first, _BLOCK_SAMPLES):
        yield audio.read(first + start, first + end, channel, Arena())


def _standard_deviation(samples: Array) -> float:
    # Every utterance of several channels pays for this, and `np.std` takes far longer.
    centred = samples.astype(np.float32)
    with np.errstate(all="ignore"):  # NaN and infinity are refused where the samples are cut.
        centred -= np.einsum("i->", centred) / len(centred)
        deviation = math.sqrt(np.einsum("i,i->", centred, centred) / len(centred))
    return deviation / 32768 if samples.itemsize == 2 else deviation
