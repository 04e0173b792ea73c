"""Writing Kaldi archives. An index line is `key path:offset`, and points just past `key `."""

import os
from collections.abc import Callable, Iterable, Sequence

from featkit._errors import DataError, UsageError, located
from featkit._streams.file_sink import FileSink
from featkit._streams.framing import key_problem
from featkit._streams.names import SPACE, WriteSpecifier, to_bytes
from featkit._streams.outputs import Listing, Outputs
from featkit._streams.sinks import Bytes
from featkit._tables import kaldi_values
from featkit._tables.compressed import Packed
from featkit._tables.stored import Array

Send = Callable[[FileSink, Sequence[Bytes]], None]


def label(key: str) -> bytes:
    """A key as it opens an entry of an archive or a line of an index."""
    if problem := key_problem(key):
        raise DataError(problem, "Rename it, or write another format, such as x.npz.")
    return to_bytes(key) + b" "


def open_index(outputs: Outputs, name: str, of: str) -> Listing:
    if of != of.lstrip(SPACE) or "\n" in of or "\r" in of:
        raise UsageError(f"an index cannot hold the name {of!r}", "Choose another.")
    return outputs.listing(name, is_index=True)


class ArkWriter:
    def __init__(self, outputs: Outputs, specifier: WriteSpecifier) -> None:
        name = specifier.name
        self._sink = outputs.archive(name, flush=specifier.flush)
        self.is_binary = not specifier.text
        self._encode = kaldi_values.binary if self.is_binary else kaldi_values.text
        self._position = 0
        self._path = os.fsencode(name)
        self._index = None
        if specifier.scp is not None:
            if not isinstance(self._sink, FileSink) and name != os.devnull:
                raise UsageError(
                    "an index cannot point into a pipe", "Write the archive to a file, or no index."
                )
            self._index = open_index(outputs, specifier.scp, name)

    def write(self, entries: Iterable[tuple[str, Array | Packed]]) -> None:
        self.append(entries)

    def append(
        self, entries: Iterable[tuple[str, Array | Packed]], send: Send | None = None
    ) -> list[int]:
        """Write, to a file perhaps through `send`, and return the offsets of the values."""
        pieces: list[Bytes] = []
        lines, offsets, position = [], [], self._position
        for key, value in entries:
            opening = label(key)
            if isinstance(value, Packed):
                encoded: list[Bytes] = [value.head, value.body.data]
            else:
                try:
                    encoded = self._encode(kaldi_values.storable(value))
                except DataError as error:
                    raise located(error, key) from None
            offsets.append(position := position + len(opening))
            lines.append(b"%s%s:%d\n" % (opening, self._path, position))
            position += sum(map(len, encoded))
            pieces.append(opening)
            pieces += encoded
        self._position = position
        if pieces and send and isinstance(self._sink, FileSink):
            send(self._sink, pieces)
        elif pieces:
            self._sink.write(pieces)
        if self._index:
            self._index.write(lines)
        return offsets
