"""Kaldi's resampler and the change of speed, against sox and against their definitions."""

import itertools
import subprocess
from fractions import Fraction

import numpy as np
import pytest

import featkit
from featkit._frontend.steps.resample import KaldiResampler, SpeedChange
from featkit._rows import Rows
from tests.support.fences import fenced
from tests.support.oracles import program
from tests.support.tolerance import amplitude_error

RATES = [
    *[(old, 16000) for old in (48000, 44100, 22050, 8000, 17600, 15999, 384000)],
    *[(24255, 22050), (8000, 48000)],
]
FACTORS = ["0.5", "0.75", "0.9", "0.95", "0.999", "1", "1.001", "1.1", "1.5", "1.873", "2"]
STEPS = {f"{old}:{new}": KaldiResampler(old, new) for old, new in RATES} | {
    factor: SpeedChange(Fraction(factor)) for factor in FACTORS
}
each_step = pytest.mark.parametrize("step", STEPS.values(), ids=list(STEPS))


def noise(count):
    return np.random.default_rng(0).integers(-(2**15), 2**15, count, np.int16)


def from_sox(samples, factor, rate=16000):
    command = [program("sox"), *f"-R -D -t s16 -r {rate} -c 1 - -t f32 - speed {factor}".split()]
    done = subprocess.run(command, input=samples.tobytes(), capture_output=True, check=True)
    return np.frombuffer(done.stdout, np.float32)


def assert_as_sox(samples, factor):
    samples = samples // 2  # sox would clip what overshoots.
    ours, theirs = SpeedChange(Fraction(factor)).whole(samples), from_sox(samples, factor)
    assert ours.shape == theirs.shape and ours.dtype == np.float32
    # sox's second stage droops by up to 0.06% at the top of the band, and starts from rest.
    assert np.linalg.norm((ours - theirs)[8:]) <= 2e-4 * np.linalg.norm(theirs)
    features = [featkit.fbank(x[8:], sample_rate=16000) for x in (ours, theirs)]
    # It also rounds its length up, which moves the edge of the band a little.
    assert amplitude_error(*features) <= 3e-3


@pytest.mark.parametrize("factor", FACTORS)
def test_a_change_of_speed_gives_soxs_samples_and_features(voice, factor):
    assert_as_sox(voice, factor)


@pytest.mark.parametrize("factor", ["0.9", "1.1"])
def test_a_change_of_speed_is_as_soxs_for_many_speakers(speech, factor):
    for samples in list(speech.values())[::10]:
        assert_as_sox(samples, factor)


@pytest.mark.parametrize("rate", [16000, 44100])
@pytest.mark.parametrize("factor", ["0.56", "0.8", "0.912", "1.1", "1.12", "1.584", "2"])
def test_a_change_of_speed_rounds_its_count_as_sox_does(factor, rate):
    step = SpeedChange(Fraction(factor), rate)
    half = step.factor.numerator // 2
    for count in (0, 1, 2, half, half + 1, 101 * half):
        assert step.count(count) == len(from_sox(noise(count), factor, rate))


@pytest.mark.parametrize("factor", ["0.9", "1.1", "1.873"])
def test_a_change_of_speed_moves_a_tone_and_leaves_no_alias(processor, factor):
    step, times = SpeedChange(Fraction(factor)), np.arange(8000)
    tones = np.sin(times) + (step.factor > 1) * np.sin(3.0 * times)
    changed = step.whole(tones.astype(np.float32))
    expected = np.sin(np.arange(len(changed)) * float(factor))
    np.testing.assert_allclose(changed[300:-300], expected[300:-300], rtol=0, atol=3e-6)


@pytest.mark.parametrize(("old_rate", "new_rate"), RATES)
def test_kaldis_resampler_is_a_sinc_under_a_hann_window(processor, old_rate, new_rate):
    old = noise(old_rate + 1001)
    new = KaldiResampler(old_rate, new_rate).whole(old)
    assert len(new) == np.ceil(len(old) * new_rate / old_rate)
    band = 0.99 * min(old_rate, new_rate)
    for index in [*range(20), *range(20, len(new), 97), *range(len(new) - 20, len(new))]:
        centre = index * old_rate // new_rate
        near = np.arange(max(0, centre - 200), min(len(old), centre + 200))
        crossings = (near / old_rate - index / new_rate) * band
        window = np.cos(np.pi * crossings / 12) ** 2 * (abs(crossings) < 6)
        expected = old[near] @ (np.sinc(crossings) * window) * band / old_rate / 2**15
        assert abs(new[index] - expected) < 1e-6


class Watched(Rows):
    def __init__(self, samples):
        self.samples, self.shape, self.dtype = samples, samples.shape, samples.dtype

    def read(self, first, stop):
        self.asked = first, stop
        return self.samples[first:stop].copy()


@each_step
def test_any_range_has_the_bits_of_the_whole_and_reads_what_it_says(processor, step):
    source, rng = Watched(noise(40000)), np.random.default_rng(1)
    whole = step.whole(source.samples)
    cuts = sorted({0, 1, len(whole) - 1, len(whole), *rng.integers(len(whole), size=30).tolist()})
    for first, stop in itertools.pairwise(cuts):
        assert step.read(source, first, stop).tobytes() == whole[first:stop].tobytes()
        low, high = step.needs(first, stop)
        assert source.asked == (max(0, low), min(high, 40000))


@each_step
def test_a_stream_of_floats_has_the_bits_of_the_whole_of_integers(step):
    samples, flow = noise(20000), step.flow()
    pieces = np.split(samples / np.float32(2**15), [0, 1, 2, 9, 300, 301, *range(460, 9000, 160)])
    streamed = [flow.push(piece, piece is pieces[-1]) for piece in pieces]
    assert np.concatenate(streamed).tobytes() == step.whole(samples).tobytes()
    assert len(streamed[-1]) < step.count(len(pieces[-1]) + 500)


def test_one_channel_of_several_is_read_in_its_steps():
    stereo, step = noise(2000).reshape(-1, 2), STEPS["0.9"]
    assert step.whole(stereo[:, 1]).tobytes() == step.whole(stereo[:, 1].copy()).tobytes()


@each_step
@pytest.mark.parametrize("at_end", [False, True])
def test_the_kernel_stays_inside_its_memory(processor, step, at_end, monkeypatch):
    def empty(count, dtype):
        memory = fenced(count, dtype, at_end)
        memory.view(np.uint8)[:] = 0xFF  # NaN, which spoils a result if it is ever read
        return memory

    for count, dtype in itertools.product((1, 17, 5003), (np.int16, np.float32)):
        samples = fenced(count, dtype, at_end)
        samples[:] = noise(count)
        expected = step.whole(samples)
        with monkeypatch.context() as patch:
            patch.setattr(np, "empty", empty)
            for first in (0, len(expected) - 1):
                result = step.read(samples, first, len(expected))
                assert result.tobytes() == expected[first:].tobytes()
