"""Whether a manifest has times under names that featkit does not know.

To ignore such columns would give the features of whole files, in silence. No list of names has them
all, so the first rows are also searched for evidence: numbers that fit the recording's length, and
that come in pairs, stand beside half a stretch, or differ between rows that share a recording.
A column that is the same in all those rows is looked at again from where it first differs.
Nothing is ever cut on such evidence. The manifest is refused, and the hint names the flags to give.
"""

import contextlib
import functools
import itertools
import math
import os
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from featkit._audio.formats import stated_length
from featkit._audio.recordings import open_recording
from featkit._audio.segments import MAX_OVERSHOOT_SECONDS, NOMINAL_RATE
from featkit._audio.sources import AudioSource
from featkit._corpus.manifests.dialects import COMMON_NAMES
from featkit._corpus.manifests.fields import FieldPath, ManifestColumns
from featkit._errors import DataError
from featkit._io.record_values import NUMBER, NUMBER_LIMIT
from featkit._io.records import RecordFields
from featkit._io.specifiers import to_bytes
from featkit._io.stores import FileOpener, FileStore
from featkit._options.job import NO_COLUMN

_WATCHED_ROWS = 512
_WATCHED_CHARACTERS = 2**19  # in all those rows, since one record may have megabytes
_MEASURED_ROWS = 16  # whose recordings are opened, and only if some column is suspect
_MAX_SUSPECTS = 64  # A table may have thousands of columns of features.
_MOST = 0.8  # A few wrong rows do not clear a column, and nor does one row of a few.
_SHORTEST_SECONDS = 0.05  # of a stretch, and the error of a rounded duration
_FEWEST_SAMPLES = 100  # If no row has so many, its `start` and `stop` are probably seconds.
_BRIEF_SECONDS = 0.4  # If most rows come to less as samples, they may be milliseconds.

# The words of a column's name: `segStart_ms` has seg, start and ms.
# F0 to F4, the pitch and the formants, keep their digit.
_WORD = re.compile("(?<![A-Za-z])[Ff][0-4](?![0-9])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_EDGE_WORD = re.compile(
    r"\w*(start|begin|onset|offset)\w*|beg|(t|seg)?(end|stop)(time|s|ms)?|finish|until|[tx]m(in|ax)"
)
_LENGTH_WORD = re.compile("dur|duration|len|length|secs?|seconds")
# Words that show a number to be something other than a time.
_OTHER_WORD = re.compile(
    "(id|row|line|idx|index|no|num|number|n|count|label|class|target|category|fold|split|shard|take|version"
    "|speaker|spk|rater|listener|annotator|session|chapter|book|track|gender|sex|age|year|date"
    "|vote|score|rating|mos|quality|level|weight|prob|probability|conf|confidence|wer|cer|loss"
    "|snr|sdr|db|gain|rms|peak|energy|pitch|speed|rate|sr|fs|hz|bit|bitrate|depth|channel|size|byte"
    "|f[0-4]|formant|freq|frequency|mean|median|std|ratio|pesq|stoi|dnsmos|utmos|wpm|cps"
    "|word|char|token|valence|arousal|dominance|emotion|lat|latitude|lon|longitude|unnamed|is|has)s?"
)
# A video's time code has the number of a frame at its end.
_CLOCK = re.compile(r"(?:([0-9]{1,3}):)?([0-9]{1,4}):([0-9]{2}(?:\.[0-9]*)?)(?:[:;][0-9]{2})?")
_TIME = r"[0-9][0-9:.]{0,20}"
_TWO_TIMES = re.compile(rf"[\[(]? *({_TIME})(?: *(?:-+>?|[,;]) *| +)({_TIME}) *[\])]?")


class _WatchedRow(NamedTuple):
    line: int
    record: RecordFields
    source: AudioSource


class _Unit(NamedTuple):
    """A way to count time."""

    name: str
    per_second: list[float]  # in each measured row

    def fits(self, values: list[float], lengths: list[float]) -> bool:
        if self.name == "samples" and not all(value.is_integer() for value in values):
            return False
        return _mostly(
            value / scale <= length + MAX_OVERSHOOT_SECONDS
            for value, scale, length in zip(values, self.per_second, lengths, strict=False)
        )


class Suspicion(NamedTuple):
    line: int
    cause: str
    hint: str


