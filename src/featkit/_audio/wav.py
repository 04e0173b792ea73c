"""WAV and RF64 headers.

libsndfile is not asked, because it takes a length of 0 at its word and reads half a file in
silence, and because opening a file with it costs more than the features of a short one.
"""

import itertools
import re
import struct
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from featkit._audio.base import FETCH_AGAIN, BadAudio
from featkit._audio.pcm import HARMLESS_TAIL, PcmLayout, shortfall, surplus
from featkit._io.stores import ByteStore, read_bytes
from featkit._rows import Array

MAGIC = (b"RIFF", b"RF64", b"BW64")

# Writers that cannot seek back put 0 in a length field, or something close to 2 or 4 GiB.
SMALLEST_PLACEHOLDER_SIZE = 0x7FFF0000
_PLACEHOLDERS = range(SMALLEST_PLACEHOLDER_SIZE, 0x80010000), range(0xFFFF0000, 2**32)
MPEG = "mpeg"  # in place of a coding, for the frames of an MP3 file

_CHUNK = struct.Struct("<4sI")
_FORMAT = struct.Struct("<HHIIHH")
_PLAIN = struct.Struct("<4s4x16sI4x4s4sI")  # the 44 bytes that most writers produce
_PLAIN_FIELDS = np.dtype(
    {
        "names": ["riff", "form", "rate", "widths", "name", "size"],
        "formats": ["V4", "V16", "<u4", "V4", "V4", "<u4"],
        "offsets": [0, 8, 24, 32, 36, 40],
    }
)
PLAIN_BYTES = _PLAIN.size
_MARKS = b"RIFF", b"WAVEfmt \20\0\0\0\1\0\1\0", b"\2\0\20\0", b"data"
_EXTENSIBLE, _MPEG_TAGS = 0xFFFE, (0x50, 0x55)
_CODINGS = {
    **{(1, width): f"<i{width}" for width in (2, 3, 4)},
    (1, 1): "<u1",
    (3, 4): "<f4",
    (3, 8): "<f8",
    (6, 1): "alaw1",
    (7, 1): "ulaw1",
}
_CHUNK_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")
_MOST_CHUNKS = 10_000
# Only the chunks that writers are known to put last, since here no length tells where to look.
_TRAILER = re.compile(rb"LIST|id3 |ID3 |cue |smpl|inst|acid|bext|iXML|_PMX|JUNK|PAD |DISP|PEAK")
_TRAILER_REACH = 2**14


def plain_layout(memory: memoryview, start: int, stop: int) -> tuple[int, int] | None:
    """The rate and where the samples start, if the whole file here is of the commonest kind: the
    format, perhaps one more chunk as ffmpeg writes, and then nothing but mono 16-bit samples."""
    if (offset := start + PLAIN_BYTES) >= stop or (stop - start) % 2:
        return None
    riff, form, rate, widths, name, size = _PLAIN.unpack_from(memory, start)
    if name == b"LIST" and (offset := offset + size + size % 2 + 8) < stop:
        name, size = _CHUNK.unpack_from(memory, offset - 8)
    return (
        (rate, offset) if offset + size == stop and (riff, form, widths, name) == _MARKS else None
    )


def plain_rates(memory: Array, starts: Array, stops: Array) -> Array | None:
    """The same for many files at once, if all have just those 44 bytes before their samples."""
    heads = sliding_window_view(memory, PLAIN_BYTES)[starts].view(_PLAIN_FIELDS)[:, 0]
    sizes, marks = (
        stops - starts - PLAIN_BYTES,
        zip(["riff", "form", "widths", "name"], _MARKS, strict=True),
    )
    is_plain = all(heads[name].tobytes() == mark * len(heads) for name, mark in marks)
    fits = (heads["size"] == sizes) & (sizes > 0) & (sizes % 2 == 0)
    return heads["rate"] if is_plain and fits.all() else None


