"""The summaries that the public functions return. Some commands add fields in a subclass."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TableSummary:
    """What a job wrote, and what it left out."""

    __module__ = "featkit"

    utterances: int
    frames: int
    skipped: int  # bad utterances that --skip-bad passed over
    filtered: int  # utterances that an option such as --min-duration left out
    elapsed_seconds: float
    stored_features: str = ""  # what cmvn or pack took from a corpus: "lhotse's kaldi-fbank"


@dataclass(frozen=True, kw_only=True)
class Summary(TableSummary):
    """The summary of a job that computed features from audio."""

    __module__ = "featkit"

    audio_seconds: float
    device: str
    backend: str
    jobs: int
    preset: str
    sample_rates: tuple[int, ...] = ()  # at which the features were computed
    resampled: int = 0  # how many utterances were
    resampler: str = "kaldi"
    mixed_down: int = 0  # how many utterances are the mean of several channels
    # Files in a folder or a shard that were not taken for audio, counted by extension.
    other_files: tuple[tuple[str, int], ...] = ()
    dialect: str = ""  # of a manifest or of shards, such as "NeMo"
    columns: tuple[tuple[str, str], ...] = ()  # that were used, such as ("text", "sentence")
