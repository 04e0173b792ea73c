"""Gathering CMVN statistics, and finding the ones to apply."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from featkit._errors import DataError, UsageError, located
from featkit._features.cmvn import Normaliser, accumulate
from featkit._inputs.speakers import Speakers
from featkit._options.keywords import also_takes
from featkit._rows import BLOCK_BYTES, Array, Map, Rows, Span, rows_of, spans
from featkit._run.run import Result, Run, apply
from featkit._run.settings import RunFlags
from featkit._run.summaries import TableSummary
from featkit._run.tables import TableReader, matrices
from featkit._streams.names import Name, optional_name, parse_write, to_bytes
from featkit._streams.outputs import Outputs
from featkit._tables.access import Access
from featkit._tables.catalogs import open_catalog
from featkit._tables.catalogs.archive import Archive
from featkit._tables.catalogs.base import Entry
from featkit._tables.catalogs.files import Arrays
from featkit._tables.statistics import encode_global
from featkit._tables.writers import is_archive, open_writer

_log = logging.getLogger(__name__)
_Write = Callable[[list[tuple[str, Array]]], None]
_BLOCK_ROWS = 2**14  # Each such block is summed on its own, which the last bits depend on.


@also_takes(RunFlags)
def compute_cmvn(
    source: Name,
    output: Name,
    index: Name | None = None,
    *,
    utt2spk: Name | None = None,
    binary: bool = True,
    trust_pickle: bool = False,
    **flags: Any,
) -> TableSummary:
    """Do what `featkit cmvn` does.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark")
    >>> _ = featkit.compute_cmvn("feats.ark", "global_cmvn")
    >>> featkit.load("global_cmvn").shape
    (2, 81)
    """
    with Run(RunFlags(**flags)) as run:
        # As in compute-cmvn-stats, a specifier asks for a table: without speakers, by utterance.
        is_table = utt2spk is not None or bool(parse_write(os.fspath(output)).kind)
        write = _writer(run.outputs, os.fspath(output), optional_name(index), binary, is_table)
        catalog = open_catalog(os.fspath(source), run.begin(source, trust_pickle=trust_pickle))
        run.ledger.total = catalog.known_length()
        speakers = (
            None if utt2spk is None else Speakers(os.fspath(utt2spk), run.inputs, run.problems)
        )
        run.problems.refuse_any()

        sums = _Sums(run.pool.map, speakers, write if is_table and not speakers else None)
        run.feed(matrices(run, catalog), TableReader(), sums)
        if speakers and (idle := speakers.all() - sums.totals.keys()):
            _log.warning("%d speakers, such as %s, have no features to count", len(idle), min(idle))
        if sums.totals:
            write(sorted(sums.totals.items(), key=lambda item: to_bytes(item[0])))
    return TableSummary(**run.counts())


def _writer(outputs: Outputs, name: str, index: str | None, binary: bool, is_table: bool) -> _Write:
    is_json = name.lower().endswith(".json")
    if is_table and is_json:
        raise UsageError("WeNet's JSON holds only global statistics", "Name an archive.")
    if is_table or name.lower().endswith(".npy"):
        writer = open_writer(outputs, name, index)
        if not binary:
            writer.prefer_text()
        return writer.write
    if index is not None or not is_archive(name):
        raise UsageError(
            "global statistics are one matrix with no key, so they go in no table or index",
            "Name a plain file, x.json or x.npy, or give --utt2spk.",
        )
    sink, form = outputs.archive(name), "json" if is_json else "binary" if binary else "text"
    return lambda totals: sink.write(encode_global(totals[0][1], form))


class _Sums:
    """Added up in the table's order, or else each given to `write`."""

    def __init__(self, each: Map, speakers: Speakers | None, write: _Write | None) -> None:
        self._each, self._speakers, self._write = each, speakers, write
        self.totals: dict[str, Array] = {}
        self._columns: int | None = None

    def prepare(self, results: list[Result]) -> None:
        apply(self._checked, results)

    def _checked(self, result: Result) -> Array | Rows:
        rows: Rows = result.value
        result.extra = self._speakers.of(result.utterance.key) if self._speakers else "global"
        if rows.ndim != 2 or not rows.size or rows.dtype.kind == "c":
            raise DataError(f"it is {rows.dtype} {rows.shape}, not a matrix with frames")
        return rows if rows.is_long else _statistics(rows.whole(), map)

    def take(self, results: list[Result]) -> None:
        apply(self._add, results)

    def take_long(self, result: Result) -> None:
        result.value = _statistics(result.value, self._each)
        self._add(result)

    def _add(self, result: Result) -> None:
        columns = result.origin.shape[1]
        if self._columns not in (None, columns):
            raise DataError(f"it has {columns} columns, and those before it {self._columns}")
        if not np.isfinite(result.value).all():
            raise DataError("it holds NaN or infinity, which would spoil the statistics")
        self._columns = columns
        if self._write:
            self._write([(result.utterance.key, result.value)])
        else:
            self.totals[result.extra] = self.totals.get(result.extra, 0) + result.value


def _statistics(matrix: Array | Rows, each: Map) -> Array:
    def of_block(span: Span) -> Array:
        total = np.zeros((2, matrix.shape[1] + 1))
        for first, stop in spans(span[1] - span[0], BLOCK_BYTES // (4 * matrix.shape[1])):
            accumulate([rows_of(matrix, span[0] + first, span[0] + stop)], total)
        return total

    with np.errstate(all="ignore"):
        return functools.reduce(np.add, each(of_block, spans(matrix.shape[0], _BLOCK_ROWS)))


def normaliser(
    name: Name, utt2spk: Name | None, norm_vars: bool, access: Access
) -> Callable[[Result], Array | Rows]:
    """Applies global statistics, or those of each key's speaker, or else of the key itself."""
    inputs, problems, policy = access.inputs, access.problems, access.policy
    access = Access(dataclasses.replace(policy, headerless=""), inputs, problems)
    catalog = open_catalog(os.fspath(name), access)
    catalog = catalog.or_arrays() if isinstance(catalog, Archive) else catalog
    if isinstance(catalog, Arrays) and not catalog.has_keys:
        if utt2spk is not None:
            raise UsageError(f"{name} holds global statistics", "Drop --utt2spk.")
        normalise = _checked(next(catalog.scan()), norm_vars)
        return lambda result: normalise(result.value)
    speakers = None if utt2spk is None else Speakers(os.fspath(utt2spk), inputs, problems)
    problems.refuse_any()
    len(catalog)  # Reads an archive's keys now, and not in several threads at once.

    @functools.lru_cache(maxsize=4096)
    def of_owner(owner: str) -> Normaliser:
        try:
            return _checked(catalog.entry(owner), norm_vars)
        except KeyError:
            hint = "" if speakers else "If they are by speaker, give --utt2spk."
            raise DataError(f"{catalog.name} has no statistics for {owner}", hint) from None

    owner = speakers.of if speakers else str
    return lambda result: of_owner(owner(result.utterance.key))(result.value)


def _checked(entry: Entry, norm_vars: bool) -> Normaliser:
    statistics = entry.read()
    try:
        return Normaliser(statistics, variances=norm_vars)
    except DataError as error:
        raise located(error, entry.where) from None
