"""`featkit.FrontEnd`, the public face of a `FrontEndSpec`.

The spec decides the numbers. This class adds what a caller in Python needs: it takes files, cells,
arrays, tensors and lists, makes streams and torch modules, and can be compared and pickled.
"""

import math
import numbers
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from featkit._audio.base import ALL_CHANNELS, MIX_CHANNELS
from featkit._engines.plan import Samples
from featkit._engines.under_torch import hidden_from_torch_compile
from featkit._errors import (
    DataError,
    FeatkitError,
    UsageError,
    missing_extra_message,
    with_location,
)
from featkit._frontend import framing
from featkit._frontend.arrays import (
    checked_pipeline,
    features_of_samples,
    keys_for_clips,
    peak_limit_for,
)
from featkit._frontend.kinds import PitchOptions
from featkit._frontend.load_audio import GivenFile, as_given_file, read_file
from featkit._frontend.options import CHOOSE_CHANNEL_HINT, PEAK_NEEDS_ONE_CHANNEL
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.resolver import FrontEndOptions, inline_config
from featkit._frontend.settings import FrontEndSpec
from featkit._frontend.stream import FeatureStream
from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from featkit._io.specifiers import PathName
from featkit._options.declare import as_flag
from featkit._options.job import EXTRACTION_GROUPS
from featkit._options.keywords import explains_type_errors

if TYPE_CHECKING:
    import torch

_JOB_OPTIONS = {name for group in EXTRACTION_GROUPS for name in group.fields()}
_ONLY_FOR_JOBS = _JOB_OPTIONS - {"channel", "segment_rounding"}
_MOST_CACHED_PIPELINES = 64
_PICKLE_VERSION = 2


