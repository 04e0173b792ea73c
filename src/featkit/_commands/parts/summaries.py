"""What a job in parts returns."""

from dataclasses import dataclass

from featkit._run.summaries import Summary, TableSummary


@dataclass(frozen=True, kw_only=True)
class TablePartsSummary(TableSummary):
    parts: int
    parts_made: int


@dataclass(frozen=True, kw_only=True)
class PartsSummary(TablePartsSummary, Summary):
    pass


@dataclass(frozen=True, kw_only=True)
class DirectorySummary(PartsSummary):
    trimmed: int  # utterances that fix_data_dir left out, since a list lacked them
    lists_to_fix: tuple[str, ...]
