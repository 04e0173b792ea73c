"""An scp in memory: its text and two arrays, with no Python object for each line.

That is smaller than a dictionary, and forked workers share it, since reading it
changes no reference counts.
"""

import bisect
import io
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np
from numpy.typing import NDArray

from featkit import _limits as limits
from featkit._streams.inputs import Inputs, display_name
from featkit._streams.lines import KeyedList, Problems
from featkit._streams.names import from_bytes, to_bytes

_BLOCK = 2**20
_TIDY_LINE = re.compile(rb"^([^\0- \x7f,;]{1,%d}) [^\0- ].*[^\0- ]\n" % limits.KEY_BYTES, re.M)
_UNTIDY = (b"\0", b"\r", b"\xef\xbb\xbf")


def _read_text(stream: IO[bytes]) -> bytes:
    """All of it, or enough to show a line or a blank stretch that is too long and is refused."""
    text, blank = io.BytesIO(), 0
    while text.write(block := stream.read(_BLOCK)):
        if len(block) == _BLOCK and b"\n" not in block and b"\r" not in block:
            break
        blank = blank + len(block) if block.isspace() else 0
        if blank > 2 * limits.BLANK_RUN:
            break
    return text.getvalue()


class Index(Mapping[str, str]):
    """From keys to the rest of their lines, in the order of the file."""

    def __init__(
        self, name: str, inputs: Inputs, problems: Problems, form: str = "KEY PLACE"
    ) -> None:
        self.name = display_name(name)
        self._numbers: NDArray[np.int64] | None = None  # of the lines, unless 1, 2, 3...
        with inputs.open(name) as stream:
            self._text = _read_text(stream)
            if any(mark in self._text for mark in _UNTIDY) or not self._locate_lines():
                # The general reader tidies it, or says what is wrong with it.
                file = KeyedList(f"scp:{name}", form, inputs, problems, io.BytesIO(self._text))
                file.value_is_optional = form.endswith("]")
                self._tidy(file)

    def _tidy(self, file: KeyedList) -> None:
        tidy, numbers = bytearray(), []
        for number, key, place in file:
            tidy += to_bytes(f"{key} {place}\n")
            numbers.append(number)
        self._text, self._numbers = bytes(tidy), np.array(numbers)
        self._locate_lines(re.compile(rb"^([^ ]+) .*\n", re.M))

    def _locate_lines(self, line: re.Pattern[bytes] = _TIDY_LINE) -> bool:
        """Whether all lines are tidy and their keys distinct."""
        text, start = self._text, 0
        ends, hashes = [np.zeros(1, np.int64)], [np.zeros(0, np.uint32)]
        while (
            stop := text.find(b"\n", min(start + _BLOCK, len(text) - 1)) + 1
            if start < len(text)
            else 0
        ):
            block = np.frombuffer(text, np.uint8, stop - start, start)
            ends.append(np.flatnonzero(block == ord("\n")) + (start + 1))
            hashes.append(np.fromiter(map(zlib.crc32, line.findall(text, start, stop)), np.uint32))
            start = stop
        starts, unsorted = np.concatenate(ends), np.concatenate(hashes)
        order = np.argsort(unsorted)
        rising = unsorted[order]
        # Views give single numbers several times faster than arrays do.
        self._starts, self._order, self._hashes = starts.data, order.data, rising.data
        if not text or start < len(text) or len(unsorted) != len(starts) - 1:
            return False
        same = np.flatnonzero(rising[1:] == rising[:-1])
        suspects = order[np.union1d(same, same + 1)].tolist()
        distinct = len({self.entry(row)[0] for row in suspects}) == len(suspects)
        return distinct and np.diff(starts).max() <= limits.LINE_CHARACTERS

    def entry(self, row: int) -> tuple[str, str]:
        key, _, place = from_bytes(
            self._text[self._starts[row] : self._starts[row + 1] - 1]
        ).partition(" ")
        return key, place

    def crc32(self) -> int:
        return zlib.crc32(self._text)

    def numbers(self, pattern: bytes) -> NDArray[np.int64]:
        """The number that the pattern finds on each line."""
        found = re.finditer(pattern, self._text, re.M)
        return np.fromiter((int(match[1]) for match in found), np.int64, len(self))

    def sample(self, most: int) -> bytes:
        """All lines, or so many at even steps."""
        if len(self) <= most:
            return self._text
        rows = range(0, len(self), -(-len(self) // most))
        return b"".join([self._text[self._starts[row] : self._starts[row + 1]] for row in rows])

    def line_number(self, row: int) -> int:
        return row + 1 if self._numbers is None else int(self._numbers[row])

    def find(self, key: str) -> tuple[int, str]:
        """The key's row and its place."""
        hashes, starts, wanted = self._hashes, self._starts, zlib.crc32(raw := to_bytes(key))
        position = bisect.bisect_left(hashes, wanted)
        while position < len(hashes) and hashes[position] == wanted:
            row = self._order[position]
            found, _, place = self._text[starts[row] : starts[row + 1] - 1].partition(b" ")
            if found == raw:
                return row, from_bytes(place)
            position += 1
        raise KeyError(key)

    def __getitem__(self, key: str) -> str:
        return self.find(key)[1]

    def __iter__(self) -> Iterator[str]:
        return (self.entry(row)[0] for row in range(len(self)))

    def __len__(self) -> int:
        return len(self._hashes)
