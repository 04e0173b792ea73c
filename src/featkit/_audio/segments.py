"""The segments file, and the rules that turn its times into samples."""

import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from featkit._columns import Columns
from featkit._io.text import KeyedList, split_fields

SEGMENT_FORM = "KEY RECORDING START END [CHANNEL]"
TO_THE_END = -1
MAX_OVERSHOOT_SECONDS = 0.5
NOMINAL_RATE = 16_000
SEGMENT_ROUNDINGS = ("nearest", "truncate", "truncate-ends")

# "exact" times are on the samples, as are those of a "whole" recording. "samples" are counts over
# NOMINAL_RATE. A "rounded" end that is near the recording's means that.
Times = Literal["", "exact", "whole", "samples", "rounded"]

_TIDY = re.compile(r"^([^\0- ]+)" + 2 * r" ([0-9]{1,30}(?:\.[0-9]*)?)" + "$", re.M)


class ManifestConstraints(NamedTuple):
    """What a manifest says of the audio, beyond the columns of a segments file."""

    rate: int = 0  # after the changes
    changes: tuple[tuple[str, float], ...] = ()  # Speed or Volume by a factor; Resample from a rate
    numbers: tuple[int, ...] = ()  # of the recording's channels, unless they count up from 0
    chosen: tuple[int, ...] = ()  # those of them that the utterance has, if it has several
    times: Times = ""


class Segment(NamedTuple):
    key: str
    recording: str
    start: float
    end: float
    channel: int | None
    line: int
    constraints: ManifestConstraints | None = None

    def at(self, rate: int) -> "Segment":
        """With its times in seconds, now that the rate is known."""
        if not (self.constraints and self.constraints.times == "samples"):
            return self
        start, end = (x * NOMINAL_RATE / rate if x > 0 else x for x in (self.start, self.end))
        return self._replace(
            start=start, end=end, constraints=self.constraints._replace(times="exact")
        )

    def samples(self, rate: int, total: int, rounding: str) -> tuple[int, int]:
        """The first sample and the one after the last, clipped to the `total`.

        The order of the operations is that of extract-segments for `nearest`, of WeNet's
        compute_fbank_feats.py for `truncate`, and of WeNet's dataset for `truncate-ends`.
        """
        if rounding == "nearest" or (
            self.constraints and self.constraints.times in ("exact", "whole")
        ):
            first, stop = int(self.start * rate + 0.5), int(self.end * rate + 0.5)
        elif rounding == "truncate-ends":
            first, stop = int(self.start * rate), int(self.end * rate)
        else:
            first = int(self.start * rate)
            stop = first + int((self.end - self.start) * rate)
        return min(first, total), total if self.end == TO_THE_END else min(stop, total)

    def why_outside(self, duration: float, overshoot: float = MAX_OVERSHOOT_SECONDS) -> str:
        """Why the segment does not lie in a recording of so many seconds, or nothing."""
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
    """With what is said of its recording. lhotse rounds the start and the length to samples."""
    key, name, start, end, channel, line, own = segment
    rate, changes, numbers, _, _ = recording
    times: Times = ""
    if own and rate and end != TO_THE_END:
        first, count = int(round(start * rate, 6) + 0.5), int(round((end - start) * rate, 6) + 0.5)
        start, end = first / rate, (first + count) / rate
        times = "whole" if not first and count == length else "exact"
    constraints = ManifestConstraints(rate, changes, numbers, own.chosen if own else (), times)
    return Segment(key, name, start, end, channel, line, constraints)


def read_segments(file: KeyedList) -> Iterator[Sequence[Segment]]:
    """Many at a time."""
    for lines, keys, rests in file.blocks():
        if len(found := _TIDY.findall("\n".join(rests))) == len(keys):
            recordings, *times = zip(*found, strict=True)
            starts, ends = ([*map(float, column)] for column in times)
            if all(map(operator.lt, starts, ends)):
                yield Columns(Segment, keys, recordings, starts, ends, [None] * len(keys), lines)
                continue
        if checked := list(_checked(file, zip(lines, keys, rests, strict=True))):
            yield checked


def _checked(file: KeyedList, lines: Iterable[tuple[int, str, str]]) -> Iterator[Segment]:
    for line, key, rest in lines:
        recording, *fields = split_fields(rest)
        if len(fields) not in (2, 3):
            file.refuse_malformed(line, f"{key} {rest}")
            continue
        if (start := file.number(line, fields[0], f"the start of {key}")) is None:
            continue
        if (end := file.number(line, fields[1], f"the end of {key}")) is None:
            continue
        channel = fields[2] if len(fields) == 3 else None
        if start < 0:
            file.refuse(line, f"{key} starts at {fields[0]} s, before its recording does")
        elif end <= start and end != TO_THE_END:
            file.refuse(
                line,
                f"{key} ends at {fields[1]} s, which is not after its start at {fields[0]} s",
                "The fourth column is the end, not the duration; -1 is the end of the recording.",
            )
        elif channel and not (channel.isascii() and channel.isdigit() and len(channel) < 10):
            file.refuse(
                line, f"the channel of {key} is '{channel}'", "Channels are numbered from 0."
            )
        else:
            yield Segment(key, recording, start, end, int(channel) if channel else None, line)
