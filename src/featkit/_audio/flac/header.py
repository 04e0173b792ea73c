"""The header of a FLAC file, and the header of one frame.

A file starts with `fLaC` and blocks of metadata. Each block has a word of 32 bits before it: one
bit that marks the last block, 7 for its type, and 24 for its size. The first block is STREAMINFO,
which describes the samples. The others, such as tags and the seek table, are passed over.
"""

import re
import struct
from typing import NamedTuple

from featkit._io.stores import ByteStore, read_bytes

MAGIC = b"fLaC"
# The magic and the word before STREAMINFO, which samples hardly spell by chance.
FILE_SIGNATURE = re.compile(MAGIC + b"[\0\x80]\0\0\x22")
FRAME_SYNC_CODES = (b"\xff\xf8", b"\xff\xf9")  # for frames that are numbered by frame, or by sample

# What the codes in a frame's header stand for.
# The block sizes 6 and 7 mean that the size follows, in one byte or in two.
BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << i for i in range(8)))
# A rate or a depth of 0 means that of STREAMINFO.
RATES = (0, 88200, 176400, 192000, 8000, 16000, 22050, 24000, 32000, 44100, 48000, 96000)
# The rate codes after those mean that a number follows, of this unit.
RATE_UNITS = (1000, 1, 10, 0)
DEPTHS = (0, 8, 12, 0, 16, 20, 24, 32)
# The layouts in which stereo is stored as the difference of the channels, the "side", and one
# other signal. A lower code is the number of independent channels, less one.
LEFT_SIDE = 8
SIDE_RIGHT = 9
MID_SIDE = 10

# The magic; the word before STREAMINFO; the most samples in a frame; the most bytes in a frame, in
# the low 24 bits; and a "format" of 64 bits. That has 20 bits of rate, 3 of the channels less one,
# 5 of the depth less one, and 36 of length.
_FILE_START = struct.Struct(">4sI2xH2xIQ")
_RATE_SHIFT = 44
_CHANNELS_SHIFT = 41
_DEPTH_SHIFT = 36
_LENGTH_MASK = 2**36 - 1
_MONO_16_BITS = 15  # the channels and the depth together

_BLOCK_WORD = struct.Struct(">I")
_LAST_BLOCK_BIT = 1 << 31
_TYPE_AND_SIZE_MASK = _LAST_BLOCK_BIT - 1
_SIZE_MASK = 0xFFFFFF
_STREAMINFO_TYPE_AND_SIZE = 34  # Its type is 0.
_MAX_BLOCKS = 10_000
_MAX_FRAME_HEADER_BYTES = 16


class FlacHeader(NamedTuple):
    rate: int
    channels: int
    depth: int  # the bits in a sample
    length: int  # in samples, or 0 if it is not known
    block_size: int  # the most samples in a frame
    max_frame_bytes: int  # or 0 if that is not known
    frames_offset: int  # where the first frame starts


def read_header(data: ByteStore) -> FlacHeader | None:
    """Return the file's header, or None if it is missing, cut short or damaged."""
    head = read_bytes(data, 0, _FILE_START.size)
    if len(head) < _FILE_START.size:
        return None
    magic, word, block_size, max_frame_bytes, format_bits = _FILE_START.unpack(head)
    if magic != MAGIC or word & _TYPE_AND_SIZE_MASK != _STREAMINFO_TYPE_AND_SIZE:
        return None
    offset = len(MAGIC)
    for _ in range(_MAX_BLOCKS):
        offset += 4 + (word & _SIZE_MASK)
        if word & _LAST_BLOCK_BIT:
            return FlacHeader(
                rate=format_bits >> _RATE_SHIFT,
                channels=((format_bits >> _CHANNELS_SHIFT) & 7) + 1,
                depth=((format_bits >> _DEPTH_SHIFT) & 31) + 1,
                length=format_bits & _LENGTH_MASK,
                block_size=block_size,
                max_frame_bytes=max_frame_bytes & _SIZE_MASK,
                frames_offset=offset,
            )
        word = int.from_bytes(read_bytes(data, offset, 4))
    return None


