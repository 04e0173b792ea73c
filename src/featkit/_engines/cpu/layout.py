"""What the CPU kernel and its caller agree on.

The call is kernel(plan table, scratch, input table, input count). All three tables are addresses:

- The plan table has one int64 for each `PlanEntry`.
- The scratch memory is the `LaneTable`s and then the `ScratchRegion`s, aligned to a vector.
- The input table has a row of `InputColumn`s for each input.
"""

from enum import IntEnum
from typing import Literal, NamedTuple

from featkit._engines.plan import Logarithm
from featkit._jit.target import QUAD

# Cepstra are summed this many at a time. The number must be even.
CEPSTRA_AT_ONCE = 8


class FrameKernelShape(NamedTuple):
    """The part of a `Plan` that is compiled into a kernel. The rest is in the plan table."""

    length: int
    fft_length: int
    mel_bins: int  # 0 for the complex transform itself
    int16: bool  # the type of the samples, or else float32
    dither: bool
    energy: Literal["none", "raw", "windowed"]
    power: bool
    log: Logarithm | None
    cepstra: int = 0  # rows of the DCT
    edges: str = "mirror"
    power_offset: float = 0.0
    # Whether butterflies of an odd radix share their products. That is faster but rounds
    # differently, and the output for Kaldi's framing must stay the same to the byte.
    paired: bool = False
    is_unprocessed: bool = False  # no mean to take off the samples, and no pre-emphasis
    gains: tuple[float, ...] = ()

    @property
    def width(self) -> int:
        """The columns of a row, not counting an energy that is added to them."""
        return len(self.gains) or self.cepstra or self.mel_bins or self.fft_length

    @property
    def tile(self) -> int:
        """The samples in QUAD 32-bit words, which are loaded from a frame together."""
        return 2 * QUAD if self.int16 else QUAD

    @property
    def reach(self) -> int:
        """The samples that are read for one frame: its length, rounded up to whole tiles."""
        return -(-self.length // self.tile) * self.tile

    @property
    def sample_unit(self) -> float:
        """What a sample of 1 becomes in the kernel, which reads int16 as the top half of a word."""
        return 65536.0 if self.int16 else 1.0

    @property
    def region_vectors(self) -> int:
        """The size of each region of the scratch memory."""
        return max(self.fft_length, self.reach, self.mel_bins + 2) + 2 * QUAD


class PlanEntry(IntEnum):
    """The int64 entries of the plan table."""

    SHIFT = 0
    FIRST_SAMPLE = 1
    ROW_BYTES = 2
    MEL_COLUMN = 3
    ENERGY_COLUMN = 4
    FACTORS = 5  # address of float32: one for each PlanFactor
    WINDOW = 6  # address of float32: the window, padded with zeros to the FFT's length
    MEL_SPANS = 7  # address of int64: for each QUAD of filters, a tap count and their first bins
    MEL_WEIGHTS = 8  # address of float32: for each QUAD of filters and each tap, QUAD weights
    DCT = 9  # address of float32: (groups of cepstra, lower half of the bins, CEPSTRA_AT_ONCE)


class PlanFactor(IntEnum):
    """The float32 entries at `PlanEntry.FACTORS`."""

    PREEMPHASIS = 0
    REMOVE_DC = 1  # 1 or 0
    DITHER = 2
    ENERGY_SCALE = 3
    ENERGY_FLOOR = 4


class InputColumn(IntEnum):
    """The int64 columns of the input table.

    An excerpt is addressed as if its whole utterance were there, and all the rows of its result.
    """

    SAMPLES = 0  # address of sample 0
    COUNT = 1  # samples in the utterance
    FIRST_FRAME = 2
    STOP_FRAME = 3
    RESULT = 4  # address of the row of frame 0
    SEED = 5


class LaneTable(IntEnum):
    """Tables that say which frame each lane holds. Each has two vectors of the scratch memory."""

    SOURCE = 0  # int64: address of the frame's first sample
    ROW = 1  # int64: address of its row of the result
    NUMBER = 2  # int32: its number in the utterance
    SEED_LOW = 3  # int32
    SEED_HIGH = 4  # int32


LANE_TABLE_VECTORS = 2 * len(LaneTable)


class ScratchRegion(IntEnum):
    """The parts of the scratch memory after the lane tables."""

    FRAMES = 0  # the samples, then their FFT in place, then the mel bins or cepstra
    SPECTRUM = 1  # noise and raw samples first, then the power spectrum
    EDGES = 2  # copies of frames that reach beyond their utterance
