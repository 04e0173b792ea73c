"""The short cut for reading a whole binary matrix from a file, which is what training does.

The general reader's layers cost half as much again as copying a usual matrix. Anything unusual
gives None here and is left to it, since it also explains what is wrong.
"""

import os
import struct
from typing import Any

import numpy as np

from featkit._native.arena import address
from featkit._rows import Array
from featkit._streams.stores import Named
from featkit._tables.compressed import HEADER, body_size, decoder

HEAD_BYTES = 6 + HEADER.size

_NOTHING = bytearray()
_PLAIN = b"\0BFM \4"
_SIZES = struct.Struct("<6xibi")
_COMPRESSED = {b"\0BCM2 ": "CM2", b"\0BCM3 ": "CM3", b"\0BCM ": "CM"}
_FLOAT32, _BYTE = np.dtype("<f4"), np.dtype("u1")


def matrix_at(
    file: Named, offset: int, head: bytes, after: bytearray = _NOTHING
) -> tuple[Array, int, int] | None:
    """The matrix at `offset`, which starts with `head`; the offset after it; and how much of what
    follows the same call has put in `after`. The caller must then check the file."""
    if len(head) < HEAD_BYTES:
        return None
    if head.startswith(_PLAIN):
        rows, width, columns = _SIZES.unpack_from(head)
        start, size = offset + _SIZES.size, 4 * rows * columns
        if rows > 0 and columns > 0 and width == 4 and start + size <= file.size:
            matrix: Any = np.empty((rows, columns), _FLOAT32)
            if (more := os.preadv(file.descriptor, (matrix, after), start) - size) >= 0:
                return matrix, start + size, more
    elif token := _COMPRESSED.get(head[:6]) or _COMPRESSED.get(head[:5]):
        _, _, rows, columns = HEADER.unpack_from(head, len(token) + 3)
        start, size = offset + len(token) + 3, HEADER.size + body_size(token, rows, columns)
        if rows > 0 and columns > 0 and start + size <= file.size:
            stored: Any = np.empty(size, _BYTE)
            matrix = np.empty((rows, columns), _FLOAT32)
            if (more := os.preadv(file.descriptor, (stored, after), start) - size) >= 0:
                header = address(stored)
                decoder(token)(header, header + HEADER.size, address(matrix), rows, columns)
                return matrix, start + size, more
    return None
