"""What the public functions return."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TableSummary:
    utterances: int
    frames: int
    skipped: int
    filtered: int
    elapsed_seconds: float


@dataclass(frozen=True, kw_only=True)
class SliceSummary(TableSummary):
    frame_rate: float
    frame_rate_origin: str


@dataclass(frozen=True, kw_only=True)
class Summary(TableSummary):
    audio_seconds: float
    device: str
    backend: str
    jobs: int
    preset: str
    sample_rates: tuple[int, ...] = ()  # of the features
    resampled: int = 0  # utterances
    resampler: str = "kaldi"
    mixed_down: int = 0  # utterances


@dataclass(frozen=True, kw_only=True)
class PartsSummary(Summary):
    parts: int
    parts_made: int


@dataclass(frozen=True, kw_only=True)
class DirectorySummary(PartsSummary):
    trimmed: int  # utterances that fix_data_dir left out, since a list lacked them
    lists_to_fix: tuple[str, ...]
