"""The programs that copy all of a table or some of it, as float32."""

import itertools
from collections.abc import Iterable

import numpy as np

from featkit._commands.kaldi.program import (
    KaldiCall,
    KaldiProgramOptions,
    binary_option,
    passing_on,
    summary,
    table_in,
    table_out,
    tools,
)
from featkit._corpus.utterances import Utterance
from featkit._errors import DataError, Filtered, UsageError
from featkit._frontend.settings import OutputOptions
from featkit._io.text import KeyedList
from featkit._job.summaries import TableSummary
from featkit._options.declare import as_flag, option, option_group
from featkit._rows import Array, Rows, map_rows, read_whole
from featkit._run.run import Result, Run
from featkit._run.tables import Change, TableReader, as_floats, as_matrix, chosen
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.readers import open_catalog

_LEAST_LOGGED = 1e-20  # Kaldi's floor
_OF_FRAMES = "frame_shift", "frame_length", "snip_edges"


def _copy(
    call: KaldiCall, change: Change, options: OutputOptions, headerless: str = "", *, does: str = ""
) -> TableSummary:
    """`does` names the change in the output's record, if the values do not stay as they are."""
    source, output = call.arguments
    with call.running() as run:
        table = table_out(run, output, options, is_lone=call.is_lone)
        access, remember = run.begin(headerless=headerless), passing_on(table, does)
        values = table_in(run, source, access, is_lone=call.is_lone, on_open=remember)
        run.feed(values, TableReader(change), table)
    return summary(run)


@option_group
class CopyFeats(KaldiProgramOptions):
    """Copy a table of matrices, or with plain names one matrix."""

    compress: bool = option(False, "Compress them.")
    compression_method: int = option(1, "As for featkit convert.", low=1, high=7)
    htk_in: bool = option(False, "The values are HTK's.")
    sphinx_in: bool = option(False, "The values are Sphinx's.")
    binary: bool = binary_option()
    write_num_frames: str = option("", "Also write each utterance's number of frames here.")

    def run(self, call: KaldiCall) -> TableSummary:
        headerless = "htk" if self.htk_in else "sphinx" if self.sphinx_in else ""
        return _copy(call, as_matrix, OutputOptions.picked(vars(self)), headerless)


@option_group
class CopyMatrix(KaldiProgramOptions):
    """Copy a table of matrices, or with plain names one matrix, and perhaps change the values."""

    scale: float = option(1.0, "First multiply them by this.", low=-1e30, high=1e30)
    apply_log: bool = option(False, "Then take the logarithm, of at least 1e-20.")
    apply_exp: bool = option(False, "Or the exponential.")
    apply_softmax_per_row: bool = option(False, "Or the softmax of each row.")
    apply_power: float = option(1.0, "Last, raise them to this power.", low=-1e30, high=1e30)
    binary: bool = binary_option()

    def run(self, call: KaldiCall) -> TableSummary:
        if self.apply_log + self.apply_exp + self.apply_softmax_per_row > 1:
            raise UsageError("give one of --apply-log, --apply-exp and --apply-softmax-per-row")
        options = OutputOptions(binary=self.binary)
        asked = [f"{as_flag(x)}={value}" for x, value in call.given.items() if x != "binary"]
        does = " ".join(["copy-matrix", *asked]) if asked else ""
        return _copy(
            call, lambda x: map_rows(as_matrix(x), self._changed, "float32"), options, does=does
        )

    @np.errstate(all="ignore")
    def _changed(self, rows: Array) -> Array:
        rows = rows if self.scale == 1 else rows * np.float32(self.scale)
        if self.apply_log:
            rows = np.log(np.maximum(rows, np.float32(_LEAST_LOGGED)))
        elif self.apply_exp:
            rows = np.exp(rows)
        elif self.apply_softmax_per_row and rows.size:
            rows = np.exp(rows - rows.max(axis=1, keepdims=True))
            rows /= rows.sum(axis=1, keepdims=True)
        if not self.apply_power.is_integer() and (rows < 0).any():
            raise DataError(f"it has negative values, which have no power of {self.apply_power:g}")
        return rows if self.apply_power == 1 else rows ** np.float32(self.apply_power)


