"""The resolver: from keywords, flags, configs, a model and a preset to checked settings.

The commands, `FrontEnd` and the datasets all come through `FrontEndOptions.resolve`. It lays the
sources over one another, and each beats those before it:

1. The preset, or else the front end that `--model` describes. With neither, a config starts from
   Kaldi's defaults, so that it means what it means to Kaldi.
2. The configs, in the order given.
3. The flags or keywords.

Then it checks the values together. An error points to the line of the config that set the option.

`featkit --help` imports this module, so NumPy and what only some jobs need are imported late.
"""

import copy
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from featkit._errors import DataError, UsageError, declare_keywords, keep_flag_spelling
from featkit._frontend.kinds import (
    FEATURE_KINDS,
    FeatureOptions,
    PitchOptions,
    parse_pitch_options,
    unknown_kind_error,
)
from featkit._frontend.options import MelOptions
from featkit._frontend.presets import OptionValues, overlay, preset_values
from featkit._frontend.settings import ExtractionSettings, extraction_fields, make_pipeline
from featkit._io.inputs import Inputs
from featkit._io.permission import AllowCommands, may_run_command
from featkit._io.specifiers import PathName, input_command, optional_name
from featkit._io.text import InputProblems
from featkit._options.config import ConfigValues, format_flags, interpret_config, read_config
from featkit._options.declare import (
    OptionError,
    OptionField,
    as_flag,
    format_option_value,
    parse_option_value,
    unknown_option_error,
)
from featkit._options.job import (
    ExtractionOutputOptions,
    InputOptions,
    ManifestOptions,
)

if TYPE_CHECKING:
    from featkit._frontend.models.section import ModelFrontEnd
    from featkit._frontend.recorded import RecordedFrontEnd

# Options that only one kind has. PLP comes first, since it has the options of MFCC too.
_TELLTALE_OPTIONS = {
    "plp": {"lpc_order", "compress_factor", "cepstral_scale"},
    "mfcc": {"num_ceps", "cepstral_lifter"},
    "spectrogram": {"return_raw_fft"},
    "pitch": {"min_f0", "max_f0"},
}
_SHORTEST_FRAME_MS = 0.125  # two samples at 16 kHz. Below that, the user meant seconds.


class InlineConfig(str):
    """A config that featkit stored, such as in a pickle, and that is in no file of its own.

    It stands wherever a config's path may. The string is the name that messages give it.
    """

    text: str


def inline_config(name: str, text: str) -> InlineConfig:
    config = InlineConfig(name)
    config.text = text
    return config


