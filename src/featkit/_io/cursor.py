"""Walk through a binary file or a pipe, as the readers of Kaldi's and of tar archives do.

A reader parses the small headers itself, and steps over each large value with `take`, which says
where the value can be read later and by another thread. In a file nothing is read for that. From a
pipe the value is saved in the spool. So one parser serves both.
"""

import io
from collections.abc import Iterator
from typing import IO, cast

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._io.spool import SPOOL_BLOCK_BYTES, Spool
from featkit._io.stores import ByteStore, MemoryStore, read_bytes

_SMALLEST_READ = 256  # enough for a usual key and the header of its value
_USUAL_LONG_READ = 2**17
_LARGEST_READ = 2**22


def truncated_error(needed: int, present: int) -> DataError:
    return DataError(
        f"truncated: it needs {needed} bytes here, but only {present} are left",
        "Look for an error in the program that wrote it, or copy it again.",
    )


def check_value_size(size: int) -> None:
    """Refuse a header's claim that is too large to believe, where no file's size can refute it."""
    if size > limits.MATRIX_BYTES:
        raise DataError(f"it claims {size} bytes, and the most is {limits.MATRIX_BYTES >> 30} GiB")


class ByteCursor:
    """A position in a store, which only moves forward."""

    def __init__(self, store: ByteStore, position: int = 0) -> None:
        self._store = store
        self.position = position
        self._ahead = b""  # the bytes from `position` on that have been fetched already

    def peek(self, count: int) -> bytes:
        """The next `count` bytes, or fewer at the end. The cursor does not move."""
        while len(self._ahead) < count:
            more = self._fetch(max(count, _SMALLEST_READ))
            if not more:
                break
            self._ahead += more
        return self._ahead[:count]

    def read(self, count: int) -> bytes:
        """Exactly `count` bytes, or an error."""
        data = self.peek(count)
        if len(data) < count:
            raise truncated_error(count, len(data))
        self._advance(count)
        return data

    def until(self, mark: bytes, limit: int) -> bytes:
        """Read up to and including the next `mark`, which is one byte.

        The result lacks the mark if the data ends first, or if the search passes `limit` bytes.
        """
        pieces = []
        total = 0
        fetch_size = _SMALLEST_READ
        while (found := self._ahead.find(mark)) < 0 and total <= limit:
            pieces.append(self._ahead)
            total += len(self._ahead)
            self._advance(len(self._ahead))
            self._ahead = self._fetch(fetch_size)
            if not self._ahead:
                break
            # A key ends within bytes, but a matrix in text form may go on for gigabytes.
            fetch_size = min(fetch_size * 8, max(total, _USUAL_LONG_READ), _LARGEST_READ)
        pieces.append(self._ahead[: found + 1])
        self._advance(found + 1)
        return b"".join(pieces)

    def take(self, count: int) -> tuple[ByteStore, int]:
        """Step over `count` bytes, and give the store and the offset at which they can be read."""
        start = self.position
        if count > self._store.size - start:
            raise truncated_error(count, max(0, self._store.size - start))
        self._advance(count)
        return self._store, start

    def skip(self, count: int) -> None:
        """Step over `count` bytes that nobody will read."""
        self.take(count)

    def keep(self, data: bytes) -> tuple[ByteStore, int]:
        """Like `take`, for bytes that have just been read."""
        return self._store, self.position - len(data)

    def _fetch(self, count: int) -> bytes:
        """At most `count` of the bytes that follow those in `_ahead`."""
        return read_bytes(self._store, self.position + len(self._ahead), count)

    def _advance(self, count: int) -> None:
        self._ahead = self._ahead[count:]
        self.position += count


class StreamCursor(ByteCursor):
    """A cursor in a buffered pipe. What it takes or keeps waits in the spool."""

    def __init__(self, stream: IO[bytes], spool: Spool) -> None:
        super().__init__(MemoryStore(b""))
        self._stream = cast(io.BufferedIOBase, stream)
        self._spool = spool

    def take(self, count: int) -> tuple[ByteStore, int]:
        check_value_size(count)
        return self._spool.record(self._read_chunks(count)), 0

    def skip(self, count: int) -> None:
        for _ in self._read_chunks(count):
            pass

    def keep(self, data: bytes) -> tuple[ByteStore, int]:
        return self._spool.record([data]), 0

    def _fetch(self, count: int) -> bytes:
        # `read` would wait for all `count` bytes, while the writer may be waiting for our answer.
        return self._stream.read1(count)

    def _read_chunks(self, count: int) -> Iterator[bytes]:
        """Read in blocks, so that space is taken by what arrives, and not by a header's claim."""
        chunk = self._ahead[:count]
        done = 0
        while done < count:
            chunk_size = min(count - done, SPOOL_BLOCK_BYTES)
            chunk += self._stream.read(max(0, chunk_size - len(chunk)))
            if not chunk:
                raise truncated_error(count, done)
            yield chunk
            done += len(chunk)
            chunk = b""
        self._advance(count)
