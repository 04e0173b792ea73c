"""A pack from stored features, which are read in the shuffled order."""

import functools
from typing import Any

import numpy as np

from featkit._commands.pack.records import Records
from featkit._errors import DataError, Filtered, UsageError
from featkit._features.dither import utterance_seed
from featkit._inputs.joined import Joined
from featkit._inputs.recorded import Recorded
from featkit._inputs.utterances import Utterance
from featkit._options.declare import flag
from featkit._rows import Array, Rows, mapped
from featkit._run.front_ends import as_recorded
from featkit._run.origins import differing_option, settings_of
from featkit._run.run import Result, Run
from featkit._run.settings import Settings
from featkit._run.tables import TableReader
from featkit._streams.framing import key_problem
from featkit._streams.inputs import Inputs
from featkit._tables.provenance import Provenance
from featkit._tables.stored import as_float32, cast


def pack_features(
    records: Records,
    rows: Joined,
    source: str,
    named: Settings | None,
    provenance: Provenance | None,
    seed: int | None,
    *,
    has_captions: bool,
) -> None:
    def load(result: Result) -> Any:
        value, result.extra = rows.contents(result.utterance.source.row, result.origin)
        if not value.size or not value.ndim:
            raise DataError("it has no frames")
        if problem := key_problem(result.utterance.key):
            raise DataError(problem, "Rename it.")
        widths.add(value.shape[1:])
        return value if value.dtype.kind in "fc" else _as_loaded(value, result, run)

    run = records.run
    widths, order = set[tuple[int, ...]](), _screen(run, rows, has_captions=has_captions)
    if seed is not None:  # By a hash, which no version of NumPy changes.
        order.sort(key=lambda row: utterance_seed(seed, rows.key(row)))
    entries = (rows.entry(row)._replace(row=row) for row in order)
    run.feed((Utterance(x.key, x) for x in entries), TableReader(load), records)
    records.close(_front_end(source, named, provenance, widths, run.inputs))


def _as_loaded(integers: Array | Rows, result: Result, run: Run) -> Array | Rows:
    """What a dataset would make of them: a pack keeps no trace of their type or format."""
    floats = functools.partial(as_float32, is_pcm=result.origin.is_pcm, where=result.utterance.key)
    try:
        floats(np.empty(0, integers.dtype))
    except TypeError as error:
        run.warnings.once("cast", f"{error}. Such values are packed as they are, not scaled.")
        return mapped(integers, functools.partial(cast, dtype=np.float32), np.float32)
    return mapped(integers, floats, np.float32)


def _screen(run: Run, rows: Joined, *, has_captions: bool) -> list[int]:
    """The rows to write. What is known to be wrong is left out first, and together."""
    run.ledger.total = len(rows) + len(rows.faults) + len(rows.empty)
    missing = {} if has_captions else dict(rows.catalog.missing())
    run.leave_out(list((missing | dict(rows.faults)).items()))
    run.leave_out([(key, Filtered("it holds no frame")) for key in rows.empty])
    return [row for row in range(len(rows)) if not missing or rows.key(row) not in missing]


def _front_end(
    source: str,
    named: Settings | None,
    provenance: Provenance | None,
    widths: set[tuple[int, ...]],
    inputs: Inputs,
) -> Recorded | None:
    """The one that is named, or else the source's own, as long as it fits the records."""
    own = settings_of(provenance, source, inputs) if provenance and not provenance.changes else None
    if named:
        if widths != {(named.features.columns,)}:
            found = " and ".join(sorted("x".join(map(str, width or "1")) for width in widths))
            cause = (
                f"that front end gives {named.features.columns} columns, and {source} has {found}"
            )
            raise UsageError(cause, "Name the one that these features came from.")
        if own and (option := differing_option(own.features, named.features)):
            raise UsageError(
                f"{source} records another front end than the one that is named, with another "
                f"{flag(option)}",
                "Name none, and the pack gets the recorded one.",
            )
        return as_recorded(named)
    return as_recorded(own) if own and widths == {(own.features.columns,)} else None