class FrontEndOptions:
    """The keywords that choose a front end, as the user gave them.

    `kind` is a key of `FEATURE_KINDS`, or None to let the model or the config tell. `options` are
    fields of that kind, or of the job's input and output.

    Nothing is read or checked before `resolve`. A job opens its outputs first, so that a program
    that waits on one of them sees the job end even if an option is wrong.
    """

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
        self._kind = kind
        self._preset = preset
        # In Python, the model may also be a feature extractor of transformers, or its processor.
        extractor = getattr(model, "feature_extractor", model)
        self._extractor: Any = extractor if hasattr(extractor, "to_dict") else None
        self._model = type(extractor).__name__ if self._extractor else optional_name(model)
        self._global_cmvn = optional_name(global_cmvn)
        self.configs = _as_paths(config)

        # --pitch-config=X is short for --pitch-options=--config=X.
        pitch_flags = [shlex.quote(f"--config={path}") for path in _as_paths(pitch_config) if path]
        if pitch_flags:
            pitch_flags.append(str(options.get("pitch_options", "")))
            options["pitch_options"] = " ".join(pitch_flags)
        self._options: OptionValues = options

        sources = {
            "preset": preset,
            "model": model,
            "config": self.configs or None,
            "global_cmvn": global_cmvn,
            "features": kind,
        }
        # The names of the keywords, for a command that has to refuse some of them.
        self.given = [name for name, value in sources.items() if value is not None] + list(options)

    def with_options(self, **options: object) -> Self:
        """A copy with more options. They do not count as `given` by the user."""
        extended = copy.copy(self)
        extended._options = self._options | options
        return extended

    def resolve(
        self,
        inputs: Inputs,
        *,
        allow_commands: AllowCommands = False,
        with_model_cmvn: bool = True,
        stores_notes: bool = False,
    ) -> ExtractionSettings:
        """Read the files that the options name, and return the checked settings.

        `with_model_cmvn` says whether to apply the global CMVN that a model brings along.
        `stores_notes` says whether OUT itself holds text and speakers.
        """
        if "" in (self._model, self._global_cmvn):
            raise UsageError("--model or --global-cmvn is an empty name", "Is a variable not set?")
        model = self._read_model(inputs, with_cmvn=with_model_cmvn and not self._global_cmvn)
        kind = model.kind if model else self._kind
        if kind is None:
            kind = _guess_kind(self.configs, inputs)
        if kind not in FEATURE_KINDS:
            raise unknown_kind_error(kind)
        settings = self._merge(kind, model, inputs, allow_commands, stores_notes)
        if statistics := self._global_cmvn or (model and model.cmvn_file):
            from featkit._frontend.global_cmvn import with_global_cmvn

            features = with_global_cmvn(settings.features, statistics, inputs)
            return replace(settings, features=features)
        return settings

    def _read_model(self, inputs: Inputs, *, with_cmvn: bool) -> "ModelFrontEnd | None":
        if not self._model:
            return None
        if self._preset:
            raise UsageError("--preset and --model both choose the front end", "Give one.")
        from featkit._frontend.models.reader import read_extractor, read_model

        if self._extractor:
            model = read_extractor(self._extractor)
        else:
            model = read_model(self._model, inputs, with_cmvn=with_cmvn)
        if self._kind and self._kind != model.kind:
            cause = f"{self._model} takes {model.kind}, not {self._kind}"
            raise UsageError(cause, f"Run featkit {model.kind}.")
        if input_command(model.cmvn_file) is not None:  # The toolkit would only open a file.
            cause = f"{self._model} names a shell command as its file of CMVN"
            raise DataError(cause, "Give the file with --global-cmvn.")
        return model

    def _merge(
        self,
        kind: str,
        model: "ModelFrontEnd | None",
        inputs: Inputs,
        allow_commands: AllowCommands,
        stores_notes: bool,
    ) -> ExtractionSettings:
        """Lay the keywords over the configs, and those over the model or the preset."""
        fields = extraction_fields(kind)
        if unknown := self._options.keys() - fields:
            raise _unknown_option_error(unknown.pop(), fields)
        paths = [path for path in self.configs if path]
        if model:
            base, base_values = f"from {self._model}", model.values
        else:
            base = self._preset or ("kaldi" if paths else "featkit")
            base_values = preset_values(kind, base)

        layers = [base_values]
        places: dict[str, str] = {}
        is_channel_chosen = "channel" in self._options
        feature_fields = FEATURE_KINDS[kind].fields()
        # A printed config leaves these out where they have their defaults, and has all others.
        omitted = {name: x.default for name, x in feature_fields.items() if x.metadata["if_set"]}
        configs = _read_configs(paths, fields, inputs, allow_commands)
        for path, config in zip(paths, configs, strict=True):
            places |= config.places
            is_printed = feature_fields.keys() - omitted <= config.values.keys()
            if is_printed:  # It is a whole front end, so nothing beneath it may show through.
                layers.append(omitted | config.values)
                if config.values.keys() & omitted:
                    base = f"from {path}"
            else:
                layers.append(config.values)
                is_channel_chosen |= "channel" in config.values
        values = overlay(*layers, self._options)

        try:
            # A list that a config names is trusted no more than that config.
            may_run = may_run_command(allow_commands, is_in_list="then" not in places)
            values |= _read_step_files(values, fields["then"], inputs, may_run)
            settings = ExtractionSettings(
                base,
                FEATURE_KINDS[kind].from_matching(values),
                InputOptions.from_matching(values),
                ExtractionOutputOptions.from_matching(values),
                ManifestOptions.from_matching(values),
                is_channel_chosen,
            )
            _check_job(settings, stores_notes)
            _check_frames(settings.features)
            # A front end that was stored before this check existed must still open.
            if not any(isinstance(path, InlineConfig) for path in paths):
                _check_vad_steps(settings.features)
        except OptionError as error:
            raise self._blame(error, places) from None
        return settings

    def _blame(self, error: OptionError, places: Mapping[str, str]) -> DataError | OptionError:
        """Point to the config's line or the model that set a bad option, unless a keyword did."""
        set_in_configs = [places[name] for name in error.names if name in places]
        place = set_in_configs[0] if set_in_configs else self._model
        if not place or not self._options.keys().isdisjoint(error.names):
            return error
        return keep_flag_spelling(DataError(f"{place}: {error.message}", error.hint))


