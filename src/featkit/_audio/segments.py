"""A segment of a recording, the rules that turn its times into samples, and the segments file.

A segment comes from a line of Kaldi's `segments` file, or from a record of a manifest. A manifest
may say more about the audio than that file can, and the segment then carries `ManifestConstraints`.
"""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from featkit._columns import Columns
from featkit._io.text import KeyedList, split_fields
from featkit._rows import Array

Whole = TypeVar("Whole", int, Array)  # a number of samples, or an array of them

SEGMENT_FORM = "KEY RECORDING START END [CHANNEL]"  # a line of a segments file
TO_THE_END = -1  # as a segment's end: the end of its recording
# How far a segment may run beyond its recording, as in extract-segments. The excess is clipped.
MAX_OVERSHOOT_SECONDS = 0.5
# Times that a manifest gives in samples are divided by this until the true rate is known.
NOMINAL_RATE = 16_000

# What a segment's start and end mean:
#   ""         seconds, which are rounded to samples as the options say
#   "exact"    seconds that lie on samples
#   "whole"    the same, and the manifest says that they span the whole recording
#   "samples"  counts of samples, divided by NOMINAL_RATE
#   "rounded"  seconds, where an end that is close to the recording's end stands for that end
TimeKind = Literal["", "exact", "whole", "samples", "rounded"]


class ManifestConstraints(NamedTuple):
    """What a manifest says of a segment's audio, beyond the columns of a segments file.

    The records of parts hash these values in this order.
    """

    rate: int = 0  # the sample rate after the changes, or 0 if the manifest states none
    # lhotse's transforms, in order: ("Speed", factor), ("Volume", factor), ("Resample", old rate).
    changes: tuple[tuple[str, float], ...] = ()
    # What the manifest calls the recording's channels. Empty if they count up from 0.
    numbers: tuple[int, ...] = ()
    # The channels that belong to the utterance, by those numbers, if it has several.
    chosen: tuple[int, ...] = ()
    times: TimeKind = ""


def round_times(
    start: Any, end: Any, rate: int, rounding: str, truncate: Callable[[Any], Whole]
) -> tuple[Whole, Whole]:
    """Turn seconds into samples, for one segment or for arrays of them. `truncate` drops fractions.

    `rounding` is that of --segment-rounding. Each does its arithmetic in the order of the program
    that it stands for:

    - `nearest` is Kaldi's extract-segments, and rounds both ends;
    - `truncate` is WeNet's compute_fbank_feats.py, and truncates the start and the duration;
    - `truncate-ends` is WeNet's dataset, and truncates both ends.
    """
    if rounding == "nearest":
        return truncate(start * rate + 0.5), truncate(end * rate + 0.5)
    if rounding == "truncate-ends":
        return truncate(start * rate), truncate(end * rate)
    first = truncate(start * rate)
    return first, first + truncate((end - start) * rate)


class Segment(NamedTuple):
    """A stretch of a recording that is one utterance."""

    key: str
    recording: str  # the recording's key
    start: float  # in seconds
    end: float  # in seconds, or TO_THE_END
    channel: int | None
    line: int  # of the list that defines the segment, for errors
    constraints: ManifestConstraints | None = None

    def at(self, rate: int) -> "Segment":
        """Return the segment with its times in seconds, given the recording's true sample rate."""
        if not (self.constraints and self.constraints.times == "samples"):
            return self
        start = self.start * NOMINAL_RATE / rate if self.start > 0 else self.start
        end = self.end * NOMINAL_RATE / rate if self.end > 0 else self.end
        constraints = self.constraints._replace(times="exact")
        return self._replace(start=start, end=end, constraints=constraints)

    def samples(self, rate: int, total: int, rounding: str) -> tuple[int, int]:
        """Return the first sample and the one after the last, in a recording of `total` samples."""
        if self.constraints and self.constraints.times in ("exact", "whole"):
            rounding = "nearest"
        first, stop = round_times(self.start, self.end, rate, rounding, int)
        if self.end == TO_THE_END:
            stop = total
        return min(first, total), min(stop, total)

    def why_outside(self, duration: float, overshoot: float = MAX_OVERSHOOT_SECONDS) -> str:
        """Say why the segment does not lie in a recording of `duration` seconds, or return "".

        The text starts with a verb, so that the segment's key can stand before it.
        """
        if self.start > duration:
            edge = f"starts at {self.start:.2f}"
        elif self.end > duration + overshoot:
            edge = f"ends at {self.end:.2f}"
        else:
            return ""
        return f"{edge} s, but {self.recording} is {duration:.2f} s long"


