"""The programs that Kaldi's compute_cmvn_stats.sh runs."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from featkit._commands.kaldi.program import (
    KaldiCall,
    KaldiProgramOptions,
    open_kaldi_output,
    whole_table,
    write_changed,
)
from featkit._errors import DataError, UsageError
from featkit._frontend.steps.cmvn_statistics import skip_cmvn_columns
from featkit._frontend.steps.options import parse_skip_dims
from featkit._io.specifiers import parse_wspecifier, to_bytes
from featkit._io.text import KeyedList, split_fields
from featkit._job.job import Job
from featkit._job.statistics import CmvnSums, FrameWeights, WriteStatistics
from featkit._job.summaries import TableSummary
from featkit._job.table_source import StoredMatrix, TableSource, listed_entries
from featkit._options.declare import option, option_group
from featkit._options.job import OutputOptions
from featkit._rows import Array, Rows, read_blocks
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.readers import open_catalog

_FIX_HINT = "Run utils/fix_data_dir.sh first, so that the lists have only what has features."


class _Grouping(NamedTuple):
    """A list that puts utterances into groups: by speaker, or by call."""

    name: str  # of the list
    members: dict[str, list[str]]  # the keys in each group, in the list's order
    lines: dict[str, int]  # the line of each key

    def entries_in(self, job: Job, catalog: Catalog) -> Iterable[TableEntry]:
        return listed_entries(job, catalog, self.lines, self.name, _FIX_HINT)


def _add_up(
    job: Job,
    entries: Iterable[TableEntry],
    owner_of: Callable[[StoredMatrix], str],
    weights_of: FrameWeights | None,
    write_each: WriteStatistics | None = None,
) -> dict[str, Array]:
    """Run the job, and return the totals by owner. With `write_each` there are none."""
    sums = CmvnSums(job.pool.map, owner_of, write_each, weights_of)
    for batch in job.map(TableSource(entries, change=StoredMatrix.as_float_matrix), sums.measure):
        sums.add(batch)
    return sums.totals


def _in_order(totals: dict[str, Array], owners: Iterable[str]) -> list[tuple[str, Array]]:
    return [(owner, totals[owner]) for owner in owners if owner in totals]


@option_group
class ComputeCmvnStats(KaldiProgramOptions):
    """Sum the columns and their squares: for each utterance or speaker, or if OUT is a plain name,
    for all."""

    spk2utt: str = option("", "Each speaker's utterances.")
    weights: str = option("", "A table with a weight for each frame.")
    binary: bool = option(True, "If false, the statistics of all are written as text.")

    def run(self, call: KaldiCall) -> TableSummary:
        source, output = call.arguments
        options = OutputOptions(binary=self.binary)
        with call.job(self.spk2utt, self.weights) as job:
            is_global = not parse_wspecifier(output).kind
            writer = open_kaldi_output(job, output, options, is_single_value=is_global).writer
            if is_global and self.spk2utt:
                raise UsageError("the statistics of speakers are a table", "Write ark: before OUT.")
            access = job.begin()
            weights_of = _weights_from(open_catalog(self.weights, access)) if self.weights else None

            if self.spk2utt:
                speakers = _read_spk2utt(job, self.spk2utt)
                speaker_of = {key: name for name, keys in speakers.members.items() for key in keys}
                entries = speakers.entries_in(job, open_catalog(source, access))
                totals = _add_up(job, entries, lambda matrix: speaker_of[matrix.key], weights_of)
                writer.write(_in_order(totals, speakers.members))
            else:
                entries = whole_table(job, open_catalog(source, access))
                write_each = None if is_global else writer.write
                writer.write(_add_up(job, entries, lambda _: "", weights_of, write_each).items())
        return job.summary()


def _read_spk2utt(job: Job, name: str) -> _Grouping:
    file = KeyedList(name, "SPEAKER KEY...", job.inputs, job.problems)
    members: dict[str, list[str]] = {}
    lines: dict[str, int] = {}
    for number, speaker, keys in file:
        members[speaker] = split_fields(keys)
        for key in members[speaker]:
            if key in lines:
                file.refuse(number, f"{key} is on line {lines[key]} too", "Is this utt2spk?")
            lines[key] = number
    job.problems.raise_if_any()
    return _Grouping(file.name, members, lines)


def _weights_from(catalog: Catalog) -> FrameWeights:
    len(catalog)  # This reads an archive's keys now, and not in several threads at once.

    def weights_of(key: str, _: Array | Rows) -> Array:
        try:
            return catalog.array(key)
        except KeyError:
            raise DataError(f"{catalog.name} has no weights for it") from None

    return weights_of


@option_group
class ComputeCmvnStatsTwoChannel(KaldiProgramOptions):
    """The statistics of each side of a call, from the frames where it is the louder. CALLS is a
    reco2file_and_channel."""

    quieter_channel_weight: float = option(
        0.01, "What the other frames count for.", low=0, high=1e6
    )

    def run(self, call: KaldiCall) -> TableSummary:
        calls_name, source, output = call.arguments
        with call.job() as job:
            writer = open_kaldi_output(job, output).writer
            catalog = open_catalog(source, job.begin())
            calls = _read_calls(job, calls_name)
            weights_of = self._weights_by_loudness(job, catalog, calls)
            totals = _add_up(job, calls.entries_in(job, catalog), lambda side: side.key, weights_of)
            sorted_calls = sorted(calls.members, key=to_bytes)
            sides = (key for name in sorted_calls for key in calls.members[name])
            writer.write(_in_order(totals, sides))
        return job.summary()

    def _weights_by_loudness(self, job: Job, catalog: Catalog, calls: _Grouping) -> FrameWeights:
        """A frame counts fully for the side whose first column, the energy, is the greater."""
        present = calls.lines.keys() & catalog.keys()
        other_side: dict[str, str] = {}
        second_sides = set()
        for sides in calls.members.values():
            if len(sides) == 2 and present.issuperset(sides):
                first, second = sides
                other_side |= {first: second, second: first}
                second_sides.add(second)

        def weights_of(key: str, features: Array | Rows) -> Array | None:
            other = catalog.entry(other_side[key]).open() if key in other_side else None
            if other is None or other.shape != features.shape:
                job.warnings.once("sides", f"{key}, for one, has no other side of its length")
                return None
            other.prepare(map)
            # Where both are equally loud, the second side has the frame.
            is_louder = np.greater_equal if key in second_sides else np.greater
            has_frame = is_louder(_first_column(features), _first_column(other))
            return np.where(has_frame, 1, np.float32(self.quieter_channel_weight))

        return weights_of


def _read_calls(job: Job, name: str) -> _Grouping:
    file = KeyedList(name, "KEY CALL SIDE", job.inputs, job.problems)
    members: dict[str, list[str]] = defaultdict(list)
    lines = {}
    for number, key, rest in file:
        call_name, *side = split_fields(rest)
        if len(side) != 1:
            file.refuse_malformed(number, f"{key} {rest}")
        members[call_name].append(key)
        lines[key] = number
    job.problems.raise_if_any()
    return _Grouping(file.name, members, lines)


def _first_column(matrix: Array | Rows) -> Array:
    # Each copy lets its block be freed, so a long matrix is never held whole.
    return np.concatenate([block[:, 0].copy() for block in read_blocks(matrix)])


@option_group
class ModifyCmvnStats(KaldiProgramOptions):
    """Give the COLUMNS, such as 13:14:15, statistics that leave them as they are."""

    convert_to_mean_and_var: bool = option(False, "Write means and variances in place of sums.")

    def run(self, call: KaldiCall) -> TableSummary:
        *columns_argument, source, output = call.arguments
        with call.job() as job:
            table = open_kaldi_output(job, output)
            columns = parse_skip_dims("".join(columns_argument), "the columns")
            entries = whole_table(job, open_catalog(source, job.begin()))
            write_changed(job, entries, functools.partial(self._modify, columns), table)
        return job.summary()

    def _modify(self, columns: list[int], matrix: StoredMatrix) -> StoredMatrix:
        stored = matrix.stored
        if stored.ndim != 2 or stored.shape[0] != 2:
            raise DataError(f"its shape is {stored.shape}, and that of statistics has 2 rows")
        statistics = skip_cmvn_columns(stored.whole().astype(np.float64), columns)
        if self.convert_to_mean_and_var:
            statistics = _mean_and_variance(statistics)
        return matrix.with_rows(statistics)


def _mean_and_variance(statistics: Array) -> Array:
    frames = statistics[0, -1]
    if not frames > 0:
        raise DataError("these statistics count no frames")
    mean, mean_square = statistics[:, :-1] / frames
    return np.array([mean, mean_square - mean**2])


PROGRAMS = [
    ComputeCmvnStats.as_program("compute-cmvn-stats", "IN OUT"),
    ComputeCmvnStatsTwoChannel.as_program("compute-cmvn-stats-two-channel", "CALLS IN OUT"),
    ModifyCmvnStats.as_program("modify-cmvn-stats", "[COLUMNS] IN OUT"),
]
