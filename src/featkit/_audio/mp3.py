"""Walk the frames of MP3 and MP2 files, because both libraries pass over lost frames in silence.

A file is a run of frames, perhaps with tags before and after them. A frame's header has four bytes:

    byte 0   all ones
    byte 1   three more ones; the version (2 bits); the layer (2); a 0 if a checksum follows
    byte 2   the bit rate (4 bits); the sample rate (2); whether the frame is padded; a spare bit
    byte 3   the channel mode (2 bits), which is 3 for mono; and flags

Those give the frame's size, and so the place of the next frame. The first frame may be a Xing
header in place of audio, which counts the file's frames and bytes. The libraries are given the
frames alone, with no tags or junk to complain of on standard error.
"""

import functools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from featkit._audio.base import FETCH_AGAIN_HINT, BadAudio
from featkit._audio.decoding import LinkPiece, splice
from featkit._io.spool import SPOOL_BLOCK_BYTES
from featkit._io.stores import ByteStore, read_bytes

# The bit rates in kbit/s for the codes from 1 to 14, by layer.
_MPEG_1_KILOBITS = {
    1: (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_MPEG_2_KILOBITS = {
    1: (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    2: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    3: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
# In these two tables, 0 marks a code that is reserved.
_MPEG_1_RATES = (44100, 48000, 32000, 0)
_RATE_DIVISORS = (4, 0, 2, 1)  # by the version's bits: MPEG-2.5, reserved, MPEG-2 and MPEG-1

_FRAME_SYNC = re.compile(rb"\xff(?=[\xe2-\xff][\x10-\xeb])")
_XING_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0(?P<flags>.)(?P<first>.{4})(?P<second>.{4})", re.S)
_XING_SEARCH_BYTES = 64
_XING_HAS_FRAMES = 1
_XING_HAS_FRAMES_AND_BYTES = 3

_SEVERAL_FRAMES_BYTES = 2**14  # more than four frames
_MAX_MISSING_BYTES = 8  # that the last frame may lack
_FRAMES_PER_MATCH = 32
_UNLIMITED_FRAMES = 2**62


class _MpegFormat(NamedTuple):
    """What all the frames of one stream share. Only their bit rate and padding may vary."""

    second_byte: int  # of the header, without the bit for the checksum
    rate_code: int
    is_mono: bool

    @property
    def layer(self) -> int:
        """1, 2 or 3, or 4 for the reserved code."""
        return 4 - ((self.second_byte >> 1) & 3)

    @property
    def rate_divisor(self) -> int:
        """MPEG-2 has half the sample rates of MPEG-1, and MPEG-2.5 a quarter."""
        return _RATE_DIVISORS[(self.second_byte >> 3) & 3]

    @property
    def frame_samples(self) -> int:
        if self.layer == 1:
            return 384
        return 576 if self.layer == 3 and self.rate_divisor > 1 else 1152

    def frame_size(self, third_byte: int) -> int:
        """Return the size in bytes of a frame whose header has this third byte."""
        bit_rates = _MPEG_2_KILOBITS if self.rate_divisor > 1 else _MPEG_1_KILOBITS
        bytes_per_second = 125 * bit_rates[self.layer][(third_byte >> 4) - 1]
        base_rate = _MPEG_1_RATES[self.rate_code]
        unrounded = self.frame_samples * bytes_per_second * self.rate_divisor // base_rate
        slot_bytes = 4 if self.layer == 1 else 1  # A frame is a whole number of slots.
        padding_slots = (third_byte >> 1) & 1
        return (unrounded // slot_bytes + padding_slots) * slot_bytes


@dataclass
class Mp3Link:
    """The frames of one of the files that may have been joined."""

    format: _MpegFormat
    # The frames that a Xing header counts, and the header itself. None if there is no such header,
    # and 0 if it has no count.
    stated_frames: int | None
    stated_bytes: int  # or 0
    lacks_start: bool = False  # whether the first frame refers to bytes of frames before it
    frames: int = 0  # that were found
    pieces: list[LinkPiece] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))

    @property
    def is_complete(self) -> bool:
        """Whether all that the Xing header counts has been found.

        Writers differ on whether the header counts itself, so the size in bytes may vouch too.
        """
        has_all_frames = self.frames >= (self.stated_frames or _UNLIMITED_FRAMES)
        return has_all_frames or self.size == self.stated_bytes

    @property
    def suits_libsndfile(self) -> bool:
        """Whether libsndfile would read all the frames, and without a word on standard error."""
        size_agrees = not self.stated_bytes or abs(self.stated_bytes - self.size) < self.size / 100
        count_agrees = self.stated_frames in (None, self.frames)
        return self.format.layer == 3 and size_agrees and count_agrees and not self.lacks_start

    @property
    def unstated_samples(self) -> int:
        """The length in samples if no header tells it to a library, and otherwise 0."""
        return 0 if self.stated_frames else self.frames * self.format.frame_samples

    def may_go_on_with(self, following: "Mp3Link") -> bool:
        """Whether the `following` frames could belong to this file, and not to a new one."""
        return following.stated_frames is None and not self.is_complete

    def store(self, data: ByteStore) -> ByteStore:
        """Return the link's frames, given the `data` in which it was found."""
        return splice(data, self.pieces)


def find_links(data: ByteStore) -> tuple[list[Mp3Link], str]:
    """Return the links of a file, which are none if it has no frames, and a remark or "".

    Raises `BadAudio` if frames are lost in the middle or at the end.
    """
    links: list[Mp3Link] = []
    remark = ""
    offset = skip_tags(data, 0)
    while offset < data.size:
        start = _find_frames(data, offset)
        link = _link_starting_with(read_bytes(data, start, _XING_SEARCH_BYTES))
        previous = links[-1] if links else None
        if start > offset:  # There are bytes that are neither frames nor tags.
            if link and previous and previous.may_go_on_with(link):
                raise BadAudio(f"damaged: MP3 frames are lost at byte {offset}", FETCH_AGAIN_HINT)
            # Before the first Xing header, such bytes cannot be lost audio.
            if previous or not link or link.stated_frames is None:
                remark = remark or f"{start - offset} bytes from byte {offset} on are not audio"
        if not link:
            break

        # A frame may need bytes of those before it, so a tag alone does not start a new link.
        if previous and previous.format == link.format and previous.may_go_on_with(link):
            link = previous
        else:
            links.append(link)
        offset = _take_frames(data, start, link)
        if missing := _take_cut_frame(data, offset, link):
            remark = remark or f"its last MP3 frame lacks {missing} bytes"
            break
        offset = skip_tags(data, offset)

    for link in links:
        if link.stated_frames and not link.is_complete:
            found, stated = link.frames - 1, link.stated_frames - 1  # without the header itself
            cause = f"it has {found} of the {stated} frames that its header counts"
            raise BadAudio(f"truncated or damaged: {cause}", FETCH_AGAIN_HINT)
    return links, remark


def frames_start_at(data: ByteStore, offset: int) -> bool:
    """Whether a frame starts here, and is followed by a like frame or by the end of the file."""
    contents = read_bytes(data, offset, _SEVERAL_FRAMES_BYTES)
    mpeg_format = _format_at(contents, 0)
    if not mpeg_format:
        return False
    size = mpeg_format.frame_size(contents[2])
    return size == len(contents) or _format_at(contents, size) == mpeg_format


def has_free_bit_rate(head: bytes) -> bool:
    """Whether a file starts with a frame that does not state its size, and so cannot be walked."""
    return bool(re.match(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\0-\x0b]", head))


def _format_at(contents: bytes, offset: int) -> _MpegFormat | None:
    """Return the format of the frame that starts at `offset`, or None if no valid header does."""
    if offset + 4 > len(contents) or not _FRAME_SYNC.match(contents, offset):
        return None
    _, second, third, fourth = contents[offset : offset + 4]
    found = _MpegFormat(second & 0xFE, rate_code=(third >> 2) & 3, is_mono=fourth >= 0xC0)
    is_valid = found.layer < 4 and found.rate_divisor and _MPEG_1_RATES[found.rate_code]
    return found if is_valid else None


def _link_starting_with(head: bytes) -> Mp3Link | None:
    """Return a link that has no frames yet, given the start of its first frame."""
    mpeg_format = _format_at(head, 0)
    if not mpeg_format:
        return None
    xing = _XING_HEADER.search(head)
    if not xing:
        # After the header and any checksum, 9 bits in MPEG-1 and 8 in MPEG-2 say how many bytes
        # before the frame its audio begins.
        side_information = int.from_bytes(head[4:6] if head[1] & 1 else head[6:8])
        bytes_before = side_information >> (8 if mpeg_format.rate_divisor > 1 else 7)
        return Mp3Link(mpeg_format, None, 0, lacks_start=bytes_before > 0)

    flags = ord(xing["flags"])
    audio_frames = int.from_bytes(xing["first"]) if flags & _XING_HAS_FRAMES else 0
    has_both = flags & _XING_HAS_FRAMES_AND_BYTES == _XING_HAS_FRAMES_AND_BYTES
    return Mp3Link(
        mpeg_format,
        stated_frames=audio_frames + 1 if audio_frames else 0,
        stated_bytes=int.from_bytes(xing["second"]) if has_both else 0,
    )


def _find_frames(data: ByteStore, offset: int) -> int:
    """Return where frames next start, or the end. Among other bytes, only four in a row count."""
    if frames_start_at(data, offset):
        return offset
    for start in range(offset, data.size, SPOOL_BLOCK_BYTES):
        contents = read_bytes(data, start, SPOOL_BLOCK_BYTES + _SEVERAL_FRAMES_BYTES)
        for sync in _FRAME_SYNC.finditer(contents, 0, SPOOL_BLOCK_BYTES + 2):
            if _starts_run_of_frames(contents, sync.start()):
                return start + sync.start()
    return data.size


def _starts_run_of_frames(contents: bytes, offset: int) -> bool:
    """Whether four like frames start here, or fewer that end just where the contents do."""
    mpeg_format = _format_at(contents, offset)
    if not mpeg_format:
        return False
    for _ in range(3):
        offset += mpeg_format.frame_size(contents[offset + 2])
        if offset == len(contents):
            break
        if _format_at(contents, offset) != mpeg_format:
            return False
    return True


def _take_frames(data: ByteStore, start: int, link: Mp3Link) -> int:
    """Add the whole frames from `start` on to the link, and return where they end.

    They end at the first thing that is no such frame, or at the Xing header of another file.
    """
    offset = start
    limit = link.stated_frames or _UNLIMITED_FRAMES
    while True:
        contents = read_bytes(data, offset, SPOOL_BLOCK_BYTES)
        used = 0
        for count in (_FRAMES_PER_MATCH, 1):
            match = _pattern_of_frames(link.format, count).match
            while link.frames + count <= limit and (frames := match(contents, used)):
                used = frames.end()
                link.frames += count
        offset += used
        if link.frames == limit:
            following = _link_starting_with(read_bytes(data, offset, _XING_SEARCH_BYTES))
            if not following or following.stated_frames is not None:
                break
            limit = _UNLIMITED_FRAMES  # The file has more frames than its header counts.
        elif not used or len(contents) < SPOOL_BLOCK_BYTES:
            break
    link.pieces.append(range(start, offset))
    return offset


def _take_cut_frame(data: ByteStore, offset: int, link: Mp3Link) -> int:
    """If the file ends within a frame at `offset`, add it with zeros for the bytes that it lacks.

    Returns the number of those bytes. Raises `BadAudio` if they are more than a few.
    """
    header = read_bytes(data, offset, 4)
    if _format_at(header, 0) != link.format:
        return 0
    missing = offset + link.format.frame_size(header[2]) - data.size
    if missing <= 0:
        return 0
    if missing > _MAX_MISSING_BYTES:
        raise BadAudio("truncated: its last MP3 frame is cut short", FETCH_AGAIN_HINT)
    link.pieces += [range(offset, data.size), bytes(missing)]
    link.frames += 1
    return missing


@functools.cache
def _pattern_of_frames(mpeg_format: _MpegFormat, count: int) -> re.Pattern[bytes]:
    """Return a pattern that matches `count` whole frames of this format, at any bit rates.

    A loop over the frames in Python would add a tenth to the time of decoding.
    """

    def either_last_bit(byte: int) -> bytes:
        return rb"[\x%02x\x%02x]" % (byte, byte + 1)

    fourth_byte = rb"[\xc0-\xff]" if mpeg_format.is_mono else rb"[\0-\xbf]"
    alternatives = []
    for third_byte in range(0x10, 0xF0, 2):
        if (third_byte >> 2) & 3 == mpeg_format.rate_code:
            body = b".{%d}" % (mpeg_format.frame_size(third_byte) - 4)
            alternatives.append(either_last_bit(third_byte) + fourth_byte + body)
    sync = rb"\xff" + either_last_bit(mpeg_format.second_byte)
    return re.compile(b"(?:%s(?:%s)){%d}" % (sync, b"|".join(alternatives), count), re.S)


# Tags. They come with bare AAC and other formats too.

_ID3_V1_BYTES = 128
_EXTENDED_ID3_V1_BYTES = 227  # `TAG+`, which stands just before the usual tag
_APE_HEADER_BYTES = 32


def id3_size(head: bytes) -> int:
    """Return the size of the ID3v2 tag that starts with these ten bytes, or 0 if none does."""
    if len(head) < 10 or not re.match(rb"ID3[\2-\4]..[\0-\x7f]{4}", head, re.S):
        return 0
    version, flags = head[3], head[5]
    has_footer = version == 4 and flags & 16
    contents_size = 0
    for byte in head[6:10]:  # Each has seven bits of the size.
        contents_size = (contents_size << 7) | byte
    return contents_size + (20 if has_footer else 10)


def skip_tags(data: ByteStore, offset: int) -> int:
    """Return the offset after any ID3, APE and Lyrics3 tags that start at `offset`."""
    while head := read_bytes(data, offset, 32):
        remaining = data.size - offset
        if head.startswith(b"TAG+") and remaining == _EXTENDED_ID3_V1_BYTES + _ID3_V1_BYTES:
            size = _EXTENDED_ID3_V1_BYTES
        elif head.startswith(b"TAG"):
            size = _ID3_V1_BYTES
        elif head.startswith(b"APETAGEX"):
            size = _APE_HEADER_BYTES + int.from_bytes(head[12:16], "little")
        elif head.startswith(b"LYRICSBEGIN"):
            end = re.search(b"LYRICS(END|200)", read_bytes(data, offset, SPOOL_BLOCK_BYTES))
            size = end.end() if end else 0
        else:
            size = id3_size(head)
        if not 0 < size <= remaining:
            break
        offset += size
    return offset
