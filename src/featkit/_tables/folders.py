"""Writing a file for each key."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from featkit._errors import DataError, JobError, located
from featkit._rows import Array, Rows
from featkit._streams.names import to_bytes
from featkit._streams.outputs import Outputs
from featkit._streams.spool import Spool
from featkit._tables.ark import label, open_index
from featkit._tables.base import Fill, FolderForm, TableWriter
from featkit._tables.filenames import file_stem


class FolderWriter(TableWriter):
    def __init__(self, outputs: Outputs, form: FolderForm, folder: str, index: str | None) -> None:
        self._sink = outputs.folder(folder, re.compile(f".*{re.escape(form.extension)}"))
        self._index = None if index is None else open_index(outputs, index, folder)
        self.sinks = self._sink, self._index
        self._form, self._folder = form, os.fsencode(folder)
        self.holds_frame_shift, self.holds_float16 = form.holds_frame_shift, form.holds_float16

    def write(self, entries: Iterable[tuple[str, Array | Rows]]) -> None:
        for key, value in entries:
            with self._file(key) as name:
                try:
                    pieces = list(self._form.layout(value, self.frame_seconds).pieces())
                except DataError as error:
                    raise located(error, key) from None
                self._sink.add(name, pieces)

    @contextlib.contextmanager
    def reserve(self, key: str, like: Rows, spool: Spool) -> Iterator[Fill]:
        if not self._form.is_by_rows:
            with super().reserve(key, like, spool) as fill:
                yield fill
        else:
            with self._file(key) as name, self._sink.reserve(name) as write_at:
                yield self._form.layout(like, self.frame_seconds).filling(write_at)

    @contextlib.contextmanager
    def _file(self, key: str) -> Iterator[bytes]:
        name = to_bytes(file_stem(key) + self._form.extension)
        if b"\0" in name or not key:
            raise JobError(f"{key}: a file cannot have this name")
        yield name
        if self._index:
            self._index.write([label(key), os.path.join(self._folder, name), b"\n"])
