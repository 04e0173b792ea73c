"""The options of a job, resolved from a preset, configs and flags, and printed again."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from featkit._errors import DataError, UsageError, of_config
from featkit._features.kinds import KINDS, FeatureOptions, PitchOptions
from featkit._features.options import MelOptions
from featkit._features.presets import overlay, preset_values
from featkit._inputs.options import ManifestOptions
from featkit._inputs.segments import ROUNDINGS
from featkit._options.config import OURS, read_config
from featkit._options.declare import (
    Numbers,
    Option,
    OptionError,
    Options,
    Texts,
    convert,
    flag,
    group,
    is_boolean,
    option,
    spell,
    unknown_option,
)
from featkit._streams.inputs import NO_COMMANDS, Inputs
from featkit._streams.lines import Problems
from featkit._streams.names import Name, input_command, output_command, parse_read, parse_write


@group
class InputOptions(Options):
    """Input"""

    channel: int | str = option(
        -1,
        "Channel to use, from 0; mix for their mean; or each, as KEY-0, KEY-1 and so on. -1 is the "
        "first, with a warning.",
        low=-1,
        choices=("mix", "each"),
    )
    speed: Numbers = option(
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
        "How times become samples: nearest as Kaldi does, or truncate as WeNet does.",
        choices=ROUNDINGS,
        in_kaldi=False,
    )
    vtln_map: str = option("", "A warp factor for each utterance, or with --utt2spk each speaker.")
    utt2spk: str = option("", "Each utterance's speaker, for --vtln-map and the lists to write.")
    text: str = option("", "Each utterance's transcript, for the lists to write.", in_kaldi=False)


@group
class OutputOptions(Options):
    """Output"""

    compress: bool | None = option(
        None, "Compress as copy-feats does. auto leaves a matrix as it comes; false decompresses."
    )
    compression_method: int = option(
        1,
        "With --compress, Kaldi's methods: 1 automatic, 2 CM (a byte a value), 3 and 4 CM2 (two "
        "bytes), 5 to 7 CM3. 4, 6 and 7 clip to a fixed range.",
        low=1,
        high=7,
    )
    dtype: str = option("", "The type to store.", choices=("float16", "float32", "float64"))
    binary: bool = option(True, "If false, a plain OUT is a text archive.")
    write_num_frames: str = option("", "Also write each utterance's number of frames here.")
    write_utt2dur: str = option("", "Also write each utterance's duration in seconds here.")


@group
class ExtractionOutput(OutputOptions):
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
JOB_GROUPS = InputOptions, ExtractionOutput, ManifestOptions  # as in `Settings`


@dataclass(frozen=True, kw_only=True)
class RunFlags:
    """The keywords that all jobs share."""

    jobs: int | None = None
    skip_bad: int | str | None = None
    rejects: Name | None = None
    allow_commands: bool = False
    command_timeout: float | None = None
    no_sync: bool = False
    progress: Callable[[int, int | None], None] | None = None


@dataclass(frozen=True)
class Settings:
    base: str
    features: FeatureOptions
    inputs: InputOptions
    output: ExtractionOutput
    manifests: ManifestOptions = _USUAL_NAMES

    def as_config(self) -> str:
        """It gives featkit these features again, and Kaldi accepts it if it has such features."""
        lines = []
        for link in (x for x in self.features.links if x.table and not x.table.is_in_files):
            cause = f"the table of {link.name} is from a pipe, so no config can record it"
            raise UsageError(cause, "Put it in a file.")
        for own, name, field in self._declared():
            value, rules = getattr(own, name), field.metadata
            for item in value if field.type is Texts else [value]:
                line = f"{flag(name)}={spell(item)}"
                if "#" in line or "\n" in line:
                    raise UsageError(f"a config cannot hold {line!r}", "Rename the file.")
                if item != "" and not (rules["if_set"] and item == field.default):
                    in_kaldi = rules["in_kaldi"] and item not in (None, "mix", "each")
                    is_plain = in_kaldi and name not in self.features.kaldi_lacks
                    lines.append(line if is_plain else OURS + line)
        return "".join(f"{line}\n" for line in lines)

    def _declared(self) -> Iterator[tuple[Options, str, Option]]:
        for own in (self.features, self.inputs, self.manifests):
            yield from ((own, name, field) for name, field in own.fields().items())

    def of_front_end(self) -> "Settings":
        """Without what only picks and cuts a corpus's utterances, or stores them."""
        inputs = InputOptions(channel=-1 if self.inputs.channel == "each" else self.inputs.channel)
        return Settings(self.base, self.features, inputs, ExtractionOutput())


