"""The `feats` of a Parquet file that featkit wrote, read a page at a time through its index."""

import bisect
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from featkit._io.stores import ByteStore
from featkit._rows import Array
from featkit._tables.parquet.pages import FeatsType, PagePlan, feats_wrapping
from featkit._tables.parquet.trailer import Trailer, damaged_error
from featkit._tables.stored import StoredArray, read_into_array


class IndexedFeats:
    """Opens the value of any row without reading anything."""

    def __init__(self, file: ByteStore, trailer: Trailer) -> None:
        self._file = file
        self._feats = trailer.feats
        self._pages = trailer.pages
        # Row i has the pages from _edges[i] up to _edges[i + 1].
        self._edges = np.append(np.flatnonzero(self._pages["starts_value"]), len(self._pages))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def open(self, row: int) -> StoredArray:
        first, stop = self._edges[row : row + 2]
        return _PagedArray(self._file, self._feats, self._pages[first:stop].tolist())

    def scan(self) -> Iterator[StoredArray]:
        return map(self.open, range(len(self)))

    def frames(self) -> NDArray[np.int64]:
        frames_before = np.append(0, np.cumsum(self._pages["frames"], dtype=np.int64))
        return np.asarray(np.diff(frames_before[self._edges]), np.int64)


_PageEntry = tuple[int, int, int, int, int]  # its offset and size, and a `PagePlan`


class _PagedArray(StoredArray):
    encoding = "parquet"

    def __init__(self, file: ByteStore, feats: FeatsType, pages: list[_PageEntry]) -> None:
        self._file = file
        self._feats = feats
        self._pages = pages
        # Page i has the frames from _edges[i] up to _edges[i + 1].
        self._edges = list(itertools.accumulate((page[2] for page in pages), initial=0))
        self.shape = (self._edges[-1], *feats.frame_shape)
        self.dtype = feats.dtype

    def read(self, first: int, stop: int) -> Array:
        result = np.empty((stop - first, *self.shape[1:]), self.dtype)
        number = bisect.bisect_right(self._edges, first) - 1
        unfilled = result
        while len(unfilled):
            page_first, page_stop = self._edges[number : number + 2]
            skipped = max(0, first - page_first)
            count = min(stop, page_stop) - page_first - skipped
            stored = self._read_page(number)
            as_stored = stored[skipped : skipped + count]
            unfilled[: len(as_stored)] = as_stored
            unfilled[len(as_stored) : count] = stored[-1]  # the padding
            unfilled = unfilled[count:]
            number += 1
        return result

    def _read_page(self, number: int) -> Array:
        """The frames that a page stores. Its other bytes must be those that they would be given.

        That compares the checksum, and also finds damage that only other readers would trip over.
        """
        offset, size, frames, stored_frames, starts_value = self._pages[number]
        plan, feats = PagePlan(frames, stored_frames, bool(starts_value)), self._feats
        page = read_into_array(self._file, offset, np.empty(size, np.uint8))
        wrapping = feats_wrapping(plan, feats)
        tail = wrapping.after
        values_stop = size - len(tail)
        values_start = values_stop - stored_frames * feats.frame_bytes
        values = page[max(0, values_start) : max(0, values_stop)]
        head = wrapping.around(values.data).head
        is_valid = values_start == len(head) and page[:values_start].tobytes() == head
        if not is_valid or page[values_stop:].tobytes() != tail:
            raise damaged_error(f"the checksum of its page at byte {offset} is wrong")
        return values.view(feats.dtype_in_file).reshape(stored_frames, *feats.frame_shape)