class TimeEvidence:
    """Collects some successive rows that have these `columns`, and judges them together."""

    def __init__(self, columns: ManifestColumns) -> None:
        self._columns = columns
        self._rows: list[_WatchedRow] = []
        self._characters = 0
        self._has_start = columns.has("start")
        self._has_end = (
            columns.has("end")
            or columns.has("stop")
            or (columns.has("duration") and self._has_start)
        )
        # With `none`, the user has said that no column holds what is missing.
        options = columns.options
        is_settled = (
            options.start_column == NO_COLUMN
            or (self._has_start and (self._has_end or options.end_column == NO_COLUMN))
            or (self._has_start and not columns.dialect.may_have_other_times)
            or (columns.has_times_in_samples and columns.has_times_within_audio)
        )
        self._seeks_columns = not is_settled
        self._doubts_samples = columns.has("stop") and columns.dialect.is_strict
        self.wants_rows = self._seeks_columns or self._doubts_samples

    def add(self, line: int, record: RecordFields, source: AudioSource) -> None:
        self._rows.append(_WatchedRow(line, record, source))
        self._characters += len(repr(record))
        self.wants_rows = len(self._rows) < _WATCHED_ROWS and self._characters < _WATCHED_CHARACTERS

    def judge(self) -> Suspicion | None:
        """Return what shows that the rows have times which would be misread. Call it once."""
        if not self._rows:
            return None
        line = self._rows[0].line
        if self._doubts_samples and self._has_only_tiny_stretches():
            stop = self._columns.name("stop")
            cause = f"its {stop} counts samples, and no row has {_FEWEST_SAMPLES} of them"
            return Suspicion(line, cause, f"For seconds, give --end-column {stop}.")
        if self._doubts_samples and self._may_count_milliseconds():
            cause = f"its {self._columns.name('stop')} may count samples or milliseconds"
            hint = (
                "Write seconds in the columns start and end. If they are samples, call the column "
                "of audio wav, as SpeechBrain does."
            )
            return Suspicion(line, cause, hint)
        if not self._seeks_columns:
            return None

        suspects = self._suspects()
        if suspicion := self._of_shared_recording(suspects):
            return suspicion
        if not self._columns.dialect.may_have_other_times:
            return None
        if names := self._named_as_edges(suspects) or self._pair(suspects):
            return self._suspicion(line, "and fit in its recording", names, suspects)
        if names := self._other_half(suspects):
            return self._suspicion(line, "since it has only half of a stretch", names, suspects)
        return None

    def constant_cells(self) -> RecordFields:
        """Return the unused cells that were alike in all the rows. Later ones may be times."""
        if not (self._rows and self._seeks_columns and self._columns.dialect.may_have_other_times):
            return {}
        first, *others = (row.record for row in self._rows)
        unused = first.keys() - self._columns.names_in_use()
        names = sorted(filter(self._may_be_time, unused))[:_MAX_SUSPECTS]
        return {x: first[x] for x in names if all(other[x] == first[x] for other in others)}

    # The columns that may be times

    def _suspects(self) -> dict[str, list[float]]:
        """Return the unused columns that hold mostly times, which fit the recordings in some unit.

        A column of zeros, or of the recordings' own lengths, would cut nothing, and is left out.
        """
        in_use = {self._columns.path(role) for role in COMMON_NAMES}
        first = self._rows[0].record
        names = [name for name in first if (name,) not in in_use or isinstance(first[name], dict)]
        cells = [dict(_cells(row.record, names, in_use)) for row in self._rows[:_MEASURED_ROWS]]
        numeric = dict.fromkeys(name for row in cells for name in row if row[name] is not None)
        plausible = [name for name in numeric if self._may_be_time(name)][:_MAX_SUSPECTS]
        if not plausible:
            return {}

        cells += (dict(_cells(row.record, names, in_use)) for row in self._rows[_MEASURED_ROWS:])
        suspects = {}
        for name in plausible:
            if not _mostly(row[name] is not None for row in cells if name in row):
                continue
            values = [row.get(name) or 0.0 for row in cells]
            if any(values) and self._units_of(values) and not self._is_whole_length(values):
                suspects[name] = values
            elif not any(values) and len(plausible) > 1:
                suspects[name] = values  # It may be the start of a pair.
        return suspects if any(map(any, suspects.values())) else {}

    def _may_be_time(self, name: str) -> bool:
        if not name or _has_word(name, _EDGE_WORD):  # pandas gives its index no name.
            return bool(name)
        return self._columns.dialect.may_have_other_times and not _has_word(name, _OTHER_WORD)

    @functools.cached_property
    def _measures(self) -> list[tuple[float, int]]:
        measure = functools.cache(_measure)
        return [measure(row.source) for row in self._rows[:_MEASURED_ROWS]]

    @functools.cached_property
    def _lengths(self) -> list[float]:
        return [seconds for seconds, _ in self._measures]

    def _units_of(self, values: list[float]) -> list[_Unit]:
        """Return the units in which these values lie within their recordings, seconds first."""
        count = len(self._measures)
        units = (
            _Unit("seconds", [1] * count),
            _Unit("milliseconds", [1000] * count),
            _Unit("samples", [rate for _, rate in self._measures]),
        )
        return [unit for unit in units if unit.fits(values, self._lengths)]

    def _is_whole_length(self, values: list[float]) -> bool:
        """Whether the values are the recordings' lengths. Frames are usually 10 ms apart."""
        scales = [[scale] * len(self._lengths) for scale in (1, 100, 1000)]
        scales.append([rate for _, rate in self._measures])
        return any(
            _mostly(
                abs(value / scale - length) <= _SHORTEST_SECONDS
                for value, scale, length in zip(values, per_second, self._lengths, strict=False)
            )
            for per_second in scales
        )

    # The evidence

    def _has_only_tiny_stretches(self) -> bool:
        spans = map(float.__sub__, self._values_of("stop"), self._values_of("start"))
        return 0 < max(spans) < _FEWEST_SAMPLES

    def _may_count_milliseconds(self) -> bool:
        """Whether the stretches are brief as samples, and would fit the recordings as ms."""
        stops = self._values_of("stop")
        spans = map(float.__sub__, stops, self._values_of("start"))
        if not 0 < statistics.median(spans) < _BRIEF_SECONDS * NOMINAL_RATE:
            return False
        longest = max(self._lengths)
        return longest < math.inf and max(stops) / 1000 <= longest + MAX_OVERSHOOT_SECONDS

    def _of_shared_recording(self, suspects: dict[str, list[float]]) -> Suspicion | None:
        """Rows that name one recording would all get the same audio, or overlap to its end."""
        columns = self._columns
        first_rows: dict[tuple[str, str], int] = {}
        for number, (line, record, source) in enumerate(self._rows):
            recording = source.name, str(columns.get(record, "channel"))
            first = first_rows.setdefault(recording, number)
            if first == number:
                continue
            other = self._rows[first]
            reason = f"since line {other.line} has the same recording"
            if any(values[first] != values[number] for values in suspects.values()):
                names = self._named_as_edges(suspects) or self._pair(suspects) or list(suspects)
                return self._suspicion(line, reason, names, suspects)
            role = "start" if self._has_start else "duration"
            is_applied = self._has_end or columns.dialect.duration_is_bound
            if is_applied or columns.get(record, role) == columns.get(other.record, role):
                continue
            name = columns.name(role)
            cause = f"it has the recording of line {other.line}, and another {name}"
            if self._has_start:
                hint = "Add a column end. To read each row to the end, give --end-column none."
                return Suspicion(line, f"{cause}, but no end", hint)
            hint = f"To cut from 0, give --end-column {name}; for whole files, --start-column none."
            return Suspicion(line, f"{cause}, but no start", hint)
        return None

    def _named_as_edges(self, suspects: dict[str, list[float]]) -> list[str]:
        names = [name for name in suspects if _has_word(name, _EDGE_WORD)]
        return names if any(any(suspects[name]) for name in names) else []

    def _pair(self, suspects: dict[str, list[float]]) -> list[str]:
        """Return two columns of which one comes before the other, in the rows that have any."""
        for start, end in itertools.permutations(suspects, 2):
            spans = [b - a for a, b in zip(suspects[start], suspects[end], strict=True) if a or b]
            for unit in self._units_of(suspects[end]) if spans else ():
                if _mostly(span >= _SHORTEST_SECONDS * unit.per_second[0] for span in spans):
                    return [start, end]
        return []

    def _other_half(self, suspects: dict[str, list[float]]) -> list[str]:
        """Return what may go with a lone start, end or length."""
        names = [name for name, values in suspects.items() if any(values)]
        if not names or self._has_start or self._has_end:
            return names
        lengths = [name for name in names if _has_word(name, _LENGTH_WORD)]
        if lengths and len(names) > 1:
            return [name for name in names if name != lengths[0]][:1] + lengths[:1]
        pairs = zip(self._values_of("duration"), self._lengths, strict=False)
        is_part = _mostly(0 < listed < length - MAX_OVERSHOOT_SECONDS for listed, length in pairs)
        return names if is_part else []

    def _values_of(self, role: str) -> list[float]:
        return [_as_time(self._columns.get(row.record, role)) or 0.0 for row in self._rows]

    def _suspicion(
        self, line: int, reason: str, names: list[str], suspects: dict[str, list[float]]
    ) -> Suspicion:
        names = sorted(names[:2], key=lambda name: (_has_word(name, _LENGTH_WORD), suspects[name]))
        missing = [
            flag
            for flag, has in (("--start-column", self._has_start), ("--end-column", self._has_end))
            if not has
        ]
        names = names[: len(missing)]
        if len(names) > 1:
            cause = f"its {names[0]} and {names[1]} may be times, {reason}"
        else:
            cause = f"its {names[0]} may be a time, {reason.replace('and fit', 'and fits')}"
            if len(missing) > 1 and re.search("end|stop|max", names[0], re.IGNORECASE):
                missing.reverse()

        if any(_has_word(name, _LENGTH_WORD) for name in names):
            to_cut = "To cut by them, rename them start and duration"
        elif all(self._is_in_plain_seconds(name, suspects[name]) for name in names):
            flags = " ".join(map("{} {}".format, missing, names))
            to_cut = f"To cut by seconds, give {flags}"
        else:
            to_cut = "To cut, write seconds in the columns start and end"
        to_ignore = "--end-column none" if self._has_start else "--start-column none"
        return Suspicion(line, cause, f"{to_cut}. To ignore them, give {to_ignore}.")

    def _is_in_plain_seconds(self, name: str, values: list[float]) -> bool:
        """Whether a flag could name this column as it stands."""
        record = self._rows[0].record
        cell = record.get(name, record.get(name.partition(".")[0]))
        if isinstance(cell, str) and not NUMBER.fullmatch(cell.replace(",", ".")):
            return False
        return any(unit.name == "seconds" for unit in self._units_of(values))


