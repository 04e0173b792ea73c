"""From a preset, configs and flags to the settings of a job, checked together."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from featkit._errors import DataError, UsageError, keep_flag_spelling
from featkit._frontend.kinds import FEATURE_KINDS, FeatureOptions, PitchOptions, unknown_kind_error
from featkit._frontend.options import MelOptions
from featkit._frontend.presets import overlay, preset_values
from featkit._frontend.settings import (
    JOB_GROUPS,
    ExtractionOutputOptions,
    ExtractionSettings,
    InputOptions,
    JobOptions,
    extraction_fields,
)
from featkit._io.inputs import Inputs
from featkit._io.permission import ALLOW_COMMANDS_HINT, AllowCommands, may_run_command
from featkit._io.specifiers import (
    PathName,
    input_command,
    optional_name,
    output_command,
    parse_rspecifier,
    parse_wspecifier,
)
from featkit._io.text import InputProblems
from featkit._options.config import read_config
from featkit._options.declare import (
    OptionError,
    OptionField,
    TextList,
    as_flag,
    format_option_value,
    is_boolean,
    parse_option_value,
    pop_fields,
    unknown_option_error,
)


class InlineConfig(str):
    """The name of a config that is at hand, and in no file."""

    text: str


def inline_config(name: str, text: str) -> InlineConfig:
    (config := InlineConfig(name)).text = text
    return config


def _unknown(name: str, fields: Mapping[str, OptionField]) -> OptionError:
    error = unknown_option_error(name, fields)
    if kinds := [kind for kind, options in FEATURE_KINDS.items() if name in options.fields()]:
        error.hint = f"It is an option of featkit {kinds[0]}."
    return error


def resolve(
    preset: str | None,
    configs: Sequence[str],
    given: Mapping[str, object],
    inputs: Inputs,
    *,
    allow_commands: AllowCommands,
    kind: str = "fbank",
    model: tuple[str, Mapping[str, object]] | None = None,
) -> ExtractionSettings:
    """`given` beats the configs, which beat the preset, or a model's name and values in its place.

    A config alone means Kaldi's defaults.
    """
    fields = extraction_fields(kind)
    for name in given.keys() - fields:
        raise _unknown(name, fields)
    configs = [config for config in configs if config]
    base = preset or ("kaldi" if configs else "featkit")
    base, defaults = (f"from {model[0]}", model[1]) if model else (base, preset_values(kind, base))
    from_configs, places = _read_configs(configs, fields, inputs, allow_commands)
    own = FEATURE_KINDS[kind].fields()
    if_set = {name: field.default for name, field in own.items() if field.metadata["if_set"]}
    is_channel_chosen = "channel" in given
    for config, layer in zip(configs, from_configs, strict=True):
        if own.keys() - if_set <= layer.keys():  # It was printed, and is a whole front end.
            base = f"from {config}" if layer.keys() & if_set else base
            layer |= if_set | layer
        else:
            is_channel_chosen |= "channel" in layer
    values = overlay(defaults, *from_configs, given)
    try:
        values["then"] = parse_option_value(fields["then"], values.get("then"))
        if values["then"] or str(values.get("pitch_options", "")):
            # A list that a config names is trusted no more than the config.
            is_typed = "then" not in places
            allowed = may_run_command(allow_commands, is_in_list=is_typed)
            values |= _with_files_read(values, inputs, allowed)
        groups = (x.picked(values) for x in JOB_GROUPS)
        settings = ExtractionSettings(base, FEATURE_KINDS[kind].picked(values), *groups)  # type: ignore[arg-type]
        _check_together(settings)
        if not any(
            isinstance(config, InlineConfig) for config in configs
        ):  # What is stored must open.
            _check_vad(settings.features)
    except OptionError as error:
        in_config = [places[name] for name in error.names if name in places]
        in_config += [model[0]] if model else []
        if in_config and given.keys().isdisjoint(error.names):
            raise keep_flag_spelling(
                DataError(f"{in_config[0]}: {error.message}", error.hint)
            ) from None
        raise
    return replace(settings, is_channel_chosen=is_channel_chosen)


def _with_files_read(
    values: Mapping[str, object], inputs: Inputs, allow_commands: bool
) -> dict[str, object]:
    from featkit._frontend.steps.files import StepFiles
    from featkit._frontend.steps.parsing import (
        parse_pitch_options,  # Most runs need none of it.
        parse_steps,
    )
    from featkit._options.config import format_flags
    from featkit._tables.formats.registry import ReadPolicy

    files = StepFiles(inputs, ReadPolicy(allow_commands=allow_commands))
    texts = values["then"]
    assert isinstance(texts, tuple)
    pitch = parse_pitch_options(str(values.get("pitch_options", "")), files)
    return {"then": parse_steps(texts, files), "pitch_options": " ".join(format_flags(pitch))}


def _read_configs(
    configs: Sequence[str],
    fields: Mapping[str, OptionField],
    inputs: Inputs,
    allow_commands: AllowCommands,
) -> tuple[list[dict[str, object]], dict[str, str]]:
    layers, places, problems = [], {}, InputProblems()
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
                    raise UsageError(
                        f"{as_flag(name)} needs a value", f"Write {as_flag(name)}=VALUE."
                    )
                if _runs_command(name, text) and not may_run_command(
                    allow_commands, is_in_list=False
                ):
                    raise UsageError(f"{as_flag(name)} names a shell command", ALLOW_COMMANDS_HINT)
                value, places[name] = parse_option_value(fields[name], text), place
                values[name] = (
                    values.get(name, ()) + value if fields[name].type is TextList else value
                )
            except UsageError as error:
                problems.add(f"{place}: {error.message}", error.hint)
        if problems.count and config.lower().endswith((".json", ".yaml", ".yml")):
            hint = "If it is a model's, use --model or from_model."
            raise DataError(f"{config} is no Kaldi config", hint)
    try:
        problems.raise_if_any()
    except DataError as error:
        raise keep_flag_spelling(error) from None
    return layers, places


def _recorded(config: str, inputs: Inputs) -> str | None:
    if isinstance(config, InlineConfig):
        return _migrated(config.text)
    if not os.path.isdir(config):
        return None
    from featkit._frontend.stored import recorded_in  # --help does without NumPy.

    return _migrated(recorded_in(config, inputs).config)


def _migrated(stored: str) -> str:
    """Stored front ends may have `select-feats 2:5`, which meant 2-5 and is now refused."""
    if "select-feats" not in stored:  # This spares most runs the pattern.
        return stored
    return re.sub(r"(?<=--then=select-feats ).*", lambda found: found[0].replace(":", "-"), stored)


def _runs_command(name: str, text: str) -> bool:
    if name in ("then", "pitch_options"):
        return "|" in text
    if name.startswith("write_"):
        return output_command(parse_wspecifier(text).name) is not None
    return input_command(parse_rspecifier(text).name) is not None


def _check_together(settings: ExtractionSettings) -> None:
    from featkit._frontend.pipeline import make_pipeline  # --help does without NumPy.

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
                raise OptionError(f"{as_flag(name)} is too small", "It is in milliseconds.", [name])
        if pitch := features if isinstance(features, PitchOptions) else features.pitch:
            make_pipeline(pitch, pitch.sample_frequency or pitch.resample_frequency)


def _check_vad(features: FeatureOptions) -> None:
    for options in filter(None, (link.vad_options for link in features.links)):
        from featkit._frontend.steps.voicing import require_energy_column  # It needs NumPy.

        require_energy_column(features, options)


def _check_inputs(inputs: InputOptions, output: ExtractionOutputOptions) -> None:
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
        cause = f"--speed must be different factors of up to three decimals, not {format_option_value(inputs.speed)}"
        raise OptionError(cause, "For example: --speed 0.9,1,1.1.", ["speed"])


# MERGED: What every extraction is asked for, and what it answers.


if TYPE_CHECKING:
    from featkit._run.run import Run


def _names(names: PathName | Sequence[PathName] | None) -> list[str]:
    listed = [names] if isinstance(names, str | os.PathLike) else names or ()
    return [os.fspath(name) for name in listed]


class FrontEndOptions:
    """The keywords that choose a front end. None is checked here, since no output is open yet.

    With no `kind`, the model or the config tells it.
    """

    applies_statistics = True  # those that a model brings along
    allow_commands: AllowCommands = False

    def __init__(
        self,
        kind: str | None,
        /,
        *,
        preset: str | None = None,
        model: PathName | None = None,
        config: PathName | Sequence[PathName] | None = None,
        global_cmvn: PathName | None = None,
        pitch_config: PathName | Sequence[PathName] | None = None,
        **options: Any,
    ) -> None:
        self._kind, self._preset, self._options = kind, preset, options
        self._model, self._statistics = optional_name(model), optional_name(global_cmvn)
        self.configs = _names(config)
        if configs := [shlex.quote(f"--config={name}") for name in _names(pitch_config) if name]:
            options["pitch_options"] = " ".join([*configs, str(options.get("pitch_options", ""))])
        named: dict[str, object] = {
            "preset": preset,
            "model": model,
            "config": self.configs or None,
        }
        named |= {"global_cmvn": global_cmvn, "features": kind}
        self.given = [name for name, value in named.items() if value is not None] + list(options)

    def add(self, **options: Any) -> None:
        self._options |= options

    def settings(self, inputs: Inputs) -> ExtractionSettings:
        if "" in (self._model, self._statistics):
            raise UsageError("--model or --global-cmvn is an empty name", "Is a variable not set?")
        kind, statistics, model = self._kind, self._statistics, None
        if self._model:
            from featkit._frontend.models.reader import read_model  # Most runs need none of these.

            if self._preset:
                raise UsageError("--preset and --model both choose the front end", "Give one.")
            wants_statistics = self.applies_statistics and not statistics
            values, own, beside = read_model(self._model, inputs, with_statistics=wants_statistics)
            if (kind := kind or own) != own:
                raise UsageError(f"{self._model} takes {own}, not {kind}", f"Run featkit {own}.")
            if input_command(beside) is not None:  # The toolkit itself would only open a file.
                cause = f"{self._model} names a shell command as its file of CMVN"
                raise DataError(cause, "Give the file with --global-cmvn.")
            model, statistics = (self._model, values), statistics or beside
        if kind is None:
            from featkit._frontend.stored import guess_feature_kind

            kind = guess_feature_kind(self.configs, inputs)
        if kind not in FEATURE_KINDS:
            raise unknown_kind_error(kind)
        given = self._preset, self.configs, self._options, inputs
        settings = resolve(*given, allow_commands=self.allow_commands, kind=kind, model=model)
        if not statistics:
            return settings
        from featkit._frontend.stored import with_global_cmvn

        return replace(settings, features=with_global_cmvn(settings.features, statistics, inputs))


def named_front_end(inputs: Inputs, **names: Any) -> ExtractionSettings | None:
    """For a command on stored features, which may be told what they came from."""
    return choice.settings(inputs) if (choice := FrontEndOptions(None, **names)).given else None


class Request(FrontEndOptions):
    """All the keywords of an extraction."""

    def __init__(
        self,
        kind: str | None,
        /,
        *,
        device: str = "auto",
        backend: str = "auto",
        parts: int | None = None,
        part: int | None = None,
        scheduler: str | None = None,
        **options: Any,
    ) -> None:
        self.flags = JobOptions(**pop_fields(options, JobOptions))
        super().__init__(kind, **options)
        self.device, self.backend, self.allow_commands = device, backend, self.flags.allow_commands
        self.parts, self.part, self.scheduler = parts, part, scheduler

    @property
    def is_in_parts(self) -> bool:
        return {self.parts, self.part, self.scheduler} != {None}


def summary_fields(run: "Run", settings: ExtractionSettings) -> dict[str, Any]:
    """Those of a Summary that do not depend on where the work was done."""
    rate = settings.features.sample_frequency
    return run.counts() | {
        "audio_seconds": run.seconds,
        "jobs": run.pool.threads,
        "preset": settings.base,
        "sample_rates": (rate,) if rate else tuple(sorted(run.rates)),
        "resampled": run.utterances - run.rates[rate] if rate else 0,
        "resampler": settings.features.resampler,
        "mixed_down": run.mixed,
        "other_files": tuple(sorted(run.other_files.items(), key=lambda x: (-x[1], x[0]))),
    }


def warn_of_mixed_rates(run: "Run", settings: ExtractionSettings) -> None:
    if len(run.rates) > 1 and settings.features.sample_frequency is None:
        counts = ", ".join(f"{count} at {rate} Hz" for rate, count in run.rates.most_common())
        run.warnings.once(
            "rates",
            f"mixed sample rates, so a column does not mean one frequency: {counts}. "
            "To resample, give --sample-frequency with --allow-downsample or --allow-upsample.",
        )
