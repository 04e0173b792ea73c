"""Finding and decoding the frames of one file, a window of its bytes at a time."""

import bisect
import itertools
import threading
from array import array
from typing import NamedTuple, NoReturn

import numpy as np

from featkit._audio.base import FETCH_AGAIN, BadAudio, Samples
from featkit._audio.flac import jobs
from featkit._audio.flac.header import OPENING, FlacHeader
from featkit._audio.flac.jobs import COLUMNS, LARGEST_BLOCK, SPARE_BYTES, FlacJob, FlacStatus
from featkit._io.stores import ByteStore, read_bytes
from featkit._jit.arena import address_of

USE_SOX = "Join files with sox, not cat."

_WINDOW_BYTES = 2**19
_MOST_KNOWN = 4096  # frames
_UNITS = {FlacStatus.RATE: "Hz", FlacStatus.CHANNELS: "channels", FlacStatus.DEPTH: "bits"}


class FlacFrame(NamedTuple):
    first: int  # sample
    stop: int
    start: int  # byte
    end: int


class FlacFrames:
    """Frames say where they belong, so they are found by interpolating between those that are
    known. That takes a few probes, and needs no seek table, which may be absent or stale."""

    def __init__(self, data: ByteStore, header: FlacHeader) -> None:
        self._data, self._header, self._lock = data, header, threading.Lock()
        self._known, self.unit = [FlacFrame(0, 0, header.end, header.end)], header.block
        plain = header.channels * header.depth // 8 + 1  # bytes for a sample of each channel
        self._most = max(header.largest, 2 * LARGEST_BLOCK * plain)  # in a frame
        self._usual = max(256, min(header.largest or header.block * plain, 2**16))

    def start_at(self, sample: int) -> None:
        """For a stream whose first frame is not that of sample 0."""
        self._known[0] = self._known[0]._replace(first=sample, stop=sample)

    def find(self, start: int, end: int, step: int = 1) -> FlacFrame | None:
        """The first sound frame within these bytes, or with a step of -1 the last."""
        size = 2 * self._usual
        while start < end:
            low = start if step > 0 else max(start, end - size)
            if frame := self._run(low, min(size, end - low), {FlacJob.SEARCH: step})[0]:
                return frame
            if size >= end - start:
                break
            if size < 2 * self._most:
                size *= 2
            else:
                start, end = (start + self._most, end) if step > 0 else (start, end - self._most)
        return None

    def refuse_another_file(self, start: int, end: int) -> None:
        for offset in range(start, end, _WINDOW_BYTES):
            count = min(_WINDOW_BYTES, end - offset) + 8
            if OPENING.search(read_bytes(self._data, offset, count)):
                raise BadAudio("another FLAC file follows its samples", USE_SOX)

    def refuse(self, offset: int, sample: int) -> NoReturn:
        """Says why no frame that starts with this sample can be read here."""
        self.refuse_another_file(offset, offset + self._most)
        _, job = self._run(
            offset, 2 * self._usual, {FlacJob.NEXT: sample, FlacJob.STOP: sample + 1}
        )
        fault, found, rate = FlacStatus(job[FlacJob.FAULT]), job[FlacJob.FOUND], self._header.rate
        if unit := _UNITS.get(fault):
            cause = f"its header says {job[FlacJob[fault.name]]} {unit}, but a frame says {found}"
        elif fault == FlacStatus.MISPLACED:
            cause = f"a frame is lost, repeated or moved: this one belongs at {found / rate:.2f} s"
        else:
            cause = "a frame is cut short or fails its checksum"
        at = f"{sample / rate:.2f} s (byte {offset})"
        raise BadAudio(f"truncated or damaged: at {at}, {cause}", FETCH_AGAIN)

    def remember(self, frame: FlacFrame) -> None:
        with self._lock:
            place = bisect.bisect_left(self._known, frame)
            if self._known[place : place + 1] != [frame]:
                self._known.insert(place, frame)
            if len(self._known) > _MOST_KNOWN:
                del self._known[1:-1:2]

    def decode(self, first: int, stop: int, wanted: int, target: Samples) -> FlacFrame:
        """Into a row for each channel whose bit is set. Returns the last frame that it took."""
        sample, offset = self._seek(first)
        asked = {
            FlacJob.FIRST: first,
            FlacJob.STOP: stop,
            FlacJob.WANTED: wanted,
            FlacJob.TARGET: address_of(target),
        }
        last, least = self._known[-1], 2 * self._usual
        density = 1.2 * last.end / (last.stop - self._known[0].first)
        while True:
            size = least + min(_WINDOW_BYTES, int(density * (stop - sample)))
            frame, job = self._run(offset, size, asked | {FlacJob.NEXT: sample})
            if job[FlacJob.FAULT] == FlacStatus.NONE and frame:
                self.remember(frame)
                return frame
            if frame:
                sample, offset = frame.stop, frame.end
            elif least < min(self._most, self._data.size - offset):
                least *= 2
            else:
                self.refuse(offset, sample)

    def _seek(self, sample: int) -> tuple[int, int]:
        """The first sample and byte of the frame that has it. The last frame must be known."""
        with self._lock:
            place = bisect.bisect_left(self._known, (sample + 1,))
            low, high = self._known[place - 1], self._known[min(place, len(self._known) - 1)]
        limit = high.start
        for attempt in itertools.count():
            if sample < low.stop:
                return low.first, low.start
            if sample == low.stop or limit <= low.end:
                break
            # A probe finds the frame after the one that it lands in.
            share = (sample - low.stop - (high.stop - high.first)) / (high.first - low.stop)
            share = 0.5 if attempt > 2 and attempt % 2 else max(0, share)  # for uneven audio
            guess = low.end + int(share * (limit - low.end))
            found = self.find(guess, high.start)
            if found and not low.stop <= found.first < high.first:
                found = None  # Out of place. It is refused if the range has need of it.
            if found and found.first <= sample:
                low = found
            else:
                high, limit = found or high, guess
            if found:
                self.remember(found)
        return low.stop, low.end

    def _run(
        self, offset: int, size: int, asked: dict[FlacJob, int]
    ) -> tuple[FlacFrame | None, "array[int]"]:
        """The last sound frame of a job on these bytes, and the job."""
        size = min(size, self._data.size - offset)
        window, header = np.empty(size + SPARE_BYTES, np.uint8), self._header
        size, origin = self._data.read_into(offset, window.data[:size]), address_of(window)
        job = array("q", (origin, origin + size, 0, 0, *header[:3], self.unit))
        job.extend([0] * (COLUMNS - len(job)))
        for column, value in asked.items():
            job[column] = value
        jobs.run(job, header.depth, size)
        if not job[FlacJob.FRAME]:
            return None, job
        start, end = job[FlacJob.FRAME] - origin + offset, job[FlacJob.POSITION] - origin + offset
        return FlacFrame(job[FlacJob.FRAME_FIRST], job[FlacJob.NEXT], start, end), job
