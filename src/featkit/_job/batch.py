"""A batch of utterances on its way through a job, and the source that it is read from.

A job works on batches because Python's cost for each call would otherwise outweigh the work on
a short utterance. A batch holds one value for each utterance that is still valid. When a stage
raises `DataError` for a value, that utterance drops out, and the rest of the batch goes on.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from featkit._errors import DataError, Filtered, raise_unless_skippable
from featkit._jit.arena import Arena
from featkit._job.ledger import Failures

# A batch is put together from a guess of its size. Silent FLAC, for one, decodes to far more than
# the guess. So reading stops at this multiple of `batch_bytes`, and the rest forms new batches.
MAX_BATCH_GROWTH = 3

_IS_LONG = operator.attrgetter("is_long")


class HasKey(Protocol):
    @property
    def key(self) -> str: ...


class MayBeLong(Protocol):
    @property
    def is_long(self) -> bool:
        """Whether the value is too large for memory, and so is still to be read in blocks."""


Listed = TypeVar("Listed", bound=HasKey)  # an utterance as its list describes it
Opened = TypeVar("Opened")  # the same utterance, ready to be read
Value = TypeVar("Value")
NewValue = TypeVar("NewValue")
Writable = TypeVar("Writable", bound=MayBeLong)


class BatchMemory(NamedTuple):
    """Memory that the job uses again for later batches, since page faults are costly."""

    results: Arena  # valid until the job's caller asks for the next batch
    scratch: Arena  # valid only while the stages run; it stays in the thread's cache


class BatchSource(Generic[Listed, Opened]):
    """The input of a job: a list of utterances, and the way to open them."""

    batch_bytes: int  # the intended size of a batch, once it is decoded

    def groups(self) -> Iterable[Iterable[Sequence[Listed]]]:
        """The utterances in order, as groups of chunks. No batch spans two groups.

        Most jobs have one group, and a job in parts has one for each part. A stream must give
        chunks of one utterance, so that nothing is taken from it before it is needed.
        """
        raise NotImplementedError

    def guess_bytes(self, chunk: Sequence[Listed]) -> Sequence[float]:
        """Guess the decoded size of each utterance, without opening anything."""
        raise NotImplementedError

    def open(
        self, listed: Sequence[Listed], memory: BatchMemory
    ) -> tuple[Sequence[Opened], dict[int, DataError]]:
        """Open a batch, on any thread. Returns what opened, and the errors by their position.

        A source stops early at `MAX_BATCH_GROWTH * batch_bytes`, or after a long utterance.
        """
        raise NotImplementedError

    def blame(self, listed: Listed, error: DataError) -> DataError:
        """Return the error with the list, the line and the key of the utterance in front."""
        raise NotImplementedError

    def new_arena(self) -> Arena:
        """Memory for a batch's results. A GPU wants it pinned."""
        return Arena()

    def lines_in(self, listed: Sequence[Listed]) -> int:
        """How many lines of the list these utterances complete, for the progress bar."""
        return len(listed)

    def count(self, done: Sequence[Opened]) -> None:
        """Called in order with the utterances that went through the whole job."""

    def finish(self) -> None:
        """Called after the last batch, if the job has succeeded so far."""


@dataclass(repr=False, eq=False)
class _BatchState:
    """What a batch shares with the batches that its stages make from it."""

    source: BatchSource[Any, Any]
    listed: Sequence[HasKey]
    opened: Sequence[object]
    opened_positions: Sequence[int]  # in `listed`
    memory: BatchMemory
    errors: dict[int, DataError] = field(default_factory=dict)  # not yet handed on, by position


