"""Writing a file for each key."""

import os
import re
from collections.abc import Callable, Iterable

from featkit._errors import DataError, located
from featkit._streams.names import to_bytes
from featkit._streams.outputs import Outputs
from featkit._streams.sinks import Bytes
from featkit._tables.ark import label, open_index
from featkit._tables.filenames import file_stem
from featkit._tables.stored import Array


class FolderWriter:
    def __init__(
        self,
        outputs: Outputs,
        folder: str,
        index: str | None,
        extension: str,
        encode: Callable[[Array], list[Bytes]],
    ) -> None:
        self._sink = outputs.folder(folder, re.compile(f".*{re.escape(extension)}"))
        self._index = None if index is None else open_index(outputs, index, folder)
        self._folder, self._extension, self.encode = os.fsencode(folder), extension, encode

    def write(self, entries: Iterable[tuple[str, Array]]) -> None:
        for key, array in entries:
            name = to_bytes(file_stem(key) + self._extension)
            try:
                if b"\0" in name or not key:
                    raise DataError("a file cannot have this name")
                pieces = self.encode(array)
            except DataError as error:
                raise located(error, key) from None
            if self._index:
                self._index.write([label(key), os.path.join(self._folder, name), b"\n"])
            self._sink.add(name, pieces)
