"""Kaldi's voice activity detection by energy: compute-vad, and the step select-voiced-frames.

A frame is loud if its first column, the log energy, is above a threshold that rises with the
utterance's mean. It is voiced if enough of the frames around it are loud.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from featkit._engines.constants import INT16_SCALE
from featkit._errors import DataError, Filtered
from featkit._frontend.steps.base import Step, StepProgram, take_rows
from featkit._frontend.steps.options import VadOptions
from featkit._options.declare import OptionError, option_group
from featkit._rows import Array, Rows, read_blocks


def find_voiced_frames(features: Array | Rows, options: VadOptions) -> Array:
    """For each frame, whether it is voiced. The comparisons are in float32, as Kaldi's are."""
    if not features.size:
        raise DataError("it has no frames")
    if isinstance(features, Rows):
        features.prepare(map)
    energies = np.concatenate([block[:, 0].astype(np.float32) for block in read_blocks(features)])
    mean = energies.mean(dtype=np.float64)
    if not np.isfinite(mean):
        raise DataError("its energies hold NaN or infinity")
    threshold = np.float32(options.vad_energy_threshold + options.vad_energy_mean_scale * mean)
    loud_before = np.append(0, np.cumsum(energies > threshold))
    frames = np.arange(len(energies))
    starts = np.maximum(frames - options.vad_frames_context, 0)
    stops = np.minimum(frames + options.vad_frames_context + 1, len(frames))
    needed = (stops - starts).astype(np.float32) * np.float32(options.vad_proportion_threshold)
    return np.asarray(loud_before[stops] - loud_before[starts] >= needed)


@dataclass(repr=False, eq=False)
class VadDecisions(Step):
    """compute-vad: turns features into a vector with 1 for each voiced frame, and 0 for another."""

    options: VadOptions
    omits_unvoiced: bool  # Leave out an utterance with no voiced frame.
    decisions: Array | None = None  # Only the step that `for_utterance` gives has them.

    def for_utterance(self, key: str, features: Array | Rows) -> Step:
        is_voiced = find_voiced_frames(features, self.options)
        if self.omits_unvoiced and not is_voiced.any():
            raise Filtered("no frame is voiced")
        return VadDecisions(self.options, self.omits_unvoiced, is_voiced.astype(np.float32))

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return ()

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        assert self.decisions is not None
        return self.decisions[first:stop].copy()


@option_group
class SelectVoicedFrames(StepProgram, VadOptions):
    """Keep the frames that the table VAD has a 1 for. A step that has none decides as compute-vad
    does, by the features as they were before any step."""

    name = "select-voiced-frames"
    argument = "[VAD]"
    argument_is_vad = True

    def step(self, argument: Array | None) -> Step:
        return VoicedFrameSelector(self) if argument is None else FrameSelector(argument)


@dataclass(repr=False, eq=False)
class VoicedFrameSelector(Step):
    """Keeps the voiced frames. As in Kaldi's recipes, it decides by the features before CMVN."""

    options: VadOptions
    non_streaming_option = "then"
    is_counted = False

    def for_utterance(self, key: str, features: Array | Rows) -> Step:
        return FrameSelector(find_voiced_frames(features, self.options))


class FrameSelector(Step):
    """Keeps the frames of one utterance whose decision is 1."""

    def __init__(self, decisions: Array) -> None:
        self._frames = decisions.size
        self._kept = np.flatnonzero(decisions == 1)
        if decisions.ndim != 1 or np.count_nonzero(decisions) != len(self._kept):
            cause = "its VAD is not a vector of ones and zeros"
            raise DataError(cause, "Make it with featkit vad.")

    def count(self, rows: int) -> int:
        if rows != self._frames:
            raise DataError(f"it has {rows} frames, and its VAD {self._frames}")
        if not len(self._kept):
            raise DataError("no frame is voiced")
        return len(self._kept)

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        return take_rows(source, self._kept[first:stop])


class EnergyFacts(Protocol):
    """What the options of a front end say about its first column."""

    @property
    def starts_with_energy(self) -> bool: ...
    @property
    def sample_scale(self) -> float: ...


def require_energy_column(
    features: EnergyFacts, options: VadOptions, *, is_changed: bool = False
) -> None:
    """Refuse features for which the thresholds mean nothing.

    Kaldi's thresholds are for the log energy of samples on the int16 scale. `is_changed` says that
    a step such as CMVN has changed the first column since the features were made.
    """
    if is_changed or not features.starts_with_energy:
        raise OptionError(
            "the first column of these features is not the log energy, which VAD decides by",
            "Use MFCC, or fbank with --use-energy, before any CMVN. `featkit kaldi compute-vad` "
            "takes any first column, as Kaldi does.",
            ["then"],
        )
    has_default_threshold = options.vad_energy_threshold == VadOptions().vad_energy_threshold
    if has_default_threshold and features.sample_scale != INT16_SCALE:
        raise OptionError(
            f"VAD's threshold is for a --sample-scale of 32768, not {features.sample_scale:g}",
            "Decide on features with that scale, or give a --vad-energy-threshold for this one.",
            ["then"],
        )
