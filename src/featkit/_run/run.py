"""The one job loop, and all that a job holds while it runs."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from featkit._corpus.utterances import Utterance, UtteranceList
from featkit._errors import (
    DataError,
    Filtered,
    raise_unless_skippable,
)
from featkit._frontend.settings import JobOptions
from featkit._io.text import InputProblems
from featkit._jit.arena import Arena
from featkit._job.job import Job
from featkit._job.ledger import Failures
from featkit._rows import Array, Rows, split_rows

Batch = Sequence[Utterance[Any]]

# A batch is joined by a guess of its size. It ends early once it proves so many times as large.
OVERFLOW = 3
OVERHEAD_BYTES = 4096  # that any utterance counts for


@dataclass(slots=True)
class Result:
    """An utterance on its way. Each stage may put something else in the place of its value."""

    utterance: Utterance[Any]
    value: Any  # `Rows` if it is long, and a DataError if it is left out
    origin: Any = None  # the open recording or the stored matrix
    frames: int = 0
    seconds: float = 0.0  # of its audio
    rate: int = 0
    extra: Any = None  # what a stage hands on beside the value
    is_mixed: bool = False  # from several channels


@dataclass
class Stack:
    """The results of a batch of sound, short audio as columns, where an object for each would cost
    more than its features. A destination that does not `take_stack` gets them one by one."""

    utterances: Batch
    rows: Array  # of all, one after another
    frames: list[int]
    seconds: list[float]
    rate: int

    def __len__(self) -> int:
        return len(self.frames)

    def results(self) -> list[Result]:
        facts = itertools.repeat(None), self.frames, self.seconds, itertools.repeat(self.rate)
        return list(map(Result, self.utterances, split_rows(self.rows, self.frames), *facts))


class Reader(Protocol):
    batch_bytes: int

    def weigh(self, utterances: Batch) -> list[float]:
        """A guess of their decoded bytes, before anything is opened."""

    def read(self, batch: Batch, memory: Arena) -> list[Result] | Stack:
        """From any thread: all of the batch, or its start if that has proved heavy enough.

        A long utterance always has, so it comes last.
        """

    def new_arena(self) -> Arena: ...

    def lines_in(self, results: Any) -> int:
        """How many lines of the list are done with these."""

    def blame(self, utterance: Utterance[Any], error: DataError) -> DataError:
        """The error, with the utterance's place in front."""


class Destination(Protocol):
    def prepare(self, results: list[Result]) -> None:
        """From any thread: the work on a batch that needs no order."""

    def take(self, results: list[Result]) -> None:
        """In order. Their memory is used again afterwards."""

    def take_long(self, result: Result) -> None:
        """In order, through `run.pool.map`. If it fails, it must leave no trace."""


@runtime_checkable
class TakesStacks(Protocol):
    def take_stack(self, stack: Stack) -> None: ...


def apply(function: Callable[[Result], Any], results: Iterable[Result]) -> None:
    """Give each result a new value. An error leaves out only that one."""
    for result in results:
        try:
            result.value = function(result)
        except DataError as error:
            result.value = error.with_traceback(None)


