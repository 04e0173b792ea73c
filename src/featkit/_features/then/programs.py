"""Each of Kaldi's programs that is a step: its options, its argument, and the step that they give.

This one declaration serves --then, a `FrontEnd`, its streams, the datasets and `featkit kaldi`.
The command line, which starts without NumPy, knows their names from `options.STEP_USAGES`.
"""

from typing import Any, ClassVar

from featkit._errors import UsageError
from featkit._features.cmvn import Normaliser, without
from featkit._features.pitch.options import ProcessOptions
from featkit._features.pitch.processing import Processed
from featkit._features.steps import Step
from featkit._features.then import steps, voicing
from featkit._features.then.options import VadOptions, column_numbers, dimensions
from featkit._features.transforms import Stacked
from featkit._options.declare import Options, group, option
from featkit._rows import Array

_MOST = 10**6


class Program(Options):
    name: ClassVar[str]
    # A word; a matrix for all or a table of them; a table of vectors; or nothing.
    argument: ClassVar[str] = ""
    changes_energy: ClassVar[bool] = False  # so that compute-vad's thresholds do not fit it
    # Whether --utt2spk is an error when the argument is one matrix. If not, it is ignored there.
    utt2spk_needs_table: ClassVar[bool] = True
    utt2spk = ""

    @property
    def opens_argument(self) -> bool:
        return True

    def step(self, value: Any) -> Step:
        """From the word, from one entry of the table, or from None."""
        raise NotImplementedError


def _speakers() -> str:
    return option("", "Each utterance's speaker, for a table by speaker.")


@group
class AddDeltas(Program):
    """Add the slopes of the columns over time, and the slopes of those."""

    name = "add-deltas"
    delta_order: int = option(2, "How many times to take the slope.", low=0, high=20)
    delta_window: int = option(2, "Frames on each side, each time.", low=1, high=999)
    truncate: int = option(0, "First keep only so many columns; 0 for all.", low=0)

    def step(self, value: None) -> Step:
        return steps.Deltas(self.delta_order, self.delta_window, self.truncate)


@group
class SpliceFeats(Program):
    """Put each frame's neighbours beside it. The end frames are repeated."""

    name = "splice-feats"
    left_context: int = option(4, "Frames before it.", low=0, high=_MOST)
    right_context: int = option(4, "Frames after it.", low=0, high=_MOST)

    def step(self, value: None) -> Step:
        return Stacked(self.left_context + 1 + self.right_context, 1, self.left_context, None)


@group
class ApplyCmvn(Program):
    """Normalise by STATS: one matrix for all, or a table by utterance or by speaker."""

    name, argument = "apply-cmvn", "STATS"
    changes_energy = True
    utt2spk: str = _speakers()
    norm_means: bool = option(True, "If false, nothing is changed.")
    norm_vars: bool = option(False, "Divide by the standard deviations too.")
    reverse: bool = option(False, "Give normalised features these means and deviations.")
    skip_dims: str = option("", "Columns to leave as they are, such as 13:14:15.", metavar="N:...")

    def __post_init__(self) -> None:
        super().__post_init__()
        dimensions(self.skip_dims, "--skip-dims")
        if self.norm_vars and not self.norm_means:
            raise UsageError("--norm-vars needs --norm-means")

    @property
    def opens_argument(self) -> bool:
        return self.norm_means

    def step(self, value: Array) -> Step:
        if not self.norm_means:
            return steps.Copy()
        statistics = without(value, dimensions(self.skip_dims, "--skip-dims"))
        return Normaliser(statistics, variances=self.norm_vars, reverse=self.reverse)


@group
class ApplyCmvnSliding(Program):
    """Normalise each frame by a window of the frames before it, or around it."""

    name = "apply-cmvn-sliding"
    changes_energy = True
    cmn_window: int = option(600, "Frames in the window.", low=1, high=10**9)
    center: bool = option(False, "Put the frame in the window's middle, and not at its end.")
    min_cmn_window: int = option(100, "The least window at the start.", low=0, high=10**9)
    norm_vars: bool = option(False, "Divide by the standard deviations too.")
    max_warnings: int = option(5, "", hidden=True)

    def step(self, value: None) -> Step:
        return steps.Sliding(self.cmn_window, self.center, self.min_cmn_window, self.norm_vars)


@group
class TransformFeats(Program):
    """Multiply each frame by MATRIX: one for all, or a table by utterance or by speaker. A column
    more than the frames have is an offset."""

    name, argument = "transform-feats", "MATRIX"
    changes_energy = True
    utt2spk_needs_table = False  # Kaldi's scripts pass it whichever kind of transform they have.
    utt2spk: str = _speakers()

    def step(self, value: Array) -> Step:
        return steps.Projection(value)


@group
class SubsampleFeats(Program):
    """Keep every nth frame, or repeat each."""

    name = "subsample-feats"
    n: int = option(1, "The step, or below 0 how often to give each frame.", low=-_MOST, high=_MOST)
    offset: int = option(0, "The first frame to keep.", low=0, high=10**9)

    def step(self, value: None) -> Step:
        if not self.n or (self.n < 0 and self.offset):
            raise UsageError("--n cannot be 0, nor below that with --offset")
        return steps.Subsampled(max(1, self.n), self.offset, max(1, -self.n))


@group
class SelectFeats(Program):
    """Keep these COLUMNS, in this order: such as 0,24-22,3-12."""

    name, argument = "select-feats", "COLUMNS"
    opens_argument = False

    def step(self, value: str) -> Step:
        return steps.Columns(column_numbers(value, "the columns"))


@group
class SelectVoicedFrames(Program, VadOptions):
    """Keep the frames that the table VAD has a 1 for. A step that has none decides as compute-vad
    does, by the features as they were before any step."""

    name, argument = "select-voiced-frames", "[VAD]"

    def step(self, value: Array | None) -> Step:
        return voicing.Voiced(self) if value is None else voicing.Selected(value)


@group
class ProcessKaldiPitchFeats(Program, ProcessOptions):
    """Turn raw pitch into features: voicing, normalised log pitch and its slope."""

    name = "process-kaldi-pitch-feats"

    def step(self, value: None) -> Step:
        return Processed(self)


STEPS: dict[str, type[Program]] = {program.name: program for program in Program.__subclasses__()}
