"""Any FLAC file as an `Audio`, of which a range is read by decoding only its own frames.

`FlacFrames` finds and decodes frames. `FlacAudio` judges the file as a whole: it takes the length
from the last frame, compares that with the header's, and notices files that were cut or joined.
"""

import bisect
import itertools
import threading
from array import array
from typing import NamedTuple, NoReturn

import numpy as np

from featkit._audio.base import (
    ALL_CHANNELS,
    ALL_SAMPLES,
    FETCH_AGAIN_HINT,
    MIX_CHANNELS,
    Audio,
    BadAudio,
    Samples,
    mix_into,
)
from featkit._audio.flac.decoder import (
    JOB_COLUMNS,
    MAX_BLOCK_SIZE,
    SPARE_BYTES,
    FlacJob,
    FlacStatus,
    run_jobs,
)
from featkit._audio.flac.header import (
    FILE_SIGNATURE,
    FRAME_SYNC_CODES,
    FlacHeader,
    read_frame_header,
    read_header,
)
from featkit._io.stores import ByteStore, read_bytes
from featkit._jit.arena import Arena, address_of
from featkit._rows import BLOCK_BYTES, split_into_spans

_USE_SOX_HINT = "Join files with sox, not cat."
_FETCH_OR_JOIN_HINT = f"{FETCH_AGAIN_HINT} {_USE_SOX_HINT}"

_TAG_SIGNATURES = (b"ID3", b"APETAGEX", b"LYRICSBEGIN")
_ID3_V1_BYTES = 128
_NEAR_END_BYTES = 2**16  # at each end of a file, which are searched for the header of another
_MAX_FIRST_FRAME_BYTES = 2**22  # of a stream that has no header

_WINDOW_BYTES = 2**19  # of the file, that are decoded at a time
_MAX_KNOWN_FRAMES = 4096
# For each disagreement between a frame and the header: the column of the job, and the unit.
_DISAGREEMENTS = {
    FlacStatus.WRONG_RATE: (FlacJob.RATE, "Hz"),
    FlacStatus.WRONG_CHANNELS: (FlacJob.CHANNELS, "channels"),
    FlacStatus.WRONG_DEPTH: (FlacJob.DEPTH, "bits"),
}


class FlacFrame(NamedTuple):
    """Where a valid frame lies in the audio and in the file. Frames sort in their order."""

    first_sample: int
    stop_sample: int
    first_byte: int
    stop_byte: int


