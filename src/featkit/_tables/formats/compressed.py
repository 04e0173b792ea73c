"""Kaldi's compressed matrices, which featkit writes and reads to the byte as Kaldi does.

After the token comes a header: the matrix's least value and its range as float32, then its rows and
columns as int32. The body depends on the token.

    CM2   each value as a 16-bit fraction of the range, row by row
    CM3   the same in 8 bits
    CM    four *marks* for each column: its least value, two quartiles and largest value, as 16-bit
          fractions of the range. Then one byte for each value, column by column. The bytes 0 to 64,
          64 to 192 and 192 to 255 divide the three intervals between the marks evenly.

The inner loops are in compressed_kernels.py.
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
from featkit._io.sinks import Bytes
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

HEADER = struct.Struct("<ffii")
AUTOMATIC_METHOD = 1  # Kaldi's default --compression-method
ENCODER_COLUMNS = 16  # The CM encoder takes this many columns at once.

_KERNELS = "featkit._tables.formats.compressed_kernels"
_MARKS_BYTES = 8  # for each column of a CM
_LARGEST_CODE = {"CM2": 65535, "CM3": 255}
_TOKEN_AT_END = re.compile(rb"\0B(CM[23]?) \Z")
# So few rows take less memory than the counts that would find their quartiles.
_FEW_ROWS = 64

_ValueRange = tuple[float, float]  # the least value, and the distance from there to the largest

# For Kaldi's --compression-method 2 to 7: the token, and the range if it is a fixed one.
_METHODS: dict[int, tuple[str, _ValueRange | None]] = {
    2: ("CM", None),
    3: ("CM2", None),
    4: ("CM2", (-32768, 65535)),
    5: ("CM3", None),
    6: ("CM3", (0, 255)),
    7: ("CM3", (0, 1)),
}


def _token_and_fixed_range(method: int, rows: int) -> tuple[str, _ValueRange | None]:
    if method <= AUTOMATIC_METHOD:
        method = 2 if rows > 8 else 3
    return _METHODS[method]


def body_size(token: str, rows: int, columns: int) -> int:
    """The number of bytes that follow the header."""
    if token == "CM":
        return columns * (_MARKS_BYTES + rows)
    return columns * rows * (2 if token == "CM2" else 1)


def _join_head(token: str, header: bytes) -> bytes:
    return BINARY_MARK + token.encode() + b" " + header


def shape_of(matrix: EncodedArray) -> tuple[int, int]:
    """The shape of a matrix that `compress` has encoded."""
    _, _, rows, columns = HEADER.unpack(matrix.head[-HEADER.size :])
    return rows, columns


def token_before_body(head: bytes) -> str | None:
    """The token, if these bytes end with the token and the header of a compressed matrix."""
    match = _TOKEN_AT_END.search(head[-HEADER.size - len(b"\0BCM2 ") : -HEADER.size])
    return match[1].decode() if match else None


# Reading


@functools.cache
def decoder(token: str) -> loader.Kernel:
    """kernel(header, body, values, rows, columns), of which the first three are addresses."""
    return loader.load(_KERNELS, f"decode {token}", 5)


class CompressedMatrix(StoredArray):
    """A stored compressed matrix. Any of its rows can be decompressed without the others."""

    dtype = np.dtype(np.float32)

    def __init__(self, cursor: ByteCursor, token: str) -> None:
        """The cursor is at the header, just after the token."""
        self.encoding = token
        self._header = cursor.read(HEADER.size)
        self._least, self._range, rows, columns = HEADER.unpack(self._header)
        self.shape = checked_shape((rows, columns))
        if not columns and cursor.peek(4) == bytes(4):
            cursor.read(4)  # Kaldi writes an empty matrix with four bytes too many.
        self._store, self._offset = cursor.take(body_size(token, rows, columns))

    def is_result_of(self, method: int) -> bool:
        """Whether it has the form that this method gives, and so need not be compressed again."""
        token, fixed_range = _token_and_fixed_range(method, self.shape[0])
        return token == self.encoding and fixed_range in (None, (self._least, self._range))

    def layout(self) -> EncodedArray:
        """Return the stored bytes, so that the matrix can be copied without another loss."""
        cursor = ByteCursor(self._store, self._offset)
        body = DenseArray(cursor, (body_size(self.encoding, *self.shape),), np.dtype(np.uint8), "")
        return EncodedArray(_join_head(self.encoding, self._header), body)

    def read(self, first: int, stop: int) -> Array:
        total_rows, columns = self.shape
        rows = stop - first
        values = np.empty((rows, columns), np.float32)
        if not values.size:
            return values
        # Gather the body that a matrix of just these rows would have.
        token, store, start = self.encoding, self._store, self._offset
        body = np.empty(body_size(token, rows, columns), np.uint8)
        if token != "CM":
            read_into_array(store, start + body_size(token, first, columns), body)
        elif rows == total_rows:
            read_into_array(store, start, body)
        else:
            marks_size = _MARKS_BYTES * columns
            read_into_array(store, start, body[:marks_size])
            for column, codes in enumerate(body[marks_size:].reshape(columns, rows)):
                read_into_array(store, start + marks_size + column * total_rows + first, codes)
        header = np.frombuffer(self._header, np.uint8)
        decoder(token)(address_of(header), address_of(body), address_of(values), rows, columns)
        return values


def decompress(matrices: Sequence[EncodedArray]) -> list[Array]:
    """The values that a reader will get from the results of `compress`."""
    results = []
    calls_by_token = defaultdict(list)
    for head, body, _ in matrices:
        header_offset = len(head) - HEADER.size
        token = head[len(BINARY_MARK) : header_offset - 1].decode()
        _, _, rows, columns = HEADER.unpack_from(head, header_offset)
        values = np.empty((rows, columns), np.float32)
        results.append(values)
        header = address_of(np.frombuffer(head, np.uint8)) + header_offset
        call = header, address_of(read_whole(body)), address_of(values), rows, columns
        calls_by_token[token].append(call)
    for token, calls in calls_by_token.items():
        loader.call_each(_KERNELS, f"decode {token}", calls)
    return results


# Compressing matrices that are in memory


def compress(matrices: Sequence[Array], method: int, *, clips: bool = False) -> list[EncodedArray]:
    """Compress as `copy-feats --compress=true --compression-method=METHOD` does.

    No matrix may be empty. Values beyond a method's fixed range are refused, unless `clips` asks
    for Kaldi's behaviour. All the matrices go to each kernel in one call.
    """
    matrices = [np.ascontiguousarray(matrix, np.float32) for matrix in matrices]
    bounds = _find_bounds(matrices)
    ranges = _ranges_of(bounds)
    if not clips:
        _refuse_beyond_fixed_range(bounds, method)

    heads = []
    bodies: dict[int, Array] = {}  # by the matrix's position
    cm_headers: dict[int, bytes] = {}
    for position, (matrix, matrix_range) in enumerate(zip(matrices, ranges, strict=True)):
        token, fixed_range = _token_and_fixed_range(method, len(matrix))
        value_range = fixed_range or matrix_range
        header = HEADER.pack(*value_range, *matrix.shape)
        heads.append(_join_head(token, header))
        if token == "CM":
            cm_headers[position] = header
        else:
            bodies[position] = _uniform_codes(matrix, value_range, token).reshape(-1).view(np.uint8)
    if cm_headers:
        cm_bodies = _encode_cm([matrices[n] for n in cm_headers], b"".join(cm_headers.values()))
        bodies.update(zip(cm_headers, cm_bodies, strict=True))
    return [EncodedArray(head, bodies[position]) for position, head in enumerate(heads)]


def _encode_cm(
    matrices: Sequence[Array], headers: bytes, marks: Bytes | None = None
) -> list[Array]:
    """Return the body of a CM for each matrix. `headers` are theirs, one after another.

    The kernel finds each column's marks, unless they are given, as for a block of a long matrix. It
    needs a multiple of `ENCODER_COLUMNS`, so it may write more marks and codes than a matrix has.
    Each matrix therefore gets room for its padded marks, and then for its body with padded codes.
    One allocation serves them all, since a short matrix is encoded sooner than an array is made.
    """
    padded = [_with_padded_columns(matrix) for matrix in matrices]
    memory = np.empty(sum([2 * _MARKS_BYTES * x.shape[1] + x.size for x in padded]), np.uint8)
    scratch = np.empty((max(map(len, padded)), ENCODER_COLUMNS), np.int32)
    header_array = np.frombuffer(headers, np.uint8)
    base, scratch_address, header = map(address_of, (memory, scratch, header_array))
    view = memory.data
    calls, places = [], []
    marks_at = 0
    for matrix, values in zip(matrices, padded, strict=True):
        rows, padded_columns = values.shape
        marks_size = _MARKS_BYTES * matrix.shape[1]
        body_at = marks_at + _MARKS_BYTES * padded_columns
        if marks is not None:
            memory[marks_at:body_at] = 0
            view[marks_at : marks_at + marks_size] = marks
        addresses = header, address_of(values), scratch_address, base + marks_at
        calls.append((*addresses, base + body_at + marks_size, rows, padded_columns))
        places.append((marks_at, marks_size, body_at, body_at + marks_size + matrix.size))
        marks_at = body_at + (_MARKS_BYTES + rows) * padded_columns
        header += HEADER.size
    loader.call_each(_KERNELS, "encode" if marks is None else "encode with given marks", calls)
    for marks_at, marks_size, body_at, _ in places:
        view[body_at : body_at + marks_size] = view[marks_at : marks_at + marks_size]
    return [memory[body_at:body_end] for _, _, body_at, body_end in places]


def _with_padded_columns(matrix: Array) -> Array:
    rows, columns = matrix.shape
    if not columns % ENCODER_COLUMNS:
        return matrix
    padded = np.zeros((rows, columns + -columns % ENCODER_COLUMNS), np.float32)
    padded[:, :columns] = matrix
    return padded


def _uniform_codes(matrix: Array, value_range: _ValueRange, token: str) -> Array:
    """Each value as a fraction of the range, in the 16 bits of CM2 or the 8 bits of CM3."""
    least, width = np.array(value_range, np.float32)
    steps = matrix - least
    np.clip(np.divide(steps, width, out=steps), 0, 1, out=steps)
    # As in Kaldi, the product is rounded to float32 and the sum is not.
    steps *= np.float32(_LARGEST_CODE[token])
    codes = np.empty(matrix.shape, "<u2" if token == "CM2" else "u1")
    np.add(steps, 0.499, out=codes, dtype=np.float64, casting="unsafe")
    return codes


def _find_bounds(matrices: Sequence[Array]) -> Array:
    """A row for each matrix, with its least and its largest value."""
    bounds = np.empty((len(matrices), 2), np.float32)
    start = address_of(bounds)
    calls = [(address_of(x), x.size, start + 8 * row) for row, x in enumerate(matrices)]
    loader.call_each(_KERNELS, "bounds", calls)
    return bounds


def _ranges_of(bounds: Array) -> list[_ValueRange]:
    """The range that goes into each matrix's header."""
    least, largest = bounds.T
    with np.errstate(over="ignore", invalid="ignore"):
        # Kaldi gives a constant matrix this upper end, so that its range is not zero.
        wide_least = least.astype(np.float64)
        if_constant = (wide_least + (1 + abs(wide_least))).astype(np.float32)
        widths = np.where(largest == least, if_constant, largest) - least
    if not np.isfinite(widths).all():
        raise DataError("it holds NaN or infinity, which compression would hide")
    return list(zip(least.tolist(), widths.tolist(), strict=True))


