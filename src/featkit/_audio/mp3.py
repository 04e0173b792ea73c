"""Walk the frames of MP3 and MP2 files, because both libraries pass over lost frames in silence.

They are then given the frames alone, with no tags or junk to complain of on standard error.
"""

import functools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from featkit._audio.base import FETCH_AGAIN, BadAudio
from featkit._audio.decoding import spliced
from featkit._io.spool import SPOOL_BLOCK_BYTES
from featkit._io.stores import ByteStore, read_bytes

# Bit rates in kbit/s for each layer: of MPEG-1, and of the later, lower sample rates.
_LOW = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_KILOBITS = {
    1: (range(32, 449, 32), (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256)),
    2: ((32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384), _LOW),
    3: ((32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320), _LOW),
}
_RATES = (44100, 48000, 32000, 0)
_RATE_DIVISORS = (4, 0, 2, 1)  # by the header's version bits
_SYNC = re.compile(rb"\xff(?=[\xe2-\xff][\x10-\xeb])")
_REACH = 2**14  # more than four frames
_FEW_BYTES = 8  # that the last frame may lack
_STEP = 32  # frames in one match


class _MpegFormat(NamedTuple):
    """What all the frames of one stream share."""

    second_byte: int  # but for its last bit
    rate_bits: int
    is_mono: bool

    @property
    def layer(self) -> int:
        return 4 - (self.second_byte >> 1 & 3)

    @property
    def divisor(self) -> int:
        return _RATE_DIVISORS[self.second_byte >> 3 & 3]

    @property
    def samples(self) -> int:
        return 384 if self.layer == 1 else 576 if self.layer == 3 and self.divisor > 1 else 1152

    def size(self, third_byte: int) -> int:
        kilobits = _KILOBITS[self.layer][self.divisor > 1][(third_byte >> 4) - 1]
        slot, padding = 4 if self.layer == 1 else 1, third_byte >> 1 & 1
        size = self.samples * 125 * kilobits * self.divisor // _RATES[self.rate_bits]
        return (size // slot + padding) * slot


@dataclass
class Mp3Link:
    """One of the files that may have been joined."""

    kind: _MpegFormat
    stated: int | None  # frames, if the first is a Xing header; it counts too
    stated_bytes: int
    lacks_start: bool = False  # Its first frame refers to bytes before it.
    frames: int = 0
    pieces: list[range | bytes] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))

    @property
    def is_complete(self) -> bool:
        """Writers differ on whether the header counts itself, so its size in bytes may vouch."""
        return self.frames >= (self.stated or 2**62) or self.size == self.stated_bytes

    @property
    def is_tidy(self) -> bool:
        """Whether libsndfile would read all of it, and without a word on standard error."""
        size_fits = not self.stated_bytes or abs(self.stated_bytes - self.size) < self.size / 100
        is_whole = self.stated in (None, self.frames) and not self.lacks_start
        return self.kind.layer == 3 and is_whole and size_fits

    def store(self, data: ByteStore) -> ByteStore:
        return spliced(data, self.pieces)


def starts_here(data: ByteStore, offset: int = 0) -> bool:
    contents = read_bytes(data, offset, _REACH)
    if not (kind := _kind(contents, 0)):
        return False
    size = kind.size(contents[2])
    return size == len(contents) or _kind(contents, size) == kind


