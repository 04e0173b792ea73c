"""`featkit.FrontEnd`."""

import numbers
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from featkit._audio.base import ALL_CHANNELS, MIX_CHANNELS
from featkit._engines.under_torch import hidden_from_torch_compile
from featkit._errors import (
    DataError,
    FeatkitError,
    UsageError,
    missing_extra_message,
    with_location,
)
from featkit._frontend import arrays, functions
from featkit._frontend.kinds import PitchOptions
from featkit._frontend.load_audio import read_file
from featkit._frontend.options import CHOOSE_CHANNEL_HINT, PEAK_NEEDS_ONE_CHANNEL
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.plan import make_plan
from featkit._frontend.resolver import FrontEndOptions, inline_config
from featkit._frontend.settings import JOB_GROUPS
from featkit._frontend.stream import FeatureStream
from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from featkit._io.specifiers import PathName
from featkit._options.declare import as_flag
from featkit._options.keywords import explains_type_errors

if TYPE_CHECKING:
    import torch

_ONLY_FOR_JOBS = {name for group in JOB_GROUPS for name in group.fields()}
_ONLY_FOR_JOBS -= {"channel", "segment_rounding"}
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
        self._choose(features, options, preset=preset)

    @classmethod
    @explains_type_errors
    def from_model(cls, path: PathName, **options: Any) -> Self:
        """As `--model`: from a model's folder, its preprocessor_config.json or its YAML."""
        return cls.__new__(cls)._choose(None, options, model=path)

    @classmethod
    @explains_type_errors
    def from_config(cls, path: PathName, *, features: str | None = None, **options: Any) -> Self:
        """From what `--print-config` gave, a Kaldi config, a data directory or a pack."""
        if path == "":
            raise UsageError("the config is an empty name")
        return cls.__new__(cls)._choose(features, options, config=path)

    def _choose(self, features: str | None, options: dict[str, Any], **source: Any) -> Self:
        for name in options.keys() & _ONLY_FOR_JOBS:
            raise UsageError(f"{as_flag(name)} is an option of the commands, not of a front end")
        if options.get("channel") == "each":
            raise UsageError("--channel each is for the commands: a front end gives one matrix")
        with ChildProcesses() as commands:
            settings = FrontEndOptions(features, **source, **options).settings(Inputs(commands))
        self._settings, self._pipelines = settings.of_front_end(), dict[float, Pipeline]()
        self._peak = arrays.plausible_peak(settings.features, "sample_scale" in options)
        return self

    @property
    def sample_rate(self) -> int | None:
        """The rate that it works at, or None if that is the audio's own."""
        return self._settings.features.sample_frequency

    @property
    def columns(self) -> int:
        return self._settings.features.columns

    @property
    def frame_rate(self) -> float:
        """Rows of features in a second. Without a rate of its own, as at 16 kHz."""
        return 1 / self._pipeline(None).frame_seconds

    def config(self) -> str:
        """The text that `--print-config` prints, and `from_config` reads from a file."""
        return self._settings.as_config()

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

        `audio` is a path, a file's bytes, or samples as for `featkit.fbank`, which also explains
        the keywords. Their `sample_rate` is by default the front end's, or else 16000.
        """
        if type(audio) is not np.ndarray:  # The commonest needs none of these looks.
            if isinstance(audio, str | os.PathLike | bytes):
                if lengths is not None:
                    raise UsageError("lengths are for a padded batch, not for a file")
                return self._of_file(audio, sample_rate, key, backend)
            is_list = isinstance(audio, list | tuple) and lengths is None
            if is_list and not (audio and isinstance(audio[0], numbers.Number)):
                pairs = zip(audio, arrays.clip_keys(key, len(audio), numbered=True), strict=True)
                return [
                    self._of_item(n, *pair, sample_rate, backend) for n, pair in enumerate(pairs)
                ]
        return functions.features_of(
            audio, lengths, self._pipeline(sample_rate), key, self._peak, backend
        )

    def _of_item(self, number: int, audio: Any, key: str, rate: int | None, backend: str) -> Any:
        try:
            return self(audio, rate, key=key, backend=backend)
        except FeatkitError as error:
            raise type(error)(f"item {number}: {error.message}", error.hint) from None

    def _of_file(self, audio: Any, stated: int | None, key: Any, backend: str) -> Any:
        name = "the audio" if isinstance(audio, bytes) else os.fsdecode(audio)
        channel = self._settings.inputs.channel
        number = MIX_CHANNELS if isinstance(channel, str) else channel
        if number == -1 and self._settings.features.normalize_peak:
            samples, rate = read_file(audio, ALL_CHANNELS, stacklevel=6)
            if (count := samples.shape[1]) > 1:
                raise DataError(
                    f"{name} has {count} channels, {PEAK_NEEDS_ONE_CHANNEL}", CHOOSE_CHANNEL_HINT
                )
            samples = samples[:, 0]
        else:
            samples, rate = read_file(audio, number, stacklevel=6)
        if stated not in (None, rate):
            raise UsageError(f"{name} is at {rate} Hz, but sample_rate is {stated}", "Drop it.")
        try:
            return functions.features_of(
                samples, None, self._pipeline(rate), key, float("inf"), backend
            )
        except DataError as error:
            raise (error if isinstance(audio, bytes) else with_location(error, name)) from None

    @explains_type_errors
    def stream(self, sample_rate: int | None = None, *, key: str = "") -> FeatureStream:
        """For one utterance as it arrives: `accept(samples)` and `finish()` give the new frames.

        However the audio is cut, they are those of one call, to the bit.

        >>> import numpy as np, featkit
        >>> stream = featkit.FrontEnd().stream(sample_rate=16000)
        >>> [len(stream.accept(np.zeros(1600, np.int16))) for _ in range(3)], len(stream.finish())
        ([8, 10, 10], 0)
        """
        return FeatureStream(self._pipeline(sample_rate), key, self._peak)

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
        return FrontEndModule(self, sample_rate)

    def _pipeline(self, sample_rate: float | None) -> Pipeline:
        rate = (
            (self.sample_rate or functions.DEFAULT_SAMPLE_RATE)
            if sample_rate is None
            else float(sample_rate)
        )
        if not (pipeline := self._pipelines.get(rate)):
            pipeline = functions.pipeline_for(self._settings.features, rate)
            if len(self._pipelines) < 64:
                self._pipelines[rate] = pipeline
        return pipeline

    def _meaning(self) -> object:
        """The same for sizes in milliseconds and in samples."""
        options = self._settings.features
        if self.sample_rate and not isinstance(options, PitchOptions):
            plan = make_plan(options, self.sample_rate)
            sizes = {"win_length": plan.length, "hop_length": plan.shift, "n_fft": plan.fft_length}
            options = options.picked(vars(options) | sizes | {"round_to_power_of_two": True})
        return options, self._settings.inputs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrontEnd) and self._meaning() == other._meaning()

    def __hash__(self) -> int:
        return hash(self._meaning())

    def __repr__(self) -> str:
        kind, rate = self._settings.features.name, self.sample_rate or "any"
        return f"<FrontEnd {self._settings.base}: {kind}, {self.columns} columns, {rate} Hz>"

    def __getstate__(self) -> dict[str, Any]:
        """As a config, which every later release reads."""
        named = {"features": self._settings.features.name, "base": self._settings.base}
        named |= {"channel": "chosen"} if self._settings.is_channel_chosen else {}
        named |= {"tables": tables} if (tables := self._tables()) else {}
        return {"version": _PICKLE_VERSION, "config": self.config(), "peak": self._peak} | named

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] not in (1, _PICKLE_VERSION):
            cause = f"this front end was pickled in version {state['version']}"
            raise DataError(cause, "Load it with a newer featkit.")
        # Version 1 left the rounding of segments to the preset's name.
        is_truncating = (state["version"], state["base"]) == (1, "wenet")
        options = {"segment_rounding": "truncate"} if is_truncating else {}
        self._choose(state["features"], options, config=inline_config("a pickle", state["config"]))
        self._settings, self._peak = replace(self._settings, base=state["base"]), state["peak"]
        self._settings = replace(self._settings, is_channel_chosen="channel" in state)
        if self._tables() != state.get("tables", ""):
            steps = "; ".join(link for link in self._settings.features.links if link.table)
            raise DataError(f"a table has changed since this front end was pickled: {steps}")

    def _tables(self) -> str:
        return " ".join(x.table.checksum() for x in self._settings.features.links if x.table)
