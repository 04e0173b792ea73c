"""Random numbers that depend on what they are for, and not on what ran before them.

Every draw in training is seeded by a *purpose*: a tuple such as `(seed, "augment", epoch, key)`.
No generator's state has to be saved or shared, so workers, ranks and resumed runs all agree.

Stored loader states rely on these draws. Changing a purpose or a hash changes resumed runs.
"""

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

KeyHashes = NDArray[np.uint64]

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def as_python_value(value: object) -> object:
    """Turn a NumPy scalar into the equal Python number, whose text and JSON form are stable."""
    return value.item() if isinstance(value, np.generic) else value


def seed_for(*purpose: object) -> int:
    """Hash a purpose into a 64-bit seed."""
    text = ascii(tuple(map(as_python_value, purpose)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def generator_for(*purpose: object) -> np.random.Generator:
    return np.random.default_rng(seed_for(*purpose))


@contextlib.contextmanager
def seeded_globals(*purpose: object) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch for a block, and restore them after.

    This makes other people's code repeatable, without disturbing the draws of the model.
    """
    seed = seed_for(*purpose)
    torch = sys.modules.get("torch")
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch and torch.get_rng_state()

    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch:
        torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


class KeyedRandom:
    """Random numbers for many records at once, one number for each record in every call.

    A record's number is a hash of the seed, its key, how many times it has been served, and the
    purpose of the call. So a sampler can draw the speeds of a million records in milliseconds, and
    a worker later draws the same speeds for the few records of its batch.
    """

    def __init__(self, seed: int, key_hashes: KeyHashes, times_served: NDArray[np.int64]) -> None:
        seeds_of_keys = _scramble(key_hashes ^ np.uint64(seed_for(seed)))
        self._seeds = seeds_of_keys + times_served.astype(np.uint64)

    def uniform(self, purpose: str) -> NDArray[np.float64]:
        """Draw from [0, 1)."""
        hashes = _scramble(self._seeds * _SPLITMIX_INCREMENT + np.uint64(seed_for(purpose)))
        top_53_bits = (hashes >> np.uint64(11)).view(np.int64)
        return np.multiply(top_53_bits, 2.0**-53, dtype=np.float64)

    def choice(self, purpose: str, count: int, probability: float) -> NDArray[np.int64]:
        """With this probability draw one of `range(count)`, and otherwise give -1."""
        drawn = self.uniform(purpose)
        chosen = np.minimum(drawn / (probability or 1) * count, count - 1).astype(np.int64)
        return np.where(drawn < probability, chosen, -1)


def _scramble(bits: KeyHashes) -> KeyHashes:
    """The output function of the generator SplitMix64."""
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)
