"""An Arrow file, read a batch at a time, and only as far as its columns are wanted.

Both of Arrow's formats are a row of "messages": the schema, then batches of rows, then a mark of
the end. The file format has "ARROW1" around those, and an index that is not needed here. A message
is `ff ff ff ff`, a length, so many bytes of description, and then a body with the columns' buffers.

pyarrow interprets the messages, but this module feeds them to it, for three reasons:

- pyarrow takes a stream that was cut between two messages for whole.
- It would read all of a body, or map the file. Here it gets blank memory for the body, and
  `ArrowBatch.column` fills in the buffers that are wanted. The others stay ranges of the file.
- A compressed body states its own size, which must be checked before that is allocated.
"""

import mmap
import os
import struct
from collections.abc import Collection, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from featkit import _limits as limits
from featkit._errors import EntryError, UsageError, missing_extra_message
from featkit._jit.arena import address_of

_FILE_MAGIC = b"ARROW1"
_MESSAGE_MARK = b"\xff" * 4
_WORD_BYTES = 8
_MAX_DESCRIPTION_BYTES = 2**26
_MAX_PADDING_WORDS = 8  # after the magic
_DICTIONARY_MESSAGE, _BATCH_MESSAGE = 2, 3


class _Body(NamedTuple):
    memory: memoryview
    offset: int | None  # in the file, if the memory has been left blank


class ArrowBatch:
    """Some rows. Take their columns before the next batch is asked for."""

    def __init__(self, batch: Any, body: _Body, stream: IO[bytes]) -> None:
        self._batch = batch
        self._body = body
        self._address = address_of(np.frombuffer(body.memory, np.uint8))
        self._stream = stream
        self.rows: int = batch.num_rows
        self.is_in_place = body.offset is not None  # whether its buffers are ranges of the file

    def unread_column(self, name: str) -> Any:
        """Return a column's array, to find its buffers. Their contents may be blank."""
        array = self._batch.column(self._batch.schema.names.index(name))
        array.validate()  # only its sizes
        return array

    def column(self, name: str, without: Collection[Any] = ()) -> Any:
        """Read and check a column, but for the buffers `without`."""
        array = self.unread_column(name)
        skipped = {(buffer.address, buffer.size) for buffer in without}
        for buffer in array.buffers() if self.is_in_place else ():
            if buffer and (buffer.address, buffer.size) not in skipped:
                self._stream.seek(self.offset_in_file(buffer))
                start = buffer.address - self._address
                _fill(self._body.memory[start : start + buffer.size], self._stream)
        array.validate(full=True)
        return array

    def offset_in_file(self, buffer: Any) -> int:
        start: int = buffer.address - self._address
        if self._body.offset is None or not 0 <= start <= len(self._body.memory) - buffer.size:
            raise ValueError("a column lies outside its batch")
        return self._body.offset + start


class ArrowReader:
    """Reads either format from its start. Damage raises ValueError, or one of pyarrow's errors.

    With `is_lazy`, the stream must be a plain file, and what is not compressed is read on demand.
    """

    def __init__(self, stream: IO[bytes], name: str, *, is_lazy: bool) -> None:
        try:
            import pyarrow.ipc
        except ImportError:
            raise UsageError(missing_extra_message(f"{name}: Arrow", "parquet")) from None
        self._stream = stream
        self._feed = _MessageFeed(stream, is_lazy)
        options = pyarrow.ipc.IpcReadOptions(use_threads=False, ensure_native_endian=False)
        self._reader = pyarrow.ipc.open_stream(pyarrow.PythonFile(self._feed, "r"), options=options)
        self.schema = self._reader.schema

    def __iter__(self) -> Iterator[ArrowBatch]:
        for batch in self._reader:
            yield ArrowBatch(batch, self._feed.body, self._stream)


