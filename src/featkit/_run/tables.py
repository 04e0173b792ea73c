"""Reading a table in the job loop."""

from collections.abc import Callable, Container, Iterator
from typing import Any

from featkit._errors import DataError, located
from featkit._inputs.utterances import Utterance
from featkit._native.arena import Arena
from featkit._run.run import OVERFLOW, Batch, Result, Run
from featkit._tables.catalogs.base import Catalog, Entry


def matrices(
    run: Run, catalog: Catalog, wanted: Container[str] | None = None
) -> Iterator[Utterance[Entry]]:
    """The table's utterances. Those whose files are missing are left out first, and together."""
    missing = {key: error for key, error in catalog.missing() if wanted is None or key in wanted}
    run.leave_out(list(missing.items()))
    for entry in catalog.scan():
        if entry.key not in missing and (wanted is None or entry.key in wanted):
            yield Utterance(entry.key, entry)


class TableReader:
    """A value is the stored matrix, still unread, or what `change` makes of it."""

    batch_bytes = 2**22

    def __init__(self, change: Callable[[Result], Any] | None = None) -> None:
        self._change = change
        self._usual_bytes = self.batch_bytes  # The last batch tells what an unknown one may weigh.

    def weigh(self, utterances: Batch) -> list[float]:
        usual = self._usual_bytes
        return [usual if x.source.nbytes is None else x.source.nbytes for x in utterances]

    def read(self, batch: Batch, memory: Arena) -> list[Result]:
        results, room = [], OVERFLOW * self.batch_bytes
        for utterance in batch:
            try:
                stored = utterance.source.opener()
                room -= stored.nbytes
                result = Result(utterance, stored, stored, stored.shape[0] if stored.shape else 1)
                result.value = self._change(result) if self._change else stored
            except DataError as error:
                result = Result(utterance, error.with_traceback(None))
            results.append(result)
            if room <= 0 or (result.origin and result.origin.is_long):
                break
        self._usual_bytes = max(2**18, (OVERFLOW * self.batch_bytes - room) // len(results))
        return results

    def new_arena(self) -> Arena:
        return Arena()

    def lines_in(self, results: list[Result]) -> int:
        return len(results)

    def blame(self, utterance: Utterance[Entry], error: DataError) -> DataError:
        return located(error, utterance.source.where)
