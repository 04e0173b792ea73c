"""A cache on disk for what takes long to learn of a large corpus: its index, and its lengths.

The files are `*.list` in FEATKIT_CACHE_DIR. Each holds one pickled value, and its *state*: a digest
of the files and options that the value was made from. The value's NumPy arrays lie outside the
pickle, so that loading them takes one read and no copy:

    the bytes of each array
    a pickle of (the state, the pickled value, where each array lies)
    one block of text: the checksum of all the above, and where that pickle starts

Each part is padded to whole blocks of 64 bytes, which the checksum needs. The state includes a
digest of featkit's source, so no other release ever uses the value, and the format has no version.
"""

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

_BLOCK_BYTES = 64


def stamp_of_files(paths: Iterable[str]) -> bytes:
    """Return a digest that changes if any of these files changes, appears or disappears."""
    digest = hashlib.sha256()
    for path in map(to_bytes, paths):
        try:
            digest.update(b"%s %r\0" % (path, lasting_stamp(os.stat(path))))
        except (OSError, ValueError):
            digest.update(path + b"\0")
    return digest.digest()


class IndexCacheFile:
    """The one file for a `subject`, such as a corpus's path. It is valid while `state` is the same.

    A new state replaces the file, so a corpus that is edited often does not fill the cache.
    """

    def __init__(self, subject: object, state: bytes) -> None:
        name = hashlib.sha256(ascii(subject).encode()).hexdigest()[:32]
        self._path = cache_folder() / f"{name}.list"
        self._state = digest_of_source() + state

    def load(self) -> Any:
        """Return the stored value, or None if the file is missing, damaged or out of date."""
        try:
            with open(self._path, "rb") as file:
                data = np.empty(os.fstat(file.fileno()).st_size, np.uint8)
                pread_into(file.fileno(), 0, data.data)
            body = data[:-_BLOCK_BYTES]
            checksum, pickle_start = data[-_BLOCK_BYTES:].tobytes().split()
            if len(body) % _BLOCK_BYTES or fletcher_checksum([body.data]).encode() != checksum:
                return None
            state, pickled_value, array_ranges = pickle.loads(body[int(pickle_start) :].data)
        except (OSError, ValueError):
            return None
        if state != self._state:
            return None
        arrays = [body[start:stop].data for start, stop in array_ranges]
        return pickle.loads(pickled_value, buffers=arrays)

    def store(self, value: object) -> None:
        """Replace the file. If that fails there is only a warning, since the run can do without."""
        buffers: list[pickle.PickleBuffer] = []
        pickled_value = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        pieces: list[Array] = []
        array_ranges = []
        offset = 0
        for buffer in buffers:
            array = np.frombuffer(buffer.raw(), np.uint8)
            array_ranges.append((offset, offset + len(array)))
            pieces += _padded_to_blocks(array)
            offset += len(array) + -len(array) % _BLOCK_BYTES
        outer_pickle = pickle.dumps((self._state, pickled_value, array_ranges))
        pieces += _padded_to_blocks(np.frombuffer(outer_pickle, np.uint8))

        checksum = fletcher_checksum(piece.data for piece in pieces)
        last_block = f"{checksum} {offset}".ljust(_BLOCK_BYTES).encode()
        try:
            self._write_atomically([*(piece.data for piece in pieces), last_block])
        except OSError as error:
            message = "cannot keep a corpus's list in %s (%s), so every run reads it again"
            _log.warning(message, self._path.parent, error.strerror)

    def _write_atomically(self, pieces: list[bytes | memoryview]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, temporary_name = tempfile.mkstemp(".tmp", dir=self._path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.writelines(pieces)
            os.replace(temporary_name, self._path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(temporary_name)


def _padded_to_blocks(data: Array) -> list[Array]:
    """Return the bytes as pieces of whole blocks. Only the last, partial block is copied."""
    in_whole_blocks = len(data) - len(data) % _BLOCK_BYTES
    last_block = np.pad(data[in_whole_blocks:], (0, -len(data) % _BLOCK_BYTES))
    return [piece for piece in (data[:in_whole_blocks], last_block) if len(piece)]