declare_keywords(["features", "preset", "model", "config", "global_cmvn", "pitch_config"])


def named_front_end(inputs: Inputs, **keywords: Any) -> ExtractionSettings | None:
    """The front end that stored features are said to come from, if any keyword names one."""
    options = FrontEndOptions(None, **keywords)
    return options.resolve(inputs) if options.given else None


def _as_paths(paths: PathName | Sequence[PathName] | None) -> list[str]:
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    return [os.fspath(path) for path in paths or ()]


def _unknown_option_error(name: str, known: Collection[str]) -> OptionError:
    error = unknown_option_error(name, known)
    if kinds := [kind for kind, options in FEATURE_KINDS.items() if name in options.fields()]:
        error.hint = f"It is an option of featkit {kinds[0]}."
    return error


# Reading configs, and the files that steps name


def _guess_kind(configs: Sequence[str], inputs: Inputs) -> str:
    """Tell the kind of features from the configs: by their options, or else by their names.

    A recipe's conf/mfcc.conf often has no option that only MFCC has.
    """
    for path in configs:
        if os.path.isdir(path):
            return _recorded_in(path, inputs).features
        if not os.path.isfile(path):  # A pipe can be read only once.
            continue
        names = {line.name for line in read_config(path, inputs, InputProblems())}
        # Only fbank has --use-power, whatever the file is called.
        file_name = "" if "use_power" in names else os.path.basename(path).lower()
        by_name = "mfcc" if "mfcc" in file_name else file_name.removesuffix(".conf")
        by_options = [kind for kind, telltale in _TELLTALE_OPTIONS.items() if names & telltale]
        if by_name == "plp" and by_options[:1] == ["mfcc"]:
            return "plp"
        if by_options:
            return by_options[0]
        if by_name in _TELLTALE_OPTIONS:
            return by_name
    return "fbank"


def _read_configs(
    paths: Sequence[str],
    fields: Mapping[str, OptionField],
    inputs: Inputs,
    allow_commands: AllowCommands,
) -> list[ConfigValues]:
    """Read all the configs, and report their bad lines together."""
    problems = InputProblems()
    may_run = may_run_command(allow_commands, is_in_list=False)
    configs = []
    for path in paths:
        lines = read_config(path, inputs, problems, _stored_text(path, inputs))
        config = interpret_config(
            lines,
            fields,
            problems.add,
            may_run_commands=may_run,
            unknown_error=_unknown_option_error,
        )
        configs.append(config)
        if problems.count and path.lower().endswith((".json", ".yaml", ".yml")):
            hint = "If it is a model's, use --model or from_model."
            raise DataError(f"{path} is no Kaldi config", hint)
    try:
        problems.raise_if_any()
    except DataError as error:
        raise keep_flag_spelling(error) from None
    return configs


def _stored_text(path: str, inputs: Inputs) -> str | None:
    """The text of a config that featkit stored, or None if `path` is an ordinary config."""
    if isinstance(path, InlineConfig):
        text = path.text
    elif os.path.isdir(path):
        text = _recorded_in(path, inputs).config
    else:
        return None
    if "select-feats" not in text:  # This spares most runs compiling the pattern.
        return text
    # An earlier release took `select-feats 2:5` for 2-5. A user who writes that now is refused.
    return re.sub(r"(?<=--then=select-feats ).*", lambda match: match[0].replace(":", "-"), text)


def _recorded_in(folder: str, inputs: Inputs) -> "RecordedFrontEnd":
    from featkit._frontend.recorded import recorded_front_end

    recorded = recorded_front_end(folder, inputs)
    if not recorded:
        hint = "fbank --data-dir and pack leave one. For a model, use --model or from_model."
        raise DataError(f"{folder} is a folder with no record of a front end", hint)
    return recorded


