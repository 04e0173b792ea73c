"""Randomness that depends on what it is for, and not on what ran before it."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]


def plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def seed_of(*purpose: object) -> int:
    return int.from_bytes(
        hashlib.blake2b(ascii(tuple(map(plain, purpose))).encode(), digest_size=8).digest()
    )


def generator(*purpose: object) -> np.random.Generator:
    return np.random.default_rng(seed_of(*purpose))


@contextlib.contextmanager
def seeded_globals(*purpose: object) -> Iterator[None]:
    """For other people's code that draws from the global generators. They are put back after."""
    seed, torch = seed_of(*purpose), sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch:
        torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])


def _mixed(x: Hashes) -> Hashes:
    """SplitMix64's last step."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


class KeyedRandom:
    """Random numbers for many records at once, each from a hash of its key and its turn.

    A sampler gets a million in milliseconds, and a worker the same ones for its batch.
    """

    def __init__(self, seed: int, keys: Hashes, turns: NDArray[np.int64]) -> None:
        self._seeds = _mixed(keys ^ np.uint64(seed_of(seed))) + turns.astype(np.uint64)

    def uniform(self, purpose: str) -> NDArray[np.float64]:
        """From 0 up to 1."""
        hashes = _mixed(self._seeds * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed_of(purpose)))
        return np.multiply((hashes >> np.uint64(11)).view(np.int64), 2.0**-53, dtype=np.float64)

    def choice(self, purpose: str, count: int, probability: float) -> NDArray[np.int64]:
        """One of so many with this probability, and else -1."""
        drawn = self.uniform(purpose)
        chosen = np.minimum(drawn / (probability or 1) * count, count - 1).astype(np.int64)
        return np.where(drawn < probability, chosen, -1)
