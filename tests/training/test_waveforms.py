"""The changes to the samples, against arithmetic."""

import os

import numpy as np
import pytest

import featkit
from featkit.training import AudioDataset
from tests.support.files import refused, wav_bytes, write
from tests.support.oracles import need

FRONT = featkit.FrontEnd()


def turns(count=1, audio="wav.scp", front=FRONT, **options):
    """The first utterance's item in each of so many epochs."""
    dataset = AudioDataset(audio, front, **{"payload": "samples"} | options)
    return [dataset.set_epoch(epoch) or dataset[0] for epoch in range(count)]


def decibels(signal, other):
    return 10 * np.log10(np.mean(np.square(signal)) / np.mean(np.square(other)))


@pytest.fixture
def clean(clips):
    return clips["spk1-utt1"] / 32768


@pytest.mark.parametrize("factor", [0.9, 1.1, 1.237])
def test_a_speed_scales_a_tones_frequency_and_its_length(factor):
    write("tone.wav", wav_bytes(16384 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)))
    samples = turns(audio="tone.wav", speed=factor)[0]["samples"]
    expected = 0.5 * np.sin(2 * np.pi * 440 * factor * np.arange(np.ceil(16000 / factor)) / 16000)
    np.testing.assert_allclose(samples[20:-20], expected[20:-20], atol=1e-3)


@pytest.mark.slow
def test_speed_and_reverberation_match_lhotse(clean, noise):
    need("lhotse")
    import lhotse

    write("rirs/rirs.wav", wav_bytes(-32768 * noise["rirs"]))  # lhotse looks for a positive peak.
    cut, room = map(lhotse.Recording.from_file, ("clips/spk1-utt1.wav", "rirs/rirs.wav"))
    theirs = cut.perturb_speed(0.9).reverb_rir(room).load_audio()[0]
    ours = turns(speed=0.9, reverb="rirs", reverb_prob=1)[0]["samples"]
    np.testing.assert_allclose(ours[: len(theirs)], theirs, atol=1e-4)


@pytest.mark.parametrize("name", ["long", "short"])
def test_noise_is_a_stretch_of_its_recording_at_the_snr(clean, noise, name):
    snrs, places = [], set()
    for item in turns(12, noise=name, snr=(0, 30), noise_prob=1):
        added, ring = item["samples"] - clean, noise[name]
        spectrum = np.fft.rfft(ring) * np.fft.rfft(added[: len(ring)], len(ring)).conj()
        places.add(place := np.fft.irfft(spectrum).argmax())
        stretch = np.resize(np.roll(ring, -place), len(clean))
        np.testing.assert_allclose(
            added, stretch * 10 ** (decibels(added, stretch) / 20), atol=1e-6
        )
        snrs.append(decibels(clean, added))
    assert 0 <= min(snrs) < 10 < 20 < max(snrs) <= 30 and len(places) > 10
    added = turns(noise=name, snr=7, noise_prob=1)[0]["samples"] - clean
    assert decibels(clean, added) == pytest.approx(7, abs=1e-4)


def test_noise_at_another_rate_keeps_its_frequency(clean):
    write("hum.wav", wav_bytes(9000 * np.sin(2 * np.pi * 1000 * np.arange(96000) / 48000), 48000))
    added = turns(noise="hum.wav", noise_prob=1)[0]["samples"] - clean
    assert abs(np.fft.rfft(added[:16000])).argmax() == 1000


@pytest.mark.parametrize("count", [500, 3000, 25000])
def test_reverberation_is_the_convolution_at_the_same_time_and_power(clean, noise, count):
    write("a.wav", wav_bytes(32768 * (dry := clean[-count:])))
    expected = np.convolve(dry, noise["rirs"])[40:][:count]
    expected *= 10 ** (decibels(dry, expected) / 20)
    wet = turns(audio="a.wav", reverb="rirs", reverb_prob=1)[0]["samples"]
    np.testing.assert_allclose(wet, expected, atol=2e-6 * abs(expected).max() + 1e-9)


@pytest.mark.parametrize(
    ("name", "value"), [("speed", 1.1), ("gain", (3, 6)), ("noise", "short"), ("reverb", "rirs")]
)
def test_each_augmentation_is_applied_with_its_probability(clean, noise, name, value):
    write("a.wav", wav_bytes(32768 * (dry := clean[8000:8800])))
    for share, low, high in ((0, 0, 0), (0.25, 32, 68)):  # Three deviations around 50.
        items = turns(200 if share else 20, "a.wav", **{name: value, f"{name}_prob": share})
        assert low <= sum(not np.array_equal(item["samples"], dry) for item in items) <= high


def test_gain_is_in_decibels_and_the_users_function_comes_last(clean):
    def transform(samples, rate, rng):
        return np.r_[samples, rate, rng.random()] / 16000

    first, second = turns(2, gain=-20, transform=transform, payload="both")
    np.testing.assert_allclose(first["samples"][:-1], np.r_[clean / 160000, 1], rtol=1e-6)
    assert first["samples"][-1] != second["samples"][-1]
    np.testing.assert_array_equal(first["feats"], featkit.fbank(first["samples"]))
    assert "spk1-utt1" in refused(turns, transform=lambda samples, rate: samples * np.nan)


@pytest.mark.parametrize("speed", [1, 0.9])
def test_a_crop_is_a_stretch_of_the_whole_with_its_features(clean, speed):
    whole, items = (
        turns(speed=speed)[0]["samples"],
        turns(30, speed=speed, crop=0.5, payload="both"),
    )
    for item in items:
        np.testing.assert_array_equal(item["samples"], whole[round(item["start"] * 16000) :][:8000])
        np.testing.assert_array_equal(item["feats"], featkit.fbank(item["samples"]))
    starts = sorted(item["start"] * 16000 / (len(whole) - 8000) for item in items)
    assert 0 <= starts[0] < 0.2 and 0.8 < starts[-1] <= 1


def test_every_crop_has_the_same_length(clean):
    np.testing.assert_array_equal(turns(crop=4)[0]["samples"], np.tile(clean, 3)[:64000])
    front = featkit.FrontEnd(sample_frequency=22050, allow_upsample=True)
    dataset = AudioDataset("wav.scp", front, crop=8192 / 22050, speed=(0.9, 1.1), payload="both")
    assert {len(item["samples"]) for item in dataset} == {8192}
    assert dataset.frames.tolist() == [len(item["feats"]) for item in dataset]


def test_bad_noise_or_a_silent_response_is_never_skipped(clean, noise):
    os.truncate("long/long.wav", 9000)
    assert "long.wav" in refused(turns, noise="long", noise_prob=1, skip_bad="all")
    write("rirs/rirs.wav", wav_bytes(np.zeros(99)))
    assert "is silent" in refused(turns, reverb="rirs", reverb_prob=1, skip_bad="all")
