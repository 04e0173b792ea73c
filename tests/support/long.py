"""Utterances that are too long to be held whole, made of little audio."""

import numpy as np

LONG_BYTES = 2**23
# A second at 16 kHz gives 2.56 MB of features.
DENSE = {"frame_shift": 0.125}


def speech_of(voice, count):
    """It never repeats, so that rows which change places are seen."""
    noise = np.random.default_rng(count).integers(-20, 20, count, np.int16)
    return np.resize(voice // 2, count) + noise


def long_matrix(rows=30_000, columns=80):
    matrix = np.random.default_rng(rows).standard_normal((rows, columns), np.float32) * 4 + 10
    assert matrix.nbytes > LONG_BYTES
    return matrix
