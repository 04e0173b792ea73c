"""Gathering CMVN statistics, and finding the ones to apply."""

import functools
import logging
import os
from collections.abc import Callable

import numpy as np

from featkit._commands.ledger import Progress
from featkit._commands.rewriting import Change
from featkit._commands.table_job import TableJob, TableSummary, skippable, table_job
from featkit._errors import DataError, UsageError, located
from featkit._inputs.speakers import Speakers
from featkit._streams.names import Name, optional_name, parse_write, to_bytes
from featkit._streams.outputs import Outputs
from featkit._tables.access import Access
from featkit._tables.catalogs import open_catalog
from featkit._tables.catalogs.archive import Archive
from featkit._tables.catalogs.base import Entry
from featkit._tables.catalogs.files import Arrays
from featkit._tables.statistics import Normaliser, Statistics, accumulate, encode_global
from featkit._tables.stored import Stored
from featkit._tables.values import Policy
from featkit._tables.writers import as_text, is_plain_archive, open_writer

_log = logging.getLogger(__name__)
_Write = Callable[[list[tuple[str, Statistics]]], None]


def compute_cmvn(
    source: Name,
    output: Name,
    index: Name | None = None,
    *,
    utt2spk: Name | None = None,
    binary: bool = True,
    skip_bad: int | str | None = None,
    rejects: Name | None = None,
    trust_pickle: bool = False,
    allow_commands: bool = False,
    command_timeout: float | None = None,
    progress: Progress | None = None,
) -> TableSummary:
    """Do what `featkit cmvn` does.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark")
    >>> _ = featkit.compute_cmvn("feats.ark", "global_cmvn")
    >>> featkit.load("global_cmvn").shape
    (2, 81)
    """
    with table_job(source, Policy(trust_pickle, allow_commands), progress, command_timeout) as job:
        name, index = os.fspath(output), optional_name(index)
        # As in compute-cmvn-stats, a specifier asks for a table: without speakers, by utterance.
        is_table = utt2spk is not None or bool(parse_write(name).kind)
        write = (_table_writer if is_table else _global_writer)(job.outputs, name, index, binary)
        catalog = job.open(skip_bad, rejects)
        job.ledger.total = catalog.known_length()
        speakers = (
            None if utt2spk is None else Speakers(os.fspath(utt2spk), job.inputs, job.problems)
        )
        job.problems.refuse_any()
        totals: dict[str, Statistics] = {}
        columns = None
        for entry, stored in job.sound_entries(catalog):
            try:
                owner = speakers.of(entry.key) if speakers else entry.key if is_table else "global"
                statistics = _statistics(entry, stored, columns)
            except DataError as error:
                job.ledger.bad([(entry.key, skippable(error))])
                continue
            columns = stored.shape[1]
            job.count(1, stored.shape[0])
            if is_table and not speakers:
                write([(owner, statistics)])
            else:
                totals[owner] = totals.get(owner, 0) + statistics
        if speakers and totals and (idle := speakers.all() - totals.keys()):
            _log.warning("%d speakers, such as %s, have no features to count", len(idle), min(idle))
        if totals:
            write(sorted(totals.items(), key=lambda item: to_bytes(item[0])))
    return job.summary()


def _table_writer(outputs: Outputs, name: str, index: str | None, binary: bool) -> _Write:
    if name.lower().endswith(".json"):
        raise UsageError("WeNet's JSON holds only global statistics", "Name an archive.")
    return open_writer(outputs, name if binary else as_text(name), index).write


def _global_writer(outputs: Outputs, name: str, index: str | None, binary: bool) -> _Write:
    if name.lower().endswith(".npy"):
        return open_writer(outputs, name, index).write
    if index is not None or not is_plain_archive(name):
        raise UsageError(
            "global statistics are one matrix with no key, so they go in no table or index",
            "Name a plain file, x.json or x.npy, or give --utt2spk.",
        )
    sink = outputs.archive(name)
    form = "json" if name.lower().endswith(".json") else "binary" if binary else "text"
    return lambda totals: sink.write(encode_global(totals[0][1], form))


def _statistics(entry: Entry, stored: Stored, columns: int | None) -> Statistics:
    if len(stored.shape) != 2 or not stored.size or stored.dtype.kind == "c":
        raise DataError(
            f"{entry.where}: it is {stored.dtype} {stored.shape}, not a matrix with frames"
        )
    if columns not in (None, stored.shape[1]):
        raise DataError(
            f"{entry.where}: it has {stored.shape[1]} columns, and those before it {columns}"
        )
    statistics = accumulate(entry.read(stored))
    if not np.isfinite(statistics).all():
        raise DataError(
            f"{entry.where}: it holds NaN or infinity, which would spoil the statistics"
        )
    return statistics


def normaliser(name: str, utt2spk: str | None, norm_vars: bool, job: TableJob) -> Change:
    """Applies global statistics, or those of each key's speaker, or else of the key itself."""
    access = Access(
        Policy(job.access.policy.trust_pickle, job.access.policy.allow_commands),
        job.inputs,
        job.problems,
    )
    catalog = open_catalog(name, access)
    catalog = catalog.or_arrays() if isinstance(catalog, Archive) else catalog
    if isinstance(catalog, Arrays) and not catalog.has_keys:
        if utt2spk is not None:
            raise UsageError(f"{name} holds global statistics", "Drop --utt2spk.")
        entry = next(catalog.scan())
        normalise = _checked(entry, norm_vars)
        return lambda key, matrix: normalise(matrix)
    speakers = None if utt2spk is None else Speakers(utt2spk, job.inputs, job.problems)
    job.problems.refuse_any()
    len(catalog)  # Reads an archive's keys now, and not in several threads at once.

    @functools.lru_cache(maxsize=4096)
    def of_owner(owner: str) -> Normaliser:
        try:
            return _checked(catalog.entry(owner), norm_vars)
        except KeyError:
            hint = "" if speakers else "If they are by speaker, give --utt2spk."
            raise DataError(f"{catalog.name} has no statistics for {owner}", hint) from None

    return lambda key, matrix: of_owner(speakers.of(key) if speakers else key)(matrix)


def _checked(entry: Entry, norm_vars: bool) -> Normaliser:
    statistics = entry.read()
    try:
        return Normaliser(statistics, variances=norm_vars)
    except DataError as error:
        raise located(error, entry.where) from None
