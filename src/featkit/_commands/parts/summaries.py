"""What a job in parts returns."""

from dataclasses import dataclass

from featkit._run.summaries import Summary


@dataclass(frozen=True, kw_only=True)
class PartsSummary(Summary):
    parts: int
    parts_made: int


@dataclass(frozen=True, kw_only=True)
class DirectorySummary(PartsSummary):
    trimmed: int  # utterances that fix_data_dir left out, since a list lacked them
    lists_to_fix: tuple[str, ...]
