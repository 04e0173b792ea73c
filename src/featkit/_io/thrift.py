"""Thrift's compact protocol, in which Parquet describes its pages and its columns.

A struct is a dictionary from the numbers of its fields, in ascending order, to their values.
Parquet's parquet.thrift defines those numbers. A plain `int` is Thrift's i32.

In a file, a field starts with a byte that holds the step from the previous field's number, and the
field's type. A zero byte ends the struct.
"""

import io
import os
from typing import IO, Any

ThriftFields = dict[int, Any]


class Int8(int):
    """A number whose field has the type i8."""


class Int64(int):
    """A number whose field has the type i64."""


_TRUE, _FALSE = 1, 2  # A boolean field has no bytes beyond its type.
_I8, _I16, _I32, _I64, _DOUBLE, _BYTES, _LIST, _SET, _STRUCT, _UUID = *range(3, 11), 12, 13
_TYPE_CODES = {Int8: _I8, int: _I32, Int64: _I64, str: _BYTES, list: _LIST, dict: _STRUCT}
_FIXED_SIZES = {_I8: 1, _DOUBLE: 8, _UUID: 16}
_MAX_DEPTH = 12
_LONG_LIST = 15  # A list of so many items or more has its length in bytes of its own.


# Writing


def varint(number: int) -> bytes:
    """Seven bits in each byte, the lowest first. Snappy and Parquet's levels use this too."""
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def encode_struct(fields: ThriftFields) -> bytes:
    """The numbers of neighbouring fields may be at most 15 apart."""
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


# Reading


def read_struct(file: IO[bytes], max_depth: int = _MAX_DEPTH) -> ThriftFields:
    """Only integers and what holds them get their values. Damage raises ValueError."""
    fields: ThriftFields = {}
    number = 0
    while first_byte := int.from_bytes(file.read(1)):
        step, field_type = divmod(first_byte, 16)
        number = number + step if step else _read_signed(file)
        if field_type in (_TRUE, _FALSE):
            fields[number] = field_type == _TRUE
        else:
            fields[number] = _read_value(file, field_type, max_depth)
    return fields


def _read_value(file: IO[bytes], value_type: int, max_depth: int) -> Any:
    if value_type in (_I16, _I32, _I64):
        return _read_signed(file)
    if value_type == _STRUCT and max_depth:
        return read_struct(file, max_depth - 1)
    if value_type == _BYTES or value_type in _FIXED_SIZES:
        file.seek(_FIXED_SIZES.get(value_type) or read_varint(file) % 2**32, os.SEEK_CUR)
        return None
    # Only the footer has lists, and no list has more items than the footer has bytes.
    if value_type in (_LIST, _SET) and max_depth and isinstance(file, io.BytesIO):
        count, item_type = divmod(int.from_bytes(file.read(1)), 16)
        count = read_varint(file) if count == _LONG_LIST else count
        if count <= len(file.getvalue()) - file.tell():
            return [_read_value(file, item_type, max_depth - 1) for _ in range(count)]
    raise ValueError("the description of a chunk or a page cannot be read")


def read_varint(file: IO[bytes]) -> int:
    """Read a number that has seven bits in each byte, the lowest first."""
    number = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(file.read(1))
        number |= (byte & 127) << shift
        if byte < 128:
            break
    return number


def _read_signed(file: IO[bytes]) -> int:
    """Read a number whose lowest bit is its sign."""
    number = read_varint(file)
    return (number >> 1) ^ -(number & 1)
