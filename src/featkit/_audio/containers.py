"""Whether a file of the commoner containers is whole, and only one. A library would just stop."""

import io
import re

from featkit._audio.base import FETCH_AGAIN, BadAudio
from featkit._audio.mp3 import after_tags
from featkit._io.spool import SPOOL_BLOCK_BYTES
from featkit._io.stores import ByteStore, StoreAsFile, read_bytes, read_chunks

ADTS = re.compile(rb"\xff[\xf0\xf1\xf8\xf9].....", re.S)  # a frame of bare AAC
MATROSKA, ASF, FLV = b"\x1a\x45\xdf\xa3", b"\x30\x26\xb2\x75", b"FLV\1"

JOIN_AS_WAV = "Convert each file to WAV with ffmpeg, and join those with sox, not cat."

# How the files start of which a library reads only the first when `cat` has joined them, or takes
# the second's header for samples. Each is too long for samples to spell it by chance.
_OPENINGS = {
    "AIFF": rb"FORM....AIF[FC]",
    "ASF": ASF + rb"\x8e\x66\xcf\x11\xa6\xd9",
    "AU": rb"\.snd\0\0......\0\0\0",
    "CAF": rb"caff\0\x01\0\0desc",
    "FLV": rb"FLV\x01.\0\0\0\x09",
    "SoX": rb"\.SoX..\0\0.....\0\0\0",
    "TTA": rb"TTA1\x01\0.\0.\0",
    "VOC": rb"Creative Voice File",
    "W64": rb"riff\x2e\x91\xcf\x11\xa5\xd6",
    "WAV": rb"RIFX....WAVE",
}
_LONGEST_OPENING = 24


def check_whole(data: ByteStore) -> None:
    head, end = read_bytes(data, 0, _LONGEST_OPENING), 0
    for name, pattern in _OPENINGS.items():
        if (opening := re.compile(pattern, re.S)).match(head) and find(
            data, opening, 1
        ) < data.size:
            raise BadAudio(f"another {name} file follows its samples", JOIN_AS_WAV)
    if head.startswith(MATROSKA):
        end = _end_of_elements(data)
    elif head.startswith(b"RIFF") and head[8:12] == b"AVI " and head[4:8] != b"\xff" * 4:
        end = 8 + int.from_bytes(head[4:8], "little")
    elif head.startswith(ASF):  # Its header, and then its data, have a 16-byte name and a size.
        start = min(data.size, int.from_bytes(head[16:24], "little"))
        end = start + int.from_bytes(read_bytes(data, start + 16, 8), "little")
    elif ADTS.match(head):
        end = _end_of_frames(data, head[:3])
    elif head.startswith(FLV) and not _ends_with_tag(data):
        raise BadAudio("truncated: it ends within a packet", FETCH_AGAIN)
    if end > data.size:
        raise cut_short(end, data.size)


def cut_short(needed: int, present: int) -> BadAudio:
    cause = f"truncated: it should have at least {needed} bytes, but has {present}"
    return BadAudio(cause, FETCH_AGAIN)


def find(data: ByteStore, opening: re.Pattern[bytes], offset: int) -> int:
    """Where the next file starts from this offset on, or else the end."""
    for start in range(offset, data.size, SPOOL_BLOCK_BYTES):
        if found := opening.search(read_bytes(data, start, SPOOL_BLOCK_BYTES + _LONGEST_OPENING)):
            return start + found.start()
    return data.size


def _end_of_frames(data: ByteStore, mark: bytes) -> int:
    """All start with the same `mark`, and have 13 bits of size."""
    offset = 0
    while ADTS.match(contents := read_bytes(data, offset, 2**18)):
        used = 0
        while ADTS.match(contents, used):
            used += max(7, int.from_bytes(contents[used + 3 : used + 6]) >> 5 & 8191)
        offset = after_tags(data, offset + used)
    if any(chunk.count(mark) > 1 for chunk in read_chunks(data, offset, data.size - offset)):
        raise BadAudio(f"damaged: AAC frames are lost at byte {offset}", FETCH_AGAIN)
    return offset


def _ends_with_tag(data: ByteStore) -> bool:
    """Each has its size, less its 11 bytes of header, near its start, and all of it at its end."""
    size = int.from_bytes(read_bytes(data, data.size - 4, 4))
    stated = int.from_bytes(read_bytes(data, max(0, data.size - 3 - size), 3))
    return size in (stated + 11, stated)


def _end_of_elements(data: ByteStore) -> int:
    """An element is a name and a size, each as long as its leading zeros say. A live recording
    leaves sizes unknown, with all bits set, and then those of the elements inside tell."""
    file, offset = io.BufferedReader(StoreAsFile(data), 2**16), 0
    while offset < data.size:
        file.seek(offset)
        head = file.read(12).ljust(12, b"\x80")
        named = 9 - head[0].bit_length()
        if named > 4 or not head[named]:
            break
        width = 9 - head[named].bit_length()
        unknown = 2 ** (7 * width) - 1
        size = int.from_bytes(head[named : named + width]) & unknown
        offset += named + width + (0 if size == unknown else size)
        if head.startswith(b"\x18\x53\x80\x67") and size not in (0, unknown):  # the segment
            break
    return offset