class FrontEnd:
    """What turns audio into a model's features. It never changes, and any thread may call it.

    `options` are those of `featkit fbank`, with underscores, and they beat the `preset`. With
    `features` of "mfcc", "plp", "spectrogram" or "pitch", they are those of that command.

    >>> import numpy as np, featkit
    >>> front = featkit.FrontEnd("whisper", num_mel_bins=128)
    >>> front(np.zeros(16000, np.float32), sample_rate=16000).shape
    (3000, 128)
    >>> featkit.FrontEnd("parakeet")("clips/spk1-utt1.wav").shape[1]
    80
    """

    __module__ = "featkit"

    @explains_type_errors
    def __init__(self, preset: str = "featkit", *, features: str = "fbank", **options: Any) -> None:
        self._set_up(_resolve(features, options, preset=preset), options)

    @classmethod
    @explains_type_errors
    def from_model(cls, path: Any, **options: Any) -> Self:
        """As `--model`: from a model's folder, its preprocessor_config.json or its YAML.

        `path` may also be a processor or a feature extractor of transformers.
        """
        return cls.__new__(cls)._set_up(_resolve(None, options, model=path), options)

    @classmethod
    @explains_type_errors
    def from_config(cls, path: PathName, *, features: str | None = None, **options: Any) -> Self:
        """From what `--print-config` gave, a Kaldi config, a data directory or a pack."""
        if path == "":
            raise UsageError("the config is an empty name")
        return cls.__new__(cls)._set_up(_resolve(features, options, config=path), options)

    def _set_up(self, spec: FrontEndSpec, given: Collection[str] = ()) -> Self:
        """Fill in a new object. `given` are the names of the caller's own keywords."""
        self._spec = spec
        self._peak_limit = peak_limit_for(spec.features, is_scale_given="sample_scale" in given)
        self._pipelines: dict[float, Pipeline] = {}
        return self

    @property
    def sample_rate(self) -> int | None:
        """The rate that it works at, or None if that is the audio's own."""
        return self._spec.features.sample_frequency

    @property
    def columns(self) -> int:
        """The width of its features."""
        return self._spec.features.columns

    @property
    def frame_rate(self) -> float:
        """Rows of features in a second. Without a rate of its own, as at 16 kHz."""
        return 1 / self._pipeline(None).frame_seconds

    def config(self) -> str:
        """The text that `--print-config` prints, and `from_config` reads from a file."""
        return self._spec.config()

    @hidden_from_torch_compile
    def __call__(
        self,
        audio: Any,
        sample_rate: int | None = None,
        *,
        lengths: Any = None,
        key: str | Sequence[str] = "",
        backend: str = "auto",
    ) -> Any:
        """Features as float32 (frames, columns), or a list of them for a list of `audio`.

        `audio` is a file or a dataset's cell, as for `featkit.load_audio`. Or it is samples, as for
        `featkit.fbank`, which also explains the keywords. Their `sample_rate` is by default the
        front end's, or else 16000.
        """
        if type(audio) is not np.ndarray:  # The commonest input skips these tests.
            if given := as_given_file(audio):
                if lengths is not None:
                    raise UsageError("lengths are for a padded batch, not for a file")
                return self._features_of_file(given, sample_rate, key, backend)
            if lengths is None and _is_list_of_clips(audio):
                return self._features_of_each(audio, sample_rate, key, backend)
        pipeline = self._pipeline(sample_rate)
        return features_of_samples(audio, lengths, pipeline, key, self._peak_limit, backend)

    def _features_of_each(
        self,
        clips: Sequence[object],
        sample_rate: int | None,
        key: str | Sequence[str],
        backend: str,
    ) -> list[Any]:
        keys = keys_for_clips(key, len(clips), numbered=True)
        matrices = []
        for number, (clip, clip_key) in enumerate(zip(clips, keys, strict=True)):
            try:
                matrices.append(self(clip, sample_rate, key=clip_key, backend=backend))
            except FeatkitError as error:
                raise type(error)(f"item {number}: {error.message}", error.hint) from None
        return matrices

    def _features_of_file(
        self,
        given: GivenFile,
        stated_rate: int | None,
        key: str | Sequence[str],
        backend: str,
    ) -> Any:
        name = given.name
        samples, rate = self._read(given)
        if stated_rate not in (None, rate):
            cause = f"{name} is at {rate} Hz, but sample_rate is {stated_rate}"
            raise UsageError(cause, "Drop it.")
        try:  # A file says what its scale is, so no peak is too high.
            return features_of_samples(samples, None, self._pipeline(rate), key, math.inf, backend)
        except DataError as error:
            raise (error if isinstance(given.file, bytes) else with_location(error, name)) from None

    def _read(self, given: GivenFile) -> tuple[Samples, int]:
        """The samples of this front end's channel of a file, and their rate."""
        channel = MIX_CHANNELS if isinstance(self._spec.channel, str) else self._spec.channel
        if channel != -1 or not self._spec.features.normalize_peak:
            return read_file(given, channel, stacklevel=7)
        samples, rate = read_file(given, ALL_CHANNELS, stacklevel=7)
        channels = samples.shape[1]
        if channels > 1:
            cause = f"{given.name} has {channels} channels, {PEAK_NEEDS_ONE_CHANNEL}"
            raise DataError(cause, CHOOSE_CHANNEL_HINT)
        return samples[:, 0], rate

    @explains_type_errors
    def stream(self, sample_rate: int | None = None, *, key: str = "") -> FeatureStream:
        """For one utterance as it arrives: `accept(samples)` and `finish()` give the new frames.

        However the audio is cut, they are those of one call, to the bit.

        >>> import numpy as np, featkit
        >>> stream = featkit.FrontEnd().stream(sample_rate=16000)
        >>> [len(stream.accept(np.zeros(1600, np.int16))) for _ in range(3)], len(stream.finish())
        ([8, 10, 10], 0)
        """
        return FeatureStream(self._pipeline(sample_rate), key, self._peak_limit)

    @explains_type_errors
    def module(self, sample_rate: int | None = None) -> "torch.nn.Module":
        """A torch module for the inside of a model, which `torch.export` and `torch.compile` take.

        `module(samples)` gives (clips, frames, columns) for (clips, samples), and
        `module(samples, lengths)` the frames of each clip as well.
        """
        try:
            from featkit._frontend.module import FrontEndModule
        except ModuleNotFoundError as error:
            raise UsageError(missing_extra_message("module()", "torch")) from error
        return FrontEndModule(self, sample_rate, self._pipeline(sample_rate), self._peak_limit)

    def _pipeline(self, sample_rate: float | None) -> Pipeline:
        """The pipeline for a caller's rate. Keeping it spares each call hashing all the options."""
        rate = self._spec.default_rate if sample_rate is None else float(sample_rate)
        pipeline = self._pipelines.get(rate)
        if pipeline is None:
            pipeline = checked_pipeline(self._spec.features, rate, stacklevel=6)
            if len(self._pipelines) < _MOST_CACHED_PIPELINES:
                self._pipelines[rate] = pipeline
        return pipeline

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrontEnd) and _identity(self._spec) == _identity(other._spec)

    def __hash__(self) -> int:
        return hash(_identity(self._spec))

    def __repr__(self) -> str:
        kind = self._spec.features.name
        rate = self.sample_rate or "any"
        return f"<FrontEnd {self._spec.base}: {kind}, {self.columns} columns, {rate} Hz>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the config, which every later release can read, and what that lacks."""
        state = {
            "version": _PICKLE_VERSION,
            "config": self.config(),
            "peak": self._peak_limit,
            "features": self._spec.features.name,
            "base": self._spec.base,
        }
        if self._spec.is_channel_chosen:
            state["channel"] = "chosen"
        if checksums := _table_checksums(self._spec):
            state["tables"] = checksums
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] not in (1, _PICKLE_VERSION):
            cause = f"this front end was pickled in version {state['version']}"
            raise DataError(cause, "Load it with a newer featkit.")
        options = {}
        if state["version"] == 1 and state["base"] == "wenet":
            options["segment_rounding"] = "truncate"  # Version 1 left that to the preset's name.
        config = inline_config("a pickle", state["config"])
        spec = _resolve(state["features"], options, config=config)
        if _table_checksums(spec) != state.get("tables", ""):
            steps = "; ".join(step for step in spec.features.then_steps if step.table)
            raise DataError(f"a table has changed since this front end was pickled: {steps}")
        self._set_up(replace(spec, base=state["base"], is_channel_chosen="channel" in state))
        self._peak_limit = state["peak"]


