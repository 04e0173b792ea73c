"""Walk through a tar archive. Python's `tarfile` is slow, and takes a damaged header for the end.

An archive is made of 512-byte blocks. Each member has one block of header, and then its data,
padded to whole blocks. A name or a size that does not fit in the header comes before it, as the
data of an extra member: GNU's "long name" or POSIX's "extended header". Two blocks of zeros mark
the end, and more zeros pad the archive to a whole record.
"""

import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from featkit import _limits as limits
from featkit._errors import DataError, EntryError, JobError
from featkit._io.cursor import ByteCursor
from featkit._io.specifiers import from_bytes

_BLOCK_BYTES = 512
_ZERO_BLOCK = bytes(_BLOCK_BYTES)
_END_MARK_BYTES = 2 * _BLOCK_BYTES
_USUAL_PADDING_BYTES = 2**16  # at most. Records have 10 KiB unless `tar -b` says otherwise.
_READ_AHEAD_BYTES = 8 * _BLOCK_BYTES  # One read then has a transcript and the headers around it.
_LARGEST_EXTENDED_HEADER = 2**20

# The fields of a header. Numbers are octal text.
_NAME = slice(0, 100)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_TYPE = 156
_MAGIC = slice(257, 263)
_NAME_PREFIX = slice(345, 500)

# The values of the type field.
_FILE_TYPES = b"0\x007"
_TYPES_WITHOUT_DATA = b"123456"  # links, devices, folders and FIFOs
_IGNORED_TYPES = b"gK"  # a global header and a long link say nothing of a name or its data
_FOLDER, _LONG_NAME, _EXTENDED_HEADER = b"5Lx"

# An extended header has lines of "LENGTH FIELD=VALUE".
_EXTENDED_FIELD = re.compile(rb"(?:^|\n)[0-9]+ (path|size|GNU\.sparse\.name)=([^\n]*)")

_FETCH_AGAIN = "Copy or download it again."
_NO_HEADER = "damaged: no tar header starts here"


class TarMember(NamedTuple):
    name: str
    offset: int  # of its data
    size: int
    is_file: bool  # as opposed to a link, a device or a sparse file


def tar_members(cursor: ByteCursor, archive_name: str) -> Iterator[TarMember]:
    """Every member but folders. Archives that `cat` has joined count as one.

    While the caller has a member, the cursor is at its data, which may be read or taken whole.
    """
    overrides: dict[bytes, bytes] = {}  # the fields that extra members have set for the next one
    archive_start = 0  # of the current one, among joined archives
    zeros_start = zero_bytes = 0  # the latest run of zero blocks
    try:
        while header := cursor.peek(_BLOCK_BYTES):
            position = cursor.position
            if cursor.read(_BLOCK_BYTES) == _ZERO_BLOCK:
                zeros_start = position - zero_bytes
                zero_bytes += _BLOCK_BYTES
                if zero_bytes > limits.TAR_PADDING_BYTES + _END_MARK_BYTES:
                    break
                continue
            if zero_bytes:  # Either another archive starts here, or there was a hole.
                if not _is_padding(zero_bytes, position - archive_start):
                    break
                archive_start = position
                zero_bytes = 0

            member_type = header[_TYPE]
            size = _data_size(header, overrides)
            next_header = cursor.position + size + -size % _BLOCK_BYTES
            if member_type == _LONG_NAME and size <= _LARGEST_EXTENDED_HEADER:
                overrides[b"path"] = _up_to_nul(cursor.read(size))
            elif member_type == _EXTENDED_HEADER and size <= _LARGEST_EXTENDED_HEADER:
                overrides.update(_EXTENDED_FIELD.findall(cursor.read(size)))
            elif member_type not in _IGNORED_TYPES:
                if member_type != _FOLDER:
                    sparse_name = overrides.get(b"GNU.sparse.name")
                    name = sparse_name or overrides.get(b"path") or _name_in_header(header)
                    is_file = member_type in _FILE_TYPES and not sparse_name
                    yield TarMember(from_bytes(name), cursor.position, size, is_file)
                overrides = {}

            cursor.skip(next_header - cursor.position)
            if size > _READ_AHEAD_BYTES:
                cursor.peek(_READ_AHEAD_BYTES)
    except JobError:
        raise
    except DataError as error:
        message = f"{archive_name}: at byte {position}: {error.message}"
        raise EntryError(message, _FETCH_AGAIN) from None

    if not zero_bytes:
        raise EntryError(f"{archive_name}: truncated: the archive has no end mark", _FETCH_AGAIN)
    if not _is_padding(zero_bytes, zeros_start + zero_bytes - archive_start):
        raise EntryError(
            f"{archive_name}: from byte {zeros_start} it is all zeros, which is either "
            "an unfinished download or the padding of an unusual `tar -b`",
            f"{_FETCH_AGAIN} If it is whole, make it again without -b.",
        )


def _is_padding(zero_bytes: int, archive_size: int) -> bool:
    """Whether the zeros that end an archive fill its last record, and no unfinished download.

    Unusually many pass only if they make the archive a whole number of large records.
    """
    padding = zero_bytes - _END_MARK_BYTES
    record = 1 << padding.bit_length()  # the smallest power of two that could leave so many
    is_whole_records = record <= limits.TAR_PADDING_BYTES and archive_size % record == 0
    return padding <= _USUAL_PADDING_BYTES or is_whole_records


def _data_size(header: bytes, overrides: dict[bytes, bytes]) -> int:
    """Verify a header's checksum, and return how many bytes of data follow it."""
    # The checksum is the sum of the header's bytes, with spaces in place of its own field. The low
    # half of Adler-32 is one more than that sum, modulo 65521, and takes a tenth of `sum`'s time.
    checksum = header[_CHECKSUM]
    byte_sum = (zlib.adler32(header) & 0xFFFF) - 1 - sum(checksum) + 8 * ord(" ")
    if (_parse_number(checksum, 8) - byte_sum) % 65521:
        raise DataError(_NO_HEADER)

    field = header[_SIZE]
    is_binary = field[0] == 0x80  # GNU's form for 8 GiB and more
    size = int.from_bytes(field[1:]) if is_binary else _parse_number(field, 8)
    if b"size" in overrides:
        size = _parse_number(overrides[b"size"], 10)
    return 0 if header[_TYPE] in _TYPES_WITHOUT_DATA else size


def _parse_number(field: bytes, base: int) -> int:
    try:
        number = int(field.strip(b" \0") or b"0", base)
    except ValueError:
        raise DataError(_NO_HEADER) from None
    if number < 0:
        raise DataError(_NO_HEADER)
    return number


def _name_in_header(header: bytes) -> bytes:
    """POSIX's header, unlike GNU's, may have the folders of a long name in a second field."""
    name = _up_to_nul(header[_NAME])
    prefix = _up_to_nul(header[_NAME_PREFIX]) if header[_MAGIC] == b"ustar\0" else b""
    return prefix + b"/" + name if prefix else name


def _up_to_nul(field: bytes) -> bytes:
    return field.partition(b"\0")[0]
