"""Pickles of an array or of a dictionary of arrays, read without running anything that they name.

Not even NumPy's own functions are called. Stand-ins collect what the pickle says about an array,
and the array is then built from its bytes. That also reads pickles from Python 2 and NumPy 1. A
pickle that names anything else is refused, unless the user trusts it.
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
from featkit._io.replacing import kind_starting_with
from featkit._io.sinks import Sink
from featkit._io.stores import read_bytes
from featkit._rows import Array, Rows, read_whole
from featkit._tables.formats.base import (
    ArraysByKey,
    FileFormat,
    FileOutput,
    FileWriter,
    FolderOutput,
    starts_with,
)
from featkit._tables.stored import NUMERIC_KINDS, LoadedArray, StoredArray, checked_shape
from featkit._tables.writer_base import EncodedArray

T = TypeVar("T")

TRUST_HINT = (
    "Loading it would run code. If you trust the file, pass --trust-pickle (trust_pickle=True)."
)

# Protocol 3 gives its memo entries explicit numbers, so pickles can be joined into one dictionary.
_PROTOCOL = 3


def read_arrays(cursor: ByteCursor, *, trust: bool) -> ArraysByKey:
    """Read a pickle of one array, which gets the key "", or of a dictionary of arrays."""
    return _unpickle(cursor, trust, lambda value: arrays_in(value, "pickle", is_pcm=True))


def read_plain(cursor: ByteCursor, *, trust: bool) -> Any:
    """Read a pickle of dictionaries, lists and tuples of any depth, with arrays in them."""
    return _unpickle(cursor, trust, lambda value: _build_all_arrays(value, {}))


def _unpickle(cursor: ByteCursor, trust: bool, convert: Callable[[Any], T]) -> T:
    """Load a pickle and `convert` its value. Whatever goes wrong in either is a DataError."""
    try:
        unpickler = pickle._Unpickler if trust else _SafeUnpickler
        value = _build_array(unpickler(_PickleSource(cursor), encoding="latin-1").load())
        if isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.shape == ():
            value = value.item()  # np.save wraps a dictionary in such an array.
        return convert(value)
    except (DataError, MemoryError):
        raise
    except Exception as error:  # The pickle module documents that it may raise anything.
        raise DataError(
            f"it is not a readable pickle: {type(error).__name__}: {error!s:.100}"
        ) from None


def arrays_in(value: object, encoding: str, *, is_pcm: bool) -> ArraysByKey:
    """Check that an unpickled value is an array or a dictionary of arrays, and wrap each."""
    arrays: dict[str, StoredArray] = {}
    items = value if isinstance(value, dict) else {"": value}
    for name, item in items.items():
        if isinstance(name, bytes):
            name = name.decode(errors="surrogateescape")
        if not isinstance(name, str | int) or str(name) in arrays:
            raise DataError(
                f"its keys must be distinct strings or integers, and a {type(name).__name__} is not"
            )
        key = str(name)
        if isinstance(item, StoredArray):
            arrays[key] = item
            continue
        array = _as_array(_build_array(item))
        if array is None:
            subject = f"{key} is" if key else "it holds"
            raise DataError(f"{subject} a {type(item).__name__}, not an array of numbers")
        is_list = isinstance(item, list | tuple)  # Python's integers are no samples.
        arrays[key] = LoadedArray(array, encoding, is_pcm=is_pcm and not is_list)
    return arrays


def _as_array(item: Any) -> Array | None:
    """Convert an array, a tensor, or one or two levels of lists of numbers. Else return None."""
    if hasattr(item, "detach"):
        tensor = item.detach().cpu()
        is_bfloat16 = "bfloat" in str(tensor.dtype)  # NumPy has no such type.
        item = (tensor.float() if is_bfloat16 else tensor).numpy()
    if isinstance(item, list | tuple):
        rows = item if item and isinstance(item[0], list | tuple) else [item]
        # The rows may all be the same list, so a tiny file can stand for a huge array.
        if len(rows) * len(rows[0]) > limits.PICKLED_NUMBERS:
            raise DataError(f"it holds lists of more than {limits.PICKLED_NUMBERS} numbers")
        if any(len(row) != len(rows[0]) or set(map(type, row)) - {int, float} for row in rows):
            return None
        return np.array(item)
    return np.asarray(item) if isinstance(item, np.ndarray | np.generic) else None


class _NumpyStandIn:
    """Takes the place of an array or a dtype, and keeps the arguments and state that it gets."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def as_dtype(self) -> np.dtype[Any]:
        code = self.arguments[0]
        if not (isinstance(code, str) and code.isalnum() and code[0] in NUMERIC_KINDS + "O"):
            raise DataError(f"it holds an array of {str(code)[:20]}, not of numbers")
        byte_order = self.state[1]
        return np.dtype(code).newbyteorder(byte_order)

    def as_array(self) -> Any:
        shape, dtype_stand_in, is_fortran, data = self.state[-4:]
        dtype = dtype_stand_in.as_dtype()
        shape = checked_shape(tuple(map(int, shape)))
        if dtype.kind == "O":  # Then `data` is a list of the objects.
            return _build_array(data[0]) if shape == () else data
        if isinstance(data, str):  # Python 2's bytes
            data = data.encode("latin-1")
        return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")


