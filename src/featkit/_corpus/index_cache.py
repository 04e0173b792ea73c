"""What took long to learn of a corpus, kept beside the compiled code for the next run."""

import contextlib
import hashlib
import logging
import os
import pickle
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np

from featkit._io.snapshots import lasting_stamp
from featkit._io.specifiers import to_bytes
from featkit._io.stores import pread_into
from featkit._jit.loader import cache_folder, digest_of_source
from featkit._rows import Array
from featkit._tables.pack_format import fletcher_checksum

_log = logging.getLogger(__name__)

_BLOCK = 64  # The checksum takes whole ones. The last holds that, and where the index starts.


def stamp_of_all(paths: Iterable[str]) -> bytes:
    """It changes if any of these files does, or comes or goes."""
    digest = hashlib.sha256()
    for path in map(to_bytes, paths):
        try:
            digest.update(b"%s %r\0" % (path, lasting_stamp(os.stat(path))))
        except (OSError, ValueError):
            digest.update(path + b"\0")
    return digest.digest()


class IndexCacheFile:
    """One file for each `subject`, which is replaced when its `state` or featkit's source changes.

    So no other release ever reads it, and it has no version.
    """

    def __init__(self, subject: object, state: bytes) -> None:
        name = hashlib.sha256(ascii(subject).encode()).hexdigest()[:32]
        self._path, self._state = cache_folder() / f"{name}.list", digest_of_source() + state

    def load(self) -> Any:
        """None unless it is there, whole and current."""
        try:
            with open(self._path, "rb") as file:
                data = np.empty(os.fstat(file.fileno()).st_size, np.uint8)
                pread_into(file.fileno(), 0, data.data)
            body, (total, start) = data[:-_BLOCK], data[-_BLOCK:].tobytes().split()
            if len(body) % _BLOCK or fletcher_checksum([body.data]).encode() != total:
                return None
            state, skeleton, extents = pickle.loads(body[int(start) :].data)
        except (OSError, ValueError):
            return None
        buffers = [body[first:stop].data for first, stop in extents]
        return pickle.loads(skeleton, buffers=buffers) if state == self._state else None

    def store(self, value: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        skeleton = pickle.dumps(value, 5, buffer_callback=buffers.append)
        blocks, extents, end = list[Array](), [], 0
        for part in (np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers):
            extents.append((end, end + len(part)))
            blocks += _in_blocks(part)
            end += len(part) + -len(part) % _BLOCK
        blocks += _in_blocks(np.frombuffer(pickle.dumps((self._state, skeleton, extents)), "u1"))
        last = f"{fletcher_checksum(block.data for block in blocks)} {end}".ljust(_BLOCK).encode()
        try:
            self._write([*blocks, last])
        except OSError as error:
            message = "cannot keep a corpus's list in %s (%s), so every run reads it again"
            _log.warning(message, self._path.parent, error.strerror)

    def _write(self, pieces: list[Any]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(".tmp", dir=self._path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.writelines(pieces)
            os.replace(name, self._path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(name)


def _in_blocks(data: Array) -> list[Array]:
    whole = len(data) - len(data) % _BLOCK
    return [x for x in (data[:whole], np.pad(data[whole:], (0, -len(data) % _BLOCK))) if len(x)]
