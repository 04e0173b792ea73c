"""Writing Thrift's compact protocol, in which Parquet describes its pages and its columns.

A struct is given as a dictionary from the numbers of its fields, in ascending order, to their
values. Parquet's parquet.thrift defines those numbers. A plain `int` is Thrift's i32.
"""

from typing import Any

ThriftFields = dict[int, Any]


class Int8(int):
    """A number whose field has the type i8."""


class Int64(int):
    """A number whose field has the type i64."""


_TRUE, _FALSE = 1, 2  # A boolean field has no bytes beyond its type.
_TYPE_CODES = {Int8: 3, int: 5, Int64: 6, str: 8, list: 9, dict: 12}
_LONG_LIST = 15  # A list of so many items or more has its length in bytes of its own.


def varint(number: int) -> bytes:
    """Seven bits in each byte, the lowest first. Snappy and Parquet's levels use this too."""
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def encode_struct(fields: ThriftFields) -> bytes:
    """Each field starts with the step from the previous one's number, at most 15, and its type."""
    pieces = []
    previous = 0
    for number, value in fields.items():
        step = (number - previous) << 4
        if isinstance(value, bool):
            pieces.append(bytes([step | (_TRUE if value else _FALSE)]))
        else:
            pieces += bytes([step | _TYPE_CODES[type(value)]]), encode_value(value)
        previous = number
    return b"".join(pieces) + b"\0"


def encode_value(value: int | str | list[Any] | ThriftFields) -> bytes:
    if isinstance(value, Int8):
        return value.to_bytes(1, signed=True)
    if isinstance(value, int):
        return varint((value << 1) ^ (value >> 63))  # The lowest bit is the sign.
    if isinstance(value, dict):
        return encode_struct(value)
    if isinstance(value, str):
        text = value.encode()
        return varint(len(text)) + text
    item_type = _TYPE_CODES[type(value[0]) if value else dict]
    head = bytes([min(len(value), _LONG_LIST) << 4 | item_type])
    length = varint(len(value)) if len(value) >= _LONG_LIST else b""
    return head + length + b"".join(map(encode_value, value))