class _MessageFeed:
    """The file object that pyarrow reads: the description of each message, and then its body."""

    closed = False

    def __init__(self, stream: IO[bytes], is_lazy: bool) -> None:
        self._stream = stream
        self._file_size = os.fstat(stream.fileno()).st_size if is_lazy else None
        self._is_file_format = False
        self._is_at_start = True
        self._next_offset = 0  # of the next message, in a plain file
        self._pieces: list[memoryview] = []  # what is left of the latest message
        self.body = _Body(memoryview(b""), None)

    def read(self, count: int) -> memoryview:
        if not count:
            return memoryview(b"")
        self._pieces = [piece for piece in self._pieces if piece] or self._read_message()
        taken, self._pieces[0] = self._pieces[0][:count], self._pieces[0][count:]
        return taken

    def close(self) -> None:
        """The stream is its opener's to close."""

    def _read_message(self) -> list[memoryview]:
        stream = self._stream
        self.body = _Body(memoryview(b""), None)  # The last one may be freed now.
        if self._file_size is not None:
            stream.seek(self._next_offset)
        prefix = self._read_prefix()
        size = int.from_bytes(prefix[4:], "little")
        if not size:
            self._check_end()
            return [memoryview(prefix)]
        if size > _MAX_DESCRIPTION_BYTES or len(description := stream.read(size)) < size:
            raise ValueError("it ends within a batch")
        try:
            layout = _body_layout(description)
        except struct.error:
            raise ValueError("the description of a batch cannot be read") from None
        self.body = self._read_body(layout)
        return [memoryview(prefix + description), self.body.memory]

    def _read_prefix(self) -> bytes:
        prefix = self._stream.read(_WORD_BYTES)
        if self._is_at_start and prefix.startswith(_FILE_MAGIC):
            self._is_file_format = True
            words = (self._stream.read(_WORD_BYTES) for _ in range(_MAX_PADDING_WORDS))
            prefix = next(filter(any, words), b"")
        self._is_at_start = False
        if len(prefix) < _WORD_BYTES:
            raise ValueError("it lacks the mark of its end, so rows may be missing")
        if not prefix.startswith(_MESSAGE_MARK):
            raise ValueError("a batch does not start as Arrow's do")
        return prefix

    def _check_end(self) -> None:
        rest = self._stream.read(_MAX_DESCRIPTION_BYTES)
        if not self._is_file_format:
            if rest:
                raise ValueError("it goes on after the mark of its end")
            return
        # The index is followed by its length in four bytes, and the magic.
        index_size = int.from_bytes(rest[-10:-6], "little")
        if not rest.endswith(_FILE_MAGIC) or index_size + 10 != len(rest):
            raise ValueError("it does not end with its index")

    def _read_body(self, layout: "_BodyLayout") -> _Body:
        offset = None
        if self._file_size is not None:
            offset = self._stream.tell()
            self._next_offset = offset + layout.size
            if self._next_offset > self._file_size:
                raise ValueError("it ends within a batch")
        elif layout.size > limits.MATRIX_BYTES:
            raise _too_large_error(layout.size, limits.MATRIX_BYTES)
        # Anonymous memory takes no room until it is written to.
        memory = memoryview(mmap.mmap(-1, layout.size, mmap.MAP_PRIVATE) if layout.size else b"")
        if offset is None or not layout.is_batch or layout.compressed_starts is not None:
            offset = None
            if memory:
                _fill(memory, self._stream)
        _check_unpacked_size(layout, memory)
        return _Body(memory, offset)


def _fill(memory: memoryview, stream: Any) -> None:
    if stream.readinto(memory) < len(memory):
        raise ValueError("it ends within a batch")


class _BodyLayout(NamedTuple):
    size: int
    is_batch: bool = False  # of rows, and no dictionary
    most_values: int = 0  # in any one array
    compressed_starts: list[int] | None = None  # Each buffer starts with its unpacked size.


def _check_unpacked_size(layout: _BodyLayout, body: memoryview) -> None:
    sizes = (body[start : start + _WORD_BYTES] for start in layout.compressed_starts or ())
    unpacked = sum(max(0, int.from_bytes(size, "little", signed=True)) for size in sizes)
    limit = max(limits.PARQUET_PAGE_BYTES, limits.PARQUET_AUDIO_GROWTH * layout.size)
    # An array of nulls has no buffer, but each of them takes room when it is read.
    if (size := max(unpacked, layout.most_values)) > limit:
        raise _too_large_error(size, limit)


def _too_large_error(size: int, limit: int) -> EntryError:
    return EntryError(
        f"a batch unpacks to {size} bytes, and the most is {limit}",
        "Remove any huge cell, or write the table in smaller batches.",
    )


# A description is a FlatBuffer. A "table" in it starts with the distance back to its list of where
# its fields are. A field that is a table or a vector holds the distance forward to that.

_MESSAGE_KIND, _MESSAGE_HEADER, _MESSAGE_BODY_SIZE = 1, 2, 3
_DICTIONARY_BATCH = 1
_BATCH_ARRAYS, _BATCH_BUFFERS, _BATCH_COMPRESSION = 1, 2, 3


def _body_layout(description: bytes) -> _BodyLayout:
    """Damage raises `struct.error`."""

    def number(code: str, at: int) -> int:
        if at < 0:
            raise struct.error
        return int(struct.unpack_from(f"<{code}", description, at)[0])

    def field(table: int, index: int) -> int:
        """Return where a field is, or 0 if the table lacks it."""
        places, slot = table - number("i", table), 4 + 2 * index
        distance = number("H", places + slot) if slot < number("H", places) else 0
        return distance and table + distance

    def follow(at: int) -> int:
        return at + number("I", at)

    def pairs(at: int) -> list[tuple[int, int]]:
        """Return a vector of pairs of 64-bit numbers."""
        start = follow(at) + 4
        size = 16 * number("I", start - 4) if at else 0
        return list(struct.iter_unpack("<QQ", description[start : start + size]))

    message = follow(0)
    kind_at, size_at = field(message, _MESSAGE_KIND), field(message, _MESSAGE_BODY_SIZE)
    kind, size = kind_at and number("B", kind_at), size_at and number("Q", size_at)
    if kind not in (_DICTIONARY_MESSAGE, _BATCH_MESSAGE):
        return _BodyLayout(size)
    batch = follow(field(message, _MESSAGE_HEADER))
    if kind == _DICTIONARY_MESSAGE:
        batch = follow(field(batch, _DICTIONARY_BATCH))
    most_values = max((length for length, _ in pairs(field(batch, _BATCH_ARRAYS))), default=0)
    starts = None
    if field(batch, _BATCH_COMPRESSION):
        starts = [start for start, length in pairs(field(batch, _BATCH_BUFFERS)) if length]
    return _BodyLayout(size, kind == _BATCH_MESSAGE, most_values, starts)