def spec_of(front: FrontEnd) -> FrontEndSpec:
    """What a front end computes. This is how the rest of featkit looks inside one."""
    return front._spec


def _resolve(kind: str | None, options: dict[str, Any], **source: Any) -> FrontEndSpec:
    """Resolve a caller's `options` over a `source`, which is a preset, a model or a config."""
    if misplaced := options.keys() & _ONLY_FOR_JOBS:
        flag = as_flag(misplaced.pop())
        raise UsageError(f"{flag} is an option of the commands, not of a front end")
    if options.get("channel") == "each":
        raise UsageError("--channel each is for the commands: a front end gives one matrix")
    with ChildProcesses() as processes:
        return FrontEndOptions(kind, **source, **options).resolve(Inputs(processes)).front


def _is_list_of_clips(audio: object) -> bool:
    """Tell a list of paths or arrays from a list of numbers, which is the samples of one clip."""
    return isinstance(audio, list | tuple) and not (audio and isinstance(audio[0], numbers.Number))


def _identity(spec: FrontEndSpec) -> Hashable:
    """What front ends are compared by. Two that agree in this give the same values.

    It leaves out the name, and whether a size was given in milliseconds or in samples. It also
    leaves out whether the channel was chosen, which decides only whether some input is refused.
    """
    options = spec.features
    values = {name: getattr(options, name) for name in options.fields()}
    rate = options.sample_frequency
    if rate and not isinstance(options, PitchOptions):
        del values["frame_length"], values["frame_shift"], values["round_to_power_of_two"]
        values["win_length"] = framing.samples_per_frame(options, rate)
        values["hop_length"] = framing.samples_per_shift(options, rate)
        values["n_fft"] = framing.fft_length(options, rate)
        # The tracker rounds the milliseconds at a rate of its own, where they may well differ.
        values["pitch"] = options.pitch
    return options.name, tuple(values.values()), spec.channel, spec.segment_rounding


def _table_checksums(spec: FrontEndSpec) -> str:
    """Identify the contents of the tables, such as CMVN by speaker, that steps look keys up in."""
    return " ".join(step.table.checksum() for step in spec.features.then_steps if step.table)
