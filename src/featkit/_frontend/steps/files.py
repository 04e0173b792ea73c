"""The files that the steps of --then name, and those steps on stored features."""

import functools
import hashlib
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from featkit._errors import DataError, JobError, UsageError, raise_unless_skippable
from featkit._frontend.steps.chain import apply_steps
from featkit._frontend.steps.cmvn_statistics import ShiftAndScale
from featkit._frontend.steps.parsing import ParsedStep, StepTable
from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from featkit._io.specifiers import parse_rspecifier, to_bytes
from featkit._io.text import InputProblems
from featkit._options.config import ConfigLine, read_config
from featkit._rows import Array, Rows
from featkit._run.run import Result
from featkit._run.tables import ByOwner, as_matrix
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.formats.registry import ReadPolicy
from featkit._tables.readers import open_statistics


class StepFiles:
    def __init__(self, inputs: Inputs, policy: ReadPolicy) -> None:
        self._inputs, self._policy = inputs, policy

    def config(self, name: str) -> Iterable[ConfigLine]:
        lines = list(read_config(name, self._inputs, problems := InputProblems()))
        problems.raise_if_any()
        if any("|" in (line.value or "") for line in lines):
            raise UsageError(f"{name} names a command", "Give it as an option.")
        return lines

    def table(self, name: str, utt2spk: str) -> StepTable | Array:
        access = TableAccess(self._policy, self._inputs, InputProblems())
        if isinstance(found := open_statistics(name, access), TableEntry):
            value = found.read(stored := found.open())
            return value.view(ShiftAndScale) if stored.encoding == "nnet" else value
        return _OpenStepTable(found, (name, utt2spk), access)


class _OpenStepTable(ByOwner):
    def __init__(self, catalog: Catalog, names: tuple[str, str], access: TableAccess) -> None:
        super().__init__(catalog, names[1] or None, access)
        if not len(catalog):
            raise DataError(f"{catalog.name} is empty")
        self._policy = access.policy
        self.is_in_files = all(_lasts(parse_rspecifier(name).name) for name in names if name)
        self.names = _to_record(names[0]), _to_record(names[1])

    def entry(self, owner: str) -> Array:
        try:
            return self.catalog.array(owner)
        except KeyError:
            may_be_by_speaker = not self.speakers and next(self.valid_entries()).ndim > 1
            hint = "If it is by speaker, give --utt2spk." if may_be_by_speaker else ""
            raise DataError(f"{self.catalog.name} has nothing for {owner}", hint) from None

    def _sound(self) -> Iterator[tuple[str, Array]]:
        """Any other is the fault of the utterances that need it."""
        keys = self.catalog.keys()
        for key in keys:
            try:
                yield key, self.catalog.array(key)
            except DataError as error:
                raise_unless_skippable(error)

    def valid_entries(self) -> Iterator[Array]:
        return (array for _, array in self._sound())

    @functools.cached_property
    def _checksum(self) -> str:
        digest = hashlib.sha256(ascii(self.speakers and self.speakers.by_utterance).encode())
        for key, array in self._sound():
            digest.update(to_bytes(f"{key} {array.shape} {array.dtype}"))
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:32]

    def checksum(self) -> str:
        return self._checksum

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reopened, (*self.names, self._policy, self._checksum)


def _lasts(path: str) -> bool:
    return (os.path.isfile(path) or os.path.isdir(path)) and not path.startswith("/dev/fd/")


def _to_record(text: str) -> str:
    """The name as it holds from any folder, and without flags. Like --skip-bad, a `,p` belongs to
    one job, and a later job that takes this front end must not inherit it."""
    kind, path, _ = parse_rspecifier(text)
    return (f"{kind}:" if kind else "") + (os.path.abspath(path) if _lasts(path) else path)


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
def _opened_again(name: str, utt2spk: str, policy: ReadPolicy, checksum: str, _: int) -> StepTable:
    hint = "A worker opens it by its name, so it must be a file that stays as it is."
    try:
        with ChildProcesses() as commands:
            table = StepFiles(Inputs(commands), policy).table(name, utt2spk)
            if isinstance(table, np.ndarray) or table.checksum() != checksum:
                raise DataError(f"{name} is no longer what it was")
    except DataError as error:
        raise JobError(error.message, hint) from None
    return table


def apply_steps_to_stored(
    links: Sequence[ParsedStep], result: Result, changed: Array | Rows | None = None
) -> Array | Rows:
    """The steps on a stored matrix, or on what it has been `changed` to."""
    rows = apply_steps(links, result.utterance.key, as_matrix(result), changed)
    result.frames = rows.shape[0]
    for link in links if result.origin.frame_seconds else ():
        result.origin.frame_seconds *= link.step.pace
    return rows
