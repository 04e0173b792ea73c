"""The public functions for tables: `featkit.read`, `open_table`, `load` and `write`."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, ParamSpec

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featkit._errors import DataError, UsageError, with_location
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
from featkit._tables.access import TableAccess
from featkit._tables.catalog import TableEntry, verify_unpickled
from featkit._tables.corpus_tables import TableInput, live_set_of, table_name
from featkit._tables.formats import compressed
from featkit._tables.formats.base import ReadPolicy
from featkit._tables.frame_times import check_positive
from featkit._tables.history import RecordFinder
from featkit._tables.notes import NO_NOTES, EntryNotes
from featkit._tables.provenance import FrameTiming, Provenance, options_checksum
from featkit._tables.readers import open_catalog
from featkit._tables.stored import NUMERIC_KINDS, ArrayRange, as_float32, checked_cast, split_range
from featkit._tables.writer_base import EncodedArray, TableWriter
from featkit._tables.writers import open_writer

P = ParamSpec("P")


@contextlib.contextmanager
def _table_access(policy: ReadPolicy) -> Iterator[TableAccess]:
    with ChildProcesses() as commands:
        yield TableAccess(policy, Inputs(commands), InputProblems())


@explains_type_errors
def read(
    source: TableInput, *, trust_pickle: bool = False, allow_commands: bool = False
) -> Iterator[tuple[str, Array]]:
    """Stream the keys and arrays of any table, in its order and with the types that are stored.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark", "feats.scp")
    >>> [(key, matrix.shape) for key, matrix in featkit.read("scp:feats.scp")][:2]
    [('spk1-utt1', (156, 80)), ('spk1-utt2', (192, 80))]
    """
    with _table_access(ReadPolicy(trust_pickle, allow_commands)) as access:
        yield from open_catalog(table_name(source), access).arrays()


@explains_type_errors
def open_table(
    source: TableInput, *, trust_pickle: bool = False, allow_commands: bool = False
) -> "Table":
    """Open any table as a read-only mapping from keys to arrays.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark", "feats.scp")
    >>> table = featkit.open_table("feats.scp")
    >>> len(table), table.shape("spk1-utt1"), table.rows("spk1-utt1", 10, 20).shape
    (4, (156, 80), (10, 80))
    """
    return Table(table_name(source), ReadPolicy(trust_pickle, allow_commands))


open_table.__module__ = "featkit"  # A pickled table names this function.


class Table(Mapping[str, Array]):
    """What `open_table` returns. It reads on demand, from any thread and in forked workers.

    Each read gives a new array. A pickle of a table holds its name and not its values.
    """

    __module__ = "featkit"

    # Pickles of earlier releases call this with these two arguments.
    def __init__(self, source: str, policy: ReadPolicy) -> None:
        self._source = source
        self._policy = policy
        with _table_access(policy) as access:
            self._catalog = open_catalog(source, access)
            self._length = len(self._catalog)
            self._snapshot = access.files.snapshot

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.keys())

    def __contains__(self, key: object) -> bool:
        try:
            self._entry(key)
        except KeyError:
            return False
        return True

    def __getitem__(self, key: str) -> Array:
        if not isinstance(key, str):
            raise KeyError(key)
        return self._catalog.array(key)

    def shape(self, key: str) -> tuple[int, ...]:
        """The shape of `table[key]`, from its header alone where the format has one."""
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

    def __reduce__(self) -> tuple[object, ...]:
        policy = self._policy
        reopen = functools.partial(
            open_table, trust_pickle=policy.trust_pickle, allow_commands=bool(policy.allow_commands)
        )
        live_set = live_set_of(self._source)
        source = self._source if live_set is None else live_set
        return reopen, (source,), (self._snapshot.saved(), self._catalog.stamp())

    def __setstate__(self, state: tuple[SavedSnapshot, int]) -> None:
        stamp = self._catalog.stamp()
        self._catalog = verify_unpickled(self._catalog, self._source, self._snapshot, stamp, state)


@explains_type_errors
def load(
    source: TableInput,
    key: str | None = None,
    *,
    trust_pickle: bool = False,
    allow_commands: bool = False,
) -> NDArray[np.float32]:
    """Read one array as float32: from a file of one, a place like `x.ark:123[0:9]`, or by key.

    Signed integers of up to 32 bits from NumPy or a pickle are taken as samples, and scaled to ±1.
    Those of 64 bits, those from Kaldi or torch, and any in a table that records a frame rate are
    only cast. Any other type that is not a float raises TypeError.

    >>> import numpy as np, featkit
    >>> np.save("utt.npy", np.array([[16384, -32768]], np.int16))
    >>> featkit.load("utt.npy")
    array([[ 0.5, -1. ]], dtype=float32)
    """
    name = table_name(source)
    with _table_access(ReadPolicy(trust_pickle, allow_commands)) as access:
        entry = _find_entry(name, key, access)
        stored = entry.open()
        array = entry.read(stored)
    is_pcm = RecordFinder().holds_samples(stored, from_bytes(os.fsencode(name)))
    return as_float32(array, is_pcm, entry.where)


def _find_entry(name: str, key: str | None, access: TableAccess) -> TableEntry:
    if key is None and _is_place(name):
        return TableEntry("", name, lambda: access.at(from_bytes(os.fsencode(name))))
    catalog = open_catalog(name, access)
    if key is None:
        if len(catalog) != 1:
            first_keys = ", ".join(itertools.islice(catalog.keys(), 3))
            hint = f"Name one with its key: {first_keys}, ..." if first_keys else ""
            raise DataError(f"{catalog.name} holds {len(catalog)} arrays", hint)
        (key,) = catalog.keys()
    try:
        return catalog.entry(key)
    except KeyError:
        raise DataError(f"{catalog.name} has no key {key}") from None


def _is_place(name: str) -> bool:
    """Whether a name is an offset, a range or a command, as in an scp, and not a table's name."""
    without_range, range_text = split_range(name)
    _, offset = split_offset(without_range)
    looks_so = range_text is not None or offset is not None or without_range.endswith("|")
    return looks_so and not parse_rspecifier(name).kind and not os.path.exists(name)


