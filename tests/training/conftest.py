import os

import numpy as np
import pytest

import featkit
from tests.support.files import store, wav_bytes, write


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


@pytest.fixture
def noise():
    """Noise of 5 s in long/ and of 0.3 s in short/, as floats, and a room's response in rirs/."""
    rng, made = np.random.default_rng(1), {}
    response = rng.normal(0, 2000, 3000) * np.exp(-np.arange(3000) / 600)
    response[40] = -20000
    for name, samples in {
        "long": rng.normal(0, 3000, 80000) * np.linspace(0.1, 1, 80000),
        "short": rng.normal(0, 3000, 4800),
        "rirs": response,
    }.items():
        os.mkdir(name)
        write(f"{name}/{name}.wav", wav_bytes(samples))
        made[name] = samples.astype("i2") / 32768
    return made
