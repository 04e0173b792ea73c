"""Whether a file in one of the commoner containers is complete, and only one file.

A library reads a truncated file as far as it goes, and of two files that `cat` has joined it reads
the first. It reports neither, so the structure is checked here before the library starts. MP3, Ogg
and MP4 need more than a check, and have modules of their own.
"""

import io
import re

from featkit._audio.base import FETCH_AGAIN_HINT, BadAudio
from featkit._audio.mp3 import skip_tags
from featkit._io.spool import SPOOL_BLOCK_BYTES
from featkit._io.stores import ByteStore, StoreAsFile, read_bytes, read_chunks

MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"  # also of WebM
ASF_MAGIC = b"\x30\x26\xb2\x75"  # of WMA and WMV
FLV_MAGIC = b"FLV\1"

JOIN_AS_WAV_HINT = "Convert each file to WAV with ffmpeg, and join those with sox, not cat."

# The formats of which a library reads only the first file when `cat` has joined several, or takes
# the second header for samples. Each signature is too long for samples to spell it by chance.
_SIGNATURES = {
    "AIFF": rb"FORM....AIF[FC]",
    "ASF": ASF_MAGIC + rb"\x8e\x66\xcf\x11\xa6\xd9",
    "AU": rb"\.snd\0\0......\0\0\0",
    "CAF": rb"caff\0\x01\0\0desc",
    "FLV": rb"FLV\x01.\0\0\0\x09",
    "SoX": rb"\.SoX..\0\0.....\0\0\0",
    "TTA": rb"TTA1\x01\0.\0.\0",
    "VOC": rb"Creative Voice File",
    "W64": rb"riff\x2e\x91\xcf\x11\xa5\xd6",
    "WAV": rb"RIFX....WAVE",
}
_MAX_SIGNATURE_BYTES = 24

_ADTS_HEADER = re.compile(rb"\xff[\xf0\xf1\xf8\xf9].....", re.S)  # of a frame of bare AAC
_ADTS_HEADER_BYTES = 7
_FLV_TAG_HEADER_BYTES = 11
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"  # the name of the element that holds all the tracks


def check_complete_and_single(data: ByteStore) -> None:
    """Raise `BadAudio` if the file is cut short, or if another of its format follows it."""
    head = read_bytes(data, 0, _MAX_SIGNATURE_BYTES)
    for name, pattern in _SIGNATURES.items():
        signature = re.compile(pattern, re.S)
        if signature.match(head) and find_signature(data, signature, 1) < data.size:
            raise BadAudio(f"another {name} file follows its samples", JOIN_AS_WAV_HINT)

    if head.startswith(FLV_MAGIC) and not _flv_ends_with_whole_tag(data):
        raise BadAudio("truncated: it ends within a packet", FETCH_AGAIN_HINT)
    needed = _stated_end(data, head)
    if needed > data.size:
        raise truncated_file_error(needed, data.size)


def find_signature(data: ByteStore, signature: re.Pattern[bytes], offset: int) -> int:
    """Return where the signature next occurs from `offset` on, or else the size of the data."""
    for start in range(offset, data.size, SPOOL_BLOCK_BYTES):
        contents = read_bytes(data, start, SPOOL_BLOCK_BYTES + _MAX_SIGNATURE_BYTES)
        if found := signature.search(contents):
            return start + found.start()
    return data.size


def truncated_file_error(needed: int, present: int) -> BadAudio:
    cause = f"truncated: it should have at least {needed} bytes, but has {present}"
    return BadAudio(cause, FETCH_AGAIN_HINT)


def _stated_end(data: ByteStore, head: bytes) -> int:
    """Return where the file's own structure says that it ends, or 0 if it does not say."""
    if head.startswith(MATROSKA_MAGIC):
        return _end_of_matroska(data)
    if head.startswith(b"RIFF") and head[8:12] == b"AVI ":
        size_field = head[4:8]
        is_unknown = size_field == b"\xff" * 4
        return 0 if is_unknown else 8 + int.from_bytes(size_field, "little")
    if head.startswith(ASF_MAGIC):
        # The header and then the data are each a name of 16 bytes, a size, and the contents.
        header_size = min(data.size, int.from_bytes(head[16:24], "little"))
        return header_size + int.from_bytes(read_bytes(data, header_size + 16, 8), "little")
    if _ADTS_HEADER.match(head):
        return _end_of_adts(data, frame_start=head[:3])
    return 0


def _end_of_matroska(data: ByteStore) -> int:
    """Walk the elements of a Matroska file, and return where the last one ends.

    An element is a name, a size and contents. The name and the size each have one byte more than
    they have leading zero bits. A live recording leaves sizes unknown, with all bits set, and the
    walk then goes into that element and on through the elements inside it.
    """
    file = io.BufferedReader(StoreAsFile(data), 2**16)
    offset = 0
    while offset < data.size:
        file.seek(offset)
        head = file.read(12).ljust(12, b"\x80")
        name_bytes = 9 - head[0].bit_length()
        if name_bytes > 4 or not head[name_bytes]:
            break  # This is no element.
        size_bytes = 9 - head[name_bytes].bit_length()
        all_ones = 2 ** (7 * size_bytes) - 1
        size = int.from_bytes(head[name_bytes : name_bytes + size_bytes]) & all_ones
        known_size = 0 if size == all_ones else size
        offset += name_bytes + size_bytes + known_size
        if known_size and head.startswith(_MATROSKA_SEGMENT):
            break
    return offset


def _end_of_adts(data: ByteStore, frame_start: bytes) -> int:
    """Walk the frames of bare AAC, each of which states its size in 13 bits, and return their end.

    Raises `BadAudio` if more frames follow a gap. All frames begin with the same `frame_start`.
    """
    offset = 0
    while _ADTS_HEADER.match(contents := read_bytes(data, offset, 2**18)):
        used = 0
        while _ADTS_HEADER.match(contents, used):
            frame_size = (int.from_bytes(contents[used + 3 : used + 6]) >> 5) & 0x1FFF
            used += max(_ADTS_HEADER_BYTES, frame_size)
        offset = skip_tags(data, offset + used)
    rest = read_chunks(data, offset, data.size - offset)
    if any(chunk.count(frame_start) > 1 for chunk in rest):
        raise BadAudio(f"damaged: AAC frames are lost at byte {offset}", FETCH_AGAIN_HINT)
    return offset


def _flv_ends_with_whole_tag(data: ByteStore) -> bool:
    """Whether the two sizes of the last tag agree.

    A tag has the size of its contents near its start, and its whole size after its end. Some
    writers leave the header out of that second size too.
    """
    whole_size = int.from_bytes(read_bytes(data, data.size - 4, 4))
    contents_size = int.from_bytes(read_bytes(data, max(0, data.size - 3 - whole_size), 3))
    return whole_size in (contents_size + _FLV_TAG_HEADER_BYTES, contents_size)
