import numpy as np
import pytest

import featkit
from tests.support.files import store, write


@pytest.fixture
def table():
    """23 records of 5 to 27 frames in a.scp, with text and utt2spk, and packed in `pack`."""
    rng = np.random.default_rng(0)
    records = {f"sp0.9-utt{i:02d}": rng.random((5 + i * 7 % 23, 8), "f4") for i in range(23)}
    store("a.ark", records, "a.scp")
    write("text", "".join(f"{key} {'to be ' * (i % 3)}\n" for i, key in enumerate(records)))
    write("utt2spk", "".join(f"{key} {'bac'[i % 3]}\n" for i, key in enumerate(records)))
    featkit.pack("a.scp", "pack", text="text", labels="utt2spk", shard_size="20k")
    return records
