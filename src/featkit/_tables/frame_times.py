"""The rules that turn a segment's times into rows of stored features.

Each is computed in float64 in the order of the program that it stands for: round(t * 100), for
one, misses a tenth of all times that are given in milliseconds.
"""

import math
import os
from dataclasses import dataclass

from featkit._audio.segments import MAX_OVERSHOOT_SECONDS, TO_THE_END, Segment
from featkit._errors import DataError, JobError, UsageError
from featkit._frontend.recorded import RecordedFrontEnd
from featkit._io.inputs import Inputs
from featkit._io.specifiers import parse_rspecifier
from featkit._io.text import read_lines
from featkit._tables.provenance import KALDI_TIMING, FrameFacts, FrameTiming, Provenance
from featkit._tables.stored import StoredArray

SLICING_RULES = ("kaldi", "ranges", "captions")
_LOWEST_RATE, _HIGHEST_RATE = 1e-6, 1e6
_RECORD = "the table's record"


@dataclass(frozen=True)
class FrameRate:
    """All three forms, of which the one that was given is exact."""

    hertz: float
    milliseconds: float
    seconds: float
    origin: str
    is_assumed: bool = False
    is_given: bool = False  # by the user, who has the last word

    @classmethod
    def of(cls, seconds: float, origin: str, *, is_given: bool = False) -> "FrameRate":
        return cls(1 / seconds, seconds * 1000, seconds, origin, is_given=is_given)

    def for_entry(self, stored: StoredArray) -> "FrameRate":
        """A table may hold features of several front ends, or of audio at several rates."""
        timing = stored.facts and stored.facts.timing
        if not timing or self.is_given or timing.frame_seconds == self.seconds:
            return self
        return FrameRate.of(timing.frame_seconds, _RECORD)


def unpadded_frames(stored: StoredArray) -> int:
    """Its rows, without any padding."""
    unpadded = stored.facts and stored.facts.unpadded
    return (*stored.shape, 1)[0] if unpadded is None else unpadded


def find_frame_rate(
    rate: float | None,
    shift: float | None,
    source: str,
    inputs: Inputs,
    front_end: RecordedFrontEnd | None = None,
    *,
    provenance: Provenance | None = None,
    assume: bool = True,
) -> FrameRate:
    """From a flag, a named front end, the table's record or a frame_shift file, else 100."""
    if rate is not None and shift is not None:
        raise UsageError("--frame-rate and --frame-shift say the same thing", "Give one.")
    for name, value in (("--frame-rate", rate), ("--frame-shift", shift)):
        if value is not None and not _LOWEST_RATE <= value <= _HIGHEST_RATE:
            raise UsageError(f"{name} must be a positive number, not {value:g}")
    if rate is not None:
        return FrameRate(rate, 1000 / rate, 1 / rate, "--frame-rate", is_given=True)
    if shift is not None:
        return FrameRate(1000 / shift, shift, shift / 1000, "--frame-shift", is_given=True)
    if front_end:
        return FrameRate.of(front_end.frame_seconds, "the front end", is_given=True)
    if provenance and provenance.timing:
        return FrameRate.of(provenance.timing.frame_seconds, _RECORD)
    name = parse_rspecifier(source).name
    path = os.path.join(name if os.path.isdir(name) else os.path.dirname(name), "frame_shift")
    if os.path.exists(name) and os.path.isfile(path):
        text = " ".join(line for _, line in read_lines(path, inputs))
        try:
            if not _LOWEST_RATE <= (seconds := float(text)) <= _HIGHEST_RATE:
                raise ValueError
        except ValueError:
            hint = "It should hold the seconds between frames, such as 0.01."
            raise DataError(f"{path}: '{text[:40]}' is not a positive number", hint) from None
        return FrameRate.of(seconds, path)
    if not assume:
        raise UsageError(
            "the frame rate of captioned features is never assumed", "Give --frame-rate."
        )
    return FrameRate(100, 10, 0.01, "the default", is_assumed=True)


@dataclass(frozen=True)
class RowSelector:
    """What the user has left as None comes from the matrix's record, or else is Kaldi's."""

    rule: str
    rate: FrameRate
    frame_length: float | None = None  # in milliseconds
    snip_edges: bool | None = None
    overshoot: float = MAX_OVERSHOOT_SECONDS
    timing: FrameTiming | None = None  # for a matrix that has no facts of its own

    def rows(self, segment: Segment, stored: StoredArray) -> range:
        """Clipped to the audio's frames, and perhaps empty. A segment far beyond is an error."""
        facts = stored.facts or FrameFacts(None)
        total = unpadded_frames(stored) if stored.shape else 0
        rate, timing = self.rate.for_entry(stored), facts.timing or self.timing or KALDI_TIMING
        start, end = segment.start, segment.end
        if timing.has_gaps and not rate.is_given:
            raise JobError(
                f"{segment.recording} has only the voiced frames, which are not at the audio's "
                "times",
                "To cut by the time within those frames, give --frame-rate.",
            )
        if self.rule == "captions":
            return range(total)[
                max(0, int(start * rate.hertz)) : max(0, int(end * rate.hertz + 0.5))
            ]
        if self.rule == "ranges":
            first, stop = int(start / rate.seconds + 0.5), int(end / rate.seconds - 0.5) + 1
        else:
            shift = rate.milliseconds
            first, stop = (math.floor(time * 1000 / shift + 0.5) for time in (start, end))
            if timing.snip_edges if self.snip_edges is None else self.snip_edges:
                window = timing.frame_length if self.frame_length is None else self.frame_length
                stop -= max(0, math.ceil((window - shift) / shift))
        length = f"but {segment.recording} has {total} frames, or {total * rate.seconds:.2f} s"
        length += "" if facts.unpadded is None else ", before its padding"
        if first >= total:
            raise DataError(f"it starts at {start:.2f} s, {length}")
        if end == TO_THE_END:
            return range(first, total)
        if stop - total > self.overshoot * rate.hertz:
            raise DataError(f"it ends at {end:.2f} s, {length}")
        return range(total)[first : max(0, stop)]
