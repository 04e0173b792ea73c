import os
import random

from hypothesis import given
from hypothesis import strategies as st

from featkit._streams.spool import BLOCK, Spool


@given(st.lists(st.integers(0, 2 * BLOCK), max_size=4), st.integers(0, 3 * BLOCK), st.data())
def test_any_range_reads_back_from_memory_and_disk(sizes, budget, data):
    chunks = [random.Random(size).randbytes(size) for size in sizes]
    whole = b"".join(chunks)
    offset, count = (data.draw(st.integers(0, len(whole) + 9)) for _ in range(2))
    spool = Spool(budget)
    earlier = spool.record([b"x" * BLOCK] * 2)
    recorded, reserved = spool.record(chunks), spool.reserve(len(whole))
    del earlier
    spool.record([b"y" * BLOCK] * 3)
    reserved.write_at(offset, [whole[offset:]])
    reserved.write_at(0, [whole[:offset]])
    for store in (recorded, reserved):
        target = memoryview(bytearray(count))
        assert target[: store.read_into(offset, target)] == whole[offset : offset + count]


def test_the_room_of_what_is_dropped_is_used_again():
    spool = Spool(0)
    for _ in range(5):
        spool.record([bytes(2 * BLOCK)])
    assert os.fstat(spool.file.descriptor).st_size == 2 * BLOCK
