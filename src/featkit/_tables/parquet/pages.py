"""The pages of the Parquet files that featkit writes.

A page is a header with a checksum, two lists of *levels*, and values. Levels give nested lists
their shape. Each value has a repetition level, which says what it starts: 0 a new utterance, 1 a
new frame, 2 nothing. Its definition level says that it is there, and is no null or empty list. Both
are stored as runs, so those of a matrix are one short pattern, repeated for each frame.

A page of `feats` holds whole frames of one utterance, and the values are the array's own bytes.
"""

import functools
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from featkit._io.sinks import Bytes
from featkit._io.thrift import encode_struct, encode_value, varint
from featkit._rows import Array, RepeatedRows, Rows, read_rows, split_into_spans
from featkit._tables.stored import bytes_of_array

PLAIN_ENCODING, RUNS_ENCODING = 0, 3  # of the values, and of the levels
_DATA_PAGE = 0
_PAGE_BYTES = 2**18  # Reading a few frames costs one page.
_PAGE_FRAMES = 2**12  # This bounds the levels of narrow frames, which are cached.
_LENGTH = struct.Struct("<I")

# Features hardly compress, but padding does, and it is most of what Whisper's front end gives. So
# pages are in Snappy's format, which is a list of instructions: "take so many bytes as they are"
# for all but the padding, and then "copy from one frame back".
_SNAPPY_LITERAL = struct.Struct("<BI")  # this tag, and the length less one
_LITERAL_TAG = 63 << 2
_SNAPPY_COPY = struct.Struct("<BH")  # a tag with the length less one, and how far back
_COPY_TAG = 2
_LONGEST_COPY = 64
_FARTHEST_COPY = 2**16 - 1
MOST_GROWTH = math.ceil(_LONGEST_COPY / _SNAPPY_COPY.size)  # of a page, when it is unpacked

STORABLE_TYPES = frozenset(
    {"float16", "float32", "float64", "int8", "int16", "int32", "int64"}
    | {"uint8", "uint16", "uint32", "uint64"}
)


