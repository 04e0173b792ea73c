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
    with Spool(budget) as spool:
        earlier = spool.record([b"x" * BLOCK] * 2)
        tape = spool.record(chunks)
        earlier.close()
        spool.record([b"y" * BLOCK] * 3)
        target = memoryview(bytearray(count))
        assert target[: tape.read_into(offset, target)] == whole[offset : offset + count]


def test_the_space_of_a_closed_tape_is_used_again():
    with Spool(0) as spool:
        for _ in range(5):
            spool.record([bytes(2 * BLOCK)]).close()
        assert os.fstat(spool._file.fileno()).st_size == 2 * BLOCK
