"""The options of a job, and their form as a config."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from featkit._audio.segments import SEGMENT_ROUNDINGS
from featkit._errors import UsageError
from featkit._frontend.kinds import FEATURE_KINDS, FeatureOptions
from featkit._io.permission import AllowCommands
from featkit._io.specifiers import PathName
from featkit._options.config import FEATKIT_ONLY_PREFIX
from featkit._options.declare import (
    NumberList,
    OptionField,
    Options,
    TextList,
    as_flag,
    format_option_value,
    option,
    option_group,
)
from featkit._options.job import ManifestOptions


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


@option_group
class ExtractionOutputOptions(OutputOptions):
    """Output"""

    write_text: str = option("", "Also write each utterance's transcript here.")
    write_utt2spk: str = option("", "Also write each utterance's speaker here, or else its key.")
    write_segments: str = option("", "Also write each utterance's recording, start and end here.")
    write_cuts: str = option("", "Also write lhotse cuts that load these features: x.jsonl[.gz].")
    verbose: int = option(0, "From 1 up, name every skipped utterance and not only the first 20.")
    output_format: str = option("kaldi", "", choices=("kaldi", "htk"), hidden=True)
    debug_mel: bool = option(False, "", hidden=True)
    max_feature_vectors: int = option(-1, "", hidden=True)
    print_args: bool = option(True, "", hidden=True)


_USUAL_NAMES = ManifestOptions()
JOB_GROUPS = InputOptions, ExtractionOutputOptions, ManifestOptions  # as in `Settings`


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The keywords that all jobs share."""

    jobs: int | None = None
    skip_bad: int | str | None = None
    rejects: PathName | None = None
    allow_commands: AllowCommands = False
    command_timeout: float | None = None
    no_sync: bool = False
    progress: Callable[[int, int | None], None] | None = None


@dataclass(frozen=True)
class ExtractionSettings:
    base: str
    features: FeatureOptions
    inputs: InputOptions
    output: ExtractionOutputOptions
    manifests: ManifestOptions = _USUAL_NAMES
    # The user chose the channel, so a line that names another one is refused. The channel of a
    # preset, a model or a printed config is only a default, which a line's own beats.
    is_channel_chosen: bool = False

    def as_config(self) -> str:
        """It gives featkit these features again, and Kaldi accepts it if it has such features."""
        lines = []
        for link in (x for x in self.features.links if x.table and not x.table.is_in_files):
            cause = f"the table of {link.name} is from a pipe, so no config can record it"
            raise UsageError(cause, "Put it in a file.")
        for own, name, field in self._declared():
            value, rules = getattr(own, name), field.metadata
            for item in value if field.type is TextList else [value]:
                line = f"{as_flag(name)}={format_option_value(item)}"
                if "#" in line or "\n" in line:
                    raise UsageError(f"a config cannot hold {line!r}", "Rename the file.")
                if item != "" and not (rules["if_set"] and item == field.default):
                    in_kaldi = rules["in_kaldi"] and item not in (None, "mix", "each")
                    is_plain = in_kaldi and name not in self.features.kaldi_lacks
                    lines.append(line if is_plain else FEATKIT_ONLY_PREFIX + line)
        return "".join(f"{line}\n" for line in lines)

    def _declared(self) -> Iterator[tuple[Options, str, OptionField]]:
        for own in (self.features, self.inputs, self.manifests):
            yield from ((own, name, field) for name, field in own.fields().items())

    def of_front_end(self) -> "ExtractionSettings":
        """All that decides the features of a file or a segment, and nothing else."""
        channel = -1 if self.inputs.channel == "each" else self.inputs.channel
        inputs = InputOptions(channel=channel, segment_rounding=self.inputs.segment_rounding)
        return replace(
            self, inputs=inputs, output=ExtractionOutputOptions(), manifests=_USUAL_NAMES
        )


def extraction_fields(kind: str) -> dict[str, OptionField]:
    return FEATURE_KINDS[kind].fields() | {
        k: x for own in JOB_GROUPS for k, x in own.fields().items()
    }
