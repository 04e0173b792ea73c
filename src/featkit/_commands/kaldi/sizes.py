"""feat-to-dim and feat-to-len. They read only the headers."""

import itertools
from collections.abc import Callable

from featkit._commands.kaldi.program import KaldiCall, KaldiProgramOptions, summary, table_in, tools
from featkit._corpus.utterances import Utterance
from featkit._errors import DataError
from featkit._io.replacing import NUMBER_LIST_FILE
from featkit._io.specifiers import parse_wspecifier
from featkit._job.summaries import TableSummary
from featkit._options.declare import option_group
from featkit._run.run import Result, Run
from featkit._run.tables import TableReader
from featkit._tables.lists import NumberWriter
from featkit._tables.readers import open_catalog


class NumberOutput:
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


@option_group
class FeatToDim(KaldiProgramOptions):
    """Write each matrix's number of columns. If OUT is a plain name, only that of the first."""

    def run(self, call: KaldiCall) -> TableSummary:
        source, output = call.arguments
        with call.running() as run:
            if parse_wspecifier(output).kind:
                numbers = NumberOutput(run, output)
                run.feed(table_in(run, source, run.begin()), TableReader(_size(1)), numbers)
            else:
                line, numbers = (
                    run.outputs.listing(output, NUMBER_LIST_FILE),
                    NumberOutput(run, None),
                )
                first = list(itertools.islice(open_catalog(source, run.begin()).scan(), 1))
                run.feed([Utterance(x.key, x) for x in first], TableReader(_size(1)), numbers)
                line.write([b"%d\n" % numbers.total])
        return summary(run)


@option_group
class FeatToLen(KaldiProgramOptions):
    """Write each matrix's number of rows. With no OUT, print their sum."""

    def run(self, call: KaldiCall) -> TableSummary:
        source, *output = call.arguments
        with call.running() as run:
            line = None if output else run.outputs.listing("-", NUMBER_LIST_FILE)
            numbers = NumberOutput(run, next(iter(output), None))
            run.feed(table_in(run, source, run.begin()), TableReader(_size(0)), numbers)
            if line:
                line.write([b"%d\n" % numbers.total])
        return summary(run)


PROGRAMS = tools(("feat-to-dim IN OUT", FeatToDim), ("feat-to-len IN [OUT]", FeatToLen))
