"""NIST SPHERE headers: `NIST_1A`, the header's size, then lines of `name -type value`."""

from featkit._audio.base import FETCH_AGAIN, BadAudio
from featkit._audio.pcm import HARMLESS_TAIL, Layout, shortfall, surplus
from featkit._streams.stores import Store, read_bytes

MAGIC = b"NIST"

_LARGEST_HEADER = 2**16


def layout(data: Store, name: str, *, streamed: bool) -> Layout:
    lines = read_bytes(data, 0, _LARGEST_HEADER).partition(b"end_head")[0].decode("latin-1")
    fields = {words[0]: words[2] for line in lines.split("\n") if len(words := line.split()) > 2}
    coding = fields.get("sample_coding", "pcm").lower()
    if "shorten" in coding:
        raise BadAudio(
            "this SPHERE file is compressed with Shorten, which only sph2pipe reads",
            f"Give it in wav.scp as: KEY sph2pipe -f wav -p {name} |",
        )
    try:
        offset, rate = int(lines.split()[1]), round(float(fields["sample_rate"]))
        channels = int(fields.get("channel_count", 1))
        width = int(fields.get("sample_n_bytes", 2 if coding == "pcm" else 1))
        count = int(fields.get("sample_count", 0))
        if offset < 16 or channels < 1 or count < 0:
            raise ValueError
    except (KeyError, IndexError, ValueError, OverflowError):
        raise BadAudio("the SPHERE header is damaged", FETCH_AGAIN) from None

    if coding == "pcm" and 1 <= width <= 4:
        big_endian = width > 1 and not fields.get("sample_byte_format", "01").startswith("0")
        coding = f"{'>' if big_endian else '<'}i{width}"
    elif coding in ("ulaw", "mu-law", "alaw") and width == 1:
        coding = "alaw1" if coding == "alaw" else "ulaw1"
    else:
        raise BadAudio(f"SPHERE coded as {coding} in {width} bytes is not read", "Try sph2pipe.")

    claimed, present = count * channels * width, max(0, data.size - offset)
    if claimed > present and not streamed:
        raise shortfall(claimed, present)
    if count and not streamed and present - claimed > HARMLESS_TAIL:
        raise surplus(claimed, present)
    return Layout(rate, channels, coding, offset, present if streamed or not count else claimed)
