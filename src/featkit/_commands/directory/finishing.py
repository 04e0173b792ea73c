"""Find the parts that are due, and have them made here or on a cluster."""

import dataclasses
import logging
import threading
from collections.abc import Sequence

from featkit._commands.directory import cluster
from featkit._commands.directory.making import Maker, account
from featkit._commands.directory.planning import Part
from featkit._commands.directory.records import Record
from featkit._commands.ledger import Ledger, Warnings
from featkit._commands.request import Request
from featkit._commands.weights import guess_seconds
from featkit._features.backends import choose
from featkit._options.declare import flag

_log = logging.getLogger(__name__)


def finish(
    planned: Sequence[Part], maker: Maker, request: Request, ledger: Ledger, scheduler: str | None
) -> tuple[list[Record], list[Record]]:
    """The records of all these parts, and of those among them that had to be made."""
    found = {part.number: record for part in planned if (record := maker.finished(part))}
    bad = {key: number for number, record in found.items() for key, *_ in record.bad}
    if failed := [x for part in planned for x in part.utterances if x.key in bad]:
        maker = dataclasses.replace(maker, redone=frozenset(bad[k] for k in maker.mended(failed)))
        found = {number: record for number, record in found.items() if number not in maker.redone}
    for record in found.values():
        account(record, ledger)
    due = [part for part in planned if part.number not in found]
    made: list[Record] = []
    if due:
        if changed := maker.changed_options(due[0]):
            _log.info("the last run had another %s", ", ".join(map(flag, changed)))
        bar = _Bar(request, sum(len(part.utterances) for part in due))
        if scheduler:
            made = cluster.make_on_cluster(scheduler, maker, due, request, ledger, bar.advance)
        else:
            backend = choose(
                request.device,
                request.backend,
                maker.settings.features,
                lambda: sum(guess_seconds(part.utterances) for part in due),
                maker.jobs,
            )
            made = maker.make(due, backend, ledger, Warnings(), bar.advance)
    found |= {part.number: record for part, record in zip(due, made, strict=True)}
    return [found[part.number] for part in planned], made


class _Bar:
    """One count over all parts. It never goes back, even if a part starts again elsewhere."""

    def __init__(self, request: Request, total: int) -> None:
        self._progress, self._total = request.progress, total
        self._by_part: dict[int, int] = {}
        self._done, self._lock = 0, threading.Lock()
        self._progress(0, total)

    def advance(self, number: int, done: int) -> None:
        with self._lock:
            if (more := done - self._by_part.get(number, 0)) > 0:
                self._by_part[number], self._done = done, self._done + more
                self._progress(self._done, self._total)
