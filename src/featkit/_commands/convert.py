"""`featkit convert`: from any table to any other.

On the way, a matrix can be normalised by --cmvn, and then taken through the steps of --then.
"""

import functools
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from featkit._corpus.joined_table import notes_of_table
from featkit._errors import DataError, UsageError, with_location
from featkit._extraction.provenance import stored_provenance
from featkit._frontend.options import ThenOptions
from featkit._frontend.steps.cmvn_statistics import CmvnNormaliser
from featkit._frontend.steps.files import StepFiles, TableByOwner
from featkit._io.specifiers import PathName, from_bytes, optional_name
from featkit._io.text import KeyedList
from featkit._job.job import Job
from featkit._job.output import TableOutput, check_output_options
from featkit._job.summaries import TableSummary
from featkit._job.table_source import (
    MatrixChange,
    StoredMatrix,
    TableSource,
    all_entries,
    as_float32_rows,
    listed_entries,
    provenance_after_steps,
)
from featkit._options.declare import pop_fields
from featkit._options.job import JobOptions, OutputOptions
from featkit._options.keywords import also_takes
from featkit._rows import Array, Rows
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.corpus_tables import TableInput, table_name
from featkit._tables.frame_times import find_frame_rate
from featkit._tables.provenance import Provenance
from featkit._tables.readers import open_catalog, open_statistics
from featkit._tables.writers import open_writer

if TYPE_CHECKING:
    from featkit._frontend.steps.parsing import ParsedStep

_Normalise = Callable[[StoredMatrix], Array | Rows]

_MOST_CACHED_STATISTICS = 4096

_log = logging.getLogger(__name__)


@also_takes(OutputOptions, JobOptions)
def convert(
    source: TableInput,
    output: PathName,
    index: PathName | None = None,
    *,
    keys: PathName | None = None,
    relocate: Mapping[str, str] | None = None,
    cmvn: PathName | None = None,
    utt2spk: PathName | None = None,
    norm_vars: bool = False,
    then: str | Sequence[str] = (),
    htk_in: bool = False,
    sphinx_in: bool = False,
    frame_rate: float | None = None,
    frame_shift: float | None = None,
    trust_pickle: bool = False,
    **flags: Any,
) -> TableSummary:
    """Do what `featkit convert` does. `relocate` maps old folders or files to new ones.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark")
    >>> featkit.convert("feats.ark", "feats.npz", dtype="float16").utterances
    4
    """
    source = table_name(source)
    output_flags = pop_fields(flags, OutputOptions)
    with Job(JobOptions(**flags)) as job:
        writer = open_writer(job.outputs, os.fspath(output), optional_name(index), may_point=True)
        options = OutputOptions(**output_flags)
        then = ThenOptions.from_matching({"then": then}).then
        check_output_options(options, writer, changes_values=bool(cmvn or then))
        if cmvn is None and (utt2spk or norm_vars):
            raise UsageError(
                "--utt2spk and --norm-vars are only for --cmvn",
                "Put them inside the quotes of --then." if then else "Add --cmvn STATS.",
            )

        headerless = "htk" if htk_in else "sphinx" if sphinx_in else ""
        access = job.begin(source, trust_pickle=trust_pickle, headerless=headerless)
        catalog = _open_relocated(source, access, relocate or {})
        provenance = stored_provenance(catalog, source, job.inputs)
        # A frame_shift file beside the input is read only if the durations need it.
        beside = source if options.write_utt2dur else ""
        rate = find_frame_rate(frame_rate, frame_shift, beside, job.inputs, provenance=provenance)
        if options.write_utt2dur and rate.is_assumed:
            _log.info("durations assume 100 frames a second, unless a file states its own")

        normalise = None if cmvn is None else _open_cmvn(cmvn, utt2spk, norm_vars, access)
        steps = _parse_steps(then, job, access, source, provenance)
        if provenance and cmvn is not None:
            flag = " --norm-vars" if norm_vars else ""
            provenance = provenance.changed_by(f"apply-cmvn{flag} {cmvn}")

        frame_seconds = rate.seconds * math.prod(parsed.step.pace for parsed in steps)
        table = TableOutput[StoredMatrix].open(job, writer, options, frame_seconds)
        table.remember(provenance_after_steps(provenance, steps))
        if writer.holds_notes and (notes := notes_of_table(source, catalog, access)):
            table.notes_of = lambda matrix: notes(matrix.key)
        job.inputs.guard_again()

        entries = _chosen_entries(job, catalog, optional_name(keys))
        for batch in job.map(TableSource(entries, change=_change(normalise, steps)), table.encode):
            table.write(batch)
    return job.summary()


