"""Open the files that the steps of --then name: configs, matrices, and tables of them.

A front end with a table can be pickled for a worker process. The pickle holds only the table's
name and checksum, and the worker opens the table again when it first needs it.
"""

import functools
import hashlib
import os
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from featkit._errors import DataError, JobError, UsageError, raise_unless_skippable
from featkit._frontend.steps.cmvn_statistics import ShiftAndScale
from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from featkit._io.specifiers import parse_rspecifier, to_bytes
from featkit._io.text import InputProblems
from featkit._options.config import ConfigLine, read_config
from featkit._rows import Array
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.formats.base import ReadPolicy
from featkit._tables.lists import SpeakerMap
from featkit._tables.readers import open_statistics

if TYPE_CHECKING:
    from featkit._frontend.steps.parsing import StepTable


class StepFiles:
    """The `StepFileOpener` that reads through a job's inputs, and under its policy."""

    def __init__(self, inputs: Inputs, policy: ReadPolicy) -> None:
        self._inputs = inputs
        self._policy = policy

    def config(self, name: str) -> Iterable[ConfigLine]:
        """The lines of a step's --config, which may not name a shell command."""
        problems = InputProblems()
        lines = list(read_config(name, self._inputs, problems))
        problems.raise_if_any()
        if any("|" in (line.value or "") for line in lines):
            raise UsageError(f"{name} names a command", "Give it as an option.")
        return lines

    def table(self, name: str, utt2spk: str) -> "StepTable | Array":
        """One matrix for all utterances, or a table. With a `utt2spk`, that is by speaker."""
        access = TableAccess(self._policy, self._inputs, InputProblems())
        found = open_statistics(name, access)
        if not isinstance(found, TableEntry):
            return _OpenStepTable(found, name, utt2spk, access)
        stored = found.open()
        matrix = found.read(stored)
        return matrix.view(ShiftAndScale) if stored.encoding == "nnet" else matrix


class TableByOwner:
    """A table with an entry for each utterance, or with a utt2spk for each speaker."""

    def __init__(self, catalog: Catalog, utt2spk: str | None, access: TableAccess) -> None:
        self.catalog = catalog
        self.speakers = None
        if utt2spk is not None:
            self.speakers = SpeakerMap(utt2spk, access.inputs, access.problems)
        access.problems.raise_if_any()
        len(catalog)  # Reads an archive's keys now, and not in several threads at once.

    def owner(self, key: str) -> str:
        """The key of the entry that this utterance gets: its own key, or its speaker."""
        return self.speakers.of(key) if self.speakers else key


class _OpenStepTable(TableByOwner):
    """A `StepTable` in the process that opened it."""

    def __init__(self, catalog: Catalog, name: str, utt2spk: str, access: TableAccess) -> None:
        super().__init__(catalog, utt2spk or None, access)
        if not len(catalog):
            raise DataError(f"{catalog.name} is empty")
        self._policy = access.policy
        self.names = _name_to_record(name), _name_to_record(utt2spk)
        self.is_in_files = all(_is_lasting(parse_rspecifier(x).name) for x in (name, utt2spk) if x)

    def entry(self, owner: str) -> Array:
        try:
            return self.catalog.array(owner)
        except KeyError:
            may_be_by_speaker = not self.speakers and next(self.valid_entries()).ndim > 1
            hint = "If it is by speaker, give --utt2spk." if may_be_by_speaker else ""
            raise DataError(f"{self.catalog.name} has nothing for {owner}", hint) from None

    def valid_entries(self) -> Iterator[Array]:
        return (entry for _, entry in self._valid_items())

    def _valid_items(self) -> Iterator[tuple[str, Array]]:
        """A damaged entry is passed over here. It fails only the utterances that need it."""
        keys = self.catalog.keys()
        for key in keys:
            try:
                yield key, self.catalog.array(key)
            except DataError as error:
                raise_unless_skippable(error)

    def checksum(self) -> str:
        return self._checksum

    @functools.cached_property
    def _checksum(self) -> str:
        digest = hashlib.sha256(ascii(self.speakers and self.speakers.by_utterance).encode())
        for key, entry in self._valid_items():
            digest.update(to_bytes(f"{key} {entry.shape} {entry.dtype}"))
            digest.update(np.ascontiguousarray(entry).data)
        return digest.hexdigest()[:32]

    def __reduce__(self) -> tuple[Any, ...]:
        return _UnpickledStepTable, (*self.names, self._policy, self._checksum)


def _is_lasting(path: str) -> bool:
    """Whether a later job could open this path again. One of a process substitution could not."""
    return (os.path.isfile(path) or os.path.isdir(path)) and not path.startswith("/dev/fd/")


def _name_to_record(rspecifier: str) -> str:
    """The name as it holds from any folder, and without its flags.

    Like --skip-bad, a `,p` belongs to one job. A later job that takes this front end must not
    inherit it.
    """
    kind, path, _ = parse_rspecifier(rspecifier)
    prefix = f"{kind}:" if kind else ""
    return prefix + (os.path.abspath(path) if _is_lasting(path) else path)


class _UnpickledStepTable:
    """Stands for a `StepTable` in another process, and opens it at its first use.

    To open it any sooner would raise errors while a worker unpickles its task, and that would only
    end the worker.
    """

    def __init__(self, name: str, utt2spk: str, policy: ReadPolicy, checksum: str) -> None:
        self._identity = name, utt2spk, policy, checksum
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _UnpickledStepTable, self._identity

    def __getattr__(self, attribute: str) -> Any:
        with self._lock:
            return getattr(_reopen(*self._identity, os.getpid()), attribute)


@functools.lru_cache(maxsize=8)
def _reopen(name: str, utt2spk: str, policy: ReadPolicy, checksum: str, _pid: int) -> "StepTable":
    """The process id is part of the cache's key, so a forked child opens the table for itself."""
    try:
        with ChildProcesses() as children:
            table = StepFiles(Inputs(children), policy).table(name, utt2spk)
            if isinstance(table, np.ndarray) or table.checksum() != checksum:
                raise DataError(f"{name} is no longer what it was")
    except DataError as error:
        hint = "A worker opens it by its name, so it must be a file that stays as it is."
        raise JobError(error.message, hint) from None
    return table
