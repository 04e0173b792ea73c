"""Recordings that are made of others: of their channels, or of a stretch that has been decoded."""

from collections.abc import Sequence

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

_SLACK_SECONDS = 0.5  # by which the files of one recording may differ in length


class AudioView(Audio):
    def __init__(self, audio: Audio) -> None:
        self.audio, self.rate, self.channels = audio, audio.rate, audio.channels
        self.encoding, self.decodes_on_each_read = audio.encoding, audio.decodes_on_each_read

    @property
    def remark(self) -> str:  # type: ignore[override]
        return self.audio.remark

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        return self.audio.reach(stop)


def combine_channels(columns: Sequence[Array], channel: int) -> Samples:
    """Their `MIX_CHANNELS`, or `ALL_CHANNELS` one."""
    if len({column.dtype for column in columns}) > 1:
        columns = [x if x.itemsize > 2 else x * np.float32(2**-15) for x in columns]
    frames: Samples = np.stack(columns, axis=1)
    if channel == MIX_CHANNELS:
        mix_into(mixed := np.empty(len(frames), np.float32), frames)
        return mixed
    return frames


class GatheredChannels(AudioView):
    """These channels of these recordings. It ends with the shortest."""

    def __init__(self, channels: Sequence[tuple[Audio, int]]) -> None:
        super().__init__(channels[0][0])
        self._channels, self.channels = channels, len(channels)
        self._audios = list({id(audio): audio for audio, _ in channels}.values())
        self.decodes_on_each_read = any(audio.decodes_on_each_read for audio in self._audios)

    @classmethod
    def of_all(cls, audios: Sequence[Audio]) -> "GatheredChannels":
        if len(rates := sorted({audio.rate for audio in audios})) > 1:
            raise BadAudio(f"its files have the sample rates {rates[0]} and {rates[-1]} Hz")
        return cls([(audio, channel) for audio in audios for channel in range(audio.channels)])

    @property
    def remark(self) -> str:  # type: ignore[override]
        return next((audio.remark for audio in self._audios if audio.remark), "")

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        lengths = sorted(audio.reach(stop) for audio in self._audios)
        if (excess := (lengths[-1] - lengths[0]) / self.rate) > _SLACK_SECONDS:
            raise BadAudio(f"one of its files ends at least {excess:.2f} s before another")
        return lengths[0]

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        if channel >= 0:
            audio, own = self._channels[channel]
            return audio.read(first, stop, own, arena)
        read = {
            id(x): x.read(first, stop, ALL_CHANNELS if x.channels > 1 else 0, arena).reshape(
                -1, x.channels
            )
            for x in self._audios
        }
        return combine_channels([read[id(audio)][:, own] for audio, own in self._channels], channel)


class SpooledStretch(AudioView):
    """Only this stretch can be read, and as often as need be. It waits in the spool."""

    def __init__(self, audio: Audio, first: int, stop: int, spool: Spool) -> None:
        super().__init__(audio)
        self.decodes_on_each_read, self._first, kind = False, first, "<i2"

        def decode(start: int, end: int) -> bytes:
            nonlocal kind
            every = ALL_CHANNELS if audio.channels > 1 else 0
            kind = (block := audio.read(first + start, first + end, every, Arena())).dtype.str
            return block.tobytes()

        store = spool.record(
            decode(*span)
            for span in split_into_spans(stop - first, SPOOL_BLOCK_BYTES // audio.channels)
        )
        self._samples = PcmAudio(store, PcmLayout(audio.rate, audio.channels, kind, 0, store.size))

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        return self._samples.read(first - self._first, stop - self._first, channel, arena)
