"""Ogg Opus through libopus, with several frames in each call.

A call through PyAV costs a third as much as decoding a frame. Opus lets one packet hold 120 ms of
like frames, and they then give the same samples.
"""

import itertools
from collections.abc import Iterable, Iterator

import av

from featkit._audio import ogg
from featkit._audio.base import too_short
from featkit._audio.ffmpeg.frames import ContainerFrames, decoder_for
from featkit._io.stores import ByteStore

_RATE, _MOST_SAMPLES, _LARGEST_FRAME = 48000, 5760, 1275
_SIZES = [
    bytes([n] if n < 252 else [252 + (n & 3), (n - 252 - (n & 3)) >> 2])
    for n in range(_LARGEST_FRAME + 1)
]


class OggOpus(ContainerFrames):
    """Of one mono or stereo stream, and of this `length` before the start's padding is dropped."""

    def __init__(self, data: ByteStore, length: int) -> None:
        super().__init__([data], None, "")
        self.encoding, self._length, self._rate = "OGG OPUS", length, _RATE

    def __iter__(self) -> Iterator[av.AudioFrame]:
        packets = ogg.packets(self._links[0])
        header, _tags = next(packets), next(packets)
        wanted = self._length - int.from_bytes(header[10:12], "little")
        try:
            decoder = decoder_for("libopus", header, "mono" if header[9] == 1 else "stereo")
            for packet in _joined(packets):
                for frame in decoder.decode(av.Packet(packet)):
                    if (count := min(frame.samples, wanted - self._count)) > 0:
                        self._count += count
                        yield frame if count == frame.samples else _start_of(frame, count)
        except av.FFmpegError as error:
            raise self._fault(error) from None
        if self._count < wanted:
            raise too_short(self._count, wanted, _RATE)


def _joined(packets: Iterable[bytes]) -> Iterator[bytes]:
    def kind(packet: bytes) -> int:
        """Its first byte, if it has just one frame."""
        return packet[0] if 1 < len(packet) <= _LARGEST_FRAME + 1 and not packet[0] & 3 else -1

    for first, like in itertools.groupby(filter(None, packets), kind):
        if first < 0:
            yield from like
            continue
        most = _MOST_SAMPLES // ogg.OPUS_SAMPLES[first >> 3]
        while frames := [packet[1:] for packet in itertools.islice(like, most)]:
            sizes = [_SIZES[len(frame)] for frame in frames[:-1]]
            yield b"".join([bytes([first | 3, 0x80 | len(frames)]), *sizes, *frames])


def _start_of(frame: av.AudioFrame, count: int) -> av.AudioFrame:
    frame.pts = None
    (queue := av.AudioFifo()).write(frame)
    return queue.read(count) or frame