class Text(str):
    """The name of a config that is at hand, and in no file."""

    text: str


def config_at_hand(name: str, text: str) -> Text:
    (config := Text(name)).text = text
    return config


def fields_of(kind: str) -> dict[str, Option]:
    return KINDS[kind].fields() | {k: x for own in JOB_GROUPS for k, x in own.fields().items()}


def _unknown(name: str, fields: Mapping[str, Option]) -> OptionError:
    error = unknown_option(name, fields)
    if kinds := [kind for kind, options in KINDS.items() if name in options.fields()]:
        error.hint = f"It is an option of featkit {kinds[0]}."
    return error


def resolve(
    preset: str | None,
    configs: Sequence[str],
    given: Mapping[str, object],
    inputs: Inputs,
    *,
    allow_commands: bool,
    kind: str = "fbank",
    model: tuple[str, Mapping[str, object]] | None = None,
) -> Settings:
    """`given` beats the configs, which beat the preset, or a model's name and values in its place.

    A config alone means Kaldi's defaults.
    """
    fields = fields_of(kind)
    for name in given.keys() - fields:
        raise _unknown(name, fields)
    configs = [config for config in configs if config]
    base = preset or ("kaldi" if configs else "featkit")
    base, defaults = (f"from {model[0]}", model[1]) if model else (base, preset_values(kind, base))
    from_configs, places = _read_configs(configs, fields, inputs, allow_commands)
    own = KINDS[kind].fields()
    if_set = {name: field.default for name, field in own.items() if field.metadata["if_set"]}
    for config, layer in zip(configs, from_configs, strict=True):
        if own.keys() - if_set <= layer.keys():  # It was printed, and is a whole front end.
            base = f"from {config}" if layer.keys() & if_set else base
            layer |= if_set | layer
    values = overlay(defaults, *from_configs, given)
    try:
        values["then"] = convert(fields["then"], values.get("then"))
        if values["then"] or str(values.get("pitch_options", "")):
            values |= _with_files_read(values, inputs, allow_commands)
        groups = (x.picked(values) for x in JOB_GROUPS)
        settings = Settings(base, KINDS[kind].picked(values), *groups)  # type: ignore[arg-type]
        _check_together(settings)
    except OptionError as error:
        in_config = [places[name] for name in error.names if name in places]
        in_config += [model[0]] if model else []
        if in_config and given.keys().isdisjoint(error.names):
            raise of_config(DataError(f"{in_config[0]}: {error.message}", error.hint)) from None
        raise
    return settings


def _with_files_read(
    values: Mapping[str, object], inputs: Inputs, allow_commands: bool
) -> dict[str, object]:
    from featkit._features.then.links import linked, pitch_values  # Most runs need none of it.
    from featkit._options.command_line import spelled
    from featkit._run.then import StepFiles
    from featkit._tables.values import Policy

    files = StepFiles(inputs, Policy(allow_commands=allow_commands))
    texts = values["then"]
    assert isinstance(texts, tuple)
    pitch = pitch_values(str(values.get("pitch_options", "")), files)
    return {"then": linked(texts, files), "pitch_options": " ".join(spelled(pitch))}


