"""What a program is, and what most of them share."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from featkit._corpus.utterances import Utterance
from featkit._errors import DataError, UsageError
from featkit._extraction.provenance import FromTable
from featkit._frontend.settings import JobOptions, OutputOptions
from featkit._io.specifiers import parse_rspecifier, parse_wspecifier
from featkit._job.summaries import TableSummary
from featkit._options.declare import OptionField, Options, option, pop_fields
from featkit._run.output import Output, open_output
from featkit._run.run import Run
from featkit._run.tables import matrices
from featkit._tables.access import TableAccess
from featkit._tables.catalog import TableEntry
from featkit._tables.provenance import Provenance
from featkit._tables.readers import open_catalog, open_statistics
from featkit._tables.writers import SingleValueWriter, open_writer

if TYPE_CHECKING:
    from featkit._frontend.steps.parsing import ParsedStep


@dataclass(frozen=True)
class KaldiCall:
    """One command line."""

    arguments: Sequence[str]  # The output is the last.
    given: Mapping[str, Any]
    flags: JobOptions

    @contextlib.contextmanager
    def running(self, *more_inputs: str) -> Iterator[Run]:
        """`,p` on any input lets an utterance be lost, as it is in Kaldi whatever they say."""
        inputs = [*(self.arguments[:-1] or self.arguments), *more_inputs]
        flags = self.flags
        if flags.skip_bad is None and any(parse_rspecifier(name).permissive for name in inputs):
            flags = replace(flags, skip_bad="all")
        with Run(flags) as run:
            yield run

    @property
    def is_lone(self) -> bool:
        """Whether it names single values with no keys, where a program has such a form."""
        *inputs, output = self.arguments
        kinds = {
            bool(parse_wspecifier(output).kind),
            *(bool(parse_rspecifier(name).kind) for name in inputs),
        }
        if len(kinds) > 1:
            hint = "Write ark: or scp: before each table. A plain name is one value with no key."
            raise UsageError("some of the arguments are tables, and some are not", hint)
        return not kinds.pop()


@dataclass(frozen=True)
class KaldiProgram:
    name: str
    usage: str  # its arguments
    help: str
    fields: Mapping[str, OptionField]
    function: Callable[[KaldiCall], TableSummary]
    defaults: Mapping[str, object] = field(default_factory=dict)  # that are not the fields' own
    reads_configs: bool = False  # itself

    def check_argument_count(self, arguments: Sequence[str]) -> None:
        words = self.usage.split()
        least = sum(not word.startswith("[") for word in words)
        if len(arguments) < least or (len(arguments) > len(words) and "..." not in self.usage):
            count = f"{len(arguments)} argument{'s' * (len(arguments) != 1)}"
            raise UsageError(f"{self.name} takes {self.usage}, and not {count}")

    def run(self, arguments: Sequence[str], **flags: Any) -> TableSummary:
        job_options = JobOptions(**pop_fields(flags, JobOptions))
        return self.function(KaldiCall(arguments, flags, job_options))


class KaldiProgramOptions(Options):
    """The options of one. A subclass's docstring is its help."""

    def run(self, call: KaldiCall) -> TableSummary:
        raise NotImplementedError


def binary_option() -> bool:
    return option(True, "If false, a value with no key is written as text.")


def tools(*programs: tuple[str, type[KaldiProgramOptions]]) -> list[KaldiProgram]:
    """From the name and usage of each, and its class."""

    def tool(line: str, kind: type[KaldiProgramOptions]) -> KaldiProgram:
        name, usage = line.split(None, 1)
        about = inspect.getdoc(kind) or ""
        return KaldiProgram(
            name, usage, about, kind.fields(), lambda call: kind(**call.given).run(call)
        )

    return [tool(*program) for program in programs]


def table_out(
    run: Run, name: str, options: OutputOptions | None = None, *, is_lone: bool = False
) -> Output:
    writer = (
        SingleValueWriter(run.outputs, name) if is_lone else open_writer(run.outputs, name, None)
    )
    return open_output(run, writer, options or OutputOptions(), 0.01, clips=True)


def passing_on(
    table: Output, change: str = "", links: "Sequence[ParsedStep]" = ()
) -> Callable[[Provenance | None], None]:
    """What gives the output the record of its input, after a `change` that moves no frame."""

    def remember(source: Provenance | None) -> None:
        table.remember(FromTable(source.changed_by(change) if source and change else source, links))

    return remember


def table_in(
    run: Run,
    name: str,
    access: TableAccess,
    *,
    is_lone: bool = False,
    on_open: Callable[[Provenance | None], None] | None = None,
) -> Iterable[Utterance[TableEntry]]:
    """`on_open` is told how the table was made, for the record of the program's output."""
    if is_lone:
        return [Utterance(name, lone(name, access))]
    catalog = open_catalog(name, access)
    if on_open:
        on_open(catalog.history.provenance)
    run.ledger.total = catalog.known_length()
    return matrices(run, catalog)


def lone(name: str, access: TableAccess) -> TableEntry:
    if access.policy.headerless:
        return TableEntry(name, name, lambda: access.at(name))
    if not isinstance(entry := open_statistics(name, access), TableEntry):
        raise DataError(f"{entry.name} is a table, not one value", "Write ark: or scp: before it.")
    return entry


def summary(run: Run) -> TableSummary:
    return TableSummary(**run.counts())
