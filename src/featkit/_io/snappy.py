"""Snappy, the usual compression of Parquet, unpacked a few blocks at a time and from any block on.

A page of audio may hold a hundred recordings. pyarrow unpacks it whole, far beyond any cache, and
cannot reach one recording without the others. But every known compressor works on blocks of 64 KiB
that do not refer to each other. The format does not promise that, so data that is otherwise raises
ValueError here, as damage does, and is left to pyarrow.

The data is its unpacked size, and then "elements". The low two bits of an element's first byte tell
whether it is a literal (0), or a copy of earlier output whose distance has 1, 2 or 4 bytes.
"""

import io
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from featkit._io.stores import ByteStore, read_bytes
from featkit._io.thrift import read_varint
from featkit._jit import loader
from featkit._jit.arena import address_of
from featkit._rows import Array

if TYPE_CHECKING:
    from featkit._jit.program import KernelProgram

_BLOCK_BYTES = 2**16
_MAX_PACKED_BLOCK_BYTES = 32 + _BLOCK_BYTES * 7 // 6  # the compressors' own bound
_SPARE_BYTES = 128  # after either buffer, since the kernel moves whole vectors
_LEAST_UNPACKED = 4 * _BLOCK_BYTES  # at a time
_MOST_BLOCKS_READ = 16  # at a time


class SnappyPlace(NamedTuple):
    """Where some unpacked bytes are to be found again."""

    offset: int  # in the file, of the block in which they start
    skip: int  # bytes of that block that come before them
    remaining: int  # unpacked bytes, from the start of that block to the end of the data


