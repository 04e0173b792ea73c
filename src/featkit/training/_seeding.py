"""Randomness that depends on what it is for, and not on what ran before it."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterator

import numpy as np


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
