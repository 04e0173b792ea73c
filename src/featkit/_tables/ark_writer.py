"""Writing Kaldi's outputs: an archive with its index, an index alone, or one value with no key.

An entry of an archive is `key ` and a value. Its line in the index is `key path:offset`, where the
offset is that of the value, just past the space.
"""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from featkit import _limits as limits
from featkit._errors import DataError, JobError, UsageError, with_location
from featkit._io import replacing
from featkit._io.archives import FORBIDDEN_IN_KEY, key_problem
from featkit._io.atomic import FileSink
from featkit._io.outputs import ListOutput, Outputs
from featkit._io.replacing import FileKind
from featkit._io.sinks import Bytes
from featkit._io.specifiers import ASCII_SPACE, WriteSpecifier, from_bytes, to_bytes
from featkit._io.spool import Spool
from featkit._rows import Array, Rows
from featkit._tables.formats import kaldi
from featkit._tables.writer_base import EncodedArray, FillRows, TableWriter

_FLOAT32 = np.dtype(np.float32)
_float_matrix_header = functools.lru_cache(maxsize=64)(kaldi.matrix_header)


def key_prefix(key: str) -> bytes:
    """A key and its space, as they start an entry of an archive or a line of an index."""
    if problem := key_problem(key):
        raise JobError(problem, "Rename it, or write another format, such as x.npz.")
    return to_bytes(key) + b" "


def _key_prefixes(keys: Sequence[str]) -> list[bytes]:
    """`key_prefix` of many keys. They are checked and encoded together, unless one is suspect."""
    may_be_too_long = 4 * max(map(len, keys)) > limits.KEY_BYTES  # UTF-8 takes up to four bytes.
    if not all(keys) or may_be_too_long or FORBIDDEN_IN_KEY.search("".join(keys)):
        return [key_prefix(key) for key in keys]
    return to_bytes(" \0".join(keys) + " ").split(b"\0")


def open_index(
    outputs: Outputs, name: str, of: str, kind: FileKind = replacing.INDEX_FILE
) -> ListOutput:
    """Open the scp `name`, which is to point into the archive or folder `of`."""
    if of != of.lstrip(ASCII_SPACE) or "\n" in of or "\r" in of:
        raise UsageError(f"an index cannot hold the name {of!r}", "Choose another.")
    return outputs.listing(name, kind)


