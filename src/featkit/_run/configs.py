"""From a preset, configs and flags to the settings of a job, checked together."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from featkit._errors import DataError, UsageError, of_config
from featkit._features.kinds import KINDS, FeatureOptions, PitchOptions
from featkit._features.options import MelOptions
from featkit._features.presets import overlay, preset_values
from featkit._options.config import read_config
from featkit._options.declare import (
    Option,
    OptionError,
    Texts,
    convert,
    flag,
    is_boolean,
    spell,
    unknown_option,
)
from featkit._run.settings import JOB_GROUPS, ExtractionOutput, InputOptions, Settings, fields_of
from featkit._streams.inputs import Inputs
from featkit._streams.lines import Problems
from featkit._streams.names import input_command, output_command, parse_read, parse_write
from featkit._streams.permission import HOW_TO_ALLOW, AllowCommands, may_run


class Text(str):
    """The name of a config that is at hand, and in no file."""

    text: str


def config_at_hand(name: str, text: str) -> Text:
    (config := Text(name)).text = text
    return config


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
    allow_commands: AllowCommands,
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
    is_channel_chosen = "channel" in given
    for config, layer in zip(configs, from_configs, strict=True):
        if own.keys() - if_set <= layer.keys():  # It was printed, and is a whole front end.
            base = f"from {config}" if layer.keys() & if_set else base
            layer |= if_set | layer
        else:
            is_channel_chosen |= "channel" in layer
    values = overlay(defaults, *from_configs, given)
    try:
        values["then"] = convert(fields["then"], values.get("then"))
        if values["then"] or str(values.get("pitch_options", "")):
            # A list that a config names is trusted no more than the config.
            is_typed = "then" not in places
            allowed = may_run(allow_commands, is_in_list=is_typed)
            values |= _with_files_read(values, inputs, allowed)
        groups = (x.picked(values) for x in JOB_GROUPS)
        settings = Settings(base, KINDS[kind].picked(values), *groups)  # type: ignore[arg-type]
        _check_together(settings)
        if not any(isinstance(config, Text) for config in configs):  # What is stored must open.
            _check_vad(settings.features)
    except OptionError as error:
        in_config = [places[name] for name in error.names if name in places]
        in_config += [model[0]] if model else []
        if in_config and given.keys().isdisjoint(error.names):
            raise of_config(DataError(f"{in_config[0]}: {error.message}", error.hint)) from None
        raise
    return replace(settings, is_channel_chosen=is_channel_chosen)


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
    configs: Sequence[str],
    fields: Mapping[str, Option],
    inputs: Inputs,
    allow_commands: AllowCommands,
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
                if _runs_command(name, text) and not may_run(allow_commands, is_in_list=False):
                    raise UsageError(f"{flag(name)} names a shell command", HOW_TO_ALLOW)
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
        return _migrated(config.text)
    if not os.path.isdir(config):
        return None
    from featkit._run.front_ends import recorded_in  # --help does without NumPy.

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


def _check_vad(features: FeatureOptions) -> None:
    for options in filter(None, (link.vad_options for link in features.links)):
        from featkit._features.then.voicing import refuse_unless_energy  # It needs NumPy.

        refuse_unless_energy(features, options)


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