class _UnopenedTable(contextlib.AbstractContextManager["WritableTable"]):
    """What `write` returns. It explains the mistake of using it without `with`."""

    def __init__(self, block: contextlib.AbstractContextManager["WritableTable"]) -> None:
        self._block = block

    def __enter__(self) -> "WritableTable":
        return self._block.__enter__()

    def __exit__(self, *exception: Any) -> bool | None:
        return self._block.__exit__(*exception)

    def __setitem__(self, key: str, value: ArrayLike) -> NoReturn:
        raise UsageError(
            "featkit.write needs a `with` block, whose end finishes the files",
            "Write `with featkit.write(...) as out:`, and set `out[key] = array` inside it.",
        )


def _needs_with_block(
    function: Callable[P, Iterator["WritableTable"]],
) -> Callable[P, contextlib.AbstractContextManager["WritableTable"]]:
    make_block = contextlib.contextmanager(function)

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> _UnopenedTable:
        return _UnopenedTable(make_block(*arguments, **keywords))

    return call


@_needs_with_block
@explains_type_errors
def write(
    output: PathName,
    index: PathName | None = None,
    *,
    frame_rate: float | None = None,
    compress: bool = False,
    no_sync: bool = False,
) -> Iterator["WritableTable"]:
    """Write arrays by key. The files appear when the block ends, and only if it ends well.

    `output` is any OUT of the commands, and `index` names an scp for it. For x.parquet,
    `out.add(key, array, text=..., speaker=...)` also stores those.

    `frame_rate` is the number of rows in a second of audio. It is recorded with the table, where
    `inspect`, `slice`, `pack` and the datasets find it. With `compress`, an archive stores each
    matrix of floats in Kaldi's lossy form, as `--compress` does. Vectors, such as sequences of
    labels, stay exact. With `no_sync` the block does not wait for the disk, so a power cut may tear
    the files.

    >>> import numpy as np, featkit
    >>> with featkit.write("out.ark", index="out.scp", frame_rate=50) as out:
    ...     out["utt1"] = np.zeros((100, 768), np.float32)
    >>> open("out.scp").read()
    'utt1 out.ark:5\\n'
    >>> featkit.inspect("out.scp")["seconds"]["max"]
    2.0
    """
    name = os.fspath(output)
    for keyword, switch in (("compress", compress), ("no_sync", no_sync)):
        if switch not in (True, False, None):  # Any text would count as true, even "false".
            raise UsageError(f"{keyword} must be True or False, not {switch!r:.60}")
    provenance = None if frame_rate is None else _custom_provenance(frame_rate)
    with Outputs(Disk(syncs=not no_sync)) as outputs:
        writer = open_writer(outputs, name, optional_name(index))
        recorder = writer.recorder
        assert recorder
        if compress and not writer.takes_compression:
            raise UsageError("only an archive holds compressed matrices", "Drop --compress.")
        if frame_rate is not None:
            if not recorder.has_place:
                raise UsageError(
                    f"{name} is a stream, which has no place to record --frame-rate",
                    "Write to a file, or give the rate to whatever reads the stream.",
                )
            writer.frame_seconds = 1 / float(frame_rate)

        table = WritableTable(writer, compress)
        try:
            yield table
        finally:
            table._close()
        if provenance and table._keys:
            recorder.begin(provenance)


