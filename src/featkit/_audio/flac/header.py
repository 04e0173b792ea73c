"""What stands before a FLAC file's frames, and the header of the first of them."""

import re
import struct
from typing import NamedTuple

from featkit._io.stores import ByteStore, read_bytes
from featkit._rows import LONG_BYTES

MAGIC = b"fLaC"
OPENING = re.compile(MAGIC + b"[\0\x80]\0\0\x22")  # which samples hardly spell by chance
# The mark, the first block's kind and size, the largest frame in samples and in bytes, and then
# 20 bits of rate, 3 of channels less one, 5 of depth less one, and 36 of length.
_HEAD = struct.Struct(">4sI2xH2xIQ")
_WORD = struct.Struct(">I")  # of each block: whether it is the last, its kind, and its size
_INFO_BYTES = 34
_MONO_16_BITS = 15
_MOST_SAMPLES_A_BYTE = 8  # Beyond this a file is mostly silence, and could swamp its batch.
_MOST_BLOCKS = 10_000

# By the codes in a frame's header. Sizes 6 and 7 mean that the size follows, and rates 12 to 14
# that a number follows, of this unit. A rate or depth of 0 is the stream's.
BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << i for i in range(8)))
RATES = (0, 88200, 176400, 192000, 8000, 16000, 22050, 24000, 32000, 44100, 48000, 96000)
RATE_UNITS = (1000, 1, 10, 0)
DEPTHS = (0, 8, 12, 0, 16, 20, 24, 32)
LEFT_SIDE, SIDE_RIGHT, MID_SIDE = 8, 9, 10  # Lower codes count independent channels.
_LONGEST_FRAME_HEADER = 16


class FlacHeader(NamedTuple):
    rate: int
    channels: int
    depth: int
    length: int  # 0 if it is not known
    block: int
    largest: int  # of a frame in bytes, or 0
    end: int  # where the frames start


def plain_layout(memory: memoryview, start: int, stop: int) -> tuple[int, int, int, int]:
    """Where the frames start, the length, the rate and the block size, if the file here is short,
    mono and 16-bit. Else zeros."""
    if stop - start > _HEAD.size:
        mark, word, block, _, facts = _HEAD.unpack_from(memory, start)
        length, is_marked = facts % 2**36, mark == MAGIC and word & 0x7FFFFFFF == _INFO_BYTES
        is_short = length <= LONG_BYTES // 2 and length <= _MOST_SAMPLES_A_BYTE * (stop - start)
        if is_marked and is_short and facts >> 36 & 0xFF == _MONO_16_BITS:
            offset = start + len(MAGIC)
            while (offset := offset + 4 + (word & 0xFFFFFF)) + 4 <= stop:
                if word >> 31:
                    return offset, length, facts >> 44, block
                word = _WORD.unpack_from(memory, offset)[0]
    return 0, 0, 0, 0


def read_header(data: ByteStore) -> FlacHeader | None:
    """None if it is cut or damaged."""
    if len(head := read_bytes(data, 0, _HEAD.size)) < _HEAD.size:
        return None
    mark, word, block, largest, facts = _HEAD.unpack(head)
    if mark != MAGIC or word & 0x7FFFFFFF != _INFO_BYTES:
        return None
    end = len(MAGIC)
    for _ in range(_MOST_BLOCKS):
        end += 4 + (word & 0xFFFFFF)
        if word >> 31:
            channels, depth, length = (facts >> 41 & 7) + 1, (facts >> 36 & 31) + 1, facts % 2**36
            return FlacHeader(facts >> 44, channels, depth, length, block, largest & 0xFFFFFF, end)
        word = int.from_bytes(read_bytes(data, end, 4))
    return None


class FlacFrameHeader(NamedTuple):
    """A rate or a depth of 0 means that of the stream's header."""

    number: int  # of the frame, or of its first sample
    block: int
    rate: int
    channels: int
    depth: int


def read_frame_header(data: ByteStore, offset: int) -> FlacFrameHeader | None:
    """None unless one starts here and passes its checksum. The kernel reads all later ones."""
    head = read_bytes(data, offset, _LONGEST_FRAME_HEADER)
    if len(head) < 6 or not head.startswith((b"\xff\xf8", b"\xff\xf9")):
        return None
    size_code, rate_code, layout = head[2] >> 4, head[2] & 15, head[3] >> 4
    if not size_code or layout > MID_SIDE or head[3] & 1:
        return None
    ones = 8 - (head[4] ^ 0xFF).bit_length()  # The number is coded as UTF-8 is.
    number, at = head[4] & 0x7F >> ones, 4 + max(1, ones)
    for byte in head[5:at]:
        number = number << 6 | byte & 0x3F
    block, rate = BLOCK_SIZES[size_code], (RATES + RATE_UNITS)[rate_code]
    if not block:
        width = size_code - 5
        block, at = int.from_bytes(head[at : at + width]) + 1, at + width
    if rate_code >= len(RATES):
        width = 1 if rate_code == len(RATES) else 2
        rate, at = rate * int.from_bytes(head[at : at + width]), at + width
    if at >= len(head) or _crc8(head[: at + 1]):
        return None
    channels = layout + 1 if layout < LEFT_SIDE else 2
    return FlacFrameHeader(number, block, rate, channels, DEPTHS[head[3] >> 1 & 7])


def _crc8(contents: bytes) -> int:
    crc = 0
    for byte in contents:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    return crc
