"""The programs that copy all of a table or some of it. Like Kaldi's, they write float32."""

import itertools
from collections.abc import Iterable

import numpy as np

from featkit._commands.kaldi.program import (
    KaldiCall,
    KaldiProgramOptions,
    binary_option,
    open_kaldi_input,
    open_kaldi_output,
    write_changed,
)
from featkit._errors import DataError, Filtered, UsageError
from featkit._io.text import KeyedList
from featkit._job.job import Job
from featkit._job.summaries import TableSummary
from featkit._job.table_source import MatrixChange, StoredMatrix, as_float32_rows, listed_entries
from featkit._options.declare import as_flag, option, option_group
from featkit._options.job import OutputOptions
from featkit._rows import Array, map_rows, read_whole
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.readers import open_catalog

_LOG_FLOOR = 1e-20  # as in Kaldi's copy-matrix


def _copy(
    call: KaldiCall,
    change: MatrixChange,
    options: OutputOptions,
    *,
    headerless: str = "",
    recorded_as: str = "",
) -> TableSummary:
    """Copy IN to OUT. If the values change, `recorded_as` says how, for the output's record."""
    source, output = call.arguments
    with call.job() as job:
        is_single_value = call.names_single_values()
        table = open_kaldi_output(job, output, options, is_single_value=is_single_value)
        access = job.begin(headerless=headerless)
        entries, provenance = open_kaldi_input(job, source, access, is_single_value=is_single_value)
        if provenance and recorded_as:
            provenance = provenance.changed_by(recorded_as)
        table.remember(provenance)
        write_changed(job, entries, change, table)
    return job.summary()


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
        options = OutputOptions.from_matching(vars(self))
        headerless = "htk" if self.htk_in else "sphinx" if self.sphinx_in else ""
        return _copy(call, StoredMatrix.as_float_matrix, options, headerless=headerless)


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
        flags = [
            f"{as_flag(name)}={value}" for name, value in call.given.items() if name != "binary"
        ]
        recorded_as = " ".join(["copy-matrix", *flags]) if flags else ""
        return _copy(call, self._change, OutputOptions(binary=self.binary), recorded_as=recorded_as)

    def _change(self, matrix: StoredMatrix) -> StoredMatrix:
        rows = matrix.as_float_matrix().rows
        return matrix.with_rows(map_rows(rows, self._change_rows, "float32"))

    @np.errstate(all="ignore")
    def _change_rows(self, rows: Array) -> Array:
        if self.scale != 1:
            rows = rows * np.float32(self.scale)
        if self.apply_log:
            rows = np.log(np.maximum(rows, np.float32(_LOG_FLOOR)))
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
        options = OutputOptions(binary=self.binary)
        return _copy(call, self._change, options, recorded_as="copy-vector")

    @np.errstate(all="ignore")
    def _change(self, stored: StoredMatrix) -> StoredMatrix:
        vector = as_float32_rows(stored.rows)
        if vector.ndim != 1 and vector.size:
            raise DataError(f"its shape is {vector.shape}, and not that of a vector")
        if self.change_dim >= 0 or not vector.size:  # An empty value of any shape is a vector.
            length = max(0, self.change_dim)
            kept = read_whole(vector).reshape(-1)[:length]
            vector = np.pad(kept, (0, length - len(kept)))
        scale = np.float32(self.scale)
        return stored.with_rows(map_rows(vector, lambda values: values * scale, "float32"))


@option_group
class SubsetFeats(KaldiProgramOptions):
    """Copy the first matrices of a table, or those that a list has or lacks."""

    n: int = option(10, "How many.", low=1)
    include: str = option("", "In place of that, those whose keys start this file's lines.")
    exclude: str = option("", "Or all others.")

    def run(self, call: KaldiCall) -> TableSummary:
        source, output = call.arguments
        with call.job() as job:
            table = open_kaldi_output(job, output)
            catalog = open_catalog(source, job.begin())
            entries = self._subset(job, catalog)
            table.remember(catalog.history.provenance)
            write_changed(job, entries, StoredMatrix.as_float_matrix, table)
        return job.summary()

    def _subset(self, job: Job, catalog: Catalog) -> Iterable[TableEntry]:
        if self.include and self.exclude:
            raise UsageError("give one of --include and --exclude")
        if not (self.include or self.exclude):
            return map(catalog.with_frame_facts, itertools.islice(catalog.scan(), self.n))
        file = KeyedList(self.include or self.exclude, "KEY ...", job.inputs, job.problems)
        lines = file.first_words()
        if self.exclude:  # The list's problems are not raised, since here it may well be empty.
            kept = (entry for entry in catalog.scan() if entry.key not in lines)
            return map(catalog.with_frame_facts, kept)
        job.problems.raise_if_any()
        return listed_entries(job, catalog, lines, file.name)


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
        # The other programs of this module start sooner without these.
        from featkit._commands.slice import Slicer
        from featkit._extraction.provenance import after_slicing
        from featkit._tables.frame_times import RowSelector, find_frame_rate

        source, segments, output = call.arguments
        with call.job() as job:
            table = open_kaldi_output(job, output)
            catalog = open_catalog(source, job.begin())
            provenance = catalog.history.provenance
            table.remember(after_slicing(provenance, source))

            def applies(name: str) -> bool:
                """Kaldi's defaults give way to the record of a table that featkit made."""
                return name in call.given or not provenance

            frame_shift = self.frame_shift if applies("frame_shift") else None
            selector = RowSelector(
                "kaldi",
                find_frame_rate(None, frame_shift, "", job.inputs, provenance=provenance),
                self.frame_length if applies("frame_length") else None,
                self.snip_edges if applies("snip_edges") else None,
                self.max_overshoot,
            )
            too_short = Filtered if "min_segment_length" in call.given else DataError
            slicer = Slicer(job, selector, self.min_segment_length, too_short=too_short)
            slices = slicer.slices(catalog, segments)
            write_changed(job, slices, StoredMatrix.as_float_matrix, table)
        return job.summary()


PROGRAMS = [
    CopyFeats.as_program("copy-feats", "IN OUT"),
    CopyMatrix.as_program("copy-matrix", "IN OUT"),
    CopyVector.as_program("copy-vector", "IN OUT"),
    SubsetFeats.as_program("subset-feats", "IN OUT"),
    ExtractFeatureSegments.as_program("extract-feature-segments", "IN SEGMENTS OUT"),
]