def with_recording_constraints(
    segment: Segment, recording: ManifestConstraints, length: object = None
) -> Segment:
    """Return the segment with what a manifest says of its recording.

    A segment that has constraints already is one of lhotse's cuts or supervisions. Its start and
    its duration are each rounded to samples, as lhotse does. `length` is the recording's
    `num_samples` as the manifest has it, which tells whether the segment spans all of it.
    """
    key, recording_key, start, end, channel, line, constraints = segment
    rate = recording.rate
    times: TimeKind = ""
    if constraints and rate and end != TO_THE_END:
        first = int(round(start * rate, 6) + 0.5)
        count = int(round((end - start) * rate, 6) + 0.5)
        start = first / rate
        end = (first + count) / rate
        times = "whole" if first == 0 and count == length else "exact"
    chosen = constraints.chosen if constraints else ()
    combined = ManifestConstraints(rate, recording.changes, recording.numbers, chosen, times)
    return Segment(key, recording_key, start, end, channel, line, combined)


# What follows the key on the usual line: a recording and two plain numbers, with single spaces.
_PLAIN_NUMBER = r"([0-9]{1,30}(?:\.[0-9]*)?)"
_USUAL_LINE = re.compile(rf"^([^\0- ]+) {_PLAIN_NUMBER} {_PLAIN_NUMBER}$", re.M)


def read_segments(file: KeyedList) -> Iterator[Sequence[Segment]]:
    """Yield the segments of a segments file, many at a time. A bad line is noted as a problem."""
    for lines, keys, rests in file.blocks():
        segments = _parse_usual_lines(lines, keys, rests)
        if segments is None:
            parsed = (_parse_line(file, *row) for row in zip(lines, keys, rests, strict=True))
            segments = [segment for segment in parsed if segment]
        if segments:
            yield segments


def _parse_usual_lines(
    lines: Sequence[int], keys: Sequence[str], rests: Sequence[str]
) -> Sequence[Segment] | None:
    """Parse a whole block by columns. Returns None if any line needs a closer look."""
    matches = _USUAL_LINE.findall("\n".join(rests))
    if len(matches) != len(keys):
        return None
    recordings, start_texts, end_texts = zip(*matches, strict=True)
    starts = list(map(float, start_texts))
    ends = list(map(float, end_texts))
    if not all(map(operator.lt, starts, ends)):
        return None
    return Columns(Segment, keys, recordings, starts, ends, [None] * len(keys), lines)


def _parse_line(file: KeyedList, line: int, key: str, rest: str) -> Segment | None:
    """Return the line's segment, or None after noting what is wrong with it."""
    recording, *fields = split_fields(rest)
    if len(fields) not in (2, 3):
        file.refuse_malformed(line, f"{key} {rest}")
        return None
    start_text, end_text = fields[:2]
    channel = fields[2] if len(fields) == 3 else None
    start = file.number(line, start_text, f"the start of {key}")
    if start is None:
        return None
    end = file.number(line, end_text, f"the end of {key}")
    if end is None:
        return None

    if start < 0:
        file.refuse(line, f"{key} starts at {start_text} s, before its recording does")
    elif end <= start and end != TO_THE_END:
        file.refuse(
            line,
            f"{key} ends at {end_text} s, which is not after its start at {start_text} s",
            "The fourth column is the end, not the duration; -1 is the end of the recording.",
        )
    elif channel and not (channel.isascii() and channel.isdigit() and len(channel) < 10):
        file.refuse(line, f"the channel of {key} is '{channel}'", "Channels are numbered from 0.")
    else:
        return Segment(key, recording, start, end, int(channel) if channel else None, line)
    return None
