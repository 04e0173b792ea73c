"""Any FLAC file, by range."""

import numpy as np

from featkit._audio.base import (
    ALL_CHANNELS,
    ALL_SAMPLES,
    FETCH_AGAIN,
    MIX_CHANNELS,
    Audio,
    BadAudio,
    Samples,
    mix_into,
)
from featkit._audio.flac.frames import USE_SOX, FlacFrame, FlacFrames
from featkit._audio.flac.header import FlacHeader, read_frame_header, read_header
from featkit._io.stores import ByteStore, read_bytes
from featkit._jit.arena import Arena
from featkit._rows import BLOCK_BYTES, split_into_spans

_TAGS, _ID3_1_BYTES = (b"ID3", b"APETAGEX", b"LYRICSBEGIN"), 128
_FETCH_OR_JOIN = f"{FETCH_AGAIN} {USE_SOX}"
_NEAR_BYTES = 2**16
_LARGEST_FRAME_BYTES = 2**22


def header_from_frame(data: ByteStore) -> FlacHeader | None:
    """For a stream that has no header of its own, and starts with a frame that states all."""
    first = read_frame_header(data, 0)
    if not (first and first.rate and first.depth):
        return None
    header = FlacHeader(first.rate, first.channels, first.depth, 0, first.block, 0, 0)
    # A frame of bare AAC starts with the same two bytes, so the whole frame must pass its checksum.
    frame = FlacFrames(data, header).find(0, min(data.size, _LARGEST_FRAME_BYTES))
    return header if frame and frame.start == 0 else None


class FlacAudio(Audio):
    """Its two ends are checked when it is opened, and any other frame when it is read.

    `streamed` data came from a command, which may only have guessed at the length. The caller then
    judges the `stated_length`.
    """

    decodes_on_each_read = True

    def __init__(self, data: ByteStore, *, streamed: bool) -> None:
        header = read_header(data) or header_from_frame(data)
        if not header or not header.rate or header.depth < 4 or header.end > data.size:
            raise BadAudio("truncated or damaged: its FLAC header cannot be read", FETCH_AGAIN)
        self.rate, self.channels, self._depth = header[:3]
        self.encoding = "FLAC PCM_S8" if header.depth == 8 else f"FLAC PCM_{header.depth}"
        self._data, self._frames, self._start = data, FlacFrames(data, header), header.end
        self._is_single = False
        self.stated_length, self.stride = header.length, self.channels * -(-header.depth // 8)
        # A writer that could go back to its header has put the size of the largest frame there.
        promised = 0 if streamed and not header.largest else header.length
        self._last = self._last_frame(header)
        self._origin = self._first_sample(promised)
        self.is_excerpt = self._origin > 0  # Its header may have the length of the whole stream.
        self._frames.start_at(self._origin)
        self._check_end(promised)
        self._frames.remember(self._last)

    def _last_frame(self, header: FlacHeader) -> FlacFrame:
        frames, size = self._frames, self._data.size
        if (last := frames.find(header.end, size, -1)) and last.stop == header.length:
            return last
        # The header's block size may be wrong. And before 2007, frames that were numbered by their
        # first sample did not say so.
        frames.unit = 1
        if not last or not (first := frames.find(header.end, size)):
            if header.end < size:
                frames.refuse(header.end, 0)
            return FlacFrame(0, 0, size, size)
        second, block = frames.find(first.end, size), first.stop - first.first
        frames.unit = 1 if second and second.first - first.first >= block else block
        return frames.find(last.start, last.end) or last

    def _first_sample(self, promised: int) -> int:
        """A stream that was cut from a longer one keeps the numbers that its frames had there."""
        head = read_frame_header(self._data, self._start)
        first = self._frames.find(self._start, self._data.size) if head and head.number else None
        if not first or first.start != self._start or first.first > self._last.first:
            return 0
        cause = f"its first frame is that of {first.first / self.rate:.2f} s"
        if promised not in (0, self._last.stop - first.first):
            raise BadAudio(
                f"{cause}, and its header counts samples that are not there",
                "If it was cut on purpose, as by `ffmpeg -c copy`, encode it anew with "
                f"`ffmpeg -i FILE NEW.flac`. If not, it has lost its start. {FETCH_AGAIN}",
            )
        self.remark = f"{cause}, so it was cut from a longer stream; times count from that frame"
        return first.first

    def _check_end(self, promised: int) -> None:
        data, length, end = self._data, self._last.stop - self._origin, self._last.end
        self._frames.refuse_another_file(end, data.size)
        tail = read_bytes(data, end, _ID3_1_BYTES + 1)
        if tail[:2] in (b"\xff\xf8", b"\xff\xf9", b"\xff") and promised != length:
            self._frames.refuse(end, self._last.stop)
        if promised not in (0, length):
            cause = "truncated" if length < promised else "damaged"
            raise BadAudio(
                f"{cause}, or joined to another: its header promises {promised} samples, "
                f"but its last frame ends at {length}",
                _FETCH_OR_JOIN,
            )
        is_tag = tail.startswith(_TAGS) or (tail[:3], len(tail)) == (b"TAG", _ID3_1_BYTES)
        if tail and not (is_tag or self.remark):
            self.remark = f"the {data.size - end} bytes after its last frame are not audio"

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        return min(stop, self._last.stop - self._origin)

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        if not self._is_single and stop - first < self.reach():
            self._check_single()
        if channel != MIX_CHANNELS:
            return self._decoded(first, stop, channel, arena)
        mixed = arena.take(4 * (stop - first)).view(np.float32)
        for low, high in split_into_spans(stop - first, BLOCK_BYTES // 4 // self.channels):
            mix_into(
                mixed[low:high], self._decoded(first + low, first + high, ALL_CHANNELS, Arena())
            )
        return mixed

    def _decoded(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        rows = self.channels if channel == ALL_CHANNELS else 1
        kind = np.dtype(np.int16 if self._depth <= 16 else np.float32)
        samples: Samples = arena.take(rows * (stop - first) * kind.itemsize).view(kind)
        if first < stop:
            wanted = 2**rows - 1 if channel == ALL_CHANNELS else 1 << channel
            frame = self._frames.decode(self._origin + first, self._origin + stop, wanted, samples)
            if frame.stop >= self._last.stop and frame != self._last:
                raise self._more_after(frame)
        return samples.reshape(rows, stop - first).T if channel == ALL_CHANNELS else samples

    def _check_single(self) -> None:
        """Of two like files that are joined, a range could come from either. The join shows near
        an end, or else in a few frames from all over, whose numbers start again."""
        start, end, frames = self._start, self._last.start, self._frames
        frames.refuse_another_file(start, min(end, start + _NEAR_BYTES))
        frames.refuse_another_file(max(start + _NEAR_BYTES, end - _NEAR_BYTES), end)
        steps = [(end - start) >> i for i in range(1, (end // _NEAR_BYTES).bit_length() + 1)]
        later = self._last
        for offset in sorted({x for step in steps for x in (start + step, end - step)})[::-1]:
            if frame := frames.find(offset, later.start):
                if frame.stop > later.first:
                    raise self._more_after(frame)
                later = frame
        self._is_single = True

    def _more_after(self, frame: FlacFrame) -> BadAudio:
        return BadAudio(
            f"damaged, or joined to another: after the frame of {frame.first / self.rate:.2f} s "
            "come frames that are no later",
            _FETCH_OR_JOIN,
        )