def _custom_provenance(frame_rate: float) -> Provenance:
    """The record of arrays that the user has computed, of which only the rate is known.

    Each row is taken to cover the time up to the next one. So a segment of 1 s has `frame_rate`
    rows, and none are dropped at its end as they are for Kaldi's overlapping windows.
    """
    if isinstance(frame_rate, bool | np.bool_):
        cause = f"frame_rate must be a number, not {frame_rate}"
        raise UsageError(cause, "Give the rows in a second of audio, such as 50.")
    check_positive("--frame-rate", frame_rate)
    rate = float(frame_rate)  # JSON cannot hold NumPy's numbers.
    timing = FrameTiming(frame_seconds=1 / rate, frame_length=1000 / rate, snip_edges=False)
    return Provenance(options_checksum(("custom", rate)), features="custom", timing=timing)


class WritableTable:
    """What `write` gives its `with` block. Any thread may set `table[key] = array`."""

    __module__ = "featkit"

    def __init__(self, writer: TableWriter, compress: bool) -> None:
        self._writer = writer
        self._compresses = compress
        self._lock = threading.Lock()
        self._keys: set[str] = set()
        self._is_closed = False
        self._failure: BaseException | None = None

    def __setitem__(self, key: str, value: ArrayLike) -> None:
        self.add(key, value)

    def add(
        self, key: str, value: ArrayLike, *, text: str | None = None, speaker: str | None = None
    ) -> None:
        """Set `table[key] = value`, with the text and the speaker that x.parquet can hold too."""
        if not isinstance(key, str):
            raise TypeError(f"a key must be a str, not {type(key).__name__}")
        notes = EntryNotes(text, speaker)
        if notes != NO_NOTES:
            self._check_notes(notes)
        if not key:
            raise DataError("the key is empty")
        array = _as_numbers(key, value)
        stored = self._compress(key, array) if self._compresses else array  # Threads overlap here.
        with self._lock:
            if self._is_closed:
                raise UsageError("the table is closed: its `with` block has ended")
            if key in self._keys:
                raise DataError(f"the key {key} was written already")
            try:
                self._writer.notes = {key: notes}
                self._writer.write([(key, stored)])
            except BaseException as error:
                self._failure = error
                raise
            self._keys.add(key)

    def _check_notes(self, notes: EntryNotes) -> None:
        for name, note in notes._asdict().items():
            if not isinstance(note, str | None):
                raise TypeError(f"{name} must be a str, not {type(note).__name__}")
        if not self._writer.holds_notes:
            raise UsageError("this output holds no text and no speakers", "Write x.parquet.")

    def _compress(self, key: str, array: Array) -> Array | EncodedArray:
        # A matrix of integers, such as a codec's tokens, is left for the writer to refuse.
        # Compression would change its values.
        if not (array.ndim == 2 and array.size and array.dtype.kind == "f"):
            return array
        try:
            matrices = compressed.compress([checked_cast(array, "f4")], compressed.AUTOMATIC_METHOD)
        except DataError as error:
            raise with_location(error, key) from None
        return matrices[0] if self._writer.holds_compressed else compressed.decompress(matrices)[0]

    def _close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._failure:  # Even if the caller caught it, half an entry may have been written.
            raise self._failure


def _as_numbers(key: str, value: ArrayLike) -> Array:
    tensor: Any = value
    if str(getattr(tensor, "dtype", "")) == "torch.bfloat16":
        value = tensor.float()  # NumPy has no such type, and float32 holds it exactly.
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError) as error:  # as for a tensor on a GPU, or with a gradient
        hint = "If it is a tensor, give tensor.detach().cpu().float()."
        raise DataError(f"{key}: NumPy cannot read its value: {error}", hint) from None
    except ValueError:
        raise DataError(f"{key}: its value is a list of lists of unlike lengths") from None
    if array.dtype.kind not in NUMERIC_KINDS:
        raise DataError(f"{key}: expected an array of numbers, not of {array.dtype}")
    return array
