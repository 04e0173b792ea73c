"""The headers of NIST SPHERE files, as in the LDC's corpora.

A header is text. Its first line is `NIST_1A`, and its second is the header's size in bytes. Then
come lines of `name -type value`, such as `sample_rate -i 8000`, up to `end_head`.
"""

from typing import NamedTuple

import numpy as np

from featkit._audio.base import FETCH_AGAIN_HINT, BadAudio
from featkit._audio.pcm import (
    HARMLESS_TAIL_BYTES,
    PcmLayout,
    missing_bytes_error,
    surplus_bytes_error,
)
from featkit._io.stores import ByteStore, read_bytes

MAGIC = b"NIST"

_MAX_HEADER_BYTES = 2**16
_TELEPHONE_CODINGS = {"ulaw": "ulaw1", "mu-law": "ulaw1", "alaw": "alaw1", "a-law": "alaw1"}
_PADDING_BYTES = b"\0\x1a\r\n"  # After the samples, these deserve no warning.


class _SphereHeader(NamedTuple):
    size: int  # in bytes
    rate: int
    channels: int
    coding: str  # as in a `PcmLayout`
    sample_bytes: int  # of all samples together, or 0 if the header does not count them
    is_planar: bool  # whether the channels are stored one after the other


def find_samples(
    data: ByteStore, *, may_be_longer: bool, may_be_shorter: bool
) -> tuple[ByteStore, PcmLayout] | None:
    """Return a store and the layout of the samples in it, or None if Shorten has compressed them.

    The flags are those of `wav.read_layout`. Planar channels can only be found by the header's
    count, so for them that count always holds.
    """
    header = _read_header(data)
    if not header:
        return None
    claimed = header.sample_bytes
    present = max(0, data.size - header.size)
    if claimed > present and (header.is_planar or not may_be_shorter):
        raise missing_bytes_error(claimed, present)

    size, remark = present, ""
    if claimed and (header.is_planar or not may_be_longer):
        if present - claimed > HARMLESS_TAIL_BYTES:
            raise surplus_bytes_error(claimed, present)
        size = claimed
        if read_bytes(data, header.size + claimed, HARMLESS_TAIL_BYTES).strip(_PADDING_BYTES):
            remark = f"{present - claimed} bytes follow the samples that its header counts"

    stated_size = claimed if may_be_shorter else 0
    layout = PcmLayout(
        header.rate, header.channels, header.coding, header.size, size, remark, stated_size
    )
    if header.is_planar:
        return _InterleavedStore(data, layout), layout._replace(offset=0)
    return data, layout


def _read_header(data: ByteStore) -> _SphereHeader | None:
    """Parse the header. Returns None if it says that the samples are compressed with Shorten."""
    header_bytes, _, _ = read_bytes(data, 0, _MAX_HEADER_BYTES).partition(b"end_head")
    text = header_bytes.decode("latin-1").lower()
    lines = (line.split() for line in text.split("\n"))
    fields = {words[0]: words[2] for words in lines if len(words) > 2}

    coding = fields.get("sample_coding", "pcm")
    byte_order = fields.get("sample_byte_format", "01")
    if "shorten" in coding:
        return None
    if coding == "pcm" and not byte_order.isdigit():  # The oldest files name their coding here.
        coding = byte_order
    try:
        size = int(text.split()[1])
        rate = round(float(fields["sample_rate"]))
        channels = int(fields.get("channel_count", 1))
        width = int(fields.get("sample_n_bytes", 2 if coding == "pcm" else 1))
        count = int(fields.get("sample_count", 0))
        if size < len(text) + len("end_head") or channels < 1 or count < 0:
            raise ValueError
    except (KeyError, IndexError, ValueError, OverflowError):
        raise BadAudio("the SPHERE header is damaged", FETCH_AGAIN_HINT) from None

    return _SphereHeader(
        size,
        rate,
        channels,
        coding=_pcm_coding(coding, width, byte_order),
        sample_bytes=count * channels * width,
        is_planar=channels > 1 and fields.get("channels_interleaved") == "false",
    )


def _pcm_coding(coding: str, width: int, byte_order: str) -> str:
    """Translate SPHERE's terms. A byte order of `01` is little-endian, and `10` big-endian."""
    if coding == "pcm" and 1 <= width <= 4:
        is_big_endian = width > 1 and not byte_order.startswith("0")
        return f">i{width}" if is_big_endian else f"<i{width}"
    if coding in _TELEPHONE_CODINGS and width == 1:
        return _TELEPHONE_CODINGS[coding]
    raise BadAudio(f"SPHERE coded as {coding} in {width} bytes is not read", "Try sph2pipe.")


class _InterleavedStore:
    """Presents channels that are stored one after the other as if they were interleaved.

    Each read must cover whole samples of all the channels, as those of `PcmAudio` do.
    """

    def __init__(self, data: ByteStore, layout: PcmLayout) -> None:
        self._data = data
        self._layout = layout
        self.size = layout.size

    def read_into(self, offset: int, target: memoryview) -> int:
        channels = self._layout.channels
        width = self._layout.width
        channel_bytes = self.size // channels // width * width
        frames = np.frombuffer(target, np.uint8).reshape(-1, channels, width)
        buffer = np.empty(len(frames) * width, np.uint8)
        bytes_read = 0
        for channel in range(channels):
            channel_start = self._layout.offset + channel * channel_bytes
            bytes_read += self._data.read_into(channel_start + offset // channels, buffer.data)
            frames[:, channel] = buffer.reshape(-1, width)
        return bytes_read
