"""Kaldi's compressed matrices, to the byte.

After the token come the least value and the range as float32, and the rows and columns as int32.
`CM2` and `CM3` then hold each value as a 16-bit or 8-bit fraction of the range, row by row. `CM`
holds four 16-bit fractions for each column (its least, its quartiles, its largest), and then a byte
for each value, column by column: 0 to 64, 64 to 192 and 192 to 255 span the three intervals.
"""

import functools
import re
import struct
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from featkit._errors import DataError
from featkit._io.archives import BINARY_MARK
from featkit._io.cursor import ByteCursor
from featkit._io.spool import Spool
from featkit._jit import loader
from featkit._jit.arena import address_of
from featkit._rows import BLOCK_BYTES, Array, OrderedMap, Rows, Span, read_whole, split_into_spans
from featkit._tables.stored import (
    DenseArray,
    StoredArray,
    bytes_of_array,
    checked_shape,
    read_into_array,
)
from featkit._tables.writer_base import EncodedArray

GROUP = 16  # columns that the encoder takes at once
HEADER = struct.Struct("<ffii")
_FLOAT32, _BYTE = np.dtype(np.float32), np.dtype(np.uint8)
_ENCODING = "featkit._tables.formats.compressed_encoding"
_DECODING = "featkit._tables.formats.compressed_decoding"
_TOKEN = re.compile(rb"\0B(CM[23]?) \Z")
_FEW_ROWS = 64  # They take less memory than the counts that would find their quartiles.
_LEVELS = {"CM2": 65535, "CM3": 255}
# For --compression-method 2 to 7: the token, and the least value and the range if they are fixed.
_METHODS: dict[int, tuple[str, tuple[float, float] | None]] = {
    2: ("CM", None),
    3: ("CM2", None),
    4: ("CM2", (-32768, 65535)),
    5: ("CM3", None),
    6: ("CM3", (0, 255)),
    7: ("CM3", (0, 1)),
}


def _method(method: int, rows: int) -> tuple[str, tuple[float, float] | None]:
    return _METHODS[method if method > 1 else 2 if rows > 8 else 3]


def body_size(token: str, rows: int, columns: int) -> int:
    return columns * (8 + rows if token == "CM" else 2 * rows if token == "CM2" else rows)


@functools.cache
def decoder(token: str) -> loader.Kernel:
    return loader.load(_DECODING, token, 5)


def _head(token: str, header: bytes) -> bytes:
    return BINARY_MARK + token.encode() + b" " + header


def shape_of(layout: EncodedArray) -> tuple[int, ...]:
    return HEADER.unpack(layout.head[-HEADER.size :])[2:]


def token_of(head: bytes) -> str | None:
    """If these bytes end as the head of a compressed matrix does."""
    found = _TOKEN.search(head[-HEADER.size - 6 : -HEADER.size])
    return found[1].decode() if found else None


class CompressedMatrix(StoredArray):
    dtype = _FLOAT32

    def __init__(self, cursor: ByteCursor, token: str) -> None:
        self.encoding, self._header = token, cursor.read(HEADER.size)
        self._least, self._range, rows, columns = HEADER.unpack(self._header)
        self.shape = checked_shape((rows, columns))
        if not columns and cursor.peek(4) == bytes(4):
            cursor.read(4)  # Kaldi writes an empty one with four bytes too many.
        self._store, self._offset = cursor.take(body_size(token, rows, columns))

    def is_result_of(self, method: int) -> bool:
        token, fixed = _method(method, self.shape[0])
        return token == self.encoding and fixed in (None, (self._least, self._range))

    def layout(self) -> EncodedArray:
        """Its bytes as they are."""
        size, cursor = body_size(self.encoding, *self.shape), ByteCursor(self._store, self._offset)
        return EncodedArray(
            _head(self.encoding, self._header), DenseArray(cursor, (size,), _BYTE, "")
        )

    def read(self, first: int, stop: int) -> Array:
        (total, columns), count = self.shape, stop - first
        values = np.empty((count, columns), np.float32)
        if not values.size:
            return values
        body = np.empty(body_size(self.encoding, count, columns), np.uint8)
        if self.encoding != "CM":
            read_into_array(
                self._store, self._offset + body_size(self.encoding, first, columns), body
            )
        elif count == total:
            read_into_array(self._store, self._offset, body)
        else:
            read_into_array(self._store, self._offset, body[: 8 * columns])
            for column, target in enumerate(body[8 * columns :].reshape(columns, count)):
                read_into_array(
                    self._store, self._offset + 8 * columns + column * total + first, target
                )
        header = np.frombuffer(self._header, np.uint8)
        decoder(self.encoding)(
            address_of(header), address_of(body), address_of(values), count, columns
        )
        return values


