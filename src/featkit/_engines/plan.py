"""What an engine is asked to do (`Plan`, `EngineInput`), and how it is asked (`Backend`).

A plan is the usual short-time analysis in plain numbers. For each frame, in this order:

1. Cut the frame out, and extend the audio where the frame reaches beyond an end.
2. Scale the samples, add dither, remove the mean, pre-emphasise, and apply the window.
3. Take the FFT, and its power or magnitude.
4. Sum the bins under each filter, and take the logarithm.
5. For cepstra, multiply by the DCT. For PLP, go on to linear prediction.
6. Put the frame's log energy in its column.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from featkit._engines.constants import EPSILON
from featkit._jit.arena import Arena
from featkit._rows import split_rows

if TYPE_CHECKING:
    from torch import Tensor

# One channel: int16, or float32 with full scale at ±1.
Samples = NDArray[np.int16] | NDArray[np.float32]
# (frames, columns)
FeatureMatrix = NDArray[np.float32]
# A number of samples or frames: of one utterance, or of each in a batch.
Count = TypeVar("Count", int, "Tensor", NDArray[np.int64])


class MelFilter(NamedTuple):
    """The weights of one filter for the FFT bins from `first_bin` on."""

    first_bin: int
    weights: NDArray[np.float64]  # empty if the filter falls between two FFT bins


class Logarithm(NamedTuple):
    """The function scale * ln(max(x + offset, floor))."""

    offset: float = 0.0
    floor: float = EPSILON
    scale: float = 1.0


@dataclass(kw_only=True, repr=False, eq=False)
class Plan:
    """The work of an engine on audio at one rate. Sizes are in samples.

    A plan is never changed. Engines cache what they derive from it by its identity.
    """

    # Framing. Frame i starts at first_sample + i * shift, which may be negative.
    rate: int
    length: int
    shift: int
    first_sample: int
    count_offset: int  # n samples give (n + count_offset) // shift frames.
    # What lies beyond the ends of 1 2 3: "mirror" goes on 3 2 1, "reflect" 2 1, or "zeros".
    edges: str
    has_kaldi_framing: bool  # as opposed to that of a short-time Fourier transform
    snips_edges: bool  # Kaldi's framing with --snip-edges: no frame reaches beyond an end.
    drops_last_frame: bool  # `count_offset` allows for this.

    # Within a frame
    sample_scale: float  # the value of a full-scale sample
    dither: float  # the standard deviation of the noise, on that scale
    seed: int
    remove_dc_offset: bool
    preemphasis: float
    window: NDArray[np.float64]

    # The spectrum
    fft_length: int
    use_power: bool  # or else magnitudes
    power_offset: float
    filters: list[MelFilter]  # With no filters, a row is the complex transform itself.
    log: Logarithm | None
    dct: NDArray[np.float64] | None  # (cepstra, filters), with the lifter
    # Only PLP has gains. Its logarithm is undone before the DCT, which leaves a power law, and the
    # DCT then gives an autocorrelation. A row is the cepstra of its linear prediction, times these.
    gains: tuple[float, ...]

    # The frame's energy
    use_energy: bool
    raw_energy: bool  # measured before pre-emphasis and the window
    energy_floor: float

    # The row. One column may stand apart: the energy, or else the zeroth cepstrum.
    columns: int
    energy_last: bool  # That column is the last, as in HTK, and not the first.

    @property
    def energy_column(self) -> int:
        """The place of the column that stands apart, if there is one."""
        return self.columns - 1 if self.energy_last else 0

    @property
    def mel_column(self) -> int:
        """The first of the other columns."""
        has_column_apart = self.use_energy or self.dct is not None
        return int(has_column_apart and not self.energy_last)

    def frame_count(self, samples: int) -> int:
        return max(0, (samples + self.count_offset) // self.shift) if samples else 0

    def unclipped_frame_count(self, samples: Count) -> Count:
        """`frame_count` without branches, for arrays. Too few samples give a negative number."""
        return (samples + self.count_offset) // self.shift

    def most_samples(self, frames: int) -> int:
        """The largest number of samples that gives this many frames."""
        return (frames + 1) * self.shift - self.count_offset - 1

    def samples_of(self, first_frame: int, stop_frame: int) -> tuple[int, int]:
        """A range of samples with all that these frames read or mirror, and any gap after them."""
        # Mirroring reaches up to a frame away, and the CPU kernel reads tiles of up to 8 samples.
        margin = self.length + 8
        first = self.first_sample + first_frame * self.shift
        stop = self.first_sample + stop_frame * self.shift
        return max(0, first - margin) if first_frame else 0, stop + self.length + margin


class Excerpt(NamedTuple):
    """Where some samples and frames lie in a long utterance.

    An engine extends the audio only at the ends of the utterance, and numbers the frames for the
    dither from its start. So excerpts give the same bits as the whole.
    """

    first_frame: int
    first_sample: int
    samples: int  # in all of the utterance


class EngineInput(NamedTuple):
    """One channel of one utterance, or an excerpt of it, ready for a back end."""

    key: str  # seeds the dither
    samples: Samples  # contiguous, and at the plan's rate
    plan: Plan
    frames: int  # to compute; at least 1
    excerpt: Excerpt | None = None


class Backend(Protocol):
    """An engine on a device, as a job uses it: from arrays in host memory to arrays there."""

    batch_bytes: int  # the size of batch that suits it, as samples or as features
    takes_excerpts: bool  # If not, it gets a long utterance whole.

    @property
    def name(self) -> str:
        """The engines that have done the work so far, for a job's summary."""

    @property
    def device(self) -> str:
        """The devices that have done the work so far, for a job's summary."""

    def new_arena(self) -> Arena:
        """Memory of the kind that suits its results, such as pinned memory for a GPU."""

    def compute(self, inputs: Sequence[EngineInput], arena: Arena) -> list[FeatureMatrix]:
        """The features of each input, in memory from `arena`. Many threads may call at once."""


_PLAN_AND_DTYPE = operator.attrgetter("plan", "samples.dtype")


def compute_batch(
    inputs: Sequence[EngineInput],
    arena: Arena,
    fill: Callable[[Sequence[EngineInput], FeatureMatrix], None],
) -> list[FeatureMatrix]:
    """`Backend.compute` for a back end that can `fill` one matrix with the rows of several inputs.

    Neighbours with the same plan and sample type share one call of `fill`.
    """
    matrices: list[FeatureMatrix] = []
    for (plan, _), neighbours in itertools.groupby(inputs, _PLAN_AND_DTYPE):
        group = list(neighbours)
        frames = [member.frames for member in group]
        total = sum(frames)
        rows = arena.take(4 * total * plan.columns).view(np.float32).reshape(total, -1)
        fill(group, rows)
        matrices += split_rows(rows, frames)
    return matrices