def has_free_bit_rate(head: bytes) -> bool:
    """Then its frames do not state their size, and cannot be walked."""
    return bool(re.match(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\0-\x0b]", head))


def id3_size(head: bytes) -> int:
    """Of the ID3v2 tag that starts with these ten bytes, or 0."""
    if len(head) < 10 or not re.match(rb"ID3[\2-\4]..[\0-\x7f]{4}", head, re.S):
        return 0
    has_footer = head[3] == 4 and head[5] & 16
    return (20 if has_footer else 10) + sum(head[9 - i] << 7 * i for i in range(4))


def links(data: ByteStore) -> tuple[list[Mp3Link], str]:
    """None, if it has no frames; and a remark."""
    found, remark, offset = list[Mp3Link](), "", 0
    while (offset := after_tags(data, offset)) < data.size:
        start = _next_frames(data, offset)
        head = read_bytes(data, start, 64)
        link = _link(head) if head else None
        last = found[-1] if found else None
        if start > offset:
            if link and last and link.stated is None and not last.is_complete:
                raise BadAudio(f"damaged: MP3 frames are lost at byte {offset}", FETCH_AGAIN)
            if last or not link or link.stated is None:
                remark = remark or f"{start - offset} bytes from byte {offset} on are not audio"
        if not link:
            break
        # A frame may need bytes of those before it, so a tag alone does not start a new link.
        if last and last.kind == link.kind and link.stated is None and not last.is_complete:
            link = last
        else:
            found.append(link)
        offset = _take_frames(data, start, link)
        head = read_bytes(data, offset, 4)
        if (
            _kind(head, 0) == link.kind
            and (lack := offset + link.kind.size(head[2]) - data.size) > 0
        ):
            if lack > _FEW_BYTES:
                raise BadAudio("truncated: its last MP3 frame is cut short", FETCH_AGAIN)
            link.pieces += range(offset, data.size), bytes(lack)
            link.frames, offset = link.frames + 1, data.size
            remark = remark or f"its last MP3 frame lacks {lack} bytes"
    for link in found:
        if link.stated and not link.is_complete:
            cause = (
                f"it has {link.frames - 1} of the {link.stated - 1} frames that its header counts"
            )
            raise BadAudio(f"truncated or damaged: {cause}", FETCH_AGAIN)
    return found, remark


def _kind(contents: bytes, offset: int) -> _MpegFormat | None:
    if offset + 4 > len(contents) or not _SYNC.match(contents, offset):
        return None
    _, second, third, fourth = contents[offset : offset + 4]
    kind = _MpegFormat(second & 0xFE, third >> 2 & 3, fourth >= 0xC0)
    return kind if kind.layer < 4 and kind.divisor and _RATES[kind.rate_bits] else None


def _link(head: bytes) -> Mp3Link | None:
    if not (kind := _kind(head, 0)):
        return None
    if not (xing := re.search(rb"(?:Xing|Info)\0\0\0(.)(.{8})", head, re.S)):
        side_information = head[4:6] if head[1] & 1 else head[6:8]  # after any checksum
        return Mp3Link(
            kind, None, 0, int.from_bytes(side_information) >> 7 + (kind.divisor > 1) > 0
        )
    flags, numbers = xing[1][0], xing[2]
    frames = int.from_bytes(numbers[:4]) if flags & 1 else 0
    return Mp3Link(
        kind, frames and frames + 1, int.from_bytes(numbers[4:]) if flags & 3 == 3 else 0
    )


@functools.cache
def _pattern(kind: _MpegFormat, count: int) -> re.Pattern[bytes]:
    """So many whole frames. A loop in Python would add a tenth to the time of decoding."""
    fourth = rb"[\xc0-\xff]" if kind.is_mono else rb"[\0-\xbf]"
    thirds = [byte for byte in range(0x10, 0xF0, 2) if byte >> 2 & 3 == kind.rate_bits]
    frames = (rb"[\x%02x\x%02x]%s.{%d}" % (b, b + 1, fourth, kind.size(b) - 4) for b in thirds)
    sync = rb"\xff[\x%02x\x%02x]" % (kind.second_byte, kind.second_byte + 1)
    return re.compile(b"(?:%s(?:%s)){%d}" % (sync, b"|".join(frames), count), re.S)


def _take_frames(data: ByteStore, start: int, link: Mp3Link) -> int:
    """Adds those that follow one another, up to another file's header. Returns where they end."""
    offset, most = start, link.stated or 2**62
    while True:
        contents, used = read_bytes(data, offset, SPOOL_BLOCK_BYTES), 0
        for count in (_STEP, 1):
            match = _pattern(link.kind, count).match
            while link.frames + count <= most and (frames := match(contents, used)):
                used, link.frames = frames.end(), link.frames + count
        offset += used
        if link.frames == most:
            after = _link(read_bytes(data, offset, 64))
            if not after or after.stated is not None:
                break
            most = 2**62
        elif not used or len(contents) < SPOOL_BLOCK_BYTES:
            break
    link.pieces.append(range(start, offset))
    return offset


def after_tags(data: ByteStore, offset: int) -> int:
    while head := read_bytes(data, offset, 32):
        if head.startswith(b"TAG"):
            size = 227 if head[3:4] == b"+" and data.size - offset == 227 + 128 else 128
        elif head.startswith(b"APETAGEX"):
            size = 32 + int.from_bytes(head[12:16], "little")
        elif head.startswith(b"LYRICSBEGIN"):
            end = re.search(b"LYRICS(END|200)", read_bytes(data, offset, SPOOL_BLOCK_BYTES))
            size = end.end() if end else 0
        else:
            size = id3_size(head)
        if not 0 < size <= data.size - offset:
            break
        offset += size
    return offset


def _next_frames(data: ByteStore, offset: int) -> int:
    """Where they start, or the end. Among other bytes, only several in a row count."""
    if starts_here(data, offset):
        return offset
    for start in range(offset, data.size, SPOOL_BLOCK_BYTES):
        contents = read_bytes(data, start, SPOOL_BLOCK_BYTES + _REACH)
        for sync in _SYNC.finditer(contents, 0, SPOOL_BLOCK_BYTES + 2):
            if (kind := _kind(contents, at := sync.start())) and _is_run(contents, at, kind):
                return start + at
    return data.size


def _is_run(contents: bytes, offset: int, kind: _MpegFormat) -> bool:
    for _ in range(3):
        offset += kind.size(contents[offset + 2])
        if offset == len(contents):
            break
        if _kind(contents, offset) != kind:
            return False
    return True
