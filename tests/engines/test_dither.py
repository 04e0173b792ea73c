import math

import numpy as np

from featkit._engines import dither
from tests.support.reference import documented_noise


def test_the_noise_is_standard_normal_and_uncorrelated():
    noise = documented_noise(dither.utterance_seed(0, "utt"), 5000, 400)
    error = 5 / math.sqrt(noise.size)
    for power, expected, spread in [(1, 0, 1), (2, 1, 2**0.5), (3, 0, 15**0.5), (4, 3, 96**0.5)]:
        assert abs((noise**power).mean() - expected) < error * spread
    tail = math.erfc(4 / math.sqrt(2))
    assert abs((abs(noise) > 4).mean() - tail) < error * math.sqrt(tail)
    for lag in (1, 2, 3, 160, 400, 401, 560):
        assert abs((noise * np.roll(noise, lag)).mean()) < error
    other = documented_noise(dither.utterance_seed(0, "utu"), 5000, 400)
    assert abs((noise * other).mean()) < error