def parse_mono_header(
    memory: memoryview, start: int, stop: int, max_length: int
) -> tuple[int, int, int, int]:
    """The fast path's form of `read_header`, for the file at `memory[start:stop]`.

    Returns the offset of the frames in `memory`, the length, the rate and the block size. All are
    0 unless the file is FLAC, mono, of 16 bits, and no longer than `max_length` samples.
    """
    if stop - start <= _FILE_START.size:
        return 0, 0, 0, 0
    magic, word, block_size, _, format_bits = _FILE_START.unpack_from(memory, start)
    length = format_bits & _LENGTH_MASK
    if (
        magic == MAGIC
        and word & _TYPE_AND_SIZE_MASK == _STREAMINFO_TYPE_AND_SIZE
        and (format_bits >> _DEPTH_SHIFT) & 0xFF == _MONO_16_BITS
        and length <= max_length
    ):
        offset = start + len(MAGIC) + 4 + (word & _SIZE_MASK)
        while offset + 4 <= stop:
            if word & _LAST_BLOCK_BIT:
                return offset, length, format_bits >> _RATE_SHIFT, block_size
            [word] = _BLOCK_WORD.unpack_from(memory, offset)
            offset += 4 + (word & _SIZE_MASK)
    return 0, 0, 0, 0


class FlacFrameHeader(NamedTuple):
    number: int  # of the frame, or of its first sample
    block_size: int
    rate: int  # or 0 for that of the file's header
    channels: int
    depth: int  # or 0 for that of the file's header


def read_frame_header(data: ByteStore, offset: int) -> FlacFrameHeader | None:
    """Return the header of the frame at `offset`, if one starts there and passes its checksum.

    Python needs only a file's first frame. The decoder has its own form of this function, in
    `kernel.py`. The header has:

    - two bytes of sync code;
    - four bits each for the codes of the block size, the rate and the layout of the channels;
    - three bits for the code of the depth, and a zero;
    - the number, coded as UTF-8 codes a character;
    - the block size and the rate, if their codes ask for that;
    - a CRC-8.
    """
    head = read_bytes(data, offset, _MAX_FRAME_HEADER_BYTES)
    if len(head) < 6 or not head.startswith(FRAME_SYNC_CODES):
        return None
    size_code, rate_code = divmod(head[2], 16)
    layout = head[3] >> 4
    depth_code = (head[3] >> 1) & 7
    if not size_code or layout > MID_SIDE or head[3] & 1:
        return None

    leading_ones = 8 - (head[4] ^ 0xFF).bit_length()
    position = 4 + max(1, leading_ones)
    number = head[4] & (0x7F >> leading_ones)
    for byte in head[5:position]:
        number = (number << 6) | (byte & 0x3F)

    block_size = BLOCK_SIZES[size_code]
    if not block_size:
        width = size_code - 5
        block_size = int.from_bytes(head[position : position + width]) + 1
        position += width
    rate = (RATES + RATE_UNITS)[rate_code]
    if rate_code >= len(RATES):
        width = 1 if rate_code == len(RATES) else 2
        rate *= int.from_bytes(head[position : position + width])
        position += width

    if position >= len(head) or _crc8(head[: position + 1]) != 0:
        return None
    channels = layout + 1 if layout < LEFT_SIDE else 2
    return FlacFrameHeader(number, block_size, rate, channels, DEPTHS[depth_code])


def _crc8(contents: bytes) -> int:
    """Return the CRC-8, which is 0 for bytes that end with their own."""
    crc = 0
    for byte in contents:
        crc ^= byte
        for _ in range(8):
            crc = (crc << 1) ^ (0x107 if crc & 0x80 else 0)
    return crc