def layout(data: ByteStore, *, streamed: bool, estimated: bool) -> PcmLayout | None:
    """Where the samples are, or None if they are whole but in a coding that a library must read.

    `streamed` data may be longer than their header says, and `estimated` data also shorter.
    The caller then judges the `stated_size`.
    """
    chunks: dict[bytes, tuple[int, int]] = {}
    for name, offset, size in itertools.islice(_chunks(data), _MOST_CHUNKS):
        chunks[name] = offset, size
        if b"data" in chunks and b"fmt " in chunks:
            break
    if b"data" not in chunks:
        raise BadAudio("truncated or damaged: the file ends before its samples", FETCH_AGAIN)
    offset, size = chunks.get(b"fmt ", (0, 0))
    if len(form := read_bytes(data, offset, min(size, 40))) < _FORMAT.size:
        raise BadAudio("the WAV header is damaged: it gives no format", FETCH_AGAIN)
    tag, channels, rate, _, stride, bits = _FORMAT.unpack_from(form)
    if tag == _EXTENSIBLE:
        tag = int.from_bytes(form[24:26], "little")

    (offset, size), remark = chunks[b"data"], ""
    unknown = size == 0 or any(size in sizes for sizes in _PLACEHOLDERS)
    if b"ds64" in chunks and size == 0xFFFFFFFF:
        size = int.from_bytes(read_bytes(data, chunks[b"ds64"][0] + 8, 8), "little")
        unknown = not size
    stated = size if estimated and not unknown else 0
    if size in (data.size, data.size - 8) and offset + size > data.size and not estimated:
        size, remark = data.size - offset, "its header counts itself among the samples"
    elif offset + size <= data.size:
        size = _true_size(data, offset, size, unknown or streamed)
    elif unknown or estimated:
        size = _before_trailer(data, offset)
    else:
        raise shortfall(size, data.size - offset)
    if tag in _MPEG_TAGS:
        return PcmLayout(rate, channels, MPEG, offset, size)
    width = -(-bits // 8)
    if not channels or stride != channels * width or (tag, width) not in _CODINGS:
        return None
    return PcmLayout(rate, channels, _CODINGS[tag, width], offset, size, remark, stated)


def _chunks(data: ByteStore) -> Iterator[tuple[bytes, int, int]]:
    """The name of each, where its contents start, and their size."""
    offset = 12
    while len(head := read_bytes(data, offset, 8)) == 8:
        name, size = _CHUNK.unpack(head)
        yield name, offset + 8, size
        offset += 8 + size + size % 2
        if size % 2 and read_bytes(data, offset - 1, 4) in (b"data", b"fmt "):
            offset -= 1  # Some writers forget the byte that pads an odd chunk.


def _true_size(data: ByteStore, offset: int, claimed: int, may_be_more: bool) -> int:
    if _is_trailer(data, offset + claimed + claimed % 2) or _is_trailer(data, offset + claimed):
        return claimed
    if read_bytes(data, offset + claimed, 4) in MAGIC:
        raise BadAudio("another WAV file follows its samples", "Join files with sox, not cat.")
    if may_be_more:
        return _before_trailer(data, offset)
    if data.size - offset - claimed > HARMLESS_TAIL:
        raise surplus(claimed, data.size - offset)
    return claimed


def _before_trailer(data: ByteStore, offset: int) -> int:
    """The size of samples whose length is unknown: all that follows, but for chunks that end
    just where the file does."""
    start = max(offset, data.size - _TRAILER_REACH)
    tail = read_bytes(data, start, _TRAILER_REACH)
    for found in _TRAILER.finditer(tail):
        end = found.start()
        while _CHUNK_NAME.match(tail, end) and end + 8 <= len(tail):
            size = _CHUNK.unpack_from(tail, end)[1]
            if (end := end + 8 + size + size % 2) in (len(tail), len(tail) + size % 2):
                return start + found.start() - offset
    return data.size - offset


def _is_trailer(data: ByteStore, offset: int) -> bool:
    """Whether what follows is nothing, a chunk or a tag, and so not more samples."""
    if offset >= data.size:
        return True
    head = read_bytes(data, offset, 8)
    if len(head) < 8 or head.startswith(MAGIC):
        return False
    name, size = _CHUNK.unpack(head)
    if name in (b"ID3\2", b"ID3\3", b"ID3\4") or (name[:3] == b"TAG" and data.size - offset == 128):
        return True
    if not _CHUNK_NAME.fullmatch(name) or offset + 8 + size > data.size:
        return False
    # Samples can look like a chunk by chance, but hardly like one that the end or another follows.
    after = read_bytes(data, offset + 8 + size + size % 2, 4)
    return len(after) < 4 or bool(_CHUNK_NAME.fullmatch(after))
