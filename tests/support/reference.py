"""Kaldi's fbank in plain float64, written apart from featkit's plan. No VTLN."""

import numpy as np


def documented_noise(seed, frames, length):
    from featkit._engines import dither  # The benchmarks import this file under the release.

    """The noise that _engines/dither.py defines, with NumPy's logarithm and sine."""
    low, high = np.array([seed], "<i8").view("<i4")[:, None]
    state = dither.frame_state(low, high, np.arange(frames, dtype=np.int32)[:, None])
    radius, angle, sign = dither.draw(state, np.arange((length + 1) // 2, dtype=np.int32))
    radius = np.sqrt(-2 * np.log((radius + 0.5) * dither.RADIUS_STEP)) * np.where(sign < 0, -1, 1)
    pairs = radius * np.exp(1j * (angle - 1023.5) * dither.ANGLE_STEP)
    return pairs.view(np.float64)[:, :length]


def reference_fbank(
    samples,
    rate=16000,
    *,
    bins=80,
    length=400,
    shift=160,
    fft_length=512,
    snip_edges=True,
    noise=0,
    window=None,
):
    """`samples` are on the int16 scale."""
    samples = np.asarray(samples, np.float64)
    if snip_edges:
        starts = np.arange(0, len(samples) - length + 1, shift)
    else:
        starts = np.arange((len(samples) + shift // 2) // shift) * shift + shift // 2 - length // 2
    there_and_back = np.concatenate([samples, samples[::-1]])
    frames = there_and_back.take(starts[:, None] + np.arange(length), mode="wrap") + noise
    frames -= frames.mean(axis=1, keepdims=True)
    frames -= 0.97 * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    frames *= np.hanning(length) ** 0.85 if window is None else window
    power = np.abs(np.fft.rfft(frames, fft_length))[:, :-1] ** 2

    def mel(hertz):
        return 1127 * np.log(1 + hertz / 700)

    step = (mel(rate / 2) - mel(20)) / (bins + 1)
    centres = mel(20) + step * np.arange(1, bins + 1)
    positions = mel(np.arange(fft_length // 2) * rate / fft_length)
    weights = np.maximum(0, 1 - np.abs(positions[:, None] - centres) / step)
    return np.log(np.maximum(power @ weights, np.finfo(np.float32).eps))