class Run(Job):
    def __init__(self, flags: JobOptions, problems: InputProblems | None = None) -> None:
        super().__init__(flags, problems)
        self.flags = flags
        self.seconds, self.rates = 0.0, Counter[int]()
        self.mixed, self.other_files = 0, Counter[str]()

    def feed(self, utterances: Iterable[Any], reader: Reader, destination: Destination) -> None:
        """The whole job: read on many threads, deliver in order, and close the account."""
        self.advance(0)
        take_stack = destination.take_stack if isinstance(destination, TakesStacks) else None
        for results in self.batches([utterances], reader, destination.prepare, bool(take_stack)):
            if take_stack and isinstance(stack := results, Stack):
                take_stack(stack)
                self.count(stack.frames, stack.seconds, {stack.rate: len(stack)})
            else:
                taken = self.deliver(results, reader, destination, self.ledger.leave_out)
                self.mixed += sum([x.is_mixed for x in taken])
                self.count(
                    [x.frames for x in taken], [x.seconds for x in taken], [x.rate for x in taken]
                )
            self.advance(reader.lines_in(results))
        self.ledger.close(self.utterances)

    def batches(  # type: ignore[override]
        self,
        groups: Iterable[Iterable[Any]],
        reader: Reader,
        prepare: Callable[[list[Result]], None],
        keeps_stacks: bool = False,
    ) -> Iterator[Any]:
        """Each is valid until the next is asked for. None holds utterances of two groups."""
        spare: deque[Arena] = deque()

        def work(batch: Batch) -> tuple[Sized, Batch, Arena]:
            try:
                memory = spare.pop()
            except IndexError:
                memory = reader.new_arena()
            results = reader.read(batch, memory)
            if isinstance(results, Stack) and not keeps_stacks:
                results = results.results()
            if isinstance(results, list):
                prepare([result for result in results if not isinstance(result.value, DataError)])
            return results, batch[len(results) :], memory

        def in_order(batches: Iterable[tuple[Batch, float]]) -> Iterator[Sized]:
            for results, rest, memory in self.pool.weighed(work, batches):
                yield results
                memory.clear()
                spare.append(memory)
                if size := min(len(results), -(-len(rest) // 2)):  # Halving bounds the depth.
                    starts = range(0, len(rest), size)
                    yield from in_order([(rest[at : at + size], OVERFLOW) for at in starts])

        return in_order(
            x for group in groups for x in _joined(group, reader, self.pool.is_lockstep)
        )

    def deliver(
        self,
        results: list[Result],
        reader: Reader,
        destination: Destination,
        leave_out: Callable[[Failures], None],
    ) -> list[Result]:
        """Hand over a batch, and return those of it that were taken."""

        def sound(results: list[Result]) -> list[Result]:
            if lost := [result for result in results if isinstance(result.value, DataError)]:
                leave_out([(result.utterance.key, blamed(result, reader)) for result in lost])
                return [result for result in results if not isinstance(result.value, DataError)]
            return results

        def take_long(result: Result) -> None:
            result.value.prepare(self.pool.map)
            destination.take_long(result)

        if not (results := sound(results)):
            return []
        is_long = isinstance(results[-1].value, Rows)
        if short := results[:-1] if is_long else results:
            destination.take(short)
        apply(take_long, results[len(short) :])
        return sound(results)

    def count(self, frames: Sequence[int], seconds: Iterable[float], rates: Iterable[int]) -> None:
        self.utterances += len(frames)
        self.frames += sum(frames)
        self.seconds += sum(seconds)
        self.rates.update(rates)

    def counts(self) -> dict[str, Any]:
        """What every summary has."""
        return {
            "utterances": self.utterances,
            "frames": self.frames,
            "skipped": self.ledger.skipped,
            "filtered": self.ledger.filtered,
            "elapsed_seconds": time.perf_counter() - self._started,
        }


def blamed(result: Result, reader: Reader) -> DataError:
    """Why it is left out. A failure that is not the utterance's own is raised."""
    error: DataError = result.value
    return (
        error
        if isinstance(error, Filtered)
        else raise_unless_skippable(reader.blame(result.utterance, error))
    )


def _joined(
    utterances: Iterable[Any], reader: Reader, is_live: Callable[[], bool]
) -> Iterator[tuple[Batch, float]]:
    left: list[Utterance[Any]] = []
    weight, limit = 0.0, reader.batch_bytes
    # Those of a stream bring their data along, so none is taken before it is due.
    for chunk in utterances.chunks() if isinstance(utterances, UtteranceList) else zip(utterances):
        first, full = 0, 0 if is_live() else limit
        for stop, own in enumerate(reader.weigh(chunk), 1):
            if (weight := weight + OVERHEAD_BYTES + own) >= full:
                yield [*left, *chunk[first:stop]] if left else chunk[first:stop], weight / limit
                left, weight, first = [], 0, stop
        left += chunk[first:]
    if left:
        yield left, weight / limit