class SnappyReader:
    """Reads unpacked bytes in order, from a `place` on."""

    def __init__(self, file: ByteStore, place: SnappyPlace, *, reads_ahead: bool = False) -> None:
        self._file = file
        self._least = _LEAST_UNPACKED if reads_ahead else 0
        self._next_offset = place.offset
        self._size = place.remaining
        self._position = place.skip
        self._block_offsets: list[int] = []  # of those that have been unpacked
        self._held: Array = np.empty(0, np.uint8)  # the latest unpacked bytes
        self._held_stop = 0  # the position after those

    @staticmethod
    def at_start(file: ByteStore, offset: int, size: int) -> "SnappyReader":
        """Begin on the data at `offset`, which must unpack to `size` bytes."""
        head = io.BytesIO(read_bytes(file, offset, 5))
        if read_varint(head) != size:
            raise ValueError("Snappy's size is not that of its page")
        return SnappyReader(file, SnappyPlace(offset + head.tell(), 0, size), reads_ahead=True)

    @property
    def remaining(self) -> int:
        return self._size - self._position

    def place(self) -> SnappyPlace:
        """Return the place of the next byte."""
        block, skip = divmod(self._position, _BLOCK_BYTES)
        is_unpacked = block < len(self._block_offsets)
        offset = self._block_offsets[block] if is_unpacked else self._next_offset
        return SnappyPlace(offset, skip, self.remaining + skip)

    def read(self, count: int) -> memoryview:
        """Return the next bytes, which stay valid."""
        if count > self.remaining:
            raise ValueError("a value runs past the end of its page")
        if self._position + count > self._held_stop:
            self._unpack_up_to(self._position + max(count, self._least))
        start = len(self._held) - (self._held_stop - self._position)
        self._position += count
        return self._held[start : start + count].data

    def _unpack_up_to(self, stop: int) -> None:
        stop = min(self._size, stop + -stop % _BLOCK_BYTES)
        unread = max(0, self._held_stop - self._position)
        size = unread + stop - self._held_stop
        memory = np.empty(size + _SPARE_BYTES, np.uint8)
        memory[:unread] = self._held[len(self._held) - unread :]
        filled = unread
        while filled < size:
            wanted = min(size - filled, _MOST_BLOCKS_READ * _BLOCK_BYTES)
            filled += self._unpack_blocks(address_of(memory) + filled, wanted)
        self._held, self._held_stop = memory[:size], stop

    def _unpack_blocks(self, target: int, size: int) -> int:
        """Unpack `size` bytes to an address, or at least one block of them. Returns how many."""
        blocks = -(-size // _BLOCK_BYTES)
        # Audio hardly shrinks or grows. If a little more than its size is too little, fewer blocks
        # come of this call.
        packed_size = max(size + size // 256, _MAX_PACKED_BLOCK_BYTES)
        packed = np.empty(packed_size + _SPARE_BYTES, np.uint8)
        count = self._file.read_into(self._next_offset, packed[:packed_size].data)
        ends = np.empty(blocks, np.int64)
        kernel = loader.load(__name__, None, 5)
        done = kernel(address_of(packed), count, target, size, address_of(ends))
        if not done:
            raise ValueError("a block of Snappy cannot be unpacked")
        *offsets, last = (self._next_offset + ends[:done]).tolist()
        self._block_offsets += [self._next_offset, *offsets]
        self._next_offset = last
        return min(size, done * _BLOCK_BYTES)


def generate(program: "KernelProgram", shape: None) -> None:
    """Write kernel(packed, packed_size, target, target_size, ends). It returns a count of blocks.

    It stops before the first block that is incomplete or invalid. `ends[i]` becomes the number of
    packed bytes up to the end of block i.
    """
    from featkit._jit.values import I8, I32, I64, vector_type  # Only a run that compiles needs it.

    f = program.function("kernel", 5)
    packed_address, packed_size, target_address, target_size, ends_address = f.arguments
    packed, target = packed_address.pointer_to(I8), target_address.pointer_to(I8)
    sixteen, sixty_four = vector_type(I8, 16), vector_type(I8, 64)
    failed = 2**40  # As the position in the target, it ends both loops.
    taken, written, blocks = (f.variable(f.constant(I64, 0)) for _ in range(3))

    with f.repeat(lambda: written.value < target_size):
        block_start = written.value
        block_stop = (block_start + _BLOCK_BYTES).at_most(target_size)
        with f.repeat(lambda: written.value < block_stop):
            at, out = taken.value, written.value
            tag = packed[at].to(I64) & 255
            following = (packed + at + 1).view(I32)[0].to(I64)
            kind, upper = tag & 3, tag >> 2
            written.value = f.constant(I64, failed)  # until the element proves valid

            with f.when(kind.equals(0)):
                # From 60 up, the tag tells how many more bytes hold the length.
                width = (upper - 59).at_least(0)
                length = (upper < 60).choose(upper, following & ((at.like(1) << 8 * width) - 1)) + 1
                start = at + 1 + width
                with f.when((start + length <= packed_size) & (out + length <= block_stop)):
                    with f.loop(0, length, 64) as i:
                        vector = (packed + start + i).view(sixty_four)[0]
                        (target + out + i).view(sixty_four)[0] = vector
                    taken.value, written.value = start + length, out + length

            with f.when(kind.differs(0)):
                is_short = kind.equals(1)
                width = at.like(1) << (kind - 1)
                distance = following & ((at.like(1) << 8 * width) - 1)
                distance |= is_short.choose((tag >> 5) << 8, 0)
                length = is_short.choose((upper & 7) + 4, upper + 1)
                fits = (at + 1 + width <= packed_size) & (out + length <= block_stop)
                with f.when(fits & (distance > 0) & (distance <= out - block_start)):
                    earlier = target + (out - distance)
                    overlaps = distance < length.at_most(16)
                    with f.when(overlaps, rarely=True), f.loop(0, length) as i:
                        target[out + i] = earlier[i]
                    with f.when(overlaps.equals(0)), f.loop(0, length, 16) as i:
                        (target + out + i).view(sixteen)[0] = (earlier + i).view(sixteen)[0]
                    taken.value, written.value = at + 1 + width, out + length

        with f.when(written.value.equals(block_stop)):
            ends_address.pointer_to(I64)[blocks.value] = taken.value
            blocks.value += 1
    f.finish(blocks.value)
