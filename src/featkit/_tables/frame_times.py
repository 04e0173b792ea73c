"""Between times in the audio and rows of stored features.

`find_frame_rate` decides how many rows a second has. `RowSelector` then turns a segment's start and
end into a range of rows, by one of three rules:

    kaldi      as Kaldi's extract-feature-segments
    ranges     as the row ranges that Kaldi's subsegment_data_dir.sh writes into feats.scp
    captions   from floor(start * rate) up to round(end * rate), clipped without complaint

Each rule does its arithmetic in float64, in the same order as the program that it copies. The order
matters: round(t * 100), for one, differs for a tenth of all times that are whole milliseconds.
"""

import math
import os
from dataclasses import dataclass
from typing import Protocol, Self

from featkit._errors import DataError, JobError, UsageError
from featkit._io.inputs import Inputs
from featkit._io.specifiers import parse_rspecifier
from featkit._io.text import read_lines
from featkit._tables.provenance import KALDI_TIMING, FrameFacts, FrameTiming, Provenance
from featkit._tables.stored import StoredArray

SLICING_RULES = ("kaldi", "ranges", "captions")

_MAX_OVERSHOOT_SECONDS = 0.5  # the default of extract-feature-segments
_FROM_RECORD = "the table's record"


@dataclass(frozen=True)
class FrameRate:
    """A frame rate in three units. The one that it was given in is exact, which the rules need."""

    hertz: float
    milliseconds: float
    seconds: float
    origin: str  # where it came from, for messages
    is_assumed: bool = False  # Nothing stated a rate, and this is only the default.
    is_given: bool = False  # The user stated it, which overrules any record.

    @classmethod
    def of(cls, seconds: float, origin: str, *, is_given: bool = False) -> Self:
        """The rate of frames that are this many seconds apart."""
        hertz = 1 / seconds
        whole_hertz = round(hertz)
        if whole_hertz and 1 / whole_hertz == seconds:
            hertz = float(whole_hertz)  # 1 / (1 / 93) is a little less than 93.
        return cls(hertz, seconds * 1000, seconds, origin, is_given=is_given)

    def for_entry(self, stored: StoredArray) -> Self:
        """The rate of one matrix. A table may mix front ends, or audio at several sample rates."""
        timing = stored.facts and stored.facts.timing
        if not timing or self.is_given or timing.frame_seconds == self.seconds:
            return self
        return self.of(timing.frame_seconds, _FROM_RECORD)


class HasFrameShift(Protocol):
    @property
    def frame_seconds(self) -> float: ...


def find_frame_rate(
    rate: float | None,
    shift: float | None,
    source: str,
    inputs: Inputs,
    front_end: HasFrameShift | None = None,
    *,
    provenance: Provenance | None = None,
    assume: bool = True,
) -> FrameRate:
    """The frame rate of the table `source`, from the first of these that states one:

    1. --frame-rate in hertz (`rate`), or --frame-shift in milliseconds (`shift`)
    2. a `front_end` that the user named
    3. the table's record, which gave its `provenance`
    4. the file frame_shift in or beside the table, as a data directory has

    Failing those it is 100 a second, if the caller may `assume` that.
    """
    if rate is not None and shift is not None:
        raise UsageError("--frame-rate and --frame-shift say the same thing", "Give one.")
    if rate is not None:
        check_positive("--frame-rate", rate)
        return FrameRate(rate, 1000 / rate, 1 / rate, "--frame-rate", is_given=True)
    if shift is not None:
        check_positive("--frame-shift", shift)
        return FrameRate(1000 / shift, shift, shift / 1000, "--frame-shift", is_given=True)
    if front_end:
        return FrameRate.of(front_end.frame_seconds, "the front end", is_given=True)
    if provenance and provenance.timing:
        return FrameRate.of(provenance.timing.frame_seconds, _FROM_RECORD)

    name = parse_rspecifier(source).name
    path = os.path.join(name if os.path.isdir(name) else os.path.dirname(name), "frame_shift")
    if os.path.exists(name) and os.path.isfile(path):
        return FrameRate.of(_read_frame_shift(path, inputs), path)
    if not assume:
        raise UsageError(
            "the frame rate of captioned features is never assumed", "Give --frame-rate."
        )
    return FrameRate(100, 10, 0.01, "the default", is_assumed=True)


