"""What one of Kaldi's programs is, and the inputs and outputs that most of them share.

Kaldi's conventions hold here, and not those of featkit's own commands. A table is named by a
specifier such as `ark:x`, and a plain name means a single value with no key.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from featkit._errors import DataError, UsageError
from featkit._io.specifiers import parse_rspecifier, parse_wspecifier
from featkit._job.job import Job
from featkit._job.output import TableOutput
from featkit._job.summaries import TableSummary
from featkit._job.table_source import MatrixChange, StoredMatrix, TableSource, all_entries
from featkit._options.declare import OptionField, Options, option
from featkit._options.job import JobOptions, OutputOptions
from featkit._tables.access import TableAccess
from featkit._tables.ark_writer import SingleValueWriter
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.provenance import Provenance
from featkit._tables.readers import open_catalog, open_statistics
from featkit._tables.writer_base import TableWriter
from featkit._tables.writers import open_writer

_KALDI_FRAME_SECONDS = 0.01


@dataclass(frozen=True)
class KaldiCall:
    """One command line of a program."""

    arguments: Sequence[str]  # The output is the last.
    given: Mapping[str, Any]  # the program's options that the user gave, not yet parsed
    job_options: JobOptions

    def job(self, *inputs_in_options: str) -> Job:
        """Make the job. `,p` on any input lets it lose utterances, as Kaldi always would."""
        inputs = [*(self.arguments[:-1] or self.arguments), *inputs_in_options]
        options = self.job_options
        if options.skip_bad is None and any(parse_rspecifier(name).permissive for name in inputs):
            options = replace(options, skip_bad="all")
        return Job(options)

    def names_single_values(self) -> bool:
        """Whether the arguments are plain names and not tables. A mixture is refused."""
        *inputs, output = self.arguments
        is_table = bool(parse_wspecifier(output).kind)
        if any(bool(parse_rspecifier(name).kind) != is_table for name in inputs):
            hint = "Write ark: or scp: before each table. A plain name is one value with no key."
            raise UsageError("some of the arguments are tables, and some are not", hint)
        return not is_table


@dataclass(frozen=True, kw_only=True)
class KaldiProgram:
    """All that the command line needs to offer a program."""

    name: str
    usage: str  # its arguments, as in "IN [OUT]" or "IN IN... OUT"
    help: str
    fields: Mapping[str, OptionField]  # its options
    function: Callable[[KaldiCall], TableSummary]
    defaults: Mapping[str, object] = field(default_factory=dict)  # that differ from the fields'
    reads_configs: bool = False  # If not, the command line turns a --config into flags for it.

    def check_argument_count(self, arguments: Sequence[str]) -> None:
        words = self.usage.split()
        required = [word for word in words if not word.startswith("[")]
        has_too_many = len(arguments) > len(words) and "..." not in self.usage
        if len(arguments) < len(required) or has_too_many:
            count = "1 argument" if len(arguments) == 1 else f"{len(arguments)} arguments"
            raise UsageError(f"{self.name} takes {self.usage}, and not {count}")

    def run(self, arguments: Sequence[str], **flags: Any) -> TableSummary:
        job_options = JobOptions.pop_from(flags)
        return self.function(KaldiCall(arguments, flags, job_options))


class KaldiProgramOptions(Options):
    """The base of a program that is written as a class.

    The subclass's fields are the program's options, its docstring is the help, and `run` is the
    program itself.
    """

    def run(self, call: KaldiCall) -> TableSummary:
        raise NotImplementedError

    @classmethod
    def as_program(cls, name: str, usage: str) -> KaldiProgram:
        return KaldiProgram(
            name=name,
            usage=usage,
            help=inspect.getdoc(cls) or "",
            fields=cls.fields(),
            function=lambda call: cls(**call.given).run(call),
        )


def binary_option() -> bool:
    return option(True, "If false, a value with no key is written as text.")


def open_kaldi_output(
    job: Job, name: str, options: OutputOptions | None = None, *, is_single_value: bool = False
) -> TableOutput[StoredMatrix]:
    writer: TableWriter
    if is_single_value:
        writer = SingleValueWriter(job.outputs, name)
    else:
        writer = open_writer(job.outputs, name, None)
    options = options or OutputOptions()
    return TableOutput[StoredMatrix].open(job, writer, options, _KALDI_FRAME_SECONDS, clamps=True)


def open_kaldi_input(
    job: Job, name: str, access: TableAccess, *, is_single_value: bool = False
) -> tuple[Iterable[TableEntry], Provenance | None]:
    """Return the entries of an input, and how it was made if featkit has recorded that."""
    if is_single_value:
        return [open_single_value(name, access)._replace(key=name)], None
    catalog = open_catalog(name, access)
    return whole_table(job, catalog), catalog.history.provenance


def whole_table(job: Job, catalog: Catalog) -> Iterator[TableEntry]:
    """All entries of a table, as the job's whole input."""
    job.ledger.total = catalog.known_length()
    return all_entries(job, catalog)


def open_single_value(name: str, access: TableAccess) -> TableEntry:
    if access.policy.headerless:  # Such a file cannot be told from a table by its first bytes.
        return TableEntry(name, name, lambda: access.at(name))
    found = open_statistics(name, access)
    if not isinstance(found, TableEntry):
        raise DataError(f"{found.name} is a table, not one value", "Write ark: or scp: before it.")
    return found


def write_changed(
    job: Job, entries: Iterable[TableEntry], change: MatrixChange, table: TableOutput[StoredMatrix]
) -> None:
    """Run the job of most programs: read each entry, change it, and write it."""
    for batch in job.map(TableSource(entries, change=change), table.encode):
        table.write(batch)
