"""Finding the CMVN statistics that `convert --cmvn` applies to each key."""

import functools
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from featkit._corpus.utterances import Utterance
from featkit._errors import DataError, UsageError, with_location
from featkit._extraction.provenance import FromTable, stored_provenance
from featkit._frontend.options import ThenOptions
from featkit._frontend.settings import JobOptions, OutputOptions
from featkit._frontend.steps.cmvn_statistics import CmvnNormaliser
from featkit._io.specifiers import PathName, from_bytes, optional_name
from featkit._io.text import KeyedList
from featkit._job.summaries import TableSummary
from featkit._options.declare import TextList, pop_fields
from featkit._options.declare import parse_option_value as convert_option
from featkit._options.keywords import also_takes
from featkit._rows import Array, Rows
from featkit._run.output import check, open_output
from featkit._run.run import Result, Run
from featkit._run.tables import ByOwner, Change, TableReader, as_floats, chosen, matrices
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.frame_times import find_frame_rate
from featkit._tables.readers import open_catalog, open_statistics
from featkit._tables.scp_reader import ScpCatalog
from featkit._tables.writers import open_writer


def normaliser(
    name: PathName, utt2spk: PathName | None, norm_vars: bool, access: TableAccess
) -> Callable[[Result], Array | Rows]:
    """Applies global statistics, or those of each key's speaker, or else of the key itself."""
    if isinstance(found := open_statistics(os.fspath(name), access), TableEntry):
        if utt2spk is not None:
            raise UsageError(f"{name} holds global statistics", "Drop --utt2spk.")
        # FunASR's am.mvn is a shift and a scale, and makes no sense without either.
        normalise = _checked(found, norm_vars or found.open().encoding == "nnet")
        return lambda result: normalise(result.value)
    table = ByOwner(found, optional_name(utt2spk), access)

    @functools.lru_cache(maxsize=4096)
    def of_owner(owner: str) -> CmvnNormaliser:
        try:
            return _checked(table.catalog.entry(owner), norm_vars)
        except KeyError:
            hint = "" if table.speakers else "If they are by speaker, give --utt2spk."
            raise DataError(f"{table.catalog.name} has no statistics for {owner}", hint) from None

    return lambda result: of_owner(table.owner(result.utterance.key))(result.value)


def _checked(entry: TableEntry, norm_vars: bool) -> CmvnNormaliser:
    statistics = entry.read()
    try:
        return CmvnNormaliser(statistics, variances=norm_vars)
    except DataError as error:
        raise with_location(error, entry.where) from None


# MERGED: From any table to any other.


if TYPE_CHECKING:
    from featkit._frontend.steps.parsing import ParsedStep

Moves = list[tuple[str, str]]  # from an old path to a new one

_log = logging.getLogger(__name__)


@also_takes(OutputOptions, JobOptions)
def convert(
    source: PathName,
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
    source, given = os.fspath(source), pop_fields(flags, OutputOptions)
    with Run(JobOptions(**flags)) as run:
        writer = open_writer(run.outputs, os.fspath(output), optional_name(index), may_point=True)
        options = OutputOptions(**given)
        steps = convert_option(ThenOptions.fields()["then"], then)
        assert isinstance(steps, tuple)
        check(options, writer, changes_values=bool(cmvn or steps))
        if cmvn is None and (utt2spk or norm_vars):
            raise UsageError(
                "--utt2spk and --norm-vars are only for --cmvn",
                "Put them inside the quotes of --then." if steps else "Add --cmvn STATS.",
            )
        headerless = "htk" if htk_in else "sphinx" if sphinx_in else ""
        access = run.begin(source, trust_pickle=trust_pickle, headerless=headerless)

        moves = _moves(relocate or {})
        catalog = open_catalog(source, access, functools.partial(_moved, moves) if moves else str)
        if moves:
            _check_moves(moves, catalog)
        provenance = stored_provenance(catalog, source, run.inputs)
        beside = source if options.write_utt2dur else ""  # Only then is a frame_shift file read.
        rate = find_frame_rate(frame_rate, frame_shift, beside, run.inputs, provenance=provenance)
        if options.write_utt2dur and rate.is_assumed:
            _log.info("durations assume 100 frames a second, unless a file states its own")
        normalise = None if cmvn is None else normaliser(cmvn, utt2spk, norm_vars, access)
        change, links = _change(normalise, steps, access)
        for options_of_vad in filter(None, (link.vad_options for link in links)):
            from featkit._commands.vad import check_features_for_vad

            check_features_for_vad(provenance, source, options_of_vad, run)
        if provenance and cmvn is not None:
            provenance = provenance.changed_by(f"apply-cmvn{' --norm-vars' * norm_vars} {cmvn}")
        seconds = rate.seconds * math.prod(link.step.pace for link in links)
        table = open_output(run, writer, options, seconds, origin=FromTable(provenance, links))
        run.inputs.guard_again()
        run.ledger.total = catalog.known_length()
        utterances = matrices(run, catalog) if keys is None else _chosen(run, catalog, keys)
        run.feed(utterances, TableReader(change), table)
    return TableSummary(**run.counts())


def _moves(relocate: Mapping[str, str]) -> Moves:
    """The longest old path comes first."""
    pairs = ([from_bytes(os.fsencode(x)).rstrip("/") for x in move] for move in relocate.items())
    return sorted(((old, new) for old, new in pairs), key=lambda move: -len(move[0]))


def _moved(moves: Moves, place: str) -> str:
    for old, new in moves:
        if _is_under(old, place):
            return new + place[len(old) :]
    return place


def _check_moves(moves: Moves, catalog: Catalog) -> None:
    if not isinstance(catalog, ScpCatalog):
        raise UsageError("--relocate changes the paths in an scp, and the input is not one")
    for old, _ in moves:
        if not any(_is_under(old, place) for place in catalog.places()):
            _log.warning("--relocate: no path in %s starts with %s", catalog.name, old)


def _is_under(path: str, place: str) -> bool:
    return place.startswith(path) and place[len(path) :][:1] in ("", "/", ":", "[")


def _change(
    normalise: Change | None, then: TextList, access: TableAccess
) -> "tuple[Change | None, Sequence[ParsedStep]]":
    if not then:
        return normalise, ()
    from featkit._frontend.steps.files import StepFiles, apply_steps_to_stored
    from featkit._frontend.steps.parsing import parse_steps  # Most runs need none of it.

    links = parse_steps(then, StepFiles(access.inputs, access.policy))

    def change(result: Result) -> Any:
        return apply_steps_to_stored(
            links, result, as_floats(normalise(result)) if normalise else None
        )

    return change, links


def _chosen(run: Run, catalog: Catalog, keys: PathName) -> Iterator[Utterance[TableEntry]]:
    file = KeyedList(os.fspath(keys), "KEY ...", run.inputs, run.problems)
    lines = file.first_words()
    run.problems.raise_if_any()
    return chosen(run, catalog, lines, file.name)