def check_positive(flag: str, value: float) -> None:
    """Refuse a frame rate or a frame shift that no features can have."""
    if not _is_plausible(value):
        raise UsageError(f"{flag} must be a positive number, not {value:g}")


def _is_plausible(rate_or_shift: float) -> bool:
    return 1e-6 <= rate_or_shift <= 1e6


def _read_frame_shift(path: str, inputs: Inputs) -> float:
    text = " ".join(line for _, line in read_lines(path, inputs))
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not _is_plausible(seconds):
        hint = "It should hold the seconds between frames, such as 0.01."
        raise DataError(f"{path}: '{text[:40]}' is not a positive number", hint)
    return seconds


def unpadded_frames(stored: StoredArray) -> int:
    """The number of rows that come from the audio. A scalar counts as one row."""
    if stored.facts and stored.facts.unpadded is not None:
        return stored.facts.unpadded
    return stored.shape[0] if stored.shape else 1


class TimedSegment(Protocol):
    """A stretch of a recording in seconds. As in a segments file, an end of -1 is "to the end"."""

    @property
    def recording(self) -> str: ...
    @property
    def start(self) -> float: ...
    @property
    def end(self) -> float: ...


@dataclass(frozen=True)
class RowSelector:
    """Finds the rows of a segment. An option that is None is taken from the matrix's timing."""

    rule: str
    rate: FrameRate
    frame_length: float | None = None  # in milliseconds
    snip_edges: bool | None = None
    overshoot: float = _MAX_OVERSHOOT_SECONDS  # how far a segment may end beyond the features
    timing: FrameTiming | None = None  # for a matrix that has no facts. By default, Kaldi's.

    def rows(self, segment: TimedSegment, stored: StoredArray) -> range:
        """The segment's rows, which may be none and never include padding.

        Except by the rule `captions`, a segment that lies too far beyond the audio is an error.
        """
        facts = stored.facts or FrameFacts(None)
        timing = facts.timing or self.timing or KALDI_TIMING
        rate = self.rate.for_entry(stored)
        if timing.has_gaps and not rate.is_given:
            raise JobError(
                f"{segment.recording} has only the voiced frames, which are not at the audio's "
                "times",
                "To cut by the time within those frames, give --frame-rate.",
            )
        total = unpadded_frames(stored) if stored.shape else 0
        first, stop = self._unclipped_rows(segment.start, segment.end, rate, timing)
        if self.rule == "captions":
            return range(total)[max(0, first) : max(0, stop)]

        if first >= total:
            problem = f"it starts at {segment.start:.2f} s"
        elif segment.end == -1:
            return range(first, total)
        elif stop - total > self.overshoot * rate.hertz:
            problem = f"it ends at {segment.end:.2f} s"
        else:
            return range(total)[first : max(0, stop)]
        length = f"{total} frames, or {total * rate.seconds:.2f} s"
        padding = "" if facts.unpadded is None else ", before its padding"
        raise DataError(f"{problem}, but {segment.recording} has {length}{padding}")

    def _unclipped_rows(
        self, start: float, end: float, rate: FrameRate, timing: FrameTiming
    ) -> tuple[int, int]:
        """The first row and the one after the last, by this selector's rule."""
        if self.rule == "captions":
            return int(start * rate.hertz), int(end * rate.hertz + 0.5)
        if self.rule == "ranges":
            return int(start / rate.seconds + 0.5), int(end / rate.seconds - 0.5) + 1
        shift = rate.milliseconds
        first = math.floor(start * 1000 / shift + 0.5)
        stop = math.floor(end * 1000 / shift + 0.5)
        snip_edges = timing.snip_edges if self.snip_edges is None else self.snip_edges
        if snip_edges:  # Drop the frames whose windows would reach beyond the segment's end.
            window = timing.frame_length if self.frame_length is None else self.frame_length
            stop -= max(0, math.ceil((window - shift) / shift))
        return first, stop
