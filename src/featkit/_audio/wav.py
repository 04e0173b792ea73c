"""The headers of WAV and RF64 files.

A file starts with `RIFF`, its size and `WAVE`. Chunks follow, each a name of four letters, a size,
and contents that are padded to an even length. `fmt ` describes the samples, and `data` holds them.
RF64 is the form for more than 4 GiB, and has the size of the samples in a `ds64` chunk.

libsndfile is not asked, because it takes a length of 0 at its word and reads half a file in
silence, and because opening a file with it costs more than the features of a short one.
"""

import itertools
import re
import struct
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from featkit._audio.base import FETCH_AGAIN_HINT, BadAudio
from featkit._audio.pcm import (
    HARMLESS_TAIL_BYTES,
    PcmLayout,
    missing_bytes_error,
    surplus_bytes_error,
)
from featkit._io.stores import ByteStore, read_bytes
from featkit._rows import Array

MAGIC = (b"RIFF", b"RF64", b"BW64")
MPEG_CODING = "mpeg"  # in a layout, where the data chunk holds the frames of an MP3 file

# Writers that cannot seek back put 0 in a length field, or something close to 2 or 4 GiB.
SMALLEST_PLACEHOLDER_SIZE = 0x7FFF0000
_PLACEHOLDER_SIZES = (range(SMALLEST_PLACEHOLDER_SIZE, 0x80010000), range(0xFFFF0000, 2**32))

_CHUNK_HEADER = struct.Struct("<4sI")  # the name and the size
_CHUNK_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")
_MAX_CHUNKS = 10_000

# The `fmt ` chunk: format tag, channels, rate, bytes a second, stride, and bits in a sample.
_FORMAT_CHUNK = struct.Struct("<HHIIHH")
_EXTENSIBLE_TAG = 0xFFFE  # The true tag then stands at byte 24 of the chunk.
_MPEG_TAGS = (0x50, 0x55)
# By the format tag, and the number of bytes in a sample.
_CODINGS = {
    (1, 1): "<u1",
    (1, 2): "<i2",
    (1, 3): "<i3",
    (1, 4): "<i4",
    (3, 4): "<f4",
    (3, 8): "<f8",
    (6, 1): "alaw1",
    (7, 1): "ulaw1",
}

# The chunks that writers are known to put after the samples. No others are looked for when the
# length of the samples is unknown, since any four letters may occur among samples by chance.
_TRAILING_CHUNK_NAME = re.compile(
    rb"LIST|id3 |ID3 |cue |smpl|inst|acid|bext|iXML|_PMX|JUNK|PAD |DISP|PEAK"
)
_TRAILER_SEARCH_BYTES = 2**14


def read_layout(data: ByteStore, *, may_be_longer: bool, may_be_shorter: bool) -> PcmLayout | None:
    """Find the samples of a WAV file. Returns None if a library must decode their coding.

    Audio from a pipe `may_be_longer` than its header says. Audio from a command also
    `may_be_shorter`, and the caller must then judge the layout's `stated_size`. Any other
    disagreement between the header and the file raises `BadAudio`, whatever the coding.
    """
    chunks = _find_chunks(data)
    if b"data" not in chunks:
        raise BadAudio("truncated or damaged: the file ends before its samples", FETCH_AGAIN_HINT)
    format_offset, format_size = chunks.get(b"fmt ", (0, 0))
    format_chunk = read_bytes(data, format_offset, min(format_size, 40))
    if len(format_chunk) < _FORMAT_CHUNK.size:
        raise BadAudio("the WAV header is damaged: it gives no format", FETCH_AGAIN_HINT)
    tag, channels, rate, _, stride, bits = _FORMAT_CHUNK.unpack_from(format_chunk)
    if tag == _EXTENSIBLE_TAG:
        tag = int.from_bytes(format_chunk[24:26], "little")

    offset, claimed = chunks[b"data"]
    is_unknown = claimed == 0 or any(claimed in sizes for sizes in _PLACEHOLDER_SIZES)
    if b"ds64" in chunks and claimed == 0xFFFFFFFF:
        ds64_offset, _ = chunks[b"ds64"]
        claimed = int.from_bytes(read_bytes(data, ds64_offset + 8, 8), "little")
        is_unknown = claimed == 0

    remark = ""
    present = data.size - offset
    if claimed <= present:
        size = _size_of_samples(data, offset, claimed, may_be_longer=is_unknown or may_be_longer)
    elif claimed in (data.size, data.size - 8) and not may_be_shorter:
        size = present
        remark = "its header counts itself among the samples"
    elif is_unknown or may_be_shorter:
        size = _size_up_to_trailer(data, offset)
    else:
        raise missing_bytes_error(claimed, present)

    if tag in _MPEG_TAGS:
        return PcmLayout(rate, channels, MPEG_CODING, offset, size)
    width = (bits + 7) // 8
    if not channels or stride != channels * width or (tag, width) not in _CODINGS:
        return None
    stated_size = claimed if may_be_shorter and not is_unknown else 0
    return PcmLayout(rate, channels, _CODINGS[tag, width], offset, size, remark, stated_size)


def _find_chunks(data: ByteStore) -> dict[bytes, tuple[int, int]]:
    """Return the offset and size of each chunk's contents, up to the format and the samples."""
    chunks = {}
    for name, offset, size in itertools.islice(_walk_chunks(data), _MAX_CHUNKS):
        chunks[name] = offset, size
        if b"data" in chunks and b"fmt " in chunks:
            break
    return chunks


