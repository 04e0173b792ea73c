"""Kaldi's voice activity detection by energy, and the steps that use it."""

from dataclasses import dataclass

import numpy as np

from featkit._errors import DataError, Filtered
from featkit._frontend.kinds import FeatureOptions
from featkit._frontend.options import INT16_SCALE
from featkit._frontend.steps.base import Step, take_rows
from featkit._frontend.steps.options import VadOptions
from featkit._options.declare import OptionError
from featkit._rows import Array, Rows, read_blocks

NOT_ENERGY = (
    "takes the first column for the log energy, which in these features it is not. "
    "Use plain MFCC, or fbank with --use-energy."
)


def require_energy_column(
    features: FeatureOptions, options: VadOptions, *, is_changed: bool = False
) -> None:
    """Kaldi's thresholds mean something only for the log energy of samples on the int16 scale."""
    if is_changed or not features.starts_with_energy:
        raise OptionError(
            "the first column of these features is not the log energy, which VAD decides by",
            "Use MFCC, or fbank with --use-energy, before any CMVN. `featkit kaldi compute-vad` "
            "takes any first column, as Kaldi does.",
            ["then"],
        )
    is_usual = options.vad_energy_threshold == VadOptions().vad_energy_threshold
    if is_usual and features.sample_scale != INT16_SCALE:
        raise OptionError(
            f"VAD's threshold is for a --sample-scale of 32768, not {features.sample_scale:g}",
            "Decide on features with that scale, or give a --vad-energy-threshold for this one.",
            ["then"],
        )


def voiced(features: Array | Rows, options: VadOptions) -> Array:
    """For each frame, whether enough of those around it have a first column above the threshold."""
    if not features.size:
        raise DataError("it has no frames")
    if isinstance(features, Rows):
        features.prepare(map)
    energies = np.concatenate([block[:, 0].astype(np.float32) for block in read_blocks(features)])
    if not np.isfinite(mean := energies.mean(dtype=np.float64)):
        raise DataError("its energies hold NaN or infinity")
    threshold = np.float32(options.vad_energy_threshold + options.vad_energy_mean_scale * mean)
    so_far, frames = np.append(0, np.cumsum(energies > threshold)), np.arange(len(energies))
    starts = np.maximum(frames - options.vad_frames_context, 0)
    stops = np.minimum(frames + options.vad_frames_context + 1, len(frames))
    enough = (stops - starts).astype(np.float32) * np.float32(options.vad_proportion_threshold)
    return np.asarray(so_far[stops] - so_far[starts] >= enough)


@dataclass(repr=False, eq=False)
class VadDecisions(Step):
    """A vector of ones and zeros."""

    options: VadOptions
    omits_unvoiced: bool
    decided: Array | None = None

    def of(self, key: str, features: Array | Rows) -> Step:
        if not (decided := voiced(features, self.options)).any() and self.omits_unvoiced:
            raise Filtered("no frame is voiced")
        return VadDecisions(self.options, self.omits_unvoiced, decided.astype(np.float32))

    def width(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return ()

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        assert self.decided is not None
        return self.decided[first:stop].copy()


@dataclass(repr=False, eq=False)
class VoicedFrameSelector(Step):
    """As in Kaldi's recipes, it decides by the features before they were normalised."""

    options: VadOptions
    needs_whole, is_counted = "then", False

    def of(self, key: str, features: Array | Rows) -> Step:
        return FrameSelector(voiced(features, self.options))


class FrameSelector(Step):
    def __init__(self, decisions: Array) -> None:
        self._frames, self._places = decisions.size, np.flatnonzero(decisions == 1)
        if decisions.ndim != 1 or np.count_nonzero(decisions) != len(self._places):
            raise DataError(
                "its VAD is not a vector of ones and zeros", "Make it with featkit vad."
            )

    def count(self, rows: int) -> int:
        if rows != self._frames:
            raise DataError(f"it has {rows} frames, and its VAD {self._frames}")
        if not len(self._places):
            raise DataError("no frame is voiced")
        return len(self._places)

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        return take_rows(source, self._places[first:stop])
