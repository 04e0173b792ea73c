"""Seeded combinations of fbank options, with audio at the rate that each wants."""

import random

import numpy as np

RATES = (8000, 16000, 22050, 44100, 48000)


def draw_options(seed):
    """The audio's rate, and options that Kaldi accepts for it."""
    rng = random.Random(seed)
    audio_rate = RATES[seed % len(RATES)]
    rate = rng.choice(RATES) if rng.random() < 0.3 else audio_rate
    length = rng.choice([25, 25, 20, 32, 27.3, 50])
    even = int(rate * 0.001 * float(np.float32(length))) % 2 == 0
    return audio_rate, {
        "sample_frequency": rate,
        "allow_downsample": True,
        "allow_upsample": True,
        "frame_length": length,
        "frame_shift": rng.choice([10, 10, 12.5, 7.7, 60]),
        "snip_edges": rng.random() < 0.5,
        "round_to_power_of_two": not even or rng.random() < 0.6,
        "window_type": rng.choice(
            ["povey", "hamming", "hanning", "rectangular", "sine", "blackman"]
        ),
        "blackman_coeff": rng.choice([0.42, 0.45]),
        "preemphasis_coefficient": rng.choice([0.97, 0.97, 0, 0.5, 1]),
        "remove_dc_offset": rng.random() < 0.7,
        "num_mel_bins": rng.choice([3, 23, 26, 40, 41] + [64, 80] * (rate > 8000)),
        "low_freq": rng.choice([20, 0, 64]),
        "high_freq": rng.choice([0, -200, 3700]) if rate == 8000 else rng.choice([0, -200, 7600]),
        "vtln_warp": rng.choice([1, 1, 0.88, 1.13]),
        "vtln_low": rng.choice([100, 200]),
        "vtln_high": 3400 if rate == 8000 else 7000,
        "use_energy": rng.random() < 0.5,
        "raw_energy": rng.random() < 0.5,
        "energy_floor": rng.choice([0, 1, 1e6]),
        "htk_compat": rng.random() < 0.5,
        "use_log_fbank": rng.random() < 0.8,
        "use_power": rng.random() < 0.7,
    }


def draw_mfcc_options(seed):
    """Without upsampling: its empty band is rounding noise, which would enter every cepstrum."""
    rate, options = draw_options(seed)
    rng, bins = random.Random(-seed - 1), options["num_mel_bins"]
    del options["use_log_fbank"], options["use_power"]
    if options["sample_frequency"] > rate:
        rate = options["sample_frequency"]
    return rate, options | {
        "num_ceps": min(bins, rng.choice([1, 2, 13, 13, 20, 80])),
        "cepstral_lifter": rng.choice([22, 22, 0, 7.5]),
    }


def at_rate(samples, rate):
    """16 kHz samples at another rate, over a noise floor such as a microphone would leave."""
    count = len(samples) * rate // 16000
    changed = np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)
    noise = np.random.default_rng(0).normal(3, 2, count)
    return np.clip(changed + noise, -32768, 32767).astype(np.int16)