def _cells(
    record: RecordFields, names: Iterable[str], in_use: set[FieldPath], outer: FieldPath = ()
) -> Iterator[tuple[str, float | None]]:
    """Yield the name and the time of each filled cell. The time is None if it holds no time.

    An object is searched too, and so is a list or a text of two times, such as `[1.5, 3]`.
    """
    for name in names:
        path, value = (*outer, name), record.get(name)
        if isinstance(value, str) and _as_time(value) is None:
            two = _TWO_TIMES.fullmatch(value)
            value = list(two.groups()) if two else value
        if isinstance(value, list) and len(value) == 2:
            value = {"0": value[0], "1": value[1]}
            yield from ((".".join([*path, n]), _as_time(item)) for n, item in value.items())
        elif isinstance(value, dict) and len(path) < 3:
            yield from _cells(value, value, in_use, path)
        elif path not in in_use and value is not None and value != "":
            yield ".".join(path), _as_time(value)


def _as_time(value: object) -> float | None:
    """Read a number from 0 up, as in 1.5, "1,5", "1.5s" or "00:00:01.5"."""
    if isinstance(value, str):
        text = value.replace(",", ".").removesuffix("s").removesuffix("m").strip()
        if clock := _CLOCK.fullmatch(text):
            hours, minutes, seconds = (float(part or 0) for part in clock.groups())
            return 3600 * hours + 60 * minutes + seconds
        value = float(text) if NUMBER.fullmatch(text) else None
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < NUMBER_LIMIT:
        return float(value)
    return None


def _has_word(name: str, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(word.lower()) for word in _WORD.findall(name))


def _mostly(facts: Iterable[bool]) -> bool:
    found = list(facts)
    return sum(found) >= _MOST * len(found) or sum(found) == len(found) - 1 > 1


def _measure(source: AudioSource) -> tuple[float, int]:
    """Return a recording's seconds and its rate. Any time fits one that is no file at hand."""
    path = to_bytes(source.name)
    if os.path.isfile(path):
        with contextlib.suppress(DataError, OSError):
            length = stated_length(FileStore(FileOpener(), source.name), NOMINAL_RATE)
            if not length:
                with open_recording(os.fsdecode(path), whole=False) as audio:
                    length = audio.reach(), audio.rate
            if length[1]:
                return length[0] / length[1], length[1]
    return math.inf, NOMINAL_RATE