def _read_step_files(
    values: OptionValues, then_field: OptionField, inputs: Inputs, may_run_commands: bool
) -> OptionValues:
    """Return `then` and `pitch_options`, with the matrices and configs that they name read in.

    The option classes open no files, so this is done before they are built.
    """
    step_texts = parse_option_value(then_field, values.get("then"))
    assert isinstance(step_texts, tuple)
    pitch_text = str(values.get("pitch_options", ""))
    if not (step_texts or pitch_text):
        return {"then": ()}
    from featkit._frontend.steps.files import StepFiles
    from featkit._frontend.steps.parsing import parse_steps
    from featkit._tables.formats.base import ReadPolicy

    files = StepFiles(inputs, ReadPolicy(allow_commands=may_run_commands))
    pitch_flags = format_flags(parse_pitch_options(pitch_text, files.config))
    return {"then": parse_steps(step_texts, files), "pitch_options": " ".join(pitch_flags)}


# Checks of options from different groups. Those within one kind of features are in kinds.py.


def _check_job(settings: ExtractionSettings, stores_notes: bool) -> None:
    features, inputs, output = settings.features, settings.inputs, settings.output
    if output.output_format == "htk":
        raise OptionError(
            "--output-format=htk is not supported: HTK features do not go in an archive",
            "Drop the option, and name the output htk:DIR.",
            ["output_format"],
        )
    writes_notes = stores_notes or output.write_cuts
    if inputs.utt2spk and not (writes_notes or inputs.vtln_map or output.write_utt2spk):
        cause = "--utt2spk is only for --vtln-map, --write-utt2spk and --write-cuts, or x.parquet"
        hint = "Add one of those, or drop it. That of a step goes inside the quotes of --then."
        raise OptionError(cause, hint, ["utt2spk"])
    if inputs.text and not (writes_notes or output.write_text):
        cause = "--text is only for --write-text and --write-cuts, or x.parquet"
        raise OptionError(cause, "Add one of those, or drop it.", ["text"])
    if inputs.chunk and output.write_text:
        cause = "a transcript would not fit the pieces of --chunk"
        raise OptionError(cause, "Drop --write-text.", ["chunk", "write_text"])
    speeds = inputs.speed
    if len(set(speeds)) < len(speeds) or any(round(speed, 3) != speed for speed in speeds):
        shown = format_option_value(speeds)
        cause = f"--speed must be different factors of up to three decimals, not {shown}"
        raise OptionError(cause, "For example: --speed 0.9,1,1.1.", ["speed"])
    if 0 < features.pad_to < inputs.chunk:
        cause = f"--chunk is longer than the window of {features.pad_to:g} s"
        raise OptionError(cause, "Shorten it, or use --pad-to 0.", ["chunk", "pad_to"])
    if output.write_cuts and not all(parsed.step.is_counted for parsed in features.then_steps):
        cause = "only the voiced frames are left, which would not fit the times of a cut"
        raise OptionError(cause, "Drop --write-cuts.", ["then", "write_cuts"])
    if inputs.vtln_map and not isinstance(features, MelOptions):
        raise OptionError(f"{features.name} has no mel filters for --vtln-map", "", ["vtln_map"])


def _check_frames(features: FeatureOptions) -> None:
    """Refuse impossible frames and filters now, and not when the first file has been read."""
    if features.sample_frequency:
        make_pipeline(features, features.sample_frequency)  # Making it checks everything.
        return
    # Each file brings its own rate, so only what is wrong at every rate can be found.
    if isinstance(features, MelOptions) and 0 < features.high_freq <= features.low_freq:
        raise OptionError("--high-freq must be above --low-freq", "", ["high_freq", "low_freq"])
    for name in ("frame_length", "frame_shift"):
        if getattr(features, name) < _SHORTEST_FRAME_MS:
            raise OptionError(f"{as_flag(name)} is too small", "It is in milliseconds.", [name])
    pitch = features if isinstance(features, PitchOptions) else features.pitch
    if pitch:  # The tracker resamples all audio to a rate of its own.
        make_pipeline(pitch, pitch.sample_frequency or pitch.resample_frequency)


def _check_vad_steps(features: FeatureOptions) -> None:
    for step in features.then_steps:
        if step.vad_options:
            from featkit._frontend.steps.voicing import require_energy_column

            require_energy_column(features, step.vad_options)
