"""What featkit keeps for itself in its Parquet files: where each page is, and the table's record.

    OWN_START
    the groups of rows
    the page index          a `PAGE_ENTRY` for each page of `feats`
    the table's record      as in a .featkit-info file; empty if the front end is unknown
    the directory           sealed JSON, with the sizes and the checksums of its neighbours
    its length
    Parquet's footer, its length, and PAR1

Other readers go by the offsets in the footer, and never see the rest. A program that saves the
table again copies none of it. So it cannot be left over beside values that it does not describe.
"""

import struct
import zlib
from typing import Any, NamedTuple

import numpy as np

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._io.sealed import seal_json, unseal_json
from featkit._io.sinks import Bytes
from featkit._io.stores import ByteStore, read_bytes
from featkit._rows import Array
from featkit._tables.parquet import OWN_START, PARQUET_MAGIC
from featkit._tables.parquet.pages import MOST_GROWTH, STORABLE_TYPES, FeatsType

VERSION = 1

_FORMAT_NAME = b"featkit-parquet "
_FORMAT = b"%s%d" % (_FORMAT_NAME, VERSION)
_LENGTH_BYTES = 4
_MOST_FOOTER_BYTES = 2**27  # enough for twenty terabytes of features

# The last three fields are a `PagePlan`.
PAGE_ENTRY = struct.Struct("<qIII?")
_PAGE_ENTRY_TYPE = np.dtype(
    [
        ("offset", "<i8"),
        ("size", "<u4"),
        ("frames", "<u4"),
        ("stored_frames", "<u4"),
        ("starts_value", "u1"),
    ]
)


class Trailer(NamedTuple):
    feats: FeatsType
    pages: Array  # with the fields of a `PAGE_ENTRY`
    record: bytes


def encode_ending(feats: FeatsType, page_index: Bytes, record: bytes, footer: bytes) -> list[Bytes]:
    """All that follows the last group of rows."""
    fields = {
        "dtype": feats.dtype.name,
        "frame_shape": feats.frame_shape,
        "index_bytes": len(page_index),
        "record_bytes": len(record),
        "checksum": _checksum(page_index, record, footer),
    }
    directory = seal_json(_FORMAT, fields)
    ending = [directory, _length_of(directory), footer, _length_of(footer), PARQUET_MAGIC]
    return [page_index, record, *ending]


def _length_of(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES, "little")


def _checksum(page_index: Bytes, record: bytes, footer: bytes) -> int:
    return zlib.crc32(footer, zlib.crc32(record, zlib.crc32(page_index)))


def damaged_error(cause: str) -> DataError:
    return DataError(f"truncated or damaged: {cause}", "Copy or download it again.")


def read_trailer(file: ByteStore) -> Trailer | None:
    """Read and check the end of a Parquet file. None if another program wrote the file."""
    if read_bytes(file, 0, len(OWN_START)) != OWN_START:
        return None
    end = file.size

    def take(count: int) -> bytes:
        """The bytes before those that were taken last."""
        nonlocal end
        if not 0 <= count <= end - len(OWN_START):
            raise damaged_error("its footer gives a length that does not fit the file")
        end -= count
        return read_bytes(file, end, count)

    def take_with_length() -> bytes:
        count = int.from_bytes(take(_LENGTH_BYTES), "little")
        if count > _MOST_FOOTER_BYTES:
            raise damaged_error("its footer gives a length that does not fit the file")
        return take(count)

    if take(len(PARQUET_MAGIC)) != PARQUET_MAGIC:
        raise damaged_error("it does not end as a Parquet file does")
    footer = take_with_length()
    fields = _unseal_directory(take_with_length())
    try:
        record, page_index = take(fields["record_bytes"]), take(fields["index_bytes"])
        if fields["checksum"] != _checksum(page_index, record, footer):
            raise damaged_error("the checksum of its footer is wrong")
        feats = _feats_type(fields["dtype"], tuple(fields["frame_shape"]))
        pages = np.frombuffer(page_index, _PAGE_ENTRY_TYPE)
    except (KeyError, TypeError, ValueError):
        raise damaged_error("its directory cannot be read") from None
    if not _are_possible(pages, feats, end):
        raise damaged_error("its index of pages does not fit the file")
    return Trailer(feats, pages, record)


def _unseal_directory(directory: bytes) -> Any:
    fields = unseal_json(_FORMAT, directory)
    if fields is not None:
        return fields
    form = directory.partition(b"\n")[0].rpartition(b" ")[0]
    if form.startswith(_FORMAT_NAME) and unseal_json(form, directory) is not None:
        cause = f"it has the format {form.decode(errors='replace'):.40}, of a later featkit"
        raise DataError(cause, "Upgrade featkit.")
    raise damaged_error("the checksum of its directory is wrong")


def _feats_type(dtype: str, frame_shape: tuple[int, ...]) -> FeatsType:
    are_sizes = all(type(size) is int and 0 <= size <= limits.COLUMNS for size in frame_shape)
    if dtype not in STORABLE_TYPES or len(frame_shape) > 1 or not are_sizes:
        raise ValueError("no table has this type")
    return FeatsType(np.dtype(dtype), frame_shape)


def _are_possible(pages: Array, feats: FeatsType, end: int) -> bool:
    """Whether the pages lie in order before `end`, and are large enough for their frames.

    A forged index could otherwise ask for any amount of memory. All else shows when a page is read.
    """
    if not len(pages):
        return True
    offsets, sizes = pages["offset"], pages["size"].astype(np.int64)
    frames, stored = pages["frames"].astype(np.int64), pages["stored_frames"].astype(np.int64)
    starts_value = np.append(pages["starts_value"], 1) != 0
    is_whole_value = starts_value[:-1] & starts_value[1:]
    has_padding = stored < frames
    return bool(
        starts_value[0]
        and ((frames > 0) | is_whole_value).all()
        and (feats.can_repeat_frames or not has_padding.any())
        and ((offsets >= 0) & (offsets <= end)).all()
        and (offsets + sizes <= np.append(offsets[1:], end)).all()
        and (feats.frame_bytes or not frames.any())
        and (frames * feats.frame_bytes <= limits.PARQUET_PAGE_BYTES).all()
        and ((stored <= frames) & (stored >= np.minimum(frames, 1))).all()
        and (frames * feats.frame_bytes <= MOST_GROWTH * sizes).all()
    )