class Batch(Generic[Value]):
    """The values of some consecutive utterances. Iterating gives those that are still valid.

    `values` is a list as a rule. For many tiny utterances it is a sequence that keeps them as
    columns, and makes an object for one only on request. A stage may look for such a sequence and
    work on its arrays, but need not.
    """

    def __init__(self, values: Sequence[Value], positions: Sequence[int], state: _BatchState):
        self.values = values
        self.frames_taken = 0  # Whoever writes the batch adds to this, for the job's summary.
        self._positions = positions
        self._state = state

    @staticmethod
    def open(
        source: BatchSource[Listed, Opened], listed: Sequence[Listed], memory: BatchMemory
    ) -> "Batch[Opened]":
        """Open these utterances, or as many of the first as fit. `listed_count` tells how many."""
        opened, errors = source.open(listed, memory)
        count = len(opened) + len(errors)
        positions = [n for n in range(count) if n not in errors] if errors else range(count)
        if count < len(listed):
            listed = listed[:count]
        state = _BatchState(source, listed, opened, positions, memory, errors)
        return Batch(opened, positions, state)

    def __iter__(self) -> Iterator[Value]:
        return iter(self.values)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def memory(self) -> BatchMemory:
        return self._state.memory

    @property
    def listed_count(self) -> int:
        """The number of utterances, valid or not."""
        return len(self._state.listed)

    @property
    def line_count(self) -> int:
        """The number of lines of the input's list that this batch completes."""
        return self._state.source.lines_in(self._state.listed)

    def with_values(self, values: Sequence[NewValue]) -> "Batch[NewValue]":
        """The same utterances, with a new value for each."""
        return Batch(values, self._positions, self._state)

    def map(self, function: Callable[[Value], NewValue]) -> "Batch[NewValue]":
        """Give each utterance a new value. An utterance drops out if that raises `DataError`."""
        values, positions = [], []
        for position, value in zip(self._positions, self.values, strict=True):
            try:
                values.append(function(value))
            except DataError as error:
                self._state.errors[position] = error.with_traceback(None)
            else:
                positions.append(position)
        return Batch(values, positions, self._state)

    def map_together(
        self, function: Callable[[Sequence[Value]], Sequence[NewValue]]
    ) -> "Batch[NewValue]":
        """As `map`, but in one call. If that fails, single calls find the utterances at fault."""
        try:
            return self.with_values(function(self.values))
        except DataError:
            return self.map(lambda value: function([value])[0])

    def for_each(self, action: Callable[[Value], object]) -> None:
        """Call `action` on each value in order. An utterance drops out if it raises `DataError`."""

        def act(value: Value) -> Value:
            action(value)
            return value

        remaining = self.map(act)
        self.values, self._positions = remaining.values, remaining._positions

    def deliver(
        self: "Batch[Writable]",
        write_short: Callable[[Sequence[Writable]], None],
        write_long: Callable[[Writable], None],
    ) -> None:
        """Hand the values to a writer in order: short ones many at a time, long ones singly.

        Only now is a long utterance read, so its input may yet prove to be bad. It then drops
        out, and `write_long` must have left no trace of it. Any error of `write_short` is the
        output's fault, and ends the job.
        """
        if not any(map(_IS_LONG, self.values)):
            if self.values:
                write_short(self.values)
            return
        errors = self._state.errors
        numbered = list(zip(self._positions, self.values, strict=True))
        for is_long, neighbours in itertools.groupby(numbered, lambda pair: pair[1].is_long):
            if not is_long:
                write_short([value for _, value in neighbours])
                continue
            for position, value in neighbours:
                try:
                    write_long(value)
                except DataError as error:
                    errors[position] = error.with_traceback(None)
        self.values = [value for position, value in numbered if position not in errors]
        self._positions = [position for position, _ in numbered if position not in errors]

    def take_failures(self) -> Failures:
        """The utterances that have dropped out since the last call, with their located errors.

        An error that is not the fault of one utterance, such as a full disk, is raised.
        """
        state = self._state
        failures = []
        for position, error in sorted(state.errors.items()):
            listed = state.listed[position]
            if not isinstance(error, Filtered):
                error = raise_unless_skippable(state.source.blame(listed, error))
            failures.append((listed.key, error))
        state.errors.clear()
        return failures

    def count_as_done(self) -> None:
        """Tell the source which of its utterances went through the whole job."""
        state = self._state
        done = state.opened
        if len(self) < len(done):
            remaining = set(self._positions)
            done = list(itertools.compress(done, (n in remaining for n in state.opened_positions)))
        state.source.count(done)


# The work on a batch that needs no order. It runs on any of the job's threads.
Stage = Callable[[Batch[Value]], Batch[NewValue]]


def one_by_one(utterances: Iterable[Listed]) -> Iterable[Sequence[Listed]]:
    """Chunks of one utterance, as `BatchSource.groups` wants them of a stream."""
    return zip(utterances)