def _read_configs(
    configs: Sequence[str], fields: Mapping[str, Option], inputs: Inputs, allow_commands: bool
) -> tuple[list[dict[str, object]], dict[str, str]]:
    layers, places, problems = [], {}, Problems()
    for config in configs:
        layers.append(values := dict[str, Any]())
        for name, text, place in read_config(config, inputs, problems, _recorded(config, inputs)):
            try:
                if name == "config":
                    raise UsageError("a config cannot name another", "Give --config twice.")
                if name not in fields:
                    raise _unknown(name, fields)
                if not text and is_boolean(fields[name]):
                    text = "true"
                if text is None:
                    raise UsageError(f"{flag(name)} needs a value", f"Write {flag(name)}=VALUE.")
                if not allow_commands and _runs_command(name, text):
                    raise UsageError(f"{flag(name)} names a command", NO_COMMANDS)
                value, places[name] = convert(fields[name], text), place
                values[name] = values.get(name, ()) + value if fields[name].type is Texts else value
            except UsageError as error:
                problems.add(f"{place}: {error.message}", error.hint)
        if problems.count and config.lower().endswith((".json", ".yaml", ".yml")):
            hint = "If it is a model's, use --model or from_model."
            raise DataError(f"{config} is no Kaldi config", hint)
    try:
        problems.refuse_any()
    except DataError as error:
        raise of_config(error) from None
    return layers, places


def _recorded(config: str, inputs: Inputs) -> str | None:
    if isinstance(config, Text):
        return config.text
    if not os.path.isdir(config):
        return None
    from featkit._run.front_ends import recorded_in  # --help does without NumPy.

    return recorded_in(config, inputs).config


def _runs_command(name: str, text: str) -> bool:
    if name in ("then", "pitch_options"):
        return "|" in text
    if name.startswith("write_"):
        return output_command(parse_write(text).name) is not None
    return input_command(parse_read(text).name) is not None


def _check_together(settings: Settings) -> None:
    from featkit._features.pipeline import make_pipeline  # --help does without NumPy.

    if settings.output.output_format == "htk":
        raise OptionError(
            "--output-format=htk is not supported: HTK features do not go in an archive",
            "Drop the option, and name the output htk:DIR.",
            ["output_format"],
        )
    _check_inputs(settings.inputs, settings.output)
    features = settings.features
    if 0 < features.pad_to < settings.inputs.chunk:
        cause = f"--chunk is longer than the window of {features.pad_to:g} s"
        raise OptionError(cause, "Shorten it, or use --pad-to 0.", ["chunk", "pad_to"])
    if settings.output.write_cuts and not all(link.step.is_counted for link in features.links):
        cause = "only the voiced frames are left, which would not fit the times of a cut"
        raise OptionError(cause, "Drop --write-cuts.", ["then", "write_cuts"])
    if settings.inputs.vtln_map and not isinstance(features, MelOptions):
        raise OptionError(f"{features.name} has no mel filters for --vtln-map", "", ["vtln_map"])
    if features.sample_frequency:
        make_pipeline(features, features.sample_frequency)
    elif isinstance(features, MelOptions) and 0 < features.high_freq <= features.low_freq:
        raise OptionError("--high-freq must be above --low-freq", "", ["high_freq", "low_freq"])
    else:
        for name in ("frame_length", "frame_shift"):
            if getattr(features, name) < 0.125:  # Two samples at 16 kHz: seconds were meant.
                raise OptionError(f"{flag(name)} is too small", "It is in milliseconds.", [name])
        if pitch := features if isinstance(features, PitchOptions) else features.pitch:
            make_pipeline(pitch, pitch.sample_frequency or pitch.resample_frequency)


def _check_inputs(inputs: InputOptions, output: ExtractionOutput) -> None:
    if inputs.utt2spk and not (inputs.vtln_map or output.write_utt2spk or output.write_cuts):
        cause = "--utt2spk is only for --vtln-map, --write-utt2spk and --write-cuts"
        hint = "Add one of those, or drop it. That of a step goes inside the quotes of --then."
        raise OptionError(cause, hint, ["utt2spk"])
    if inputs.text and not (output.write_text or output.write_cuts):
        cause = "--text is only for --write-text and --write-cuts"
        raise OptionError(cause, "Add one of those, or drop it.", ["text"])
    if inputs.chunk and output.write_text:
        cause = "a transcript would not fit the pieces of --chunk"
        raise OptionError(cause, "Drop --write-text.", ["chunk", "write_text"])
    if len(set(inputs.speed)) < len(inputs.speed) or any(round(x, 3) != x for x in inputs.speed):
        cause = (
            f"--speed must be different factors of up to three decimals, not {spell(inputs.speed)}"
        )
        raise OptionError(cause, "For example: --speed 0.9,1,1.1.", ["speed"])
