"""Reading a table in the job loop."""

import functools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from featkit._corpus.utterances import Utterance
from featkit._errors import DataError, with_location
from featkit._frontend.steps.files import TableByOwner
from featkit._jit.arena import Arena
from featkit._rows import Array, Rows, map_rows, read_whole
from featkit._run.run import OVERFLOW, Batch, Result, Run
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.stored import checked_cast

Change = Callable[[Result], Any]
ByOwner = TableByOwner  # MOVED


def matrices(
    run: Run, catalog: Catalog, wanted: Container[str] | None = None
) -> Iterator[Utterance[TableEntry]]:
    """The table's utterances. Those whose files are missing are left out first, and together."""
    missing = {key: error for key, error in catalog.missing() if wanted is None or key in wanted}
    run.leave_out(list(missing.items()))
    for entry in catalog.scan():
        if entry.key not in missing and (wanted is None or entry.key in wanted):
            yield Utterance(entry.key, catalog.with_frame_facts(entry))


def chosen(
    run: Run, catalog: Catalog, lines: Mapping[str, int], name: str, hint: str = ""
) -> Iterator[Utterance[TableEntry]]:
    """Those on these lines of a list, in the table's order, so that a stream need not be held."""
    run.ledger.total, absent = len(lines), dict(lines)

    def fault(key: str) -> tuple[str, DataError]:
        return f"{name}:{absent.pop(key)}", DataError(f"{key} is not in {catalog.name}", hint)

    if catalog.known_length() is not None:  # Then they are left out first, and together.
        present = lines.keys() & catalog.keys()
        lost = [(key, *fault(key)) for key in lines if key not in present]
        run.leave_out([(key, with_location(error, where)) for key, where, error in lost])
        for key, _ in catalog.missing():
            absent.pop(key, None)
    for utterance in matrices(run, catalog, lines):
        del absent[utterance.key]
        yield utterance
    yield from (Utterance(key, TableEntry.of(key, *fault(key))) for key in list(absent))


def as_floats(value: Array | Rows) -> Array | Rows:
    """In memory, unless it is long."""
    return map_rows(value, functools.partial(checked_cast, dtype="float32"), "float32")


def as_matrix(result: Result) -> Array | Rows:
    """As Kaldi's programs read one: float32, and of one row if it is text on one line."""
    rows = as_floats(result.value)
    if rows.ndim == 1 and result.origin.encoding == "text":
        rows = read_whole(rows).reshape(int(bool(rows.size)), rows.size)
        result.frames = len(rows)
    if rows.ndim != 2:
        raise DataError(f"its shape is {rows.shape}, and not that of a matrix")
    return rows


class TableReader:
    """A value is the stored matrix, still unread, or what `change` makes of it."""

    batch_bytes = 2**22

    def __init__(self, change: Change | None = None) -> None:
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
                if self._change:
                    result.value = self._change(result)
                    room -= max(0, getattr(result.value, "nbytes", 0) - stored.nbytes)
            except DataError as error:
                result = Result(utterance, error.with_traceback(None))
            results.append(result)
            if room <= 0 or getattr(result.value, "is_long", False):
                break
        self._usual_bytes = max(2**18, (OVERFLOW * self.batch_bytes - room) // len(results))
        return results

    def new_arena(self) -> Arena:
        return Arena()

    def lines_in(self, results: list[Result]) -> int:
        return len(results)

    def blame(self, utterance: Utterance[TableEntry], error: DataError) -> DataError:
        return with_location(error, utterance.source.where)
