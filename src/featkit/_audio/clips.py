"""`Clip`: a stretch of one channel of an open recording. Nothing is read until it is asked for."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from featkit._audio.base import MIX_CHANNELS, Audio, Samples
from featkit._audio.silence import SilentChannel, find_silent_channel
from featkit._jit.arena import Arena
from featkit._rows import Rows

# In place of a channel's number: nobody chose one. The first is read, with a warning.
UNCHOSEN_CHANNEL = -1


@dataclass(slots=True, repr=False, eq=False)
class Clip:
    """The samples from `first` up to `stop`.

    A segment, a chunk and a crop differ from their recording in `first` and `stop`, a channel and
    a mix in `channel`, and another speed in `audio`, which is then a view of the recording.
    """

    audio: Audio
    first: int
    stop: int
    channel: int  # from 0; or MIX_CHANNELS, ALL_CHANNELS or UNCHOSEN_CHANNEL

    @property
    def rate(self) -> int:
        return self.audio.rate

    @property
    def length(self) -> int:
        """The number of samples."""
        return self.stop - self.first

    @property
    def seconds(self) -> float:
        return (self.stop - self.first) / self.audio.rate

    @property
    def is_mixed(self) -> bool:
        """Whether it is the mean of several channels. Mono audio is its own mix."""
        return self.channel == MIX_CHANNELS and self.audio.channels > 1

    @property
    def is_channel_assumed(self) -> bool:
        return self.channel == UNCHOSEN_CHANNEL and self.audio.channels > 1

    @property
    def channel_to_read(self) -> int:
        """The channel as `Audio.read` takes it."""
        is_first = self.channel == UNCHOSEN_CHANNEL or self.audio.channels == 1
        return 0 if is_first else self.channel

    def view(self, **changes: Any) -> Self:
        """A clip of the same utterance, with these fields changed."""
        return dataclasses.replace(self, **changes)

    def crop(self, first: int, stop: int) -> Self:
        """The view of some of the samples, which are counted from the start of this clip."""
        return self.view(first=self.first + first, stop=self.first + stop)

    def read(self, memory: Arena) -> Samples:
        """The samples as they are stored, with no check. The caller must not write to them."""
        return self.audio.read(self.first, self.stop, self.channel_to_read, memory)

    def find_silent_channel(self, samples: Samples | None = None) -> SilentChannel | None:
        """Find out whether the clip is silent while another channel of its recording has sound.

        Give the clip's `samples` if they have been read, which spares reading some again.
        """
        if self.audio.channels == 1:
            return None
        return find_silent_channel(self.audio, self.first, self.stop, self.channel_to_read, samples)


class ClipRows(Rows):
    """The samples of a clip, to be read in blocks. `dtype` is right from the first read on."""

    dtype: np.dtype[Any] = np.dtype(np.float32)

    def __init__(self, clip: Clip) -> None:
        self.shape = (clip.length,)
        self._audio = clip.audio
        self._first = clip.first
        self._channel = clip.channel_to_read

    def read(self, first: int, stop: int) -> Samples:
        samples = self._audio.read(self._first + first, self._first + stop, self._channel, Arena())
        self.dtype = samples.dtype
        return samples
