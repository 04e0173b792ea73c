"""Kaldi's fbank in plain float64, written apart from featkit's plan. No dither, no VTLN."""

import numpy as np


def reference_fbank(
    samples,
    rate=16000,
    *,
    bins=80,
    length=400,
    shift=160,
    fft_length=512,
    snip_edges=True,
    window="povey",
):
    """`samples` are on the int16 scale."""
    samples = np.asarray(samples, np.float64)
    if snip_edges:
        starts = np.arange(0, len(samples) - length + 1, shift)
    else:
        starts = np.arange((len(samples) + shift // 2) // shift) * shift + shift // 2 - length // 2
    there_and_back = np.concatenate([samples, samples[::-1]])
    frames = there_and_back.take(starts[:, None] + np.arange(length), mode="wrap")
    frames -= frames.mean(axis=1, keepdims=True)
    frames -= 0.97 * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    frames *= np.hanning(length) ** 0.85 if window == "povey" else np.hamming(length)
    power = np.abs(np.fft.rfft(frames, fft_length))[:, :-1] ** 2

    def mel(hertz):
        return 1127 * np.log(1 + hertz / 700)

    step = (mel(rate / 2) - mel(20)) / (bins + 1)
    centres = mel(20) + step * np.arange(1, bins + 1)
    positions = mel(np.arange(fft_length // 2) * rate / fft_length)
    weights = np.maximum(0, 1 - np.abs(positions[:, None] - centres) / step)
    return np.log(np.maximum(power @ weights, np.finfo(np.float32).eps))
