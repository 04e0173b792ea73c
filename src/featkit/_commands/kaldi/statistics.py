"""The programs of compute_cmvn_stats.sh."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from featkit._commands.kaldi.program import (
    KaldiCall,
    KaldiProgramOptions,
    summary,
    table_in,
    table_out,
    tools,
)
from featkit._errors import DataError, UsageError
from featkit._frontend.settings import OutputOptions
from featkit._frontend.steps.cmvn_statistics import skip_cmvn_columns
from featkit._frontend.steps.options import parse_skip_dims
from featkit._io.specifiers import parse_wspecifier, to_bytes
from featkit._io.text import KeyedList, split_fields
from featkit._job.summaries import TableSummary
from featkit._options.declare import option, option_group
from featkit._rows import Array, Rows, read_blocks
from featkit._run.run import Result, Run
from featkit._run.sums import Sums, Weigh
from featkit._run.tables import TableReader, as_matrix, chosen
from featkit._tables.catalog import Catalog
from featkit._tables.readers import open_catalog

_FIX = "Run utils/fix_data_dir.sh first, so that the lists have only what has features."


@option_group
class ComputeCmvnStats(KaldiProgramOptions):
    """Sum the columns and their squares: for each utterance or speaker, or if OUT is a plain name,
    for all."""

    spk2utt: str = option("", "Each speaker's utterances.")
    weights: str = option("", "A table with a weight for each frame.")
    binary: bool = option(True, "If false, the statistics of all are written as text.")

    def run(self, call: KaldiCall) -> TableSummary:
        source, output = call.arguments
        with call.running(self.spk2utt, self.weights) as run:
            is_lone = not parse_wspecifier(output).kind
            table = table_out(run, output, OutputOptions(binary=self.binary), is_lone=is_lone)
            if is_lone and self.spk2utt:
                raise UsageError("the statistics of speakers are a table", "Write ark: before OUT.")
            access = run.begin()
            weigh = _by_table(open_catalog(self.weights, access)) if self.weights else None
            if self.spk2utt:
                speakers, lines, name = _speakers(run, self.spk2utt)
                sums = Sums(run.pool.map, speakers.__getitem__, None, weigh)
                utterances = chosen(run, open_catalog(source, access), lines, name, _FIX)
                run.feed(utterances, TableReader(as_matrix), sums)
                order = dict.fromkeys(speakers.values())
                table.writer.write((x, sums.totals[x]) for x in order if x in sums.totals)
            else:
                sums = Sums(
                    run.pool.map, lambda _: "", None if is_lone else table.writer.write, weigh
                )
                run.feed(table_in(run, source, access), TableReader(as_matrix), sums)
                table.writer.write(sums.totals.items())
        return summary(run)


def _speakers(run: Run, name: str) -> tuple[dict[str, str], dict[str, int], str]:
    """Each utterance's speaker and line, and the list's name."""
    file = KeyedList(name, "SPEAKER KEY...", run.inputs, run.problems)
    speakers, lines = dict[str, str](), dict[str, int]()
    for number, speaker, keys in file:
        for key in split_fields(keys):
            if key in lines:
                file.refuse(number, f"{key} is on line {lines[key]} too", "Is this utt2spk?")
            speakers[key], lines[key] = speaker, number
    run.problems.raise_if_any()
    return speakers, lines, file.name


def _by_table(catalog: Catalog) -> Weigh:
    len(catalog)  # Reads an archive's keys now, and not in several threads at once.

    def weigh(key: str, _: Array | Rows) -> Array:
        try:
            return catalog.array(key)
        except KeyError:
            raise DataError(f"{catalog.name} has no weights for it") from None

    return weigh


@option_group
class TwoChannel(KaldiProgramOptions):
    """The statistics of each side of a call, from the frames where it is the louder. CALLS is a
    reco2file_and_channel."""

    quieter_channel_weight: float = option(
        0.01, "What the other frames count for.", low=0, high=1e6
    )

    def run(self, call: KaldiCall) -> TableSummary:
        calls, source, output = call.arguments
        with call.running() as run:
            table, catalog = table_out(run, output), open_catalog(source, run.begin())
            file = KeyedList(calls, "KEY CALL SIDE", run.inputs, run.problems)
            sides, lines = defaultdict[str, list[str]](list), dict[str, int]()
            for number, key, rest in file:
                if len(fields := split_fields(rest)) != 2:
                    file.refuse_malformed(number, f"{key} {rest}")
                sides[fields[0]].append(key)
                lines[key] = number
            run.problems.raise_if_any()
            present = lines.keys() & catalog.keys()
            pairs = [keys for keys in sides.values() if len(keys) == 2 and present >= set(keys)]
            sums = Sums(run.pool.map, str, None, self._weigher(run, catalog, pairs))
            run.feed(chosen(run, catalog, lines, file.name, _FIX), TableReader(as_matrix), sums)
            order = (key for name in sorted(sides, key=to_bytes) for key in sides[name])
            table.writer.write((key, sums.totals[key]) for key in order if key in sums.totals)
        return summary(run)

    def _weigher(self, run: Run, catalog: Catalog, pairs: list[list[str]]) -> Weigh:
        # Where both are as loud, the second side has the frame.
        others: dict[str, tuple[str, Callable[[Array, Array], Array]]] = {}
        for first, second in pairs:
            others |= {first: (second, np.greater), second: (first, np.greater_equal)}

        def weigh(key: str, own: Array | Rows) -> Array | None:
            other, wins = others.get(key, (key, np.greater))
            theirs = catalog.entry(other).open()
            if other == key or theirs.shape != own.shape:
                run.warnings.once("sides", f"{key}, for one, has no other side of its length")
                return None
            theirs.prepare(map)
            energies = [
                np.concatenate([x[:, 0].copy() for x in read_blocks(y)]) for y in (own, theirs)
            ]
            return np.where(wins(*energies), 1, np.float32(self.quieter_channel_weight))

        return weigh


@option_group
class ModifyCmvnStats(KaldiProgramOptions):
    """Give the COLUMNS, such as 13:14:15, statistics that leave them as they are."""

    convert_to_mean_and_var: bool = option(False, "Write means and variances in place of sums.")

    def run(self, call: KaldiCall) -> TableSummary:
        *named, source, output = call.arguments
        with call.running() as run:
            table, columns = table_out(run, output), parse_skip_dims("".join(named), "the columns")
            reader = TableReader(lambda result: self._changed(result, columns))
            run.feed(table_in(run, source, run.begin()), reader, table)
        return summary(run)

    def _changed(self, result: Result, columns: list[int]) -> Array:
        if result.value.ndim != 2 or result.value.shape[0] != 2:
            raise DataError(f"its shape is {result.value.shape}, and that of statistics has 2 rows")
        statistics = skip_cmvn_columns(result.value.whole().astype(np.float64), columns)
        if not self.convert_to_mean_and_var:
            return statistics
        if not (count := statistics[0, -1]) > 0:
            raise DataError("these statistics count no frames")
        mean, square = statistics[:, :-1] / count
        return np.array([mean, square - mean**2])


PROGRAMS = tools(
    ("compute-cmvn-stats IN OUT", ComputeCmvnStats),
    ("compute-cmvn-stats-two-channel CALLS IN OUT", TwoChannel),
    ("modify-cmvn-stats [COLUMNS] IN OUT", ModifyCmvnStats),
)
