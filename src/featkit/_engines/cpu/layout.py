"""What the kernel and its caller agree on."""

from enum import IntEnum
from typing import Literal, NamedTuple

from featkit._frontend.plan import Logarithm
from featkit._jit.target import QUAD

# Cepstra are summed this many at a time. It must be even.
CEPSTRA = 8


class FrameKernelShape(NamedTuple):
    """All that is fixed when a kernel is compiled. The rest is in its Setting table."""

    length: int
    fft_length: int
    mel_bins: int  # none for the transform itself
    int16: bool
    dither: bool
    energy: Literal["none", "raw", "windowed"]
    power: bool
    log: Logarithm | None
    cepstra: int = 0  # rows of the DCT
    edges: str = "mirror"
    power_offset: float = 0.0
    # Whether odd radices take the short way. Kaldi's framing keeps the rounding of the long one,
    # since its output must stay the same to the byte.
    paired: bool = False
    is_unprocessed: bool = False  # no mean to take off the samples, and no pre-emphasis
    gains: tuple[float, ...] = ()  # as in a plan

    @property
    def width(self) -> int:
        """The columns, but for an energy that takes no other's place."""
        return len(self.gains) or self.cepstra or self.mel_bins or self.fft_length

    @property
    def tile(self) -> int:
        """Samples in one piece of QUAD words."""
        return 2 * QUAD if self.int16 else QUAD

    @property
    def reach(self) -> int:
        """Samples that are read for one frame: whole tiles."""
        return -(-self.length // self.tile) * self.tile

    @property
    def unit(self) -> float:
        """The size of one step of the input inside the kernel, which puts int16 in the top half
        of a 32-bit word."""
        return 65536.0 if self.int16 else 1.0

    @property
    def region(self) -> int:
        """Vectors in each region of the scratch memory."""
        return max(self.fft_length, self.reach, self.mel_bins + 2) + 2 * QUAD


class ScratchRegion(IntEnum):
    """The scratch memory is these regions in a row, after HEAD vectors of Lane tables."""

    FRAMES = 0  # the samples, and then their FFT in place
    SPECTRUM = 1  # noise and raw samples first, then the power spectrum
    EDGES = 2  # copies of frames that reach beyond their clip


class LaneTable(IntEnum):
    """Tables with one entry for each lane, two vectors apart."""

    SOURCE = 0  # int64: address of the frame's first sample
    ROW = 1  # int64: address of its row of the result
    NUMBER = 2  # int32: its number in the clip
    SEED_LOW = 3  # int32
    SEED_HIGH = 4  # int32


HEAD = 2 * len(LaneTable)


class InputColumn(IntEnum):
    """The int64 columns of the table with one row for each clip.

    A window is addressed as if its whole utterance were there, and all the rows of its result.
    """

    SAMPLES = 0
    COUNT = 1
    FIRST_FRAME = 2
    STOP_FRAME = 3
    RESULT = 4
    SEED = 5


class PlanEntry(IntEnum):
    """The int64 entries of the table that describes a plan."""

    SHIFT = 0
    FIRST_SAMPLE = 1
    ROW_BYTES = 2
    MEL_COLUMN = 3
    ENERGY_COLUMN = 4
    FACTORS = 5  # address of float32, by Factor
    WINDOW = 6  # address of float32, padded with zeros to the FFT's length
    MEL_SPANS = 7  # address of int64: for each QUAD of filters, a tap count and their first bins
    MEL_WEIGHTS = 8  # address of float32: for each QUAD of filters and each tap, QUAD weights
    DCT = 9  # address of float32: the weights of each CEPSTRA rows, for each bin of the lower half


class PlanFactor(IntEnum):
    PREEMPHASIS = 0
    REMOVE_DC = 1  # 1 or 0
    DITHER = 2
    ENERGY_SCALE = 3
    ENERGY_FLOOR = 4
