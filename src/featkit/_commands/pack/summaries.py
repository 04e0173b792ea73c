"""What `pack` returns."""

from dataclasses import dataclass

from featkit._run.summaries import Summary, TableSummary


@dataclass(frozen=True, kw_only=True)
class PackSummary(TableSummary):
    unknown_share: float | None = None  # of the tokens, if the vocabulary was given


@dataclass(frozen=True, kw_only=True)
class AudioPackSummary(Summary, PackSummary):
    pass
