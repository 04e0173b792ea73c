"""Writing Kaldi archives. An index line is `key path:offset`, and points just past `key `."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from featkit import _limits as limits
from featkit._errors import DataError, JobError, UsageError, with_location
from featkit._io import replacing
from featkit._io.archives import FORBIDDEN_IN_KEY, key_problem
from featkit._io.atomic import FileSink
from featkit._io.outputs import ListOutput, Outputs
from featkit._io.sinks import Bytes
from featkit._io.specifiers import ASCII_SPACE, WriteSpecifier, from_bytes, to_bytes
from featkit._io.spool import Spool
from featkit._rows import Array, Rows
from featkit._tables.formats import kaldi
from featkit._tables.writer_base import EncodedArray, FillRows, TableWriter

_FLOAT32 = np.dtype(np.float32)
_head = functools.lru_cache(maxsize=64)(kaldi.matrix_head)


def key_prefix(key: str) -> bytes:
    """A key as it opens an entry of an archive or a line of an index."""
    if problem := key_problem(key):
        raise JobError(problem, "Rename it, or write another format, such as x.npz.")
    return to_bytes(key) + b" "


def _key_prefixes(keys: Sequence[str]) -> list[bytes]:
    if (
        not all(keys)
        or 4 * max(map(len, keys)) > limits.KEY_BYTES
        or FORBIDDEN_IN_KEY.search("".join(keys))
    ):
        return [key_prefix(key) for key in keys]
    return to_bytes(" \0".join(keys) + " ").split(b"\0")


def open_index(
    outputs: Outputs, name: str, of: str, kind: replacing.FileKind = replacing.INDEX_FILE
) -> ListOutput:
    if of != of.lstrip(ASCII_SPACE) or "\n" in of or "\r" in of:
        raise UsageError(f"an index cannot hold the name {of!r}", "Choose another.")
    return outputs.listing(name, kind)


class ArkWriter(TableWriter):
    """In binary form it also takes the `EncodedArray` of a compressed matrix as a value."""

    holds_float16, takes_compression = False, True

    def __init__(
        self,
        outputs: Outputs,
        specifier: WriteSpecifier,
        kind: replacing.FileKind = replacing.ARCHIVE_FILE,
        index_kind: replacing.FileKind = replacing.INDEX_FILE,
    ) -> None:
        self._specifier, self._path = specifier, os.fsencode(specifier.name)
        self._sink = outputs.archive(specifier.name, kind, flush=specifier.flush)
        self.holds_compressed = not specifier.text
        self.offsets: list[int] = []  # of the values that were written last
        self._position, self._index, self.has_places = 0, None, isinstance(self._sink, FileSink)
        if specifier.scp is not None:
            if not isinstance(self._sink, FileSink) and specifier.name != os.devnull:
                raise UsageError(
                    "an index cannot point into a pipe", "Write the archive to a file, or no index."
                )
            self._index = open_index(outputs, specifier.scp, specifier.name, index_kind)
        self.sinks = self._sink, self._index

    def places(self) -> list[str]:
        return [f"{from_bytes(self._path)}:{offset}" for offset in self.offsets]

    def entries_in_record(self, keys: Sequence[str]) -> Iterable[str]:
        return map(str, self.offsets)  # An scp may give them other keys.

    def prefer_text(self) -> None:
        if not self._specifier.kind:  # As in Kaldi, a specifier has its own say.
            self.holds_compressed = False

    def write(self, entries: Iterable[tuple[str, Any]]) -> None:
        if not (entries := list(entries)):
            return
        (keys, values), pieces = zip(*entries, strict=True), list[Bytes]()
        labels, offsets, position = _key_prefixes(keys), [], self._position
        for key, opening, value in zip(keys, labels, values, strict=True):
            offsets.append(position := position + len(opening))
            # The usual case, in a tenth of the time.
            if self.holds_compressed and type(value) is np.ndarray and value.dtype is _FLOAT32:
                view = value.data
                if view.ndim == 2 and view.c_contiguous and (size := view.nbytes):
                    pieces += opening + (head := _head(*value.shape)), view.cast("B")
                    position += len(head) + size
                    continue
            is_long = isinstance(value.body if isinstance(value, EncodedArray) else value, Rows)
            pieces.append(opening)
            for piece in self._pieces(key, value):
                pieces.append(piece)
                position += len(piece)
                if is_long and len(piece) > 2:  # A stream holds back the last two bytes.
                    self._sink.write(pieces)
                    pieces = []
        if pieces:
            self._sink.write(pieces)
        self._note(labels, offsets, position)

    def write_stack(self, keys: Sequence[str], rows: Array, frames: Sequence[int]) -> None:
        """Matrices that lie one after another, with no step in Python for each."""
        if not self.holds_compressed:
            return super().write_stack(keys, rows, frames)
        labels, counts, data = _key_prefixes(keys), np.array(frames), rows.data.cast("B")
        heads = {count: _head(count, rows.shape[1]) for count in set(frames)}
        edges = np.append(0, counts.cumsum()) * rows.strides[0]
        pieces: list[Any] = [None] * (3 * len(keys))
        pieces[0::3], pieces[1::3] = labels, map(heads.__getitem__, frames)
        pieces[2::3] = map(data.__getitem__, map(slice, edges[:-1].tolist(), edges[1:].tolist()))
        self._sink.write([whole := b"".join(pieces)])
        before = np.cumsum([*map(len, labels)]) + len(heads[frames[0]]) * np.arange(len(keys))
        offsets = self._position + before + edges[:-1]
        return self._note(labels, offsets.tolist(), self._position + len(whole))

    def _pieces(self, key: str, value: Any) -> Iterator[Bytes]:
        try:
            if self.holds_compressed:
                yield from filter(len, kaldi.layout(value).pieces())
            else:
                yield from kaldi.text(value)
        except DataError as error:
            raise with_location(error, key) from None

    @contextlib.contextmanager
    def reserve(self, key: str, like: Any, spool: Spool) -> Iterator[FillRows]:
        if self.holds_compressed and isinstance(self._sink, FileSink):
            layout, opening = kaldi.layout(like), key_prefix(key)
            layout = layout._replace(head=opening + layout.head)
            if layout.body is like or isinstance(like, EncodedArray):
                with self._sink.reserve(layout.size) as write_at:
                    yield layout.filling(write_at)
                self._note([opening], [self._position + len(opening)], self._position + layout.size)
                return
        with super().reserve(key, like, spool) as fill:
            yield fill

    def _note(self, labels: list[bytes], offsets: list[int], end: int) -> None:
        self.offsets, self._position = offsets, end
        if self._index:
            line = b"%s" + self._path.replace(b"%", b"%%") + b":%d\n"
            self._index.write(list(map(line.__mod__, zip(labels, offsets, strict=True))))


class ScpOnlyWriter(TableWriter):
    """An scp that points into the input. Its values are places."""

    holds_values = False

    def __init__(self, outputs: Outputs, name: str) -> None:
        self._index = outputs.listing(name, replacing.INDEX_FILE)
        self.sinks = None, self._index

    def write(self, entries: Iterable[tuple[str, str]]) -> None:
        self._index.write(
            [b"%s%s\n" % (key_prefix(key), to_bytes(place)) for key, place in entries]
        )
