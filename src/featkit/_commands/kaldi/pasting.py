"""paste-feats."""

from collections.abc import Iterable, Iterator

from featkit._commands.kaldi.program import (
    KaldiCall,
    KaldiProgramOptions,
    binary_option,
    lone,
    passing_on,
    summary,
    table_in,
    table_out,
    tools,
)
from featkit._corpus.utterances import Utterance
from featkit._errors import DataError, JobError, with_location
from featkit._frontend.settings import OutputOptions
from featkit._frontend.steps.chain import apply_step
from featkit._frontend.steps.rearrange import ColumnPaster
from featkit._io.specifiers import rspecifier_flags, to_bytes
from featkit._job.summaries import TableSummary
from featkit._options.declare import option, option_group
from featkit._rows import Array, Rows
from featkit._run.run import Result, Run
from featkit._run.tables import TableReader, as_matrix
from featkit._tables.access import TableAccess
from featkit._tables.catalog import TableEntry
from featkit._tables.readers import open_catalog


class _Beside:
    """A table that is asked for the keys of another. An archive is read only as far as that needs,
    so two pipes in the same order flow side by side.

    What is read on the way is held, in case it is asked for later. Two of Kaldi's flags bound that.
    With `,s` the archive is sorted, so the search for a key ends at the first greater one. With
    `,cs` the keys are asked for in sorted order, so lesser ones need not be held. A promise that
    proves false, and has cost an utterance, ends the job.
    """

    def __init__(self, name: str, access: TableAccess) -> None:
        self._catalog, self._flags = open_catalog(name, access), rspecifier_flags(name)
        self._rest = self._catalog.scan() if self._catalog.known_length() is None else None
        self._held, self._dropped, self._given_up = dict[str, TableEntry](), set[str](), set[str]()
        self._last_read = b""

    def entry(self, key: str) -> TableEntry:
        try:
            return self._searched(key, self._rest) if self._rest else self._catalog.entry(key)
        except KeyError:
            hint = "If it is not sorted in the C locale, drop ,s." if key in self._given_up else ""
            return TableEntry.of(key, self._catalog.name, DataError(f"it has no {key}", hint))

    def _searched(self, key: str, rest: Iterator[TableEntry]) -> TableEntry:
        if key in self._dropped:
            cause = f"the first table is not sorted: {key} comes after a greater key"
            raise JobError(cause, f"Drop ,cs from {self._catalog.name}.")
        wanted = to_bytes(key)
        while key not in self._held:
            if "s" in self._flags and self._last_read > wanted:
                self._given_up.add(key)
                break
            if not (entry := next(rest, None)):
                break
            self._last_read = to_bytes(self._checked_key(entry))
            if "cs" in self._flags and self._last_read < wanted:
                self._dropped.add(entry.key)
            else:
                self._held[entry.key] = entry
        return self._held.pop(key)

    def _checked_key(self, entry: TableEntry) -> str:
        if entry.key in self._given_up:
            cause = f"{self._catalog.name} is not sorted: {entry.key} comes after a greater key"
            raise JobError(cause, "Drop its ,s.")
        return entry.key

    def finish(self, asked: set[str], run: Run) -> None:
        """Only its end tells whether a command has failed."""
        keys = (
            [*sorted(self._dropped), *self._held, *map(self._checked_key, self._rest)]
            if self._rest
            else self._catalog.keys()
        )
        if others := [key for key in keys if key not in asked]:
            cause = f"{self._catalog.name} has {len(others)} more than the first table"
            run.warnings.once(
                self._catalog.name, f"{cause}, such as {others[0]}; they are not used"
            )


@option_group
class PasteFeats(KaldiProgramOptions):
    """Put the columns of several tables side by side, for each key of the first; or with plain
    names, those of single matrices."""

    length_tolerance: int = option(
        0, "Frames by which they may differ; the shortest counts.", low=0
    )
    binary: bool = binary_option()

    def run(self, call: KaldiCall) -> TableSummary:
        (first, *others, output), is_lone = call.arguments, call.is_lone
        waiting, asked = dict[str, list[TableEntry]](), set[str]()

        def joined(utterances: Iterable[Utterance[TableEntry]]) -> Iterator[Utterance[TableEntry]]:
            tables = [] if is_lone else [_Beside(name, access) for name in others]
            for utterance in utterances:
                found = [table.entry(utterance.key) for table in tables]
                waiting[utterance.key] = found or [lone(name, access) for name in others]
                asked.add(utterance.key)
                yield utterance
            for table in tables:
                table.finish(asked, run)

        def paste(result: Result) -> Array | Rows:
            more = [_matrix(entry) for entry in waiting.pop(result.utterance.key)]
            rows = apply_step(ColumnPaster(more, self.length_tolerance), as_matrix(result))
            result.frames = rows.shape[0]
            return rows

        with call.running() as run:
            table = table_out(run, output, OutputOptions(binary=self.binary), is_lone=is_lone)
            access = run.begin()
            remember = passing_on(table, "paste-feats")
            utterances = table_in(run, first, access, is_lone=is_lone, on_open=remember)
            run.feed(joined(utterances), TableReader(paste), table)
        return summary(run)


def _matrix(entry: TableEntry) -> Array | Rows:
    stored = entry.open()
    try:
        stored.prepare(map)
        return as_matrix(Result(Utterance(entry.key, entry), stored, stored))
    except DataError as error:
        raise with_location(error, entry.where) from None


PROGRAMS = tools(("paste-feats IN IN... OUT", PasteFeats))
