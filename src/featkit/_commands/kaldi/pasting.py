"""paste-feats."""

from collections.abc import Iterable, Iterator

from featkit._commands.kaldi.base import (
    Call,
    ToolOptions,
    binary_option,
    lone,
    summary,
    table_in,
    table_out,
    tools,
)
from featkit._errors import DataError, located
from featkit._features.then.chain import stepped
from featkit._features.then.steps import Pasted
from featkit._inputs.utterances import Utterance
from featkit._options.declare import group, option
from featkit._rows import Array, Rows
from featkit._run.run import Result, Run
from featkit._run.settings import OutputOptions
from featkit._run.summaries import TableSummary
from featkit._run.tables import TableReader, as_matrix
from featkit._tables.catalogs import open_catalog
from featkit._tables.catalogs.base import Catalog, Entry


class _Beside:
    """A table that is asked for the keys of another. An archive is read only as far as that needs,
    so two pipes in the same order flow side by side."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._passed = catalog, dict[str, Entry]()
        self._rest = catalog.scan() if catalog.known_length() is None else None

    def entry(self, key: str) -> Entry:
        while self._rest and key not in self._passed and (entry := next(self._rest, None)):
            self._passed[entry.key] = entry
        try:
            return self._passed.pop(key) if self._rest else self._catalog.entry(key)
        except KeyError:
            return Entry.of(key, self._catalog.name, DataError(f"it has no {key}"))

    def finish(self, asked: set[str], run: Run) -> None:
        """Only its end tells whether a command has failed."""
        keys = [*self._passed, *(x.key for x in self._rest)] if self._rest else self._catalog.keys()
        if others := [key for key in keys if key not in asked]:
            cause = f"{self._catalog.name} has {len(others)} more than the first table"
            run.warnings.once(
                self._catalog.name, f"{cause}, such as {others[0]}; they are not used"
            )


@group
class PasteFeats(ToolOptions):
    """Put the columns of several tables side by side, for each key of the first; or with plain
    names, those of single matrices."""

    length_tolerance: int = option(
        0, "Frames by which they may differ; the shortest counts.", low=0
    )
    binary: bool = binary_option()

    def run(self, call: Call) -> TableSummary:
        (first, *others, output), is_lone = call.arguments, call.is_lone
        waiting, asked = dict[str, list[Entry]](), set[str]()

        def joined(utterances: Iterable[Utterance[Entry]]) -> Iterator[Utterance[Entry]]:
            tables = [] if is_lone else [_Beside(open_catalog(name, access)) for name in others]
            for utterance in utterances:
                found = [table.entry(utterance.key) for table in tables]
                waiting[utterance.key] = found or [lone(name, access) for name in others]
                asked.add(utterance.key)
                yield utterance
            for table in tables:
                table.finish(asked, run)

        def paste(result: Result) -> Array | Rows:
            more = [_matrix(entry) for entry in waiting.pop(result.utterance.key)]
            rows = stepped(Pasted(more, self.length_tolerance), as_matrix(result))
            result.frames = rows.shape[0]
            return rows

        with call.running() as run:
            table = table_out(run, output, OutputOptions(binary=self.binary), is_lone=is_lone)
            access = run.begin()
            run.feed(
                joined(table_in(run, first, access, is_lone=is_lone)), TableReader(paste), table
            )
        return summary(run)


def _matrix(entry: Entry) -> Array | Rows:
    stored = entry.open()
    try:
        stored.prepare(map)
        return as_matrix(Result(Utterance(entry.key, entry), stored, stored))
    except DataError as error:
        raise located(error, entry.where) from None


TOOLS = tools(("paste-feats IN IN... OUT", PasteFeats))