@option_group
class CopyVector(KaldiProgramOptions):
    """Copy a table of vectors, or with plain names one vector."""

    scale: float = option(1.0, "Multiply them by this.", low=-1e30, high=1e30)
    change_dim: int = option(-1, "Cut them to this length, or add zeros.", low=-1, high=2**28)
    binary: bool = binary_option()

    def run(self, call: KaldiCall) -> TableSummary:
        return _copy(call, self._changed, OutputOptions(binary=self.binary), does="copy-vector")

    @np.errstate(all="ignore")
    def _changed(self, result: Result) -> Array | Rows:
        vector = as_floats(result.value)
        if vector.ndim != 1 and vector.size:
            raise DataError(f"its shape is {vector.shape}, and not that of a vector")
        if self.change_dim >= 0 or not vector.size:
            vector = read_whole(vector).reshape(-1)[: max(0, self.change_dim)]
            vector = np.pad(vector, (0, max(0, self.change_dim) - len(vector)))
        return map_rows(vector, lambda values: values * np.float32(self.scale), "float32")


@option_group
class SubsetFeats(KaldiProgramOptions):
    """Copy the first matrices of a table, or those that a list has or lacks."""

    n: int = option(10, "How many.", low=1)
    include: str = option("", "In place of that, those whose keys start this file's lines.")
    exclude: str = option("", "Or all others.")

    def run(self, call: KaldiCall) -> TableSummary:
        source, output = call.arguments
        with call.running() as run:
            table = table_out(run, output)
            subset = self._subset(run, catalog := open_catalog(source, run.begin()))
            passing_on(table)(catalog.history.provenance)
            run.feed(subset, TableReader(as_matrix), table)
        return summary(run)

    def _subset(self, run: Run, catalog: Catalog) -> Iterable[Utterance[TableEntry]]:
        if self.include and self.exclude:
            raise UsageError("give one of --include and --exclude")
        if not (name := self.include or self.exclude):
            return (
                Utterance(x.key, catalog.with_frame_facts(x))
                for x in itertools.islice(catalog.scan(), self.n)
            )
        lines = (file := KeyedList(name, "KEY ...", run.inputs, run.problems)).first_words()
        if self.exclude:  # An empty list is no fault here.
            return (
                Utterance(x.key, catalog.with_frame_facts(x))
                for x in catalog.scan()
                if x.key not in lines
            )
        run.problems.raise_if_any()
        return chosen(run, catalog, lines, file.name)


@option_group
class ExtractFeatureSegments(KaldiProgramOptions):
    """Cut stored features by time, as featkit slice does."""

    frame_length: float = option(25.0, "Of a frame, in milliseconds.", low=0, high=1e6)
    frame_shift: float = option(10.0, "Between frames, in milliseconds.", low=1e-3, high=1e6)
    snip_edges: bool = option(True, "Drop the frames that cross a segment's end.")
    min_segment_length: float = option(
        0.1,
        "Up to so many seconds, a segment is bad; if this is given, only left out.",
        low=0,
        high=1e9,
    )
    max_overshoot: float = option(0.0, "Seconds by which one may end too late.", low=0, high=1e9)

    def run(self, call: KaldiCall) -> TableSummary:
        from featkit._commands.slice import Slicer, origin_of_slices  # The others need neither.
        from featkit._tables.frame_times import RowSelector, find_frame_rate

        source, segments, output = call.arguments
        with call.running() as run:
            table, catalog = table_out(run, output), open_catalog(source, run.begin())
            provenance = catalog.history.provenance
            table.remember(origin_of_slices(provenance, source, None))
            # Kaldi's defaults give way to the record of a table that featkit made.
            own = {
                x: vars(self)[x] if x in call.given or not provenance else None for x in _OF_FRAMES
            }
            rate = find_frame_rate(None, own["frame_shift"], "", run.inputs, provenance=provenance)
            cutting = RowSelector(
                "kaldi", rate, own["frame_length"], own["snip_edges"], self.max_overshoot
            )
            too_short = Filtered if "min_segment_length" in call.given else DataError
            slicer = Slicer(run, cutting, None, self.min_segment_length, True, too_short)
            slices = slicer.slices(catalog, segments)
            run.feed(slices, TableReader(as_matrix), table)
        return summary(run)


PROGRAMS = tools(
    ("copy-feats IN OUT", CopyFeats),
    ("copy-matrix IN OUT", CopyMatrix),
    ("copy-vector IN OUT", CopyVector),
    ("subset-feats IN OUT", SubsetFeats),
    ("extract-feature-segments IN SEGMENTS OUT", ExtractFeatureSegments),
)
