"""`featkit.read`, `open_table`, `load` and `write`."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featkit._errors import DataError, UsageError
from featkit._io.disk import Disk
from featkit._io.inputs import Inputs
from featkit._io.outputs import Outputs
from featkit._io.processes import ChildProcesses
from featkit._io.snapshots import SavedSnapshot
from featkit._io.specifiers import (
    PathName,
    from_bytes,
    optional_name,
    parse_rspecifier,
    split_offset,
)
from featkit._io.text import InputProblems
from featkit._options.keywords import explains_type_errors
from featkit._rows import Array
from featkit._tables import writer_base
from featkit._tables.access import TableAccess
from featkit._tables.catalog import TableEntry, verify_unpickled
from featkit._tables.formats.registry import ReadPolicy
from featkit._tables.readers import open_catalog
from featkit._tables.stored import NUMERIC_KINDS, ArrayRange, as_float32, split_range
from featkit._tables.writers import open_writer


@contextlib.contextmanager
def _access(policy: ReadPolicy) -> Iterator[TableAccess]:
    with ChildProcesses() as commands:
        yield TableAccess(policy, Inputs(commands), InputProblems())


@explains_type_errors
def read(
    source: PathName, *, trust_pickle: bool = False, allow_commands: bool = False
) -> Iterator[tuple[str, Array]]:
    """Stream the keys and arrays of any table, in its order and with the types that are stored.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark", "feats.scp")
    >>> [(key, matrix.shape) for key, matrix in featkit.read("scp:feats.scp")][:2]
    [('spk1-utt1', (156, 80)), ('spk1-utt2', (192, 80))]
    """
    with _access(ReadPolicy(trust_pickle, allow_commands)) as access:
        yield from open_catalog(os.fspath(source), access).arrays()


class Table(Mapping[str, Array]):
    """Reads on demand, from any thread and in forked workers. Each read gives a new array."""

    def __init__(self, source: str, policy: ReadPolicy) -> None:
        self._arguments = source, policy
        with _access(policy) as access:
            self._catalog = open_catalog(source, access)
            self._length, self._edition = len(self._catalog), access.files.snapshot

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, self._arguments, (self._edition.saved(), self._catalog.stamp())

    def __setstate__(self, state: tuple[SavedSnapshot, int]) -> None:
        name, stamp = self._arguments[0], self._catalog.stamp()
        self._catalog = verify_unpickled(self._catalog, name, self._edition, stamp, state)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.keys())

    def __contains__(self, key: object) -> bool:
        try:
            return bool(self._entry(key))
        except KeyError:
            return False

    def __getitem__(self, key: str) -> Array:
        if not isinstance(key, str):
            raise KeyError(key)
        return self._catalog.array(key)

    def shape(self, key: str) -> tuple[int, ...]:
        """The shape, from the header alone where the format has one."""
        return self._entry(key).open().shape

    @explains_type_errors
    def rows(self, key: str, start: int, stop: int | None = None) -> Array:
        """`table[key][start:stop]`, without reading the rest where the format allows."""
        entry = self._entry(key)
        stored = entry.open()
        rows = range(stored.shape[0])[start:stop]
        return entry.read(ArrayRange(stored, rows if rows else range(0)))

    def _entry(self, key: object) -> TableEntry:
        if not isinstance(key, str):
            raise KeyError(key)
        return self._catalog.entry(key)


@explains_type_errors
def open_table(
    source: PathName, *, trust_pickle: bool = False, allow_commands: bool = False
) -> Table:
    """Any table as a read-only mapping from keys to arrays.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark", "feats.scp")
    >>> table = featkit.open_table("feats.scp")
    >>> len(table), table.shape("spk1-utt1"), table.rows("spk1-utt1", 10, 20).shape
    (4, (156, 80), (10, 80))
    """
    return Table(os.fspath(source), ReadPolicy(trust_pickle, allow_commands))


@explains_type_errors
def load(
    source: PathName,
    key: str | None = None,
    *,
    trust_pickle: bool = False,
    allow_commands: bool = False,
) -> NDArray[np.float32]:
    """One array as float32: from a file with one, a place such as `x.ark:123[0:9]`, or by its key.

    Signed integers of up to 32 bits from NumPy or a pickle are taken as samples, and scaled to ±1.
    Those of 64 bits, and those from Kaldi or torch, are only cast. Any other type that is not a
    float raises TypeError.

    >>> import numpy as np, featkit
    >>> np.save("utt.npy", np.array([[16384, -32768]], np.int16))
    >>> featkit.load("utt.npy")
    array([[ 0.5, -1. ]], dtype=float32)
    """
    name = os.fspath(source)
    with _access(ReadPolicy(trust_pickle, allow_commands)) as access:
        entry = _one_entry(name, key, access)
        stored = entry.open()
        array = entry.read(stored)
    return as_float32(array, stored.is_pcm, entry.where)


def _one_entry(name: str, key: str | None, access: TableAccess) -> TableEntry:
    bare, span = split_range(name)
    is_place = span is not None or split_offset(bare)[1] is not None or bare.endswith("|")
    if key is None and is_place and not parse_rspecifier(name).kind and not os.path.exists(name):
        return TableEntry("", name, lambda: access.at(from_bytes(os.fsencode(name))))
    catalog = open_catalog(name, access)
    if key is None and len(catalog) != 1:
        some = ", ".join(itertools.islice(catalog.keys(), 3))
        hint = some and f"Name one with its key: {some}, ..."
        raise DataError(f"{catalog.name} holds {len(catalog)} arrays", hint)
    try:
        return catalog.entry(next(iter(catalog.keys())) if key is None else key)
    except KeyError:
        raise DataError(f"{catalog.name} has no key {key}") from None


class WritableTable:
    """Takes `table[key] = array`, from any thread."""

    def __init__(self, writer: writer_base.TableWriter) -> None:
        self._writer: writer_base.TableWriter | None = writer
        self._lock = threading.Lock()
        self._failure: BaseException | None = None
        self._keys: set[str] = set()

    def __setitem__(self, key: str, value: ArrayLike) -> None:
        if not isinstance(key, str):
            raise TypeError(f"a key must be a str, not {type(key).__name__}")
        if not key:
            raise DataError("the key is empty")
        try:
            array = np.asarray(value)
        except ValueError:
            raise DataError(f"{key}: its value is a list of lists of unlike lengths") from None
        if array.dtype.kind not in NUMERIC_KINDS:
            raise DataError(f"{key}: expected an array of numbers, not of {array.dtype}")
        with self._lock:
            if self._writer is None:
                raise UsageError("the table is closed: its `with` block has ended")
            if key in self._keys:
                raise DataError(f"the key {key} was written already")
            try:
                self._writer.write([(key, array)])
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
@explains_type_errors
def write(
    output: PathName, index: PathName | None = None, *, no_sync: bool = False
) -> Iterator[WritableTable]:
    """Write arrays by key. The files appear when the block ends, and only if it ends well.

    `output` is any OUT of the commands, and `index` names an scp for it. With `no_sync` the block
    does not wait for the disk, so a power cut may tear the files.

    >>> import numpy as np, featkit
    >>> with featkit.write("out.ark", index="out.scp") as out:
    ...     out["utt1"] = np.zeros((98, 80), np.float32)
    >>> open("out.scp").read()
    'utt1 out.ark:5\\n'
    """
    with Outputs(Disk(syncs=not no_sync)) as outputs:
        table = WritableTable(open_writer(outputs, os.fspath(output), optional_name(index)))
        try:
            yield table
        finally:
            table._close()