def _chosen_entries(job: Job, catalog: Catalog, keys: str | None) -> Iterator[TableEntry]:
    """The entries that the file of --keys lists, or without one all entries."""
    if keys is None:
        job.ledger.total = catalog.known_length()
        return all_entries(job, catalog)
    file = KeyedList(keys, "KEY ...", job.inputs, job.problems)
    lines = file.first_words()
    job.problems.raise_if_any()
    return listed_entries(job, catalog, lines, file.name)


def _change(normalise: _Normalise | None, steps: "Sequence[ParsedStep]") -> MatrixChange | None:
    """What --cmvn and then the steps do to each matrix, or None if it is only copied."""
    if steps and normalise:
        return lambda matrix: matrix.after_steps(steps, as_float32_rows(normalise(matrix)))
    if steps:
        return lambda matrix: matrix.after_steps(steps)
    if normalise:
        return lambda matrix: matrix.with_rows(normalise(matrix))
    return None


def _parse_steps(
    then: Sequence[str], job: Job, access: TableAccess, source: str, provenance: Provenance | None
) -> "Sequence[ParsedStep]":
    """Parse --then. A step that finds the voiced frames must suit the features of the source."""
    if not then:
        return ()
    from featkit._frontend.steps.parsing import parse_steps  # Most runs do without.

    steps = parse_steps(tuple(then), StepFiles(access.inputs, access.policy))
    for parsed in steps:
        if parsed.vad_options:
            from featkit._extraction.vad import check_features_for_vad

            check_features_for_vad(provenance, source, parsed.vad_options, job)
    return steps


def _open_cmvn(
    cmvn: PathName, utt2spk: PathName | None, norm_vars: bool, access: TableAccess
) -> _Normalise:
    """Open the statistics of --cmvn: global ones, or a table by speaker or by utterance."""
    statistics = open_statistics(os.fspath(cmvn), access)
    if not isinstance(statistics, TableEntry):
        return _normalise_by_table(statistics, optional_name(utt2spk), norm_vars, access)
    if utt2spk is not None:
        raise UsageError(f"{cmvn} holds global statistics", "Drop --utt2spk.")
    # FunASR's am.mvn is a shift and a scale, and makes no sense without either.
    normaliser = _read_normaliser(statistics, norm_vars or statistics.open().encoding == "nnet")
    return lambda matrix: normaliser(matrix.stored)


def _normalise_by_table(
    catalog: Catalog, utt2spk: str | None, norm_vars: bool, access: TableAccess
) -> _Normalise:
    table = TableByOwner(catalog, utt2spk, access)

    @functools.lru_cache(maxsize=_MOST_CACHED_STATISTICS)
    def normaliser_of(owner: str) -> CmvnNormaliser:
        try:
            return _read_normaliser(catalog.entry(owner), norm_vars)
        except KeyError:
            hint = "" if table.speakers else "If they are by speaker, give --utt2spk."
            raise DataError(f"{catalog.name} has no statistics for {owner}", hint) from None

    return lambda matrix: normaliser_of(table.owner(matrix.key))(matrix.stored)


def _read_normaliser(entry: TableEntry, norm_vars: bool) -> CmvnNormaliser:
    statistics = entry.read()
    try:
        return CmvnNormaliser(statistics, variances=norm_vars)
    except DataError as error:
        raise with_location(error, entry.where) from None


def _open_relocated(source: str, access: TableAccess, relocate: Mapping[str, str]) -> Catalog:
    """Open the input. In an scp, each path under an old folder or file moves to the new one."""
    if not relocate:
        return open_catalog(source, access)
    new_paths = {_as_in_scp(old): _as_in_scp(new) for old, new in relocate.items()}
    old_paths = sorted(new_paths, key=len, reverse=True)  # The most specific one wins.

    def relocated(place: str) -> str:
        for old in old_paths:
            if _is_under(old, place):
                return new_paths[old] + place.removeprefix(old)
        return place

    catalog = open_catalog(source, access, relocated)
    if catalog.places() is None:
        raise UsageError("--relocate changes the paths in an scp or in cuts, and IN is neither")
    for old in old_paths:
        if not any(_is_under(old, place) for place in catalog.places() or ()):
            _log.warning("--relocate: no path in %s starts with %s", catalog.name, old)
    return catalog


def _as_in_scp(path: str) -> str:
    """Decode a path as the lines of a list are, which does not depend on the locale."""
    return from_bytes(os.fsencode(path)).rstrip("/")


def _is_under(path: str, place: str) -> bool:
    """Whether a place such as `exp/a.ark:12[0:9]` is this file, or lies in this folder."""
    return place.startswith(path) and place.removeprefix(path)[:1] in ("", "/", ":", "[")
