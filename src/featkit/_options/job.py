"""The options of a job, apart from those that describe its features.

`JobOptions` say how a job runs, and change nothing in what it writes. The option groups say which
audio it reads and how it stores the result, and a config may set them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from featkit._errors import declare_keywords
from featkit._io.permission import AllowCommands
from featkit._io.specifiers import PathName
from featkit._options.declare import NumberList, Options, option, option_group, pop_fields

SEGMENT_ROUNDINGS = ("nearest", "truncate", "truncate-ends")
NO_COLUMN = "none"  # as in --text-column=none, which ignores a manifest's transcripts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class JobOptions:
    """The keywords that all jobs share. The job that uses a value also checks it."""

    jobs: int | None = None  # threads; None is one for each core
    skip_bad: int | str | None = None  # how many utterances may fail: 3, "1%" or "all"
    rejects: PathName | None = None  # where to list the utterances that were left out
    allow_commands: AllowCommands = False  # whether shell commands inside files may run
    command_timeout: float | None = None  # in seconds
    no_sync: bool = False  # Do not wait for the outputs to reach the disk.
    progress: Callable[[int, int | None], None] | None = None  # gets (done, total if known)

    @classmethod
    def pop_from(cls, keywords: dict[str, Any]) -> Self:
        """Build the options from those `keywords` that are their fields, and remove these."""
        return cls(**pop_fields(keywords, cls))


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ExtractionJobOptions(JobOptions):
    """The keywords of a job that computes: on which hardware, and in how many parts."""

    device: str = "auto"
    backend: str = "auto"
    parts: int | None = None
    part: int | None = None  # Make only this one, counted from 1.
    scheduler: str | None = None  # the address of a Dask cluster

    @property
    def is_in_parts(self) -> bool:
        return any(value is not None for value in (self.parts, self.part, self.scheduler))


# Which samples of each recording make an utterance, and the lists that go with them.
@option_group
class InputOptions(Options):
    """Input"""

    channel: int | str = option(
        -1,
        "Channel to use, from 0; mix for their mean; or each, as KEY-0, KEY-1 and so on. -1 is the "
        "first, with a warning.",
        low=-1,
        choices=("mix", "each"),
    )
    speed: NumberList = option(
        (1.0,),
        "Make a copy at each of these speeds, as sox does. 0.9 gives sp0.9-KEY; 1 keeps the key.",
        low=0.5,
        high=2,
        in_kaldi=False,
        if_set=True,
    )
    chunk: float = option(
        0.0,
        "Cut each utterance into pieces of so many seconds: KEY-0000, KEY-0001 and so on.",
        low=0,
        high=1e9,
        if_set=True,
    )
    min_duration: float = option(0.0, "Leave out utterances shorter than so many seconds.", low=0)
    min_segment_length: float = option(
        0.0, "Leave out segments shorter than so many seconds.", low=0, in_kaldi=False
    )
    segment_rounding: str = option(
        "nearest",
        "How times become samples: nearest, as Kaldi does; truncate the start and the length, as "
        "WeNet's script does; or truncate-ends, as WeNet's dataset does.",
        choices=SEGMENT_ROUNDINGS,
        in_kaldi=False,
    )
    vtln_map: str = option("", "A warp factor for each utterance, or with --utt2spk each speaker.")
    utt2spk: str = option("", "Each utterance's speaker, for --vtln-map and the lists to write.")
    text: str = option("", "Each utterance's transcript, for the lists to write.", in_kaldi=False)


def _column_option(contents: str) -> str:
    return option("", f"The column or field with {contents}.", in_kaldi=False)


# For corpora whose paths or columns are not the usual ones.
@option_group
class ManifestOptions(Options):
    """Manifests"""

    audio_root: str = option(
        "",
        "The folder that relative paths start from, and that $data_root is. OLD=NEW moves the "
        "paths that start with OLD.",
        in_kaldi=False,
    )
    key_column: str = _column_option("the key")
    audio_column: str = _column_option("the audio or its path")
    text_column: str = _column_option("the transcript; a.b is b within a")
    speaker_column: str = _column_option("the speaker")
    start_column: str = _column_option("the start in seconds")
    end_column: str = _column_option("the end in seconds")


# For any command that writes a table.
@option_group
class OutputOptions(Options):
    """Output"""

    compress: bool | None = option(
        None, "Compress as copy-feats does. auto leaves a matrix as it comes; false decompresses."
    )
    compression_method: int = option(
        1,
        "With --compress, Kaldi's methods: 1 automatic, 2 CM (a byte a value), 3 and 4 CM2 (two "
        "bytes), 5 to 7 CM3. 4, 6 and 7 hold only a fixed range.",
        low=1,
        high=7,
    )
    dtype: str = option("", "The type to store.", choices=("float16", "float32", "float64"))
    binary: bool = option(True, "If false, a plain OUT is a text archive.")
    write_num_frames: str = option("", "Also write each utterance's number of frames here.")
    write_utt2dur: str = option("", "Also write each utterance's duration in seconds here.")


# For the commands that compute features from audio, and so know more about each utterance.
@option_group
class ExtractionOutputOptions(OutputOptions):
    """Output"""

    write_text: str = option("", "Also write each utterance's transcript here.")
    write_utt2spk: str = option("", "Also write each utterance's speaker here, or else its key.")
    write_segments: str = option("", "Also write each utterance's recording, start and end here.")
    write_cuts: str = option("", "Also write lhotse cuts that load these features: x.jsonl[.gz].")
    verbose: int = option(0, "From 1 up, name every skipped utterance and not only the first 20.")
    # Kaldi's programs have these four, so a Kaldi config may set them.
    output_format: str = option("kaldi", "", choices=("kaldi", "htk"), hidden=True)
    debug_mel: bool = option(False, "", hidden=True)
    max_feature_vectors: int = option(-1, "", hidden=True)
    print_args: bool = option(True, "", hidden=True)


# The groups that an extraction takes beside those of its features.
EXTRACTION_GROUPS = InputOptions, ExtractionOutputOptions, ManifestOptions
declare_keywords(name for group in EXTRACTION_GROUPS for name in group.fields())
