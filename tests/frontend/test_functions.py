"""`featkit.fbank` and `featkit.mfcc`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import featkit
from tests.support.reference import reference_fbank
from tests.support.tolerance import assert_close


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: x.astype(">i2"),
        lambda x: x / 32768,
        lambda x: (x / 32768).tolist(),
        lambda x: (x / np.float32(32768))[None],
        lambda x: np.stack([x, x[::-1]], axis=1)[:, 0],
    ],
)
def test_every_form_of_samples_gives_the_reference(voice, convert):
    assert_close(featkit.fbank(convert(voice)), reference_fbank(voice))


def test_floats_on_the_int16_scale_need_sample_scale(voice):
    with pytest.raises(featkit.UsageError, match="sample_scale=1"):
        featkit.fbank(voice.astype(np.float32))
    with pytest.raises(featkit.UsageError, match="within ±1"):
        featkit.fbank(voice.astype(np.float32), preset="lhotse")
    assert_close(featkit.fbank(voice.astype(np.float32), sample_scale=1), reference_fbank(voice))


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (np.zeros((1000, 2), np.int16), "one channel"),
        (np.zeros(1000, np.int32), "int16 or float"),
        (np.full(1000, np.nan), "NaN"),
        (np.append(np.zeros(1000), -np.inf), "infinity"),
        (np.zeros(399, np.int16), "too few for one frame"),
        (np.zeros(0), "too few for one frame"),
    ],
)
def test_unusable_samples_are_refused(samples, cause):
    with pytest.raises(featkit.FeatkitError, match=cause):
        featkit.fbank(samples)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_mel_bin": 40}, "Did you mean num_mel_bins"),
        ({"num_mel_bins": 2}, "at least 3"),
        ({"num_mel_bins": 10**9}, "at most 2048"),
        ({"num_mel_bins": 40.5}, "whole number"),
        ({"dither": float("nan")}, "must be a number"),
        ({"window_type": "hann"}, "one of povey"),
        ({"preset": "htk"}, "no preset"),
        ({"frame_length": 0.025}, "in milliseconds"),
        ({"frame_length": 1e6}, "must be 2 to 32768"),
        ({"frame_shift": 0.01}, "less than a sample"),
        ({"high_freq": 9000}, "holds 0 to 8000 Hz"),
        ({"vtln_warp": 1.1, "vtln_low": 10}, "does not fit"),
        ({"sample_frequency": 8000}, "allow_downsample"),
        ({"sample_rate": 0}, "sample rate is 0"),
        ({"sample_rate": 22050, "round_to_power_of_two": False}, "551 samples.*odd"),
    ],
)
def test_impossible_options_are_refused(voice, options, cause):
    with pytest.raises(featkit.UsageError, match=cause):
        featkit.fbank(voice, **options)


def test_frame_sizes_are_truncated_to_whole_samples():
    assert len(featkit.fbank(np.zeros(60 * 22050, np.int16), 22050)) == 6012


def test_an_empty_filter_is_kept_with_a_warning(voice):
    with pytest.warns(UserWarning, match="1 of the 128 mel filters"):
        features = featkit.fbank(voice, num_mel_bins=128)
    assert np.isclose(features, -15.94238).all(axis=0).sum() == 1


def test_dither_follows_the_seed_and_the_key(voice):
    first = featkit.fbank(voice, dither=1, seed=1, key="a")
    np.testing.assert_array_equal(featkit.fbank(voice, dither=1, seed=1, key="a"), first)
    assert (featkit.fbank(voice, dither=1, seed=2, key="a") != first).mean() > 0.9
    assert (featkit.fbank(voice, dither=1, seed=1, key="b") != first).mean() > 0.9


def test_threads_do_not_disturb_each_other(voice):
    cuts = [voice[start:] for start in range(0, 6400, 50)]
    with ThreadPoolExecutor(8) as pool:
        for cut, features in zip(cuts, pool.map(featkit.fbank, cuts), strict=True):
            assert_close(features, reference_fbank(cut))
