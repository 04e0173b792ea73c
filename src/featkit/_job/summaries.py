"""What the public functions return, unless they have more to say."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TableSummary:
    """What a job wrote, and what it left out."""

    utterances: int
    frames: int
    skipped: int
    filtered: int
    elapsed_seconds: float


@dataclass(frozen=True, kw_only=True)
class Summary(TableSummary):
    """Of a job that computed features."""

    audio_seconds: float
    device: str
    backend: str
    jobs: int
    preset: str
    sample_rates: tuple[int, ...] = ()  # of the features
    resampled: int = 0  # utterances
    resampler: str = "kaldi"
    mixed_down: int = 0  # utterances
    other_files: tuple[tuple[str, int], ...] = ()  # in a folder or a shard, counted by extension