def compress(matrices: Sequence[Array], method: int, *, clips: bool = False) -> list[EncodedArray]:
    """As `copy-feats --compress=true --compression-method=METHOD` would. None may be empty.

    Kaldi `clips` the values that lie beyond a method's fixed range. Otherwise they are refused.
    """
    matrices = [np.ascontiguousarray(matrix, np.float32) for matrix in matrices]
    layouts, calls, kept = [], [], []  # The kernel's arrays are kept until it has run.
    ranges = _ranges(bounds := _bounds(matrices))
    if not clips:
        _refuse_beyond_range(bounds, method)
    for matrix, own in zip(matrices, ranges, strict=True):
        token, fixed = _method(method, len(matrix))
        header = HEADER.pack(*(fixed or own), *matrix.shape)
        if token == "CM":
            arrays, body = _room_for_quartiles(matrix, header)
            calls.append((*map(address_of, arrays), *arrays[1].shape))
            kept.append((arrays, body[: 8 * matrix.shape[1]]))
        else:
            body = _evenly(matrix, fixed or own, token).reshape(-1).view(np.uint8)
        layouts.append(EncodedArray(_head(token, header), body))
    loader.call_each(_ENCODING, (GROUP, False), calls)
    for (_, _, _, marks, _), start in kept:
        start.data[:] = marks.data[: len(start)]
    return layouts


def decompress(layouts: Sequence[EncodedArray]) -> list[Array]:
    values, calls = [], defaultdict(list)
    for head, body, _ in layouts:
        token, start = head[len(BINARY_MARK) : -HEADER.size - 1].decode(), len(head) - HEADER.size
        values.append(target := np.empty(HEADER.unpack_from(head, start)[2:], np.float32))
        header = address_of(np.frombuffer(head, np.uint8)) + start
        calls[token].append(
            (header, address_of(read_whole(body)), address_of(target), *target.shape)
        )
    for token, own in calls.items():
        loader.call_each(_DECODING, token, own)
    return values


def compress_long(
    rows: Rows, method: int, spool: Spool, each: OrderedMap, *, clips: bool = False
) -> CompressedMatrix:
    """The same bytes as `compress` gives, in the spool. It reads its float32 rows several times."""
    (total, columns), (token, fixed) = rows.shape, _method(method, rows.shape[0])
    if token == "CM" and total <= _FEW_ROWS:
        head, body, _ = compress([rows.whole()], method)[0]
        store = spool.reserve(HEADER.size + body.nbytes)
        store.write_at(0, [head[-HEADER.size :], bytes_of_array(read_whole(body))])
        return CompressedMatrix(ByteCursor(store), token)
    bounds = np.concatenate(list(each(lambda span: _bounds([rows.read(*span)]), rows.spans())))
    limits = _ranges(np.array([[bounds[:, 0].min(), bounds[:, 1].max()]]))[0]
    if not clips:
        _refuse_beyond_range(bounds, method)
    header = HEADER.pack(*(limits := fixed or limits), total, columns)
    store = spool.reserve(len(header) + body_size(token, total, columns))
    marks = _long_marks(rows, limits, each) if token == "CM" else np.empty(0, "<u2")
    store.write_at(0, [header, bytes_of_array(marks)])
    start = len(header) + marks.nbytes

    def encode(span: Span) -> None:
        block = rows.read(*span)
        if token != "CM":
            codes = bytes_of_array(_evenly(block, limits, token))
            return store.write_at(start + body_size(token, span[0], columns), [codes])
        arrays, body = _room_for_quartiles(block, header)
        arrays[3][:], arrays[3][: marks.nbytes] = 0, bytes_of_array(marks)
        loader.call_each(_ENCODING, (GROUP, True), [(*map(address_of, arrays), *arrays[1].shape)])
        for column, own in enumerate(body[marks.nbytes :].reshape(columns, -1)):
            store.write_at(start + column * total + span[0], [own.data])
        return None

    list(each(encode, rows.spans()))
    return CompressedMatrix(ByteCursor(store), token)


