"""feat-to-dim and feat-to-len. They read only the headers."""

import itertools
from collections.abc import Callable

from featkit._commands.kaldi.base import Call, ToolOptions, summary, table_in, tools
from featkit._errors import DataError
from featkit._inputs.utterances import Utterance
from featkit._options.declare import group
from featkit._run.run import Result, Run
from featkit._run.summaries import TableSummary
from featkit._run.tables import TableReader
from featkit._streams.names import parse_write
from featkit._streams.replacing import NUMBERS
from featkit._tables.catalogs import open_catalog
from featkit._tables.numbers import NumberWriter


class Numbers:
    """The destination of values that are numbers."""

    def __init__(self, run: Run, name: str | None) -> None:
        self._writer = None if name is None else NumberWriter(run.outputs, name)
        self.total = 0

    def prepare(self, results: list[Result]) -> None:
        pass

    def take(self, results: list[Result]) -> None:
        self.total += sum(result.value for result in results)
        if self._writer:
            self._writer.write((result.utterance.key, result.value) for result in results)

    def take_long(self, result: Result) -> None:
        self.take([result])


def _size(axis: int) -> Callable[[Result], int]:
    def size(result: Result) -> int:
        shape: tuple[int, ...] = result.value.shape
        if len(shape) == 1 and result.value.encoding == "text":
            shape = (int(bool(shape[0])), *shape)
        if len(shape) != 2:
            raise DataError(f"its shape is {shape}, and not that of a matrix")
        return shape[axis]

    return size


@group
class FeatToDim(ToolOptions):
    """Write each matrix's number of columns. If OUT is a plain name, only that of the first."""

    def run(self, call: Call) -> TableSummary:
        source, output = call.arguments
        with call.running() as run:
            if parse_write(output).kind:
                numbers = Numbers(run, output)
                run.feed(table_in(run, source, run.begin()), TableReader(_size(1)), numbers)
            else:
                line, numbers = run.outputs.listing(output, NUMBERS), Numbers(run, None)
                first = list(itertools.islice(open_catalog(source, run.begin()).scan(), 1))
                run.feed([Utterance(x.key, x) for x in first], TableReader(_size(1)), numbers)
                line.write([b"%d\n" % numbers.total])
        return summary(run)


@group
class FeatToLen(ToolOptions):
    """Write each matrix's number of rows. With no OUT, print their sum."""

    def run(self, call: Call) -> TableSummary:
        source, *output = call.arguments
        with call.running() as run:
            line = None if output else run.outputs.listing("-", NUMBERS)
            numbers = Numbers(run, next(iter(output), None))
            run.feed(table_in(run, source, run.begin()), TableReader(_size(0)), numbers)
            if line:
                line.write([b"%d\n" % numbers.total])
        return summary(run)


TOOLS = tools(("feat-to-dim IN OUT", FeatToDim), ("feat-to-len IN [OUT]", FeatToLen))