class FlacAudio(Audio):
    """A FLAC file. Its two ends are checked when it is opened, and any other frame when it is read.

    A command may only have guessed at the length in its header. So if the data `is_from_command`,
    that length is not checked here, and the caller must judge `stated_length`.
    """

    decodes_on_each_read = True

    def __init__(self, data: ByteStore, *, is_from_command: bool) -> None:
        header = read_header(data) or header_from_first_frame(data)
        if not header or not header.rate or header.depth < 4 or header.frames_offset > data.size:
            raise BadAudio("truncated or damaged: its FLAC header cannot be read", FETCH_AGAIN_HINT)
        self.rate = header.rate
        self.channels = header.channels
        self.encoding = "FLAC PCM_S8" if header.depth == 8 else f"FLAC PCM_{header.depth}"
        self.stated_length = header.length
        self.stride = header.channels * ((header.depth + 7) // 8)  # as it would be in a WAV file
        self._data = data
        self._header = header
        self._frames = FlacFrames(data, header)
        self._is_known_single = False

        # A writer that could go back to its header has put the size of the largest frame there.
        is_guess = is_from_command and not header.max_frame_bytes
        promised = 0 if is_guess else header.length
        self._last_frame = self._find_last_frame()
        self._origin = self._find_origin(promised)  # what the frames call our sample 0
        self._frames.set_origin(self._origin)
        self._check_end(promised)
        self._frames.remember(self._last_frame)

    @property
    def is_excerpt(self) -> bool:
        """Whether the file was cut from a longer stream, whose length its header may still have."""
        return self._origin > 0

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        return min(stop, self._last_frame.stop_sample - self._origin)

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        if not self._is_known_single and stop - first < self.reach():
            self._check_single_file()
        if channel != MIX_CHANNELS:
            return self._decode(first, stop, channel, arena)
        mixed = arena.take(4 * (stop - first)).view(np.float32)
        for start, end in split_into_spans(stop - first, BLOCK_BYTES // 4 // self.channels):
            frames = self._decode(first + start, first + end, ALL_CHANNELS, Arena())
            mix_into(mixed[start:end], frames)
        return mixed

    def _decode(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        rows = self.channels if channel == ALL_CHANNELS else 1
        dtype = np.dtype(np.int16 if self._header.depth <= 16 else np.float32)
        samples: Samples = arena.take(rows * (stop - first) * dtype.itemsize).view(dtype)
        if first < stop:
            wanted = 2**rows - 1 if channel == ALL_CHANNELS else 1 << channel
            frame = self._frames.decode(self._origin + first, self._origin + stop, wanted, samples)
            if frame.stop_sample >= self._last_frame.stop_sample and frame != self._last_frame:
                raise self._frames_repeat_error(frame)
        return samples.reshape(rows, stop - first).T if channel == ALL_CHANNELS else samples

    def _find_last_frame(self) -> FlacFrame:
        """Return the last valid frame, and settle what the frames' numbers count."""
        frames = self._frames
        start, end = self._header.frames_offset, self._data.size
        last = frames.find(start, end, backwards=True)
        if last and last.stop_sample == self._header.length:
            return last

        # The header's block size may be wrong. And before 2007, frames that were numbered by their
        # first sample did not say so. So the bare numbers of the first two frames are compared.
        frames.samples_per_number = 1
        first = frames.find(start, end) if last else None
        if not (first and last):
            if start < end:
                frames.raise_unreadable(start, 0)
            return FlacFrame(0, 0, end, end)  # The file has no samples.
        second = frames.find(first.stop_byte, end)
        block_size = first.stop_sample - first.first_sample
        counts_samples = second and second.first_sample - first.first_sample >= block_size
        frames.samples_per_number = 1 if counts_samples else block_size
        return frames.find(last.first_byte, last.stop_byte) or last

    def _find_origin(self, promised: int) -> int:
        """Return the number of the first sample.

        That is 0, unless the file was cut from a longer stream: its frames then keep their numbers.
        """
        start = self._header.frames_offset
        frame_header = read_frame_header(self._data, start)
        if not frame_header or frame_header.number == 0:
            return 0
        first = self._frames.find(start, self._data.size)
        if not first or first.first_byte != start:
            return 0
        origin = first.first_sample
        if origin > self._last_frame.first_sample:
            return 0

        cause = f"its first frame is that of {origin / self.rate:.2f} s"
        if promised not in (0, self._last_frame.stop_sample - origin):
            raise BadAudio(
                f"{cause}, and its header counts samples that are not there",
                "If it was cut on purpose, as by `ffmpeg -c copy`, encode it anew with "
                f"`ffmpeg -i FILE NEW.flac`. If not, it has lost its start. {FETCH_AGAIN_HINT}",
            )
        self.remark = f"{cause}, so it was cut from a longer stream; times count from that frame"
        return origin

    def _check_end(self, promised: int) -> None:
        """Check what follows the last valid frame, and the length against a `promised` one."""
        length = self.reach()
        end = self._last_frame.stop_byte
        self._frames.check_no_other_file(end, self._data.size)
        tail = read_bytes(self._data, end, _ID3_V1_BYTES + 1)
        is_broken_frame = tail.startswith(FRAME_SYNC_CODES) or tail == b"\xff"
        if is_broken_frame and promised != length:
            self._frames.raise_unreadable(end, self._last_frame.stop_sample)
        if promised not in (0, length):
            cause = "truncated" if length < promised else "damaged"
            raise BadAudio(
                f"{cause}, or joined to another: its header promises {promised} samples, "
                f"but its last frame ends at {length}",
                _FETCH_OR_JOIN_HINT,
            )
        is_id3_v1 = tail.startswith(b"TAG") and len(tail) == _ID3_V1_BYTES
        if tail and not (is_id3_v1 or tail.startswith(_TAG_SIGNATURES) or self.remark):
            self.remark = f"the {self._data.size - end} bytes after its last frame are not audio"

    def _check_single_file(self) -> None:
        """Raise if two like files were joined, since a range could then come from either.

        The join shows as a header near an end, or else in a few frames from all over the file,
        whose numbers start again. Those are probed at a half, a quarter and so on from each end.
        """
        frames = self._frames
        start, end = self._header.frames_offset, self._last_frame.first_byte
        frames.check_no_other_file(start, min(end, start + _NEAR_END_BYTES))
        frames.check_no_other_file(max(start + _NEAR_END_BYTES, end - _NEAR_END_BYTES), end)

        probes = set()
        for halvings in range(1, (end // _NEAR_END_BYTES).bit_length() + 1):
            distance = (end - start) >> halvings
            probes.update([start + distance, end - distance])
        later = self._last_frame
        for offset in sorted(probes, reverse=True):
            if frame := frames.find(offset, later.first_byte):
                if frame.stop_sample > later.first_sample:
                    raise self._frames_repeat_error(frame)
                later = frame
        self._is_known_single = True

    def _frames_repeat_error(self, frame: FlacFrame) -> BadAudio:
        seconds = frame.first_sample / self.rate
        return BadAudio(
            f"damaged, or joined to another: after the frame of {seconds:.2f} s "
            "come frames that are no later",
            _FETCH_OR_JOIN_HINT,
        )


def header_from_first_frame(data: ByteStore) -> FlacHeader | None:
    """Make a header for a bare stream, if the data start with a frame that states its format."""
    first = read_frame_header(data, 0)
    if not (first and first.rate and first.depth):
        return None
    header = FlacHeader(
        first.rate,
        first.channels,
        first.depth,
        length=0,
        block_size=first.block_size,
        max_frame_bytes=0,
        frames_offset=0,
    )
    # A frame of bare AAC starts with the same two bytes, so the whole frame must pass its checksum.
    frame = FlacFrames(data, header).find(0, min(data.size, _MAX_FIRST_FRAME_BYTES))
    return header if frame and frame.first_byte == 0 else None


class FlacFrames:
    """Finds and decodes the frames of one file, a window of its bytes at a time, for any thread.

    A frame says which samples it holds. So the frame for a sample is found by interpolating between
    frames that have been seen. That takes a few probes, and needs no seek table, which may be
    absent or stale.
    """

    def __init__(self, data: ByteStore, header: FlacHeader) -> None:
        self.samples_per_number = header.block_size
        self._data = data
        self._header = header
        self._lock = threading.Lock()
        # In order. The first is an empty frame that stands for the start of the audio.
        self._known = [FlacFrame(0, 0, header.frames_offset, header.frames_offset)]

        raw_stride = header.channels * header.depth // 8 + 1  # of samples that are not compressed
        self._max_frame_bytes = max(header.max_frame_bytes, 2 * MAX_BLOCK_SIZE * raw_stride)
        estimate = header.max_frame_bytes or header.block_size * raw_stride
        self._usual_frame_bytes = max(256, min(estimate, 2**16))

    def set_origin(self, sample: int) -> None:
        """Note which sample the first frame starts with."""
        self._known[0] = self._known[0]._replace(first_sample=sample, stop_sample=sample)

    def remember(self, frame: FlacFrame) -> None:
        """Keep a frame's place, for later searches."""
        with self._lock:
            index = bisect.bisect_left(self._known, frame)
            if self._known[index : index + 1] != [frame]:
                self._known.insert(index, frame)
            if len(self._known) > _MAX_KNOWN_FRAMES:
                del self._known[1:-1:2]  # every other one, but never the first or the last

    def find(self, start: int, end: int, *, backwards: bool = False) -> FlacFrame | None:
        """Return the first valid frame that lies within these bytes, or the last one.

        The window that is searched grows until it holds any two frames, and then moves on.
        """
        search = {FlacJob.SEARCH: -1 if backwards else 1}
        window = 2 * self._usual_frame_bytes
        while start < end:
            offset = max(start, end - window) if backwards else start
            frame, _ = self._run_job(offset, min(window, end - offset), search)
            if frame:
                return frame
            if window >= end - start:
                break
            if window < 2 * self._max_frame_bytes:
                window *= 2
            elif backwards:
                end -= self._max_frame_bytes
            else:
                start += self._max_frame_bytes
        return None

    def decode(self, first: int, stop: int, wanted_channels: int, target: Samples) -> FlacFrame:
        """Decode these samples into `target`, and return the last frame that was needed.

        `target` has a row for each channel whose bit is set in `wanted_channels`. The file's last
        frame must have been remembered.
        """
        sample, offset = self._seek(first)
        request = {
            FlacJob.FIRST: first,
            FlacJob.STOP: stop,
            FlacJob.WANTED_CHANNELS: wanted_channels,
            FlacJob.TARGET: address_of(target),
        }
        last = self._known[-1]
        length = last.stop_sample - self._known[0].first_sample
        bytes_per_sample = 1.2 * last.stop_byte / length  # with a margin, to need only one window
        min_window = 2 * self._usual_frame_bytes
        while True:
            window = min_window + min(_WINDOW_BYTES, int(bytes_per_sample * (stop - sample)))
            frame, job = self._run_job(offset, window, request | {FlacJob.NEXT: sample})
            if frame and job[FlacJob.STATUS] == FlacStatus.OK:
                self.remember(frame)
                return frame
            if frame:  # The window has ended, or the next frame is damaged.
                sample, offset = frame.stop_sample, frame.stop_byte
            elif min_window < min(self._max_frame_bytes, self._data.size - offset):
                min_window *= 2  # The frame may be larger than the window.
            else:
                self.raise_unreadable(offset, sample)

    def check_no_other_file(self, start: int, end: int) -> None:
        """Raise if the header of another FLAC file starts within these bytes."""
        for offset in range(start, end, _WINDOW_BYTES):
            count = min(_WINDOW_BYTES, end - offset) + 8  # The signature may straddle two windows.
            if FILE_SIGNATURE.search(read_bytes(self._data, offset, count)):
                raise BadAudio("another FLAC file follows its samples", _USE_SOX_HINT)

    def raise_unreadable(self, offset: int, sample: int) -> NoReturn:
        """Say why no frame that starts with this sample can be read at this offset."""
        self.check_no_other_file(offset, offset + self._max_frame_bytes)
        one_frame = {FlacJob.NEXT: sample, FlacJob.STOP: sample + 1}
        _, job = self._run_job(offset, 2 * self._usual_frame_bytes, one_frame)
        status = FlacStatus(job[FlacJob.STATUS])
        found = job[FlacJob.FOUND]
        rate = self._header.rate
        if status in _DISAGREEMENTS:
            column, unit = _DISAGREEMENTS[status]
            cause = f"its header says {job[column]} {unit}, but a frame says {found}"
        elif status == FlacStatus.MISPLACED:
            cause = f"a frame is lost, repeated or moved: this one belongs at {found / rate:.2f} s"
        else:
            cause = "a frame is cut short or fails its checksum"
        place = f"{sample / rate:.2f} s (byte {offset})"
        raise BadAudio(f"truncated or damaged: at {place}, {cause}", FETCH_AGAIN_HINT)

    def _seek(self, sample: int) -> tuple[int, int]:
        """Return the first sample and the first byte of the frame that holds `sample`.

        If that frame cannot be found, the result is the end of the nearest frame before it.
        """
        with self._lock:
            index = bisect.bisect_left(self._known, (sample + 1,))
            before = self._known[index - 1]
            after = self._known[min(index, len(self._known) - 1)]
        limit = after.first_byte  # The frame starts before this byte.
        for attempt in itertools.count():
            if sample < before.stop_sample:
                return before.first_sample, before.first_byte
            if sample == before.stop_sample or limit <= before.stop_byte:
                break

            if attempt > 2 and attempt % 2:
                share = 0.5  # Interpolation is slow where the bit rate is uneven, so bisect too.
            else:
                # A probe finds the frame after the one that it lands in, so aim one frame early.
                aim = sample - (after.stop_sample - after.first_sample)
                gap = after.first_sample - before.stop_sample
                share = max(0, (aim - before.stop_sample) / gap)
            probe = before.stop_byte + int(share * (limit - before.stop_byte))
            found = self.find(probe, after.first_byte)

            if not found or not before.stop_sample <= found.first_sample < after.first_sample:
                limit = probe  # A frame that is out of place is refused only if a range needs it.
                continue
            self.remember(found)
            if found.first_sample <= sample:
                before = found
            else:
                after, limit = found, probe
        return before.stop_sample, before.stop_byte

    def _run_job(
        self, offset: int, size: int, request: dict[FlacJob, int]
    ) -> tuple[FlacFrame | None, "array[int]"]:
        """Run the decoder on these bytes. Returns the last valid frame that it met, and the job."""
        size = min(size, self._data.size - offset)
        window = np.empty(size + SPARE_BYTES, np.uint8)
        size = self._data.read_into(offset, window.data[:size])
        base = address_of(window)

        header = self._header
        job = array("q", [0] * JOB_COLUMNS)
        job[FlacJob.POSITION] = base
        job[FlacJob.END] = base + size
        job[FlacJob.RATE] = header.rate
        job[FlacJob.CHANNELS] = header.channels
        job[FlacJob.DEPTH] = header.depth
        job[FlacJob.SAMPLES_PER_NUMBER] = self.samples_per_number
        for column, value in request.items():
            job[column] = value
        run_jobs(job, header.depth, size)

        if not job[FlacJob.LAST_FRAME]:
            return None, job
        first_byte = offset + job[FlacJob.LAST_FRAME] - base
        stop_byte = offset + job[FlacJob.POSITION] - base
        first_sample, stop_sample = job[FlacJob.LAST_FRAME_FIRST], job[FlacJob.NEXT]
        return FlacFrame(first_sample, stop_sample, first_byte, stop_byte), job