class FeatsType(NamedTuple):
    """What all the values of a table share."""

    dtype: np.dtype[Any]
    frame_shape: tuple[int, ...]  # (columns,) for matrices, and () for vectors

    @property
    def dtype_in_file(self) -> np.dtype[Any]:
        """Parquet has no integers of less than 32 bits."""
        is_narrow = self.dtype.kind != "f" and self.dtype.itemsize < 4
        return np.dtype("<i4") if is_narrow else self.dtype.newbyteorder("<")

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) * self.dtype_in_file.itemsize

    @property
    def frames_per_page(self) -> int:
        return max(1, min(_PAGE_FRAMES, _PAGE_BYTES // max(1, self.frame_bytes)))

    @property
    def can_repeat_frames(self) -> bool:
        return self.frame_bytes <= _FARTHEST_COPY

    def __str__(self) -> str:
        if not self.frame_shape:
            return f"a vector of {self.dtype.name}"
        return f"a matrix of {self.dtype.name} with {self.frame_shape[0]} columns"


class EncodedPage(NamedTuple):
    head: bytes
    values: Bytes
    tail: bytes
    level_count: int  # what Parquet calls its number of values
    size: int  # with the header, like the next
    unpacked_size: int


class PagePlan(NamedTuple):
    """All that decides the bytes of a page of `feats`, apart from its values."""

    frames: int  # 0 for the one page of an empty value
    stored_frames: int  # Any further frames repeat the last of these.
    starts_value: bool


def plan_pages(value: Array | Rows, feats: FeatsType) -> Iterator[tuple[PagePlan, Bytes]]:
    """Yield the plan of each page of a value, and the bytes of the frames that it stores."""
    dtype, width, can_repeat = feats.dtype_in_file, feats.frame_bytes, feats.can_repeat_frames
    head = None  # the bytes of a padded value, up to the first frame of its padding
    if can_repeat and isinstance(value, RepeatedRows):
        head = bytes_of_array(np.asarray(value.head, dtype))
    for first, stop in split_into_spans(value.shape[0], feats.frames_per_page):
        if head is None:
            values = bytes_of_array(np.asarray(read_rows(value, first, stop), dtype))
        else:
            values = head[min(first * width, len(head) - width) : stop * width]
        stored = len(values) // width
        last_frame, frame_before = values[-width:], values[-2 * width : -width]
        if can_repeat and stored > 1 and bytes(last_frame) == bytes(frame_before):
            stored = _count_before_repeats(values, width)
        yield PagePlan(stop - first, stored, not first), values[: stored * width]


def _count_before_repeats(values: memoryview, width: int) -> int:
    """The number of frames up to the last that differs from the one before it.

    The search goes back from the end in growing steps, since as a rule there are few repeats.
    """
    flat = np.frombuffer(values, np.uint8)
    stop, step = len(flat), 16 * width
    while stop > width:
        start = max(width, stop - step)
        is_changed = flat[start:stop] != flat[start - width : stop - width]
        if (last := is_changed.tobytes().rfind(b"\1")) >= 0:
            return int(start + last) // width + 1
        stop, step = start, 4 * step
    return 1


class PageWrapping(NamedTuple):
    """The bytes of a page that do not depend on its values."""

    header: tuple[bytes, bytes]  # before its checksum, and after
    before: bytes  # the values
    after: bytes
    level_count: int
    size: int  # without the header, like the next
    unpacked_size: int

    def around(self, values: Bytes) -> EncodedPage:
        checksum = zlib.crc32(self.after, zlib.crc32(values, zlib.crc32(self.before)))
        header = encode_value((checksum ^ 2**31) - 2**31).join(self.header)  # as a signed number
        header_size = len(header)
        sizes = header_size + self.size, header_size + self.unpacked_size
        return EncodedPage(header + self.before, values, self.after, self.level_count, *sizes)


def _wrapping(
    before: bytes, values_size: int, after: bytes, level_count: int, unpacked_size: int
) -> PageWrapping:
    stored_size = len(before) + values_size + len(after)
    data_page = {1: level_count, 2: PLAIN_ENCODING, 3: RUNS_ENCODING, 4: RUNS_ENCODING}
    sizes = {1: _DATA_PAGE, 2: unpacked_size, 3: stored_size, 4: 0}  # The last is the checksum.
    checksum_at = len(encode_struct(sizes)) - 2  # It has one byte, and one ends the struct.
    header = encode_struct(sizes | {5: data_page})
    halves = header[:checksum_at], header[checksum_at + 1 :]
    return PageWrapping(halves, before, after, level_count, stored_size, unpacked_size)


@functools.lru_cache(maxsize=2048)
def feats_wrapping(plan: PagePlan, feats: FeatsType) -> PageWrapping:
    levels, level_count = _levels(plan, feats)
    width = feats.frame_bytes
    unpacked = len(levels) + plan.frames * width
    values_size = plan.stored_frames * width
    literal = _SNAPPY_LITERAL.pack(_LITERAL_TAG, len(levels) + values_size - 1)
    copies = _snappy_copies((plan.frames - plan.stored_frames) * width, width)
    return _wrapping(
        varint(unpacked) + literal + levels, values_size, copies, level_count, unpacked
    )


def _snappy_copies(count: int, distance: int) -> bytes:
    """Instructions that add `count` bytes, each equal to the one `distance` before it."""

    def copy(length: int) -> bytes:
        return _SNAPPY_COPY.pack((length - 1) << 2 | _COPY_TAG, distance)

    full_copies, rest = divmod(count, _LONGEST_COPY)
    instructions = copy(_LONGEST_COPY) * full_copies if full_copies else b""
    return instructions + copy(rest) if rest else instructions


def _levels(plan: PagePlan, feats: FeatsType) -> tuple[bytes, int]:
    """The repetition and the definition levels of a page, and how many of each there are."""
    if not plan.frames:  # An empty list has one level of each kind, and no value.
        return _with_length(_run(0, 1)) + _with_length(_run(1, 1)), 1
    columns = math.prod(feats.frame_shape)
    rest_of_frame = _run(2, columns - 1)
    repetition = _run(0 if plan.starts_value else 1, 1) + rest_of_frame
    if columns == 1:
        repetition += _run(1, plan.frames - 1)
    else:
        repetition += (_run(1, 1) + rest_of_frame) * (plan.frames - 1)
    # The cell counts 1. Each list in it counts 1 for having an item, and 1 as that is no null.
    is_present = 5 if feats.frame_shape else 3
    count = plan.frames * columns
    return _with_length(repetition) + _with_length(_run(is_present, count)), count


def _run(level: int, count: int) -> bytes:
    return varint(count << 1) + bytes([level]) if count else b""


def _with_length(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def encode_text_page(cells: Sequence[bytes | None]) -> EncodedPage:
    """One page of a column such as `key`. It is not compressed, and has a bit for each level."""
    bits = np.packbits([cell is not None for cell in cells], bitorder="little").tobytes()
    levels = _with_length(varint(len(bits) << 1 | 1) + bits)
    values = b"".join([_with_length(cell) for cell in cells if cell is not None])
    size = len(levels) + len(values)
    return _wrapping(levels, len(values), b"", len(cells), size).around(values)
