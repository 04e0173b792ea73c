"""From any table to any other."""

import functools
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from featkit._commands.normalising import normaliser
from featkit._errors import UsageError
from featkit._features.options import ThenOptions
from featkit._inputs.frames import find_frame_rate
from featkit._inputs.utterances import Utterance
from featkit._options.declare import Texts, take
from featkit._options.declare import convert as convert_option
from featkit._options.keywords import also_takes
from featkit._run.origins import FromTable, stored_provenance
from featkit._run.output import check, open_output
from featkit._run.run import Result, Run
from featkit._run.settings import OutputOptions, RunFlags
from featkit._run.summaries import TableSummary
from featkit._run.tables import Change, TableReader, as_floats, chosen, matrices
from featkit._streams.lines import KeyedList
from featkit._streams.names import Name, from_bytes, optional_name
from featkit._tables.access import Access
from featkit._tables.catalogs import open_catalog
from featkit._tables.catalogs.base import Catalog, Entry
from featkit._tables.catalogs.script import Script
from featkit._tables.writers import open_writer

if TYPE_CHECKING:
    from featkit._features.then.links import Link

Moves = list[tuple[str, str]]  # from an old path to a new one

_log = logging.getLogger(__name__)


@also_takes(OutputOptions, RunFlags)
def convert(
    source: Name,
    output: Name,
    index: Name | None = None,
    *,
    keys: Name | None = None,
    relocate: Mapping[str, str] | None = None,
    cmvn: Name | None = None,
    utt2spk: Name | None = None,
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
    source, given = os.fspath(source), take(flags, OutputOptions)
    with Run(RunFlags(**flags)) as run:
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
            from featkit._commands.vad.deciding import check_features

            check_features(provenance, source, options_of_vad, run)
        if provenance and cmvn is not None:
            provenance = provenance.changed_by(f"apply-cmvn{' --norm-vars' * norm_vars} {cmvn}")
        seconds = rate.seconds * math.prod(link.step.pace for link in links)
        table = open_output(run, writer, options, seconds, origin=FromTable(provenance, links))
        run.inputs.check_again()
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
    if not isinstance(catalog, Script):
        raise UsageError("--relocate changes the paths in an scp, and the input is not one")
    for old, _ in moves:
        if not any(_is_under(old, place) for place in catalog.places()):
            _log.warning("--relocate: no path in %s starts with %s", catalog.name, old)


def _is_under(path: str, place: str) -> bool:
    return place.startswith(path) and place[len(path) :][:1] in ("", "/", ":", "[")


def _change(
    normalise: Change | None, then: Texts, access: Access
) -> "tuple[Change | None, Sequence[Link]]":
    if not then:
        return normalise, ()
    from featkit._features.then.links import linked  # Most runs need none of it.
    from featkit._run.then import StepFiles, followed

    links = linked(then, StepFiles(access.inputs, access.policy))

    def change(result: Result) -> Any:
        return followed(links, result, as_floats(normalise(result)) if normalise else None)

    return change, links


def _chosen(run: Run, catalog: Catalog, keys: Name) -> Iterator[Utterance[Entry]]:
    file = KeyedList(os.fspath(keys), "KEY ...", run.inputs, run.problems)
    lines = file.first_words()
    run.problems.refuse_any()
    return chosen(run, catalog, lines, file.name)
