"""The sizes of a Parquet column's pages, before pyarrow unpacks any.

A cell lies within one page, and a page of a few kilobytes may unpack to gigabytes. pyarrow tells
nothing of pages, so their headers are read here. Each is a struct in Thrift's compact protocol:
fields that start with a byte, which holds the step to their number and their type.
"""

from collections.abc import Iterator
from typing import IO, Any, NamedTuple

# The fields of a page's header. Those of the last three are structs that start with a count.
_UNPACKED_SIZE, _STORED_SIZE, _KINDS_OF_PAGE = 2, 3, (5, 7, 8)
# The types that such a header has.
_TRUE, _FALSE, _INTEGERS, _BYTES, _STRUCT = 1, 2, (4, 5, 6), 8, 12
_DEEPEST = 8
_BYTES_A_VALUE = 8  # A run of equal values is stored once, but each takes room when it is read.


class Page(NamedTuple):
    stored: int  # in bytes
    unpacked: int


def pages(file: IO[bytes], chunk: Any) -> Iterator[Page]:
    """Of a column in a row group, as pyarrow describes it. Damage raises ValueError."""
    offset = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    end = offset + chunk.total_compressed_size
    while offset < end:
        file.seek(offset)
        header = _struct(file, _DEEPEST)
        stored, unpacked = _size(header, _STORED_SIZE), _size(header, _UNPACKED_SIZE)
        values = sum(_size(header[kind], 1) for kind in _KINDS_OF_PAGE if kind in header)
        offset = file.tell() + stored
        yield Page(stored, max(unpacked, _BYTES_A_VALUE * values))


def _size(struct: Any, field: int) -> int:
    size = struct.get(field) if isinstance(struct, dict) else None
    if not isinstance(size, int) or size < 0:
        raise ValueError("the header of a page lacks a size")
    return size


def _struct(file: IO[bytes], depth: int) -> dict[int, Any]:
    """Its integers and structs, by their fields' numbers."""
    fields: dict[int, Any] = {}
    number = 0
    while head := int.from_bytes(file.read(1)):
        number = number + (head >> 4) if head >> 4 else _signed(file)
        kind = head & 15
        if kind in _INTEGERS:
            fields[number] = _signed(file)
        elif kind == _STRUCT and depth:
            fields[number] = _struct(file, depth - 1)
        elif kind == _BYTES:
            file.seek(_unsigned(file) % 2**32, 1)
        elif kind not in (_TRUE, _FALSE):
            raise ValueError("the header of a page cannot be read")
    return fields


def _unsigned(file: IO[bytes]) -> int:
    """Seven bits in each byte, the lowest first."""
    number = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(file.read(1))
        number |= (byte & 127) << shift
        if byte < 128:
            break
    return number


def _signed(file: IO[bytes]) -> int:
    """The sign is the lowest bit."""
    number = _unsigned(file)
    return (number >> 1) ^ -(number & 1)
