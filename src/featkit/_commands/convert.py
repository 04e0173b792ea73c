"""From any table to any other."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping

from featkit._commands.cmvn import normaliser
from featkit._commands.ledger import Progress
from featkit._commands.rewriting import Encoding, Item, Rewriter
from featkit._commands.table_job import TableJob, TableSummary, table_job
from featkit._errors import DataError, UsageError
from featkit._streams.lines import KeyedList
from featkit._streams.names import Name, from_bytes, optional_name
from featkit._tables.catalogs.base import Catalog
from featkit._tables.catalogs.script import Script
from featkit._tables.values import Policy
from featkit._tables.writers import as_text

_log = logging.getLogger(__name__)


def convert(
    source: Name,
    output: Name,
    index: Name | None = None,
    *,
    compress: bool | None = None,
    compression_method: int = 1,
    dtype: str | None = None,
    binary: bool = True,
    keys: Name | None = None,
    relocate: Mapping[str, str] | None = None,
    cmvn: Name | None = None,
    utt2spk: Name | None = None,
    norm_vars: bool = False,
    htk_in: bool = False,
    sphinx_in: bool = False,
    write_num_frames: Name | None = None,
    jobs: int | None = None,
    skip_bad: int | str | None = None,
    rejects: Name | None = None,
    trust_pickle: bool = False,
    allow_commands: bool = False,
    command_timeout: float | None = None,
    progress: Progress | None = None,
) -> TableSummary:
    """Do what `featkit convert` does. `relocate` maps old folders or files to new ones.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark")
    >>> featkit.convert("feats.ark", "feats.npz", dtype="float16").utterances
    4
    """
    policy = Policy(
        trust_pickle, allow_commands, "htk" if htk_in else "sphinx" if sphinx_in else ""
    )
    with table_job(source, policy, progress, command_timeout) as job:
        encoding = Encoding(compress, compression_method, dtype)
        output = output if binary else as_text(os.fspath(output))
        rewriter = Rewriter(
            job, output, index, encoding, write_num_frames, changes_values=bool(cmvn)
        )
        if cmvn is None and (utt2spk or norm_vars):
            raise UsageError("--utt2spk and --norm-vars are only for --cmvn", "Add --cmvn STATS.")
        catalog = job.open(skip_bad, rejects)
        if relocate:
            if not isinstance(catalog, Script):
                raise UsageError("--relocate changes the paths in an scp, and the input is not one")
            catalog.relocate = _relocator(relocate, catalog)
        change = None
        if cmvn is not None:
            change = normaliser(os.fspath(cmvn), optional_name(utt2spk), norm_vars, job)
        job.ledger.total = catalog.known_length()
        items = (
            job.sound_entries(catalog) if keys is None else _chosen(job, catalog, os.fspath(keys))
        )
        rewriter.run(items, jobs, change)
    return job.summary()


def _relocator(moves: Mapping[str, str], script: Script) -> Callable[[str], str]:
    """The longest old path that a place starts with, as whole names, gives way to its new one."""
    pairs = [[from_bytes(os.fsencode(path)).rstrip("/") for path in move] for move in moves.items()]
    pairs.sort(key=lambda pair: -len(pair[0]))
    for old, _ in pairs:
        if not any(_is_under(old, place) for place in script.places()):
            _log.warning("--relocate: no path in %s starts with %s", script.name, old)

    def relocate(place: str) -> str:
        for old, new in pairs:
            if _is_under(old, place):
                return new + place[len(old) :]
        return place

    return relocate


def _is_under(path: str, place: str) -> bool:
    return place.startswith(path) and place[len(path) :][:1] in ("", "/", ":", "[")


def _chosen(job: TableJob, catalog: Catalog, keys: str) -> Iterator[Item]:
    """In the table's order, so that a stream need not be held."""
    file = KeyedList(keys, "KEY ...", job.inputs, job.problems)
    lines = file.first_words()
    job.problems.refuse_any()
    job.ledger.total = len(lines)

    def report_absent(present: set[str]) -> None:
        job.ledger.bad(
            [
                (key, DataError(f"{file.name}:{line}: {key} is not in {catalog.name}"))
                for key, line in lines.items()
                if key not in present
            ]
        )

    if catalog.known_length() is not None:
        report_absent(lines.keys() & catalog.keys())
        yield from job.sound_entries(catalog, lines)
        return
    seen = set()
    for entry, stored in job.sound_entries(catalog, lines):
        seen.add(entry.key)
        yield entry, stored
    report_absent(seen)
