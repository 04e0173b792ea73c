"""Pickles of arrays, read without running anything that they name.

NumPy's own functions are never called either: stand-ins collect what a pickle says of an array, and
the array is then built from its bytes. That covers Python 2 and NumPy 1 as well.
"""

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar

import numpy as np

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._io.cursor import ByteCursor
from featkit._io.sinks import Sink
from featkit._io.stores import read_bytes
from featkit._rows import Array, Rows, read_whole
from featkit._tables.stored import NUMERIC_KINDS, LoadedArray, StoredArray, checked_shape
from featkit._tables.writer_base import EncodedArray, TableWriter

T = TypeVar("T")

TRUST = "Loading it would run code. If you trust the file, pass --trust-pickle (trust_pickle=True)."


class _Pending:
    """An array or a dtype, as its arguments and the state that follows them."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def as_dtype(self) -> np.dtype[Any]:
        code = self.arguments[0]
        if not (isinstance(code, str) and code.isalnum() and code[0] in NUMERIC_KINDS + "O"):
            raise DataError(f"it holds an array of {str(code)[:20]}, not of numbers")
        return np.dtype(code).newbyteorder(self.state[1])

    def as_array(self) -> Any:
        shape, pending_type, fortran, data = self.state[-4:]
        dtype, shape = pending_type.as_dtype(), checked_shape(tuple(map(int, shape)))
        if dtype.kind == "O":
            return _settled(data[0]) if shape == () else data
        data = data.encode("latin-1") if isinstance(data, str) else data
        return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


def _from_buffer(data: Any, dtype: _Pending, shape: Any, order: str = "C", axes: Any = None) -> Any:
    pending = _Pending()
    pending.state = shape, dtype, order == "F", data
    return pending.as_array() if axes is None else pending.as_array().transpose(axes)


_STAND_INS = {
    ("numpy", "ndarray"): _Pending,
    ("numpy", "matrix"): _Pending,
    ("numpy", "dtype"): _Pending,
    ("numpy.core.multiarray", "_reconstruct"): _Pending,
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: _from_buffer(data, dtype, ()),
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),
    ("builtins", "bytes"): lambda: b"",
    ("__builtin__", "bytes"): lambda: b"",
    ("collections", "OrderedDict"): lambda *items: OrderedDict(*items),
}


class _PickleSource:
    def __init__(self, cursor: ByteCursor) -> None:
        self._cursor = cursor

    def read(self, count: int) -> bytes:
        if count < 256:
            return self._cursor.read(count)
        return read_bytes(*self._cursor.take(count), count)

    def readline(self) -> bytes:
        return self._cursor.until(b"\n", limits.MATRIX_BYTES)


# The unpickler written in Python: the one in C allocates whatever a damaged file claims.
class _SafeUnpickler(pickle._Unpickler):
    stack: list[Any]
    read: Any

    def find_class(self, module: str, name: str) -> Any:
        if found := _STAND_INS.get((module.replace("._core", ".core"), name)):
            return found
        raise DataError(f"the pickle names {module[:80]}.{name[:80]}", TRUST)

    def _build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], _Pending):
            raise DataError("the pickle sets the state of something that is no array", TRUST)
        self.stack[-1].state = state

    def _bytearray(self) -> None:
        self.stack.append(self.read(*struct.unpack("<Q", self.read(8))))

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        pickle.BUILD[0]: _build,
        pickle.BYTEARRAY8[0]: _bytearray,
    }


def _settled(value: Any) -> Any:
    return value.as_array() if isinstance(value, _Pending) else value


def _settled_throughout(value: Any, seen: dict[int, Any]) -> Any:
    if id(value) not in seen:
        settled = _settled(value)
        if isinstance(settled, dict):
            settled = {key: _settled_throughout(item, seen) for key, item in settled.items()}
        elif isinstance(settled, list | tuple):
            items = [_settled_throughout(item, seen) for item in settled]
            settled = tuple(items) if isinstance(settled, tuple) else items
        seen[id(value)] = settled
    return seen[id(value)]


def _read(cursor: ByteCursor, trust: bool, finish: Callable[[Any], T]) -> T:
    try:
        unpickler = pickle._Unpickler if trust else _SafeUnpickler
        value = _settled(unpickler(_PickleSource(cursor), encoding="latin-1").load())
        if isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.shape == ():
            value = value.item()
        return finish(value)
    except (DataError, MemoryError):
        raise
    except Exception as error:  # The pickle module documents that it may raise anything.
        raise DataError(
            f"it is not a readable pickle: {type(error).__name__}: {error!s:.100}"
        ) from None


def read(cursor: ByteCursor, *, trust: bool) -> dict[str, StoredArray]:
    """One array under the key "", or a dictionary of them."""
    return _read(cursor, trust, lambda value: arrays_in(value, "pickle", is_pcm=True))


def read_plain(cursor: ByteCursor, *, trust: bool) -> Any:
    """Containers of any depth, with arrays in them."""
    return _read(cursor, trust, lambda value: _settled_throughout(value, {}))


def arrays_in(value: Any, encoding: str, *, is_pcm: bool) -> dict[str, StoredArray]:
    found: dict[str, StoredArray] = {}
    for name, item in value.items() if isinstance(value, dict) else [("", value)]:
        name = name.decode(errors="surrogateescape") if isinstance(name, bytes) else name
        if not isinstance(name, str | int) or str(name) in found:
            raise DataError(
                f"its keys must be distinct strings or integers, and a {type(name).__name__} is not"
            )
        if isinstance(item, StoredArray):
            found[str(name)] = item
            continue
        array = _as_array(_settled(item))
        if array is None:
            what = f"{name} is" if name != "" else "it holds"
            raise DataError(f"{what} a {type(item).__name__}, not an array of numbers")
        found[str(name)] = LoadedArray(
            array, encoding, is_pcm=is_pcm and not isinstance(item, list | tuple)
        )
    return found


def _as_array(item: Any) -> Array | None:
    if hasattr(item, "detach"):  # A tensor. NumPy has no bfloat16.
        tensor = item.detach().cpu()
        item = (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy()
    if isinstance(item, list | tuple):
        rows = item if item and isinstance(item[0], list | tuple) else [item]
        # Rows may be one list many times over, which costs the file nothing.
        if len(rows) * len(rows[0]) > limits.PICKLED_NUMBERS:
            raise DataError(f"it holds lists of more than {limits.PICKLED_NUMBERS} numbers")
        if any(len(row) != len(rows[0]) or set(map(type, row)) - {int, float} for row in rows):
            return None
        return np.array(item)
    return np.asarray(item) if isinstance(item, np.ndarray | np.generic) else None


def encode(array: Array) -> bytes:
    # Protocol 3 numbers its memo entries, so that pickles can be joined into one dictionary.
    return pickle.dumps(np.asarray(array, order="C"), protocol=3)


def layout(value: Array | Rows) -> EncodedArray:
    return EncodedArray(b"", np.frombuffer(encode(read_whole(value)), np.uint8))


class PickleWriter(TableWriter):
    """One dictionary from keys to arrays, written an item at a time."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._start = sink, [pickle.PROTO + b"\3" + pickle.EMPTY_DICT]

    def write(self, entries: Iterable[tuple[str, Array | Rows]]) -> None:
        for key, array in entries:
            name, value = pickle.dumps(key, protocol=3), memoryview(encode(read_whole(array)))
            self._sink.write([*self._start, name[2:-1], value[2:-1], pickle.SETITEM])
            self._start = []

    def close(self) -> None:
        self._sink.write([*self._start, pickle.STOP])
