"""Samples of a fixed width, which any range of can be read without the rest."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._audio.base import (
    ALL_CHANNELS,
    ALL_SAMPLES,
    FETCH_AGAIN,
    MIX_CHANNELS,
    Audio,
    BadAudio,
    Samples,
    mix_into,
)
from featkit._io.stores import ByteStore
from featkit._jit.arena import Arena

HARMLESS_TAIL = 4096  # bytes of padding or tags that some writers leave after the samples
_NAMES = {"<f4": "FLOAT", "<f8": "DOUBLE", "ulaw1": "ULAW", "alaw1": "ALAW"}
_BLOCK_BYTES = 2**22


class PcmLayout(NamedTuple):
    rate: int
    channels: int
    coding: str  # a NumPy type such as "<i2", or "<i3", ">i3", "ulaw1", "alaw1"
    offset: int
    size: int  # in bytes
    remark: str = ""
    stated_size: int = 0  # what a header from a command says, which may be more than `size`

    @property
    def width(self) -> int:
        return int(self.coding[-1])


def shortfall(claimed: int, present: int) -> BadAudio:
    cause = f"truncated: its header promises {claimed} bytes of samples, but it holds {present}"
    return BadAudio(cause, FETCH_AGAIN)


def surplus(claimed: int, present: int) -> BadAudio:
    return BadAudio(
        f"its header counts {claimed} bytes of samples, but {present - claimed} more follow",
        "If they are audio, repair it with `sox --ignore-length`; if not, with plain `sox`.",
    )


def _g711() -> dict[str, NDArray[np.int16]]:
    """The two telephone codings: a sign, three bits of exponent and four of mantissa."""
    code = np.arange(256)
    mu, a = code ^ 0xFF, code ^ 0x55
    mu_size = ((mu % 16 * 8 + 132) << (mu // 16 % 8)) - 132
    a_exponent = a // 16 % 8
    a_size = (a % 16 * 16 + np.where(a_exponent, 264, 8)) << np.maximum(a_exponent - 1, 0)
    sign = np.where(code & 0x80, 1, -1)
    return {"ulaw1": (sign * mu_size).astype(np.int16), "alaw1": (sign * a_size).astype(np.int16)}


_BYTE_TABLES = _g711() | {
    "<u1": ((np.arange(256) - 128) * 256).astype(np.int16),
    "<i1": np.arange(256).astype(np.int8).astype(np.int16) * np.int16(256),
}


class PcmAudio(Audio):
    def __init__(self, data: ByteStore, layout: PcmLayout, encoding: str = "") -> None:
        self.encoding = encoding or _NAMES.get(layout.coding, f"PCM_{8 * layout.width}")
        self._data, self._layout = data, layout
        self.rate, self.channels, self.remark = layout.rate, layout.channels, layout.remark
        self._stride = layout.width * layout.channels
        self.length = layout.size // self._stride

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        return min(stop, self.length)

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        coding, width, count = self._layout.coding, self._layout.width, stop - first
        if self.channels == 1 and coding in ("<i2", "<f4"):
            return self._raw(first, arena.take(count * width)).view(coding)
        is_short = width <= 2 and channel != MIX_CHANNELS
        columns = self.channels if channel == ALL_CHANNELS else 1
        memory = arena.take(count * columns * (2 if is_short else 4))
        samples: Samples = memory.view("i2" if is_short else "f4")
        samples = samples.reshape(count, columns) if channel == ALL_CHANNELS else samples
        step = max(1, _BLOCK_BYTES // self._stride)
        for start in range(0, count, step):
            block = samples[start : start + step]
            raw = self._raw(first + start, np.empty(len(block) * self._stride, np.uint8))
            with np.errstate(all="ignore"):  # A double too large for float32 is refused later.
                if channel == MIX_CHANNELS:
                    mix_into(block, _decode(raw.reshape(-1, width), coding).reshape(len(block), -1))
                elif channel == ALL_CHANNELS:
                    block[:] = _decode(raw.reshape(-1, width), coding).reshape(block.shape)
                else:
                    block[:] = _decode(raw.reshape(-1, self.channels, width)[:, channel], coding)
        return samples

    def _raw(self, first: int, buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
        offset = self._layout.offset + first * self._stride
        if self._data.read_into(offset, buffer.data) < len(buffer):
            raise BadAudio("the file became shorter while it was being read", FETCH_AGAIN)
        return buffer


def _decode(raw: NDArray[np.uint8], coding: str) -> NDArray[np.generic]:
    """`raw` has the bytes of one sample in each row."""
    if coding in _BYTE_TABLES:
        return _BYTE_TABLES[coding][raw[:, 0]]
    if coding.endswith("i3"):
        wide = np.zeros((len(raw), 4), np.uint8)
        wide[:, 1:] = raw if coding[0] == "<" else raw[:, ::-1]
        raw, coding = wide, "<i4"
    values = raw.view(coding)[:, 0]
    return values * 2.0**-31 if coding.endswith("i4") else values
