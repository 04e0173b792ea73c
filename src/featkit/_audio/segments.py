"""A segment of a recording, the rules that turn its times into samples, and the segments file.

A segment comes from a line of Kaldi's `segments` file, or from a record of a manifest. A manifest
may say more about the audio than that file can, and the segment then carries `ManifestConstraints`.
"""

import functools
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
_NEARLY_WHOLE_SECONDS = 1e-3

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
    # A cut's start and duration before they were rounded, if its file has a rate at which they
    # round to other samples.
    stated_times: tuple[float, ...] = ()
    has_video: bool = False  # lhotse pads such a recording with zeros, and any other by reflection.
    recording_seconds: float = 0  # as stated, if segments may be cut from it. Padding ends there.
    end_is_bound: bool = False  # The audio may end sooner, as in NeMo's manifests.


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
    channel: int | None  # from 0, or MIX_CHANNELS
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
        elif rounding == "truncate" and self.constraints and self.constraints.end_is_bound:
            stop = first + int(round(self.end - self.start, 9) * rate)  # the duration as stated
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


def with_recording_constraints(segment: Segment, recording: ManifestConstraints) -> Segment:
    """Return a segment of --segments with what a manifest says of its recording.

    One that has constraints already is one of lhotse's supervisions, and is rounded as a cut is.
    """
    key, recording_key, start, end, channel, line, constraints = segment
    chosen = constraints.chosen if constraints else ()
    combined = recording._replace(chosen=chosen, times="", stated_times=(), end_is_bound=False)
    if constraints and recording.rate and end != TO_THE_END:
        start, end, combined = round_as_lhotse(start, round(end - start, 9), combined)
    return Segment(key, recording_key, start, end, channel, line, combined)


def lhotse_samples(seconds: float, rate: int) -> int:
    """Round a time as lhotse does. Unlike Kaldi, it takes 0.499999999 of a sample for a half."""
    samples = seconds * rate
    if 0.4999 < samples % 1 < 0.5:  # Elsewhere this slow step changes nothing.
        samples = round(samples, 8)
    return int(samples + 0.5)


def round_as_lhotse(
    start: float, duration: float, recording: ManifestConstraints, length: object = None
) -> tuple[float, float, ManifestConstraints]:
    """Return the start, the end and the constraints of a cut, whose times then lie on samples.

    lhotse rounds the start and the duration each by itself. `length` is the recording's
    `num_samples` as the manifest has it, which tells whether the cut spans all of it.
    """
    rate = recording.rate
    first = lhotse_samples(start, rate)
    count = lhotse_samples(duration, rate)
    is_whole = first == 0 and count == length
    if recording.changes and any(name != "Volume" for name, _ in recording.changes):
        # lhotse reads to the end of the file for a cut of nearly all of it, and a filter sees that.
        seconds = length / rate if isinstance(length, int) else recording.recording_seconds
        is_whole |= abs(duration - seconds) <= _NEARLY_WHOLE_SECONDS
        for old_rate in [int(value) for name, value in recording.changes if name == "Resample"]:
            stated = lhotse_samples(start, old_rate), lhotse_samples(duration, old_rate)
            rounded = lhotse_samples(first / rate, old_rate), lhotse_samples(count / rate, old_rate)
            if stated != rounded:
                recording = recording._replace(stated_times=(start, duration))
    constraints = _with_times(recording, "whole" if is_whole else "exact")
    return first / rate, (first + count) / rate, constraints


@functools.lru_cache(maxsize=64)  # A million cuts then share a few objects.
def _with_times(constraints: ManifestConstraints, times: TimeKind) -> ManifestConstraints:
    return constraints._replace(times=times)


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
