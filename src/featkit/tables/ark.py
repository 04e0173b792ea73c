"""Kaldi archives.

A binary matrix is `\\0B`, the token `FM ` (float) or `DM ` (double), the rows and the columns each
as the byte 4 and a little-endian int32, and then the values row by row. A text matrix is ` [`, a
line for each row, and `]`. An index line is `key path:offset`, and points just past `key `.
"""

import os
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featkit.errors import UsageError
from featkit.streams.framing import BINARY
from featkit.streams.names import SPACE, WriteSpecifier, to_bytes
from featkit.streams.outputs import Outputs
from featkit.streams.sinks import Bytes, FileSink

_HEADER = struct.Struct("<5sbibi")
_TOKENS = {4: BINARY + b"FM ", 8: BINARY + b"DM "}
_TEXT_ROWS = 1024  # formatted at a time


def _binary(matrix: NDArray[Any]) -> list[Bytes]:
    if not matrix.size:
        return [_HEADER.pack(_TOKENS[matrix.itemsize], 4, 0, 4, 0)]  # Kaldi has no 0-by-n matrix.
    rows, columns = matrix.shape
    return [_HEADER.pack(_TOKENS[matrix.itemsize], 4, rows, 4, columns), matrix.data.cast("B")]


def _text(matrix: NDArray[Any]) -> list[Bytes]:
    if not matrix.size:
        return [b" [ ]\n"]
    row = b"\n  " + b"%.7g " * matrix.shape[1]
    blocks = np.split(matrix, range(_TEXT_ROWS, len(matrix), _TEXT_ROWS))
    return [b" [", *(row * len(block) % tuple(block.ravel().tolist()) for block in blocks), b"]\n"]


class ArkWriter:
    def __init__(self, outputs: Outputs, specifier: WriteSpecifier) -> None:
        name = specifier.name
        self._sink = outputs.archive(name, flush=specifier.flush)
        self._encode = _text if specifier.text else _binary
        self._position = 0
        self._path = os.fsencode(name)
        self._index = None
        if specifier.scp is not None:
            if not isinstance(self._sink, FileSink) and name != os.devnull:
                raise UsageError(
                    "an index cannot point into a pipe", "Write the archive to a file, or no index."
                )
            if name != name.lstrip(SPACE) or "\n" in name or "\r" in name:
                raise UsageError(f"an index cannot hold the name {name!r}", "Choose another.")
            self._index = outputs.listing(specifier.scp, is_index=True)

    def write(self, entries: Iterable[tuple[str, NDArray[Any]]]) -> None:
        """Append C-ordered, little-endian float matrices. They are not kept."""
        pieces: list[Bytes] = []
        lines = []
        for key, matrix in entries:
            label, value = to_bytes(key) + b" ", self._encode(matrix)
            offset = self._position + len(label)
            lines.append(b"%s%s:%d\n" % (label, self._path, offset))
            self._position = offset + sum(map(len, value))
            pieces.append(label)
            pieces += value
        if pieces:
            self._sink.write(pieces)
        if self._index:
            self._index.write(lines)