def _refuse_beyond_fixed_range(bounds: Array, method: int) -> None:
    _, fixed_range = _token_and_fixed_range(method, rows=0)
    if not fixed_range:
        return
    lowest, width = fixed_range
    least, largest = bounds.min(), bounds.max()
    if least < lowest or largest > lowest + width:
        raise DataError(
            f"its values go from {least:g} to {largest:g}, and --compression-method {method} holds "
            f"only {lowest:g} to {lowest + width:g}",
            "Use --compression-method 3 or 5, which take each matrix's own range.",
        )


# Compressing a matrix that is too long to hold


def compress_long(
    rows: Rows, method: int, spool: Spool, each: OrderedMap, *, clips: bool = False
) -> CompressedMatrix:
    """Give the same bytes as `compress`, in the spool. The float32 rows are read several times."""
    total_rows, columns = rows.shape
    token, fixed_range = _token_and_fixed_range(method, total_rows)
    if token == "CM" and total_rows <= _FEW_ROWS:
        (encoded,) = compress([rows.whole()], method)
        store = spool.reserve(HEADER.size + encoded.body.nbytes)
        store.write_at(0, [encoded.head[-HEADER.size :], bytes_of_array(read_whole(encoded.body))])
        return CompressedMatrix(ByteCursor(store), token)

    bounds = np.concatenate(list(each(lambda span: _find_bounds([rows.read(*span)]), rows.spans())))
    (matrix_range,) = _ranges_of(np.array([[bounds[:, 0].min(), bounds[:, 1].max()]]))
    if not clips:
        _refuse_beyond_fixed_range(bounds, method)
    value_range = fixed_range or matrix_range

    header = HEADER.pack(*value_range, total_rows, columns)
    store = spool.reserve(len(header) + body_size(token, total_rows, columns))
    marks = _find_long_marks(rows, value_range, each) if token == "CM" else np.empty(0, "<u2")
    store.write_at(0, [header, bytes_of_array(marks)])
    codes_offset = len(header) + marks.nbytes

    def encode_uniform(span: Span) -> None:
        first, stop = span
        codes = _uniform_codes(rows.read(first, stop), value_range, token)
        store.write_at(codes_offset + body_size(token, first, columns), [bytes_of_array(codes)])

    def encode_by_columns(span: Span) -> None:
        first, stop = span
        [body] = _encode_cm([rows.read(first, stop)], header, bytes_of_array(marks))
        for column, codes in enumerate(body[marks.nbytes :].reshape(columns, -1)):
            store.write_at(codes_offset + column * total_rows + first, [codes.data])

    list(each(encode_by_columns if token == "CM" else encode_uniform, rows.spans()))
    return CompressedMatrix(ByteCursor(store), token)