class ArkWriter(TableWriter):
    """Writes a binary or text archive to a file or a stream, and optionally its index."""

    holds_float16 = False
    takes_compression = True

    def __init__(
        self,
        outputs: Outputs,
        specifier: WriteSpecifier,
        kind: FileKind = replacing.ARCHIVE_FILE,
        index_kind: FileKind = replacing.INDEX_FILE,
    ) -> None:
        """The two kinds say which existing files the archive and the index may replace."""
        self._specifier = specifier
        self._path = os.fsencode(specifier.name)
        self._sink = outputs.archive(specifier.name, kind, flush=specifier.flush)
        self._is_binary = self.holds_compressed = not specifier.text
        self.has_places = isinstance(self._sink, FileSink)
        self._position = 0
        self.offsets: list[int] = []  # of the values of the latest write

        self._index: ListOutput | None = None
        if specifier.scp is not None:
            if not self.has_places and specifier.name != os.devnull:
                raise UsageError(
                    "an index cannot point into a pipe", "Write the archive to a file, or no index."
                )
            self._index = open_index(outputs, specifier.scp, specifier.name, index_kind)
        self.sinks = self._sink, self._index

    def prefer_text(self) -> None:
        if not self._specifier.kind:  # As in Kaldi, `ark:` or `ark,t:` beats --binary.
            self._is_binary = self.holds_compressed = False

    def places(self) -> list[str]:
        return [f"{from_bytes(self._path)}:{offset}" for offset in self.offsets]

    def entries_in_record(self, keys: Sequence[str]) -> Iterable[str]:
        """A record knows entries by their offsets, because an scp may give them other keys."""
        return map(str, self.offsets)

    def write(self, entries: Iterable[tuple[str, Array | Rows | EncodedArray]]) -> None:
        entries = list(entries)
        if not entries:
            return
        keys, values = zip(*entries, strict=True)
        prefixes = _key_prefixes(keys)
        pieces: list[Bytes] = []
        offsets = []
        position = self._position
        for key, prefix, value in zip(keys, prefixes, values, strict=True):
            position += len(prefix)
            offsets.append(position)

            # The usual value, a plain float32 matrix, takes a tenth of the time this way.
            if self._is_binary and type(value) is np.ndarray and value.dtype is _FLOAT32:
                view = value.data
                size = view.nbytes
                if view.ndim == 2 and view.c_contiguous and size:
                    header = _float_matrix_header(*value.shape)
                    pieces += prefix + header, view.cast("B")
                    position += len(header) + size
                    continue

            # So does a compressed one, whose body is bytes already.
            if type(value) is EncodedArray and value.dtype is None:
                head, body, _ = value
                if type(body) is np.ndarray and body.strides == (1,) and body.size:
                    pieces += prefix + head, body.data
                    position += len(head) + body.size
                    continue

            is_long = isinstance(value.body if isinstance(value, EncodedArray) else value, Rows)
            pieces.append(prefix)
            for piece in self._encode(key, value):
                pieces.append(piece)
                position += len(piece)
                # A stream holds back the last two bytes of each write, so it needs more than two.
                if is_long and len(piece) > 2:
                    self._sink.write(pieces)
                    pieces = []
        if pieces:
            self._sink.write(pieces)
        self._finish_write(prefixes, offsets, position)

    def _encode(self, key: str, value: Array | Rows | EncodedArray) -> Iterator[Bytes]:
        try:
            if self._is_binary or isinstance(value, EncodedArray):
                yield from filter(len, kaldi.encode_binary(value).pieces())
            else:
                yield from kaldi.encode_text(value)
        except DataError as error:
            raise with_location(error, key) from None

    def write_stack(self, keys: Sequence[str], rows: Array, frames: Sequence[int]) -> None:
        """Write many short matrices. It has no loop in Python, which would cost more than they."""
        if not self._is_binary:
            super().write_stack(keys, rows, frames)
            return
        prefixes = _key_prefixes(keys)
        headers = {count: _float_matrix_header(count, rows.shape[1]) for count in set(frames)}
        edges = np.append(0, np.array(frames).cumsum()) * rows.strides[0]  # in the bytes of `rows`
        body_slices = map(slice, edges[:-1].tolist(), edges[1:].tolist())

        pieces: list[Bytes] = [b""] * (3 * len(keys))
        pieces[0::3] = prefixes
        pieces[1::3] = map(headers.__getitem__, frames)
        pieces[2::3] = map(rows.data.cast("B").__getitem__, body_slices)
        joined = b"".join(pieces)
        self._sink.write([joined])

        # Before each value lie all keys up to its own, and the earlier headers and bodies.
        key_bytes = np.cumsum([*map(len, prefixes)])
        header_bytes = len(headers[frames[0]]) * np.arange(len(keys))
        offsets = self._position + key_bytes + header_bytes + edges[:-1]
        self._finish_write(prefixes, offsets.tolist(), self._position + len(joined))

    @contextlib.contextmanager
    def reserve(
        self, key: str, like: Array | Rows | EncodedArray, spool: Spool
    ) -> Iterator[FillRows]:
        """In a binary file, the rows go straight to their final place."""
        if self._is_binary and isinstance(self._sink, FileSink):
            value = kaldi.encode_binary(like)
            prefix = key_prefix(key)
            # A vector of integers is the exception: its stored body is not the rows themselves.
            if value is like or value.body is like:
                entry = value._replace(head=prefix + value.head)
                with self._sink.reserve(entry.size) as write_at:
                    yield entry.start_filling(write_at)
                start = self._position
                self._finish_write([prefix], [start + len(prefix)], start + entry.size)
                return
        with super().reserve(key, like, spool) as fill:
            yield fill

    def _finish_write(self, prefixes: list[bytes], offsets: list[int], end: int) -> None:
        """Note where the values of a write went, and add their lines to the index."""
        self.offsets = offsets
        self._position = end
        if self._index:
            line = b"%s" + self._path.replace(b"%", b"%%") + b":%d\n"
            self._index.write(list(map(line.__mod__, zip(prefixes, offsets, strict=True))))


class ScpOnlyWriter(TableWriter):
    """Writes an scp that points into the job's input. Its values are places, not arrays."""

    holds_values = False

    def __init__(self, outputs: Outputs, name: str) -> None:
        self._index = outputs.listing(name, replacing.INDEX_FILE)
        self.sinks = None, self._index

    def write(self, entries: Iterable[tuple[str, str]]) -> None:
        lines = [b"%s%s\n" % (key_prefix(key), to_bytes(place)) for key, place in entries]
        self._index.write(lines)


class SingleValueWriter(TableWriter):
    """Writes one value with no key, as Kaldi's programs do when their output is a plain name."""

    holds_float16 = False

    def __init__(
        self, outputs: Outputs, name: str, kind: FileKind = replacing.KALDI_VALUE_FILE
    ) -> None:
        replacing.refuse_misleading_name(name, kind)
        self._sink = outputs.archive(name, kind)
        self._is_binary = True

    def prefer_text(self) -> None:
        self._is_binary = False

    def write(self, entries: Iterable[tuple[str, Array | Rows]]) -> None:
        for _, value in entries:
            pieces: Iterable[Bytes] = (
                kaldi.encode_binary(value).pieces() if self._is_binary else kaldi.encode_text(value)
            )
            for piece in filter(len, pieces):
                self._sink.write([piece])
