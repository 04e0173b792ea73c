import os
import random

from hypothesis import given
from hypothesis import strategies as st

from featkit._io.spool import SPOOL_BLOCK_BYTES, Spool


@given(
    st.lists(st.integers(0, 2 * SPOOL_BLOCK_BYTES), max_size=4),
    st.integers(0, 3 * SPOOL_BLOCK_BYTES),
    st.data(),
)
def test_any_range_reads_back_from_memory_and_disk(sizes, budget, data):
    chunks = [random.Random(size).randbytes(size) for size in sizes]
    whole = b"".join(chunks)
    offset, count = (data.draw(st.integers(0, len(whole) + 9)) for _ in range(2))
    spool = Spool(budget)
    earlier = spool.record([b"x" * SPOOL_BLOCK_BYTES] * 2)
    recorded, reserved = spool.record(chunks), spool.reserve(len(whole))
    del earlier
    spool.record([b"y" * SPOOL_BLOCK_BYTES] * 3)
    reserved.write_at(offset, [whole[offset:]])
    reserved.write_at(0, [whole[:offset]])
    for store in (recorded, reserved):
        target = memoryview(bytearray(count))
        assert target[: store.read_into(offset, target)] == whole[offset : offset + count]


def test_the_space_of_dropped_bytes_is_used_again():
    spool = Spool(0)
    for _ in range(5):
        spool.record([bytes(2 * SPOOL_BLOCK_BYTES)])
    assert os.fstat(spool.file.descriptor).st_size == 2 * SPOOL_BLOCK_BYTES
