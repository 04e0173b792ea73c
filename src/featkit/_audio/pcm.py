"""Uncompressed samples, of which any range can be read without the rest.

The header of a WAV or SPHERE file becomes a `PcmLayout`, and `PcmAudio` reads by that layout. The
samples that a library has decoded into the spool are read in the same way.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._audio.base import (
    ALL_CHANNELS,
    ALL_SAMPLES,
    FETCH_AGAIN_HINT,
    MIX_CHANNELS,
    Audio,
    BadAudio,
    Samples,
    mix_into,
)
from featkit._io.stores import ByteStore
from featkit._jit.arena import Arena

# Some writers leave padding or tags after the samples. More than this may be lost audio.
HARMLESS_TAIL_BYTES = 4096

_ENCODING_NAMES = {"<f4": "FLOAT", "<f8": "DOUBLE", "ulaw1": "ULAW", "alaw1": "ALAW"}
_BLOCK_BYTES = 2**22  # that are converted at a time


class PcmLayout(NamedTuple):
    """Where the samples lie in a file, and how they are coded. Channels are interleaved."""

    rate: int
    channels: int
    # A NumPy type such as "<i2", or one of "<i3", ">i3", "ulaw1" and "alaw1". The last character
    # is always the number of bytes in a sample.
    coding: str
    offset: int  # in bytes
    size: int  # in bytes
    remark: str = ""
    stated_size: int = 0  # what a header from a command says, which may be more than `size`

    @property
    def width(self) -> int:
        """The number of bytes in one sample of one channel."""
        return int(self.coding[-1])


class PcmAudio(Audio):
    """The recording whose samples lie in `data` as `layout` says."""

    def __init__(self, data: ByteStore, layout: PcmLayout, encoding: str = "") -> None:
        self._data = data
        self._layout = layout
        self._stride = layout.width * layout.channels  # bytes from one sample to the next
        self.rate = layout.rate
        self.channels = layout.channels
        self.remark = layout.remark
        self.encoding = encoding or _ENCODING_NAMES.get(layout.coding, f"PCM_{8 * layout.width}")
        self.length = layout.size // self._stride

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        return min(stop, self.length)

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        coding = self._layout.coding
        width = self._layout.width
        count = stop - first
        if self.channels == 1 and coding in ("<i2", "<f4"):  # These need no conversion.
            return self._read_raw(first, arena.take(count * width)).view(coding)

        is_int16 = width <= 2 and channel != MIX_CHANNELS
        columns = self.channels if channel == ALL_CHANNELS else 1
        memory = arena.take(count * columns * (2 if is_int16 else 4))
        samples: Samples = memory.view("i2" if is_int16 else "f4")
        if channel == ALL_CHANNELS:
            samples = samples.reshape(count, columns)

        step = max(1, _BLOCK_BYTES // self._stride)
        for start in range(0, count, step):
            block = samples[start : start + step]
            raw = self._read_raw(first + start, np.empty(len(block) * self._stride, np.uint8))
            with np.errstate(all="ignore"):  # A double too large for float32 is refused later.
                if channel == MIX_CHANNELS:
                    mix_into(block, _decode(raw.reshape(-1, width), coding).reshape(len(block), -1))
                elif channel == ALL_CHANNELS:
                    block[:] = _decode(raw.reshape(-1, width), coding).reshape(block.shape)
                else:
                    block[:] = _decode(raw.reshape(-1, self.channels, width)[:, channel], coding)
        return samples

    def _read_raw(self, first: int, buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Fill `buffer` with the stored bytes from sample `first` on, and return it."""
        offset = self._layout.offset + first * self._stride
        if self._data.read_into(offset, buffer.data) < len(buffer):
            raise BadAudio("the file became shorter while it was being read", FETCH_AGAIN_HINT)
        return buffer


def _decode(raw: NDArray[np.uint8], coding: str) -> NDArray[np.generic]:
    """Convert samples, whose bytes are the rows of `raw`, to int16 or to floats within ±1."""
    if coding in _ONE_BYTE_CODINGS:
        return _ONE_BYTE_CODINGS[coding][raw[:, 0]]
    if coding.endswith("i3"):  # NumPy has no such type, so a zero is added as the lowest byte.
        widened = np.zeros((len(raw), 4), np.uint8)
        widened[:, 1:] = raw if coding.startswith("<") else raw[:, ::-1]
        raw, coding = widened, "<i4"
    values = raw.view(coding)[:, 0]
    return values * 2.0**-31 if coding.endswith("i4") else values


def _one_byte_tables() -> dict[str, NDArray[np.int16]]:
    """Return the int16 value of each byte, for every coding that has one byte in a sample.

    The two telephone codings of G.711 have a sign, three bits of exponent and four of mantissa.
    µ-law stores all the bits inverted, and A-law every other bit.
    """
    byte = np.arange(256)
    sign = np.where(byte & 0x80, 1, -1)

    exponent, mantissa = np.divmod((byte ^ 0xFF) & 0x7F, 16)
    mu_law = ((mantissa * 8 + 132) << exponent) - 132

    exponent, mantissa = np.divmod((byte ^ 0x55) & 0x7F, 16)
    a_law = (mantissa * 16 + np.where(exponent, 264, 8)) << np.maximum(exponent - 1, 0)

    return {
        "ulaw1": (sign * mu_law).astype(np.int16),
        "alaw1": (sign * a_law).astype(np.int16),
        "<u1": ((byte - 128) * 256).astype(np.int16),
        "<i1": byte.astype(np.int8).astype(np.int16) * np.int16(256),
    }


_ONE_BYTE_CODINGS = _one_byte_tables()


def missing_bytes_error(claimed: int, present: int) -> BadAudio:
    cause = f"truncated: its header promises {claimed} bytes of samples, but it holds {present}"
    return BadAudio(cause, FETCH_AGAIN_HINT)


def surplus_bytes_error(claimed: int, present: int) -> BadAudio:
    return BadAudio(
        f"its header counts {claimed} bytes of samples, but {present - claimed} more follow",
        "If they are audio, repair it with `sox --ignore-length`; if not, with plain `sox`.",
    )
