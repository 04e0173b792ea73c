"""The files that the steps of --then name, and those steps on stored features."""

import functools
import hashlib
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from featkit._errors import DataError, JobError, UsageError
from featkit._features.then.chain import through
from featkit._features.then.links import Link, Table
from featkit._inputs.speakers import Speakers
from featkit._options.config import ConfigLine, read_config
from featkit._rows import Array, Rows
from featkit._run.run import Result
from featkit._run.tables import as_matrix
from featkit._streams.commands import Commands
from featkit._streams.inputs import Inputs
from featkit._streams.lines import Problems
from featkit._streams.names import to_bytes
from featkit._tables.access import Access
from featkit._tables.catalogs import open_statistics
from featkit._tables.catalogs.base import Catalog, Entry
from featkit._tables.values import Policy


class StepFiles:
    def __init__(self, inputs: Inputs, policy: Policy) -> None:
        self._inputs, self._policy = inputs, policy

    def config(self, name: str) -> Iterable[ConfigLine]:
        lines = list(read_config(name, self._inputs, problems := Problems()))
        problems.refuse_any()
        if any("|" in (line.value or "") for line in lines):
            raise UsageError(f"{name} names a command", "Give it as an option.")
        return lines

    def table(self, name: str, utt2spk: str) -> Table | Array:
        access = Access(self._policy, self._inputs, Problems())
        if isinstance(found := open_statistics(name, access), Entry):
            return found.read()
        speakers = Speakers(utt2spk, self._inputs, access.problems) if utt2spk else None
        access.problems.refuse_any()
        if not len(found):  # This reads an archive's keys now, and not in several threads at once.
            raise DataError(f"{found.name} is empty")
        return _Table(found, speakers, (name, utt2spk, self._policy))


class _Table:
    def __init__(self, catalog: Catalog, speakers: Speakers | None, names: Any) -> None:
        self._catalog, self._speakers, self._names = catalog, speakers, names
        self._first = catalog.array(next(iter(catalog.keys())))

    def owner(self, key: str) -> str:
        return self._speakers.of(key) if self._speakers else key

    def entry(self, owner: str) -> Array:
        try:
            return self._catalog.array(owner)
        except KeyError:
            hint = (
                ""
                if self._speakers or self._first.ndim < 2
                else "If it is by speaker, give --utt2spk."
            )
            raise DataError(f"{self._catalog.name} has nothing for {owner}", hint) from None

    def first(self) -> Array:
        return self._first

    @functools.cached_property
    def _checksum(self) -> str:
        digest = hashlib.sha256(ascii(self._speakers and self._speakers.by_utterance).encode())
        for key, array in self._catalog.arrays():
            digest.update(to_bytes(f"{key} {array.shape} {array.dtype}"))
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:32]

    def checksum(self) -> str:
        return self._checksum

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reopened, (*self._names, self._checksum)


class _Reopened:
    """A table in another process. An error while that unpickles its task would only end it."""

    def __init__(self, *names_and_checksum: Any) -> None:
        self._arguments, self._lock = names_and_checksum, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reopened, self._arguments

    def __getattr__(self, name: str) -> Any:
        with self._lock:
            return getattr(_opened_again(*self._arguments, os.getpid()), name)


@functools.lru_cache(maxsize=8)
def _opened_again(name: str, utt2spk: str, policy: Policy, checksum: str, _: int) -> Table:
    hint = "A worker opens it by its name, so give the whole path of a file that stays as it is."
    try:
        with Commands() as commands:
            table = StepFiles(Inputs(commands), policy).table(name, utt2spk)
            if isinstance(table, np.ndarray) or table.checksum() != checksum:
                raise DataError(f"{name} is no longer what it was")
    except DataError as error:
        raise JobError(error.message, hint) from None
    return table


def followed(links: Sequence[Link], result: Result) -> Array | Rows:
    """The steps on a stored matrix."""
    rows = through(links, result.utterance.key, as_matrix(result))
    result.frames = rows.shape[0]
    for link in links if result.origin.frame_seconds else ():
        result.origin.frame_seconds *= link.step.pace
    return rows