def _find_long_marks(rows: Rows, value_range: _ValueRange, each: OrderedMap) -> Array:
    """Each column's four marks, exactly as the encoder finds them when it has all the rows.

    A mark is the 16-bit code at a certain rank in its sorted column. This is a radix selection:
    each pass over the rows finds the next digit of every mark, by counting the digits of the codes
    that agree with the mark so far. Many columns get small digits, so that the counts stay few.
    """
    total_rows, columns = rows.shape
    digit_bits = next((bits for bits in (8, 4, 2) if columns << bits <= 2**17), 1)
    bins = columns << digit_bits  # one for each digit in each column
    first_bins = np.arange(columns) << digit_bits

    quarter = total_rows // 4
    wanted_ranks = [0, 1, 2, 3] if total_rows < 5 else [0, quarter, 3 * quarter, total_rows - 1]
    # Each mark's rank among the codes that agree with it so far, and its digits so far.
    ranks = np.minimum(wanted_ranks, total_rows - 1)[:, None]
    marks = np.zeros((1, columns), np.int64)

    def count_digits(shift: int, span: Span) -> Array:
        codes = _uniform_codes(rows.read(*span), value_range, "CM2") >> shift
        if shift + digit_bits == 16:  # For the first digit, one count serves all four marks.
            return np.bincount((codes + first_bins).ravel(), minlength=bins)
        earlier_digits = codes >> digit_bits
        counts = []
        for mark in marks.astype(codes.dtype):
            agreeing = np.flatnonzero(earlier_digits == mark)
            digits = codes.ravel()[agreeing] % 2**digit_bits
            counts.append(np.bincount(digits + first_bins[agreeing % columns], minlength=bins))
        return np.array(counts)

    for shift in range(16 - digit_bits, -1, -digit_bits):
        spans = split_into_spans(total_rows, BLOCK_BYTES // (8 * columns))  # bincount takes int64.
        counts = functools.reduce(np.add, each(functools.partial(count_digits, shift), spans))
        cumulative = counts.reshape(-1, columns, 2**digit_bits).cumsum(axis=2)
        is_below_mark = cumulative <= ranks[..., None]
        marks = (marks << digit_bits) + is_below_mark.sum(axis=2)
        ranks = ranks - (cumulative * is_below_mark).max(axis=2)

    # As in Kaldi, each mark is above the one before, also where there are fewer than four rows.
    marks[total_rows:] = 0
    for i in range(4):
        lowest = marks[i - 1] + 1 if i else 0
        marks[i] = np.minimum(np.maximum(marks[i], lowest), 65532 + i)
    return np.asarray(marks.T, "<u2")