def _walk_chunks(data: ByteStore) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's name, and the offset and size of its contents."""
    offset = 12
    while len(header := read_bytes(data, offset, 8)) == 8:
        name, size = _CHUNK_HEADER.unpack(header)
        yield name, offset + 8, size
        offset += 8 + size + size % 2
        if size % 2 and read_bytes(data, offset - 1, 4) in (b"data", b"fmt "):
            offset -= 1  # Some writers forget the byte that pads an odd chunk.


def _size_of_samples(data: ByteStore, offset: int, claimed: int, *, may_be_longer: bool) -> int:
    """Return the size of the samples at `offset`, given that the `claimed` bytes are there."""
    end = offset + claimed
    if _trailer_starts_at(data, end + claimed % 2) or _trailer_starts_at(data, end):
        return claimed
    if read_bytes(data, end, 4) in MAGIC:
        raise BadAudio("another WAV file follows its samples", "Join files with sox, not cat.")
    if may_be_longer:
        return _size_up_to_trailer(data, offset)
    if data.size - end > HARMLESS_TAIL_BYTES:
        raise surplus_bytes_error(claimed, data.size - offset)
    return claimed


def _size_up_to_trailer(data: ByteStore, offset: int) -> int:
    """Return the size of samples of unknown length.

    They are all that follows `offset`, except for a run of chunks that ends where the file does.
    """
    tail_offset = max(offset, data.size - _TRAILER_SEARCH_BYTES)
    tail = read_bytes(data, tail_offset, _TRAILER_SEARCH_BYTES)
    for candidate in _TRAILING_CHUNK_NAME.finditer(tail):
        end = candidate.start()
        while _CHUNK_NAME.match(tail, end) and end + 8 <= len(tail):
            _, size = _CHUNK_HEADER.unpack_from(tail, end)
            padding = size % 2
            end += 8 + size + padding
            if end in (len(tail), len(tail) + padding):
                return tail_offset + candidate.start() - offset
    return data.size - offset


def _trailer_starts_at(data: ByteStore, offset: int) -> bool:
    """Whether what follows is nothing, a chunk or an ID3 tag, and so not more samples."""
    if offset >= data.size:
        return True
    header = read_bytes(data, offset, 8)
    if len(header) < 8 or header.startswith(MAGIC):
        return False
    name, size = _CHUNK_HEADER.unpack(header)
    is_id3_v1 = name.startswith(b"TAG") and data.size - offset == 128
    if is_id3_v1 or name in (b"ID3\2", b"ID3\3", b"ID3\4"):
        return True
    if not _CHUNK_NAME.fullmatch(name) or offset + 8 + size > data.size:
        return False
    # Samples can look like a chunk by chance, but hardly like one that the end or another follows.
    next_name = read_bytes(data, offset + 8 + size + size % 2, 4)
    return len(next_name) < 4 or bool(_CHUNK_NAME.fullmatch(next_name))


# The fast path. A "plain" file is what most writers produce for mono 16-bit audio: a header of 44
# bytes, of which only the rate and the sizes vary, and then nothing but samples.

_PLAIN_HEADER = struct.Struct("<4s4x16sI4x4s4sI")
PLAIN_HEADER_BYTES = _PLAIN_HEADER.size
# The same fields for NumPy.
_PLAIN_HEADER_DTYPE = np.dtype(
    {
        "names": ["riff", "format", "rate", "widths", "name", "size"],
        "formats": ["V4", "V16", "<u4", "V4", "V4", "<u4"],
        "offsets": [0, 8, 24, 32, 36, 40],
    }
)
_PLAIN_CONSTANTS = {
    "riff": b"RIFF",
    "format": b"WAVEfmt \20\0\0\0\1\0\1\0",  # a chunk of 16 bytes, integer samples, one channel
    "widths": b"\2\0\20\0",  # a stride of 2 bytes, and 16 bits in a sample
    "name": b"data",
}
_PLAIN_CONSTANT_VALUES = tuple(_PLAIN_CONSTANTS.values())


def parse_plain_file(memory: memoryview, start: int, stop: int) -> tuple[int, int] | None:
    """Return the rate and the offset of the samples, if the file at `memory[start:stop]` is plain.

    One `LIST` chunk may stand before the samples, as in the files that ffmpeg writes.
    """
    offset = start + PLAIN_HEADER_BYTES
    if offset >= stop or (stop - start) % 2:
        return None
    riff, format_chunk, rate, widths, name, size = _PLAIN_HEADER.unpack_from(memory, start)
    if name == b"LIST":
        offset += size + size % 2 + 8
        if offset < stop:
            name, size = _CHUNK_HEADER.unpack_from(memory, offset - 8)
    if offset + size == stop and (riff, format_chunk, widths, name) == _PLAIN_CONSTANT_VALUES:
        return rate, offset
    return None


def rates_of_plain_files(memory: Array, starts: Array, stops: Array) -> Array | None:
    """Return the rates of many files at once, if every one is plain and has no `LIST` chunk."""
    header_bytes = sliding_window_view(memory, PLAIN_HEADER_BYTES)[starts]
    headers = header_bytes.view(_PLAIN_HEADER_DTYPE)[:, 0]
    for name, constant in _PLAIN_CONSTANTS.items():
        if headers[name].tobytes() != constant * len(headers):
            return None
    sizes = stops - starts - PLAIN_HEADER_BYTES
    sizes_agree = (headers["size"] == sizes) & (sizes > 0) & (sizes % 2 == 0)
    return headers["rate"] if sizes_agree.all() else None
