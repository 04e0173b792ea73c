"""Walk through an archive in a file or a stream. In a file, values are stepped over, not read."""

from collections.abc import Iterator
from typing import IO

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._io.spool import SPOOL_BLOCK_BYTES, Spool
from featkit._io.stores import ByteStore, MemoryStore, read_bytes

_FIRST_LOOK = 256
_LARGEST_READ = 2**22


def truncated_error(needed: int, present: int) -> DataError:
    return DataError(
        f"truncated: it needs {needed} bytes here, but only {present} are left",
        "Look for an error in the program that wrote it, or copy it again.",
    )


def check_value_size(size: int) -> None:
    if size > limits.MATRIX_BYTES:
        raise DataError(f"it claims {size} bytes, and the most is {limits.MATRIX_BYTES >> 30} GiB")


class ByteCursor:
    def __init__(self, store: ByteStore, position: int = 0) -> None:
        self._store = store
        self.position = position
        self._ahead = b""  # the bytes from `position` on that have been fetched

    def _fetch(self, count: int) -> bytes:
        return read_bytes(self._store, self.position + len(self._ahead), count)

    def peek(self, count: int) -> bytes:
        """The next bytes; fewer only at the end."""
        while len(self._ahead) < count and (more := self._fetch(max(count, _FIRST_LOOK))):
            self._ahead += more
        return self._ahead[:count]

    def read(self, count: int) -> bytes:
        if len(data := self.peek(count)) < count:
            raise truncated_error(count, len(data))
        self._advance(count)
        return data

    def until(self, mark: bytes, limit: int) -> bytes:
        """The bytes up to and with the next `mark`; without it at the end, or after `limit`."""
        pieces, total, step = [], 0, _FIRST_LOOK
        while (found := self._ahead.find(mark)) < 0 and total <= limit:
            pieces.append(self._ahead)
            total += len(self._ahead)
            self._advance(len(self._ahead))
            self._ahead, step = self._fetch(step), min(step * 8, max(total, 2**17), _LARGEST_READ)
            if not self._ahead:
                break
        pieces.append(self._ahead[: found + 1])
        self._advance(found + 1)
        return b"".join(pieces)

    def take(self, count: int) -> tuple[ByteStore, int]:
        """Step over a value, and say where it can be read."""
        start = self.position
        if count > self._store.size - start:
            raise truncated_error(count, max(0, self._store.size - start))
        self._advance(count)
        return self._store, start

    def skip(self, count: int) -> None:
        self.take(count)

    def keep(self, data: bytes) -> tuple[ByteStore, int]:
        """Say where the bytes that have just been read can be read again."""
        return self._store, self.position - len(data)

    def _advance(self, count: int) -> None:
        self._ahead = self._ahead[count:]
        self.position += count


class StreamCursor(ByteCursor):
    """What it steps over waits in the spool."""

    def __init__(self, stream: IO[bytes], spool: Spool) -> None:
        super().__init__(MemoryStore(b""))
        self._stream, self._spool = stream, spool

    def _fetch(self, count: int) -> bytes:
        return self._stream.read1(count)  # type: ignore[attr-defined, no-any-return]

    def take(self, count: int) -> tuple[ByteStore, int]:
        check_value_size(count)
        return self._spool.record(self._chunks(count)), 0

    def skip(self, count: int) -> None:
        for _ in self._chunks(count):
            pass

    def keep(self, data: bytes) -> tuple[ByteStore, int]:
        return self._spool.record([data]), 0

    def _chunks(self, count: int) -> Iterator[bytes]:
        """Room is taken by what arrives, not by what a header claims."""
        chunk, done = self._ahead[:count], 0
        while done < count:
            if not (
                chunk := chunk
                + self._stream.read(max(0, min(count - done, SPOOL_BLOCK_BYTES) - len(chunk)))
            ):
                raise truncated_error(count, done)
            yield chunk
            chunk, done = b"", done + len(chunk)
        self._advance(count)