def _long_marks(rows: Rows, limits: tuple[float, float], each: OrderedMap) -> Array:
    """Each column's four codes, as the encoding kernel finds them where it has all the rows.

    The code of each rank is found a digit at a time, by counting. Many columns get small digits,
    so that the counts stay few.
    """
    total, columns = rows.shape
    ranks = np.array([1, 2, 3] if total < 5 else [total // 4, total // 4 * 3, total - 1])
    bits = next((bits for bits in (8, 4, 2) if columns << bits <= 2**17), 1)
    offsets, rest = np.arange(columns) << bits, np.minimum([0, *ranks], total - 1)[:, None]
    marks = np.zeros((1, columns), np.int64)  # the digits found so far

    def count(shift: int, span: Span) -> Array:
        codes = _evenly(rows.read(*span), limits, "CM2") >> shift
        if shift + bits == 16:
            return np.bincount((codes + offsets).ravel(), minlength=columns << bits)
        highs, flat = codes >> bits, codes.ravel()
        found = (np.flatnonzero(highs == own) for own in marks.astype(codes.dtype))
        digits = (flat[at] % 2**bits + offsets[at % columns] for at in found)
        return np.array([np.bincount(own, minlength=columns << bits) for own in digits])

    for shift in range(16 - bits, -1, -bits):
        blocks = split_into_spans(
            total, BLOCK_BYTES // (8 * columns)
        )  # NumPy counts in 8 bytes a value.
        counts = functools.reduce(np.add, each(functools.partial(count, shift), blocks))
        upto = counts.reshape(-1, columns, 2**bits).cumsum(axis=2)
        is_below = upto <= rest[..., None]
        marks, rest = (marks << bits) + is_below.sum(axis=2), rest - (upto * is_below).max(axis=2)
    marks[total:] = 0
    for i in range(4):
        marks[i] = np.minimum(np.maximum(marks[i], marks[i - 1] + 1 if i else 0), 65532 + i)
    return np.asarray(marks.T, "<u2")


def _bounds(matrices: Sequence[Array]) -> Array:
    bounds = np.empty((len(matrices), 2), np.float32)
    calls = [
        (address_of(x), x.size, address_of(bounds) + 8 * row) for row, x in enumerate(matrices)
    ]
    loader.call_each("featkit._tables.formats.compressed_bounds", None, calls)
    return bounds


def _refuse_beyond_range(bounds: Array, method: int) -> None:
    if not (fixed := _method(method, 0)[1]):
        return
    least, most = bounds.min(), bounds.max()
    if least < fixed[0] or most > sum(fixed):
        raise DataError(
            f"its values go from {least:g} to {most:g}, and --compression-method {method} holds "
            f"only {fixed[0]:g} to {sum(fixed):g}",
            "Use --compression-method 3 or 5, which take each matrix's own range.",
        )


def _ranges(bounds: Array) -> list[tuple[float, float]]:
    """Each matrix's least value, and the distance from there to its largest."""
    least, most = bounds.T
    with np.errstate(over="ignore", invalid="ignore"):
        wide = least.astype(np.float64)
        spans = np.where(most == least, (wide + (1 + abs(wide))).astype(np.float32), most) - least
    if not np.isfinite(spans).all():
        raise DataError("it holds NaN or infinity, which compression would hide")
    return list(zip(least.tolist(), spans.tolist(), strict=True))


def _evenly(matrix: Array, limits: tuple[float, float], token: str) -> Array:
    least, span = np.array(limits, np.float32)
    # The product is rounded to float32 and the sum is not, as in Kaldi.
    steps = matrix - least
    np.clip(np.divide(steps, span, out=steps), 0, 1, out=steps)
    steps *= np.float32(_LEVELS[token])
    codes = np.empty(matrix.shape, "<u2" if token == "CM2" else "u1")
    np.add(steps, 0.499, out=codes, dtype=np.float64, casting="unsafe")
    return codes


def _room_for_quartiles(matrix: Array, header: bytes) -> tuple[tuple[Array, ...], Array]:
    """The arrays that the encoding kernel takes, and the body that it fills but for its start."""
    rows, columns = matrix.shape
    if columns % GROUP:
        narrow, matrix = matrix, np.zeros((rows, columns + -columns % GROUP), np.float32)
        matrix[:, :columns] = narrow
    marks = np.empty(8 * matrix.shape[1], np.uint8)
    body = np.empty(8 * columns + rows * matrix.shape[1], np.uint8)
    scratch, numbers = np.empty((rows, GROUP), np.int32), np.frombuffer(header, np.uint8)
    arrays = numbers, matrix, scratch, marks, body[8 * columns :]
    return arrays, body[: body_size("CM", rows, columns)]
