"""NIST SPHERE headers: `NIST_1A`, the header's size, then lines of `name -type value`."""

import numpy as np

from featkit._audio.base import FETCH_AGAIN, BadAudio
from featkit._audio.pcm import HARMLESS_TAIL, PcmLayout, shortfall, surplus
from featkit._io.stores import ByteStore, read_bytes

MAGIC = b"NIST"

_LARGEST_HEADER = 2**16
_TELEPHONE = {"ulaw": "ulaw1", "mu-law": "ulaw1", "alaw": "alaw1", "a-law": "alaw1"}


def samples(
    data: ByteStore, *, streamed: bool, estimated: bool
) -> tuple[ByteStore, PcmLayout] | None:
    """Where they are, or None if they are compressed with Shorten. The flags are as for WAV."""
    lines = read_bytes(data, 0, _LARGEST_HEADER).partition(b"end_head")[0].decode("latin-1").lower()
    fields = {words[0]: words[2] for line in lines.split("\n") if len(words := line.split()) > 2}
    coding, order = fields.get("sample_coding", "pcm"), fields.get("sample_byte_format", "01")
    if "shorten" in coding:
        return None
    if coding == "pcm" and not order.isdigit():  # The oldest files name their coding here.
        coding = order
    try:
        offset, rate = int(lines.split()[1]), round(float(fields["sample_rate"]))
        channels = int(fields.get("channel_count", 1))
        width = int(fields.get("sample_n_bytes", 2 if coding == "pcm" else 1))
        count = int(fields.get("sample_count", 0))
        if offset < len(lines) + len("end_head") or channels < 1 or count < 0:
            raise ValueError
    except (KeyError, IndexError, ValueError, OverflowError):
        raise BadAudio("the SPHERE header is damaged", FETCH_AGAIN) from None

    if coding == "pcm" and 1 <= width <= 4:
        coding = f"{'>' if width > 1 and not order.startswith('0') else '<'}i{width}"
    elif coding in _TELEPHONE and width == 1:
        coding = _TELEPHONE[coding]
    else:
        raise BadAudio(f"SPHERE coded as {coding} in {width} bytes is not read", "Try sph2pipe.")

    claimed, present = count * channels * width, max(0, data.size - offset)
    is_planar = channels > 1 and fields.get("channels_interleaved") == "false"
    if claimed > present and (is_planar or not estimated):
        raise shortfall(claimed, present)
    is_counted = count and (is_planar or not streamed)
    if is_counted and present - claimed > HARMLESS_TAIL:
        raise surplus(claimed, present)
    layout = PcmLayout(rate, channels, coding, offset, claimed if is_counted else present)
    layout = layout._replace(stated_size=claimed if estimated else 0)
    if is_counted and read_bytes(data, offset + claimed, HARMLESS_TAIL).strip(b"\0\x1a\r\n"):
        remark = f"{present - claimed} bytes follow the samples that its header counts"
        layout = layout._replace(remark=remark)
    return (_Interleaved(data, layout), layout._replace(offset=0)) if is_planar else (data, layout)


class _Interleaved:
    """Channels that are stored one after the other. It is read by whole samples of all."""

    def __init__(self, data: ByteStore, layout: PcmLayout) -> None:
        self._data, self._layout, self.size = data, layout, layout.size

    def read_into(self, offset: int, target: memoryview) -> int:
        channels, width = self._layout.channels, self._layout.width
        frames = np.frombuffer(target, np.uint8).reshape(-1, channels, width)
        plane, done = np.empty(len(frames) * width, np.uint8), 0
        for channel in range(channels):
            start = self._layout.offset + channel * (self.size // channels // width * width)
            done += self._data.read_into(start + offset // channels, plane.data)
            frames[:, channel] = plane.reshape(-1, width)
        return done