def _from_buffer(
    data: Any, dtype: _NumpyStandIn, shape: Any, order: str = "C", axes: Any = None
) -> Any:
    """Stands in for the function that NumPy names in pickles of protocol 5."""
    stand_in = _NumpyStandIn()
    stand_in.state = shape, dtype, order == "F", data
    array = stand_in.as_array()
    return array if axes is None else array.transpose(axes)


def _build_array(value: Any) -> Any:
    """Turn a stand-in into its array. Any other value is returned as it is."""
    return value.as_array() if isinstance(value, _NumpyStandIn) else value


def _build_all_arrays(value: Any, built: dict[int, Any]) -> Any:
    """`_build_array` at any depth. `built` is by id, so a shared container is visited once."""
    if id(value) not in built:
        result = _build_array(value)
        if isinstance(result, dict):
            result = {key: _build_all_arrays(item, built) for key, item in result.items()}
        elif isinstance(result, list | tuple):
            items = [_build_all_arrays(item, built) for item in result]
            result = tuple(items) if isinstance(result, tuple) else items
        built[id(value)] = result
    return built[id(value)]


# All that an untrusted pickle may name, and what it gets instead.
_STAND_INS = {
    ("numpy", "ndarray"): _NumpyStandIn,
    ("numpy", "matrix"): _NumpyStandIn,
    ("numpy", "dtype"): _NumpyStandIn,
    ("numpy.core.multiarray", "_reconstruct"): _NumpyStandIn,
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: _from_buffer(data, dtype, ()),
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),
    ("builtins", "bytes"): lambda: b"",
    ("__builtin__", "bytes"): lambda: b"",
    ("collections", "OrderedDict"): lambda *items: OrderedDict(*items),
}


class _SafeUnpickler(pickle._Unpickler):
    """Extends the unpickler in Python. The one in C allocates whatever a damaged file claims."""

    stack: list[Any]
    read: Callable[[int], bytes]

    def find_class(self, module: str, name: str) -> Any:
        # NumPy 2 renamed numpy.core to numpy._core.
        if stand_in := _STAND_INS.get((module.replace("._core", ".core"), name)):
            return stand_in
        raise DataError(f"the pickle names {module[:80]}.{name[:80]}", TRUST_HINT)

    def _load_state(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], _NumpyStandIn):
            raise DataError("the pickle sets the state of something that is no array", TRUST_HINT)
        self.stack[-1].state = state

    def _load_bytearray(self) -> None:
        """The inherited method allocates the claimed size before it reads."""
        (size,) = struct.unpack("<Q", self.read(8))
        self.stack.append(self.read(size))

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        pickle.BUILD[0]: _load_state,
        pickle.BYTEARRAY8[0]: _load_bytearray,
    }


class _PickleSource:
    """A cursor as the file that an unpickler reads. A claimed size is checked before it is read."""

    def __init__(self, cursor: ByteCursor) -> None:
        self._cursor = cursor

    def read(self, count: int) -> bytes:
        if count < 256:
            return self._cursor.read(count)
        store, offset = self._cursor.take(count)
        return read_bytes(store, offset, count)

    def readline(self) -> bytes:
        return self._cursor.until(b"\n", limits.MATRIX_BYTES)


def _pickle_array(value: Array | Rows) -> bytes:
    return pickle.dumps(np.asarray(read_whole(value), order="C"), protocol=_PROTOCOL)


def _encode_file(value: Array | Rows, frame_seconds: float) -> EncodedArray:
    return EncodedArray(b"", np.frombuffer(_pickle_array(value), np.uint8))


class PickleWriter(FileWriter):
    """Writes one dictionary from keys to arrays, an item at a time, so that it is never held."""

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._unwritten_start = [pickle.PROTO + bytes([_PROTOCOL]) + pickle.EMPTY_DICT]

    def write(self, entries: Iterable[tuple[str, Array | Rows]]) -> None:
        inner = slice(2, -1)  # a pickle without its PROTO and STOP instructions
        for key, value in entries:
            key_pickle = pickle.dumps(key, protocol=_PROTOCOL)[inner]
            value_pickle = memoryview(_pickle_array(value))[inner]
            self._sink.write([*self._unwritten_start, key_pickle, value_pickle, pickle.SETITEM])
            self._unwritten_start = []

    def close(self) -> None:
        self._sink.write([*self._unwritten_start, pickle.STOP])


_DICTIONARY_FILE = kind_starting_with("a pickled dictionary", rb"\x80[\2-\5](\x95.{8})?\}")

FORMAT = FileFormat(
    extensions=(".pkl", ".pickle", ".p"),
    # Before protocol 2 there is no magic number, but an array's pickle starts by naming NumPy.
    matches=starts_with(b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5", b"cnumpy."),
    read=lambda store, cursor, policy: read_arrays(cursor, trust=policy.trust_pickle),
    is_known_by_extension=True,
    file_output=FileOutput((".pkl", ".pickle"), PickleWriter, _DICTIONARY_FILE),
    folder_output=FolderOutput("pickle", ".pkl", _encode_file, is_row_by_row=False),
)
