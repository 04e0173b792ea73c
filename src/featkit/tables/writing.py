"""Choose a format by the output's name, and `featkit.write`."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featkit.corpus.extensions import AUDIO_EXTENSIONS
from featkit.errors import DataError, UsageError
from featkit.streams.framing import key_problem
from featkit.streams.names import output_command, parse_write
from featkit.streams.outputs import Outputs
from featkit.tables.ark import ArkWriter

Name = str | os.PathLike[str]

# An archive under one of these names would mislead whoever opens it.
_OTHER_PREFIXES = ("npy:", "pickle:", "htk:")
_OTHER_EXTENSIONS = {".npy", ".npz", ".pkl", ".pt", ".pth"}


class Writer(Protocol):
    def write(self, entries: Iterable[tuple[str, NDArray[Any]]]) -> None:
        """Store matrices under keys that are valid and new. Their memory is reused afterwards."""


def open_writer(outputs: Outputs, output: str, index: str | None) -> Writer:
    specifier = parse_write(output)
    if index is not None:
        if specifier.scp is not None:
            raise UsageError(f"there are two indexes, {specifier.scp} and {index}", "Give one.")
        specifier = specifier._replace(scp=index)
    for name in (specifier.name, specifier.scp or ""):
        if _extension(name) in AUDIO_EXTENSIONS:
            raise UsageError(
                f"the output {name} has the name of an audio file",
                "To read several audio files, give their folder or a wav.scp.",
            )
    if not specifier.kind:
        if output.startswith(_OTHER_PREFIXES) or _extension(output) in _OTHER_EXTENSIONS:
            raise UsageError(f"cannot write {output}: not a Kaldi archive", "Write x.ark.")
        if _extension(output) == ".scp":
            raise UsageError(
                f"{output} would be an index with no archive", "Name both: out.ark out.scp."
            )
    return ArkWriter(outputs, specifier)


def _extension(name: str) -> str:
    return "" if output_command(name) is not None else os.path.splitext(name)[1].lower()


class Table:
    """Takes `table[key] = matrix`, from any thread."""

    def __init__(self, writer: Writer) -> None:
        self._writer: Writer | None = writer
        self._lock = threading.Lock()
        self._failure: BaseException | None = None
        self._keys: set[str] = set()

    def __setitem__(self, key: str, matrix: ArrayLike) -> None:
        if not isinstance(key, str):
            raise TypeError(f"a key must be a str, not {type(key).__name__}")
        if problem := key_problem(key):
            raise DataError(problem)
        array = np.asarray(matrix)
        if array.ndim != 2 or array.dtype.kind != "f":
            raise DataError(f"{key}: expected a matrix of floats, not {array.dtype} {array.shape}")
        stored = np.ascontiguousarray(array, "<f8" if array.itemsize > 4 else "<f4")
        with self._lock:
            if self._writer is None:
                raise UsageError("the table is closed: its `with` block has ended")
            if key in self._keys:
                raise DataError(f"the key {key} was written already")
            try:
                self._writer.write([(key, stored)])
            except BaseException as error:
                self._failure = error
                raise
            self._keys.add(key)

    def _close(self) -> None:
        with self._lock:
            self._writer = None
        if self._failure:  # Even if the caller caught it, half an entry may have been written.
            raise self._failure


@contextlib.contextmanager
def write(output: Name, index: Name | None = None) -> Iterator[Table]:
    """Write matrices by key. The files appear when the block ends, and only if it ends well.

    `output` is a file name or a Kaldi write specifier, and `index` names an scp for it.

    >>> import numpy as np, featkit
    >>> with featkit.write("out.ark", index="out.scp") as out:
    ...     out["utt1"] = np.zeros((98, 80), np.float32)
    >>> open("out.scp").read()
    'utt1 out.ark:5\\n'
    """
    with Outputs() as outputs:
        index_name = None if index is None else os.fspath(index)
        table = Table(open_writer(outputs, os.fspath(output), index_name))
        try:
            yield table
        finally:
            table._close()
