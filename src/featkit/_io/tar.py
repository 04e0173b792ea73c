"""Walk a tar archive. `tarfile` is slow, and takes a damaged header for the end."""

import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from featkit import _limits as limits
from featkit._errors import DataError, EntryError, JobError
from featkit._io.cursor import ByteCursor
from featkit._io.specifiers import from_bytes

_BLOCK = 512
_AHEAD = 8 * _BLOCK  # One read then has a text and the headers around it.
_EMPTY = bytes(_BLOCK)
_LONGEST_EXTENSION = 2**20
_END_MARK = 2 * _BLOCK
_USUAL_PADDING = 2**16  # at most. Records have 10 KiB unless `tar -b` says otherwise.
_FETCH_AGAIN = "Copy or download it again."
_NO_HEADER = "damaged: no tar header starts here"
_FILES, _WITHOUT_DATA = b"0\x007", b"123456"
_FOLDER, _LONG_NAME, _EXTENDED = b"5Lx"
_PAX_FIELD = re.compile(rb"(?:^|\n)[0-9]+ (path|size|GNU\.sparse\.name)=([^\n]*)")


class TarMember(NamedTuple):
    name: str
    offset: int  # of its data
    size: int
    is_file: bool  # as opposed to a link, a device or a sparse file


def tar_members(cursor: ByteCursor, audio_name: str) -> Iterator[TarMember]:
    """The cursor is at the data of each, which may be read or taken whole.

    Archives that `cat` has joined are one.
    """
    extended: dict[bytes, bytes] = {}
    start = 0  # of the archive at hand
    first_zero, zeros = 0, 0  # the run of zeros just before the cursor
    try:
        while header := cursor.peek(_BLOCK):
            at = cursor.position
            if cursor.read(_BLOCK) == _EMPTY:
                first_zero, zeros = at - zeros, zeros + _BLOCK
                if zeros > limits.TAR_PADDING_BYTES + _END_MARK:
                    break
                continue
            if zeros:
                if not _is_padding(zeros, at - start):
                    break
                start, zeros = at, 0
            kind, size = header[156], _size(header)
            size = _number(extended[b"size"], 10) if b"size" in extended else size
            size = 0 if kind in _WITHOUT_DATA else size
            stop = cursor.position + size + -size % _BLOCK
            if kind in (_LONG_NAME, _EXTENDED) and size <= _LONGEST_EXTENSION:
                data = cursor.read(size)
                is_name = kind == _LONG_NAME
                extended.update([(b"path", _text(data))] if is_name else _PAX_FIELD.findall(data))
            elif kind not in b"gK":  # These say nothing of the name or the data.
                sparse = extended.get(b"GNU.sparse.name")
                name = sparse or extended.get(b"path") or _name(header)
                if kind != _FOLDER:
                    is_file = kind in _FILES and not sparse
                    yield TarMember(from_bytes(name), cursor.position, size, is_file)
                extended = {}
            cursor.skip(stop - cursor.position)
            if size > _AHEAD:
                cursor.peek(_AHEAD)
    except DataError as error:
        if isinstance(error, JobError):
            raise
        raise EntryError(f"{audio_name}: at byte {at}: {error.message}", _FETCH_AGAIN) from None
    if not zeros:
        raise EntryError(f"{audio_name}: truncated: the archive has no end mark", _FETCH_AGAIN)
    if not _is_padding(zeros, first_zero + zeros - start):
        raise EntryError(
            f"{audio_name}: from byte {first_zero} it is all zeros, which is either "
            "an unfinished download or the padding of an unusual `tar -b`",
            f"{_FETCH_AGAIN} If it is whole, make it again without -b.",
        )


def _is_padding(zeros: int, archive_size: int) -> bool:
    """Zeros fill the last record of an archive, but also the rest of an unfinished download.

    Many of them pass only if they make the archive a whole number of large records.
    """
    padding = zeros - _END_MARK
    record = 1 << padding.bit_length()  # the smallest power of two that could leave so many
    is_whole = record <= limits.TAR_PADDING_BYTES and archive_size % record == 0
    return padding <= _USUAL_PADDING or is_whole


def _size(header: bytes) -> int:
    # Adler-32 holds one more than the sum of the bytes, and takes a tenth of the time of `sum`.
    total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(field := header[148:156]) + 8 * ord(" ")
    if (_number(field, 8) - total) % 65521:
        raise DataError(_NO_HEADER)
    return int.from_bytes(header[125:136]) if header[124] == 0x80 else _number(header[124:136], 8)


def _number(field: bytes, base: int) -> int:
    try:
        if (number := int(field.strip(b" \0") or b"0", base)) >= 0:
            return number
    except ValueError:
        pass
    raise DataError(_NO_HEADER)


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _name(header: bytes) -> bytes:
    prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
    return prefix + b"/" * bool(prefix) + _text(header[:100])
