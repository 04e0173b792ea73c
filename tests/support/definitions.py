"""Each model's front end in plain float64, written apart from featkit. Samples are within ±1."""

import numpy as np

from tests.support.reference import reference_fbank

RATES = {"hifigan": 22050, "vocos": 24000, "librosa": 22050}


def rate_of(preset):
    return RATES.get(preset, 16000)


def power(samples, size, hop, margin, edges="reflect", window=None, periodic=True):
    """Of the short-time Fourier transform, with a Hann window in the middle of each frame."""
    length = window or size
    hann = np.hanning(length + 1)[:-1] if periodic else np.hanning(length)
    hann = np.pad(hann, ((size - length) // 2, size - length - (size - length) // 2))
    mode = {"reflect": "reflect", "zeros": "constant", "mirror": "symmetric"}[edges]
    padded = np.pad(np.asarray(samples, np.float64), margin, mode)
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[::hop]
    return abs(np.fft.rfft(frames * hann)) ** 2


def filters(rate, size, count, high=None, *, htk=False):
    """(FFT bins, filters). Slaney's have equal area, and HTK's equal height."""
    high = high or rate / 2
    if htk:
        corners = 700 * ((1 + high / 700) ** np.linspace(0, 1, count + 2) - 1)
    else:
        mels = np.linspace(0, 15 + 27 * np.log(high / 1000) / np.log(6.4), count + 2)
        corners = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(size, 1 / rate)[:, None]
    left, middle, right = corners[:-2], corners[1:-1], corners[2:]
    shape = np.minimum((hertz - left) / (middle - left), (right - hertz) / (right - middle))
    return np.maximum(shape, 0) * (1 if htk else 2 / (right - left))


def whisper(samples, total=480_000, bins=80):
    samples = np.pad(samples, (0, max(0, total - len(samples))))
    mel = power(samples, 400, 160, 200)[:-1] @ filters(16000, 400, bins)
    logs = np.log10(np.maximum(mel, 1e-10))
    return (np.maximum(logs, logs.max() - 8) + 4) / 4


def _centred(values):
    values = values - values[0]  # So that a constant column comes to exactly zero.
    return values - values.mean(axis=0)


def _variance(values, lost):
    return (_centred(values) ** 2).sum(axis=0) / max(1, len(values) - lost)


def parakeet(samples):
    samples = np.asarray(samples, np.float64)
    emphasised = samples - 0.97 * np.append(0, samples[:-1])
    spectra = power(emphasised, 512, 160, 256, "zeros", 400, periodic=False)
    logs = np.log(spectra[: len(samples) // 160] @ filters(16000, 512, 80) + 2.0**-24)
    return _centred(logs) / (np.sqrt(_variance(logs, 1)) + 1e-5)


def espnet(samples):
    return np.log(np.maximum(power(samples, 512, 128, 256) @ filters(16000, 512, 80), 1e-10))


def hifigan(samples):
    magnitudes = np.sqrt(power(samples, 1024, 256, 384) + 1e-9)
    return np.log(np.maximum(magnitudes @ filters(22050, 1024, 80, 8000), 1e-5))


def vocos(samples):
    magnitudes = np.sqrt(power(samples, 1024, 256, 512))
    return np.log(np.maximum(magnitudes @ filters(24000, 1024, 100, htk=True), 1e-7))


def librosa(samples):
    mel = power(samples, 2048, 512, 1024, "zeros") @ filters(22050, 2048, 128)
    decibels = 10 * np.log10(np.maximum(mel, 1e-10))
    return np.maximum(decibels, decibels.max() - 80)


def ast(samples):
    logs = reference_fbank(samples, bins=128, window=np.hanning(400))
    return (np.pad(logs, ((0, 1024 - len(logs)), (0, 0))) + 4.2677393) / (2 * 4.5689974)


def w2v_bert(samples):
    logs = reference_fbank(samples * 32768.0)
    standard = _centred(logs) / np.sqrt(_variance(logs, 1) + 1e-7)
    return np.pad(standard, ((0, len(logs) % 2), (0, 0))).reshape(-1, 160)


def speech2text(samples):
    logs = reference_fbank(samples * 32768.0)
    return _centred(logs) / (np.sqrt(_variance(logs, 0)) + 1e-300)


def wespeaker(samples):
    return _centred(reference_fbank(samples * 32768.0, window=np.hamming(400)))


def low_frame_rate(logs):
    padded = np.pad(logs, ((3, 7), (0, 0)), "edge")
    return np.array([padded[start : start + 7].ravel() for start in range(0, len(logs), 6)])


def funasr(samples):
    return low_frame_rate(reference_fbank(samples * 32768.0, window=np.hamming(400)))


DEFINITIONS = {
    function.__name__.replace("_", "-"): function
    for function in (
        *(whisper, parakeet, espnet, hifigan, vocos, librosa),
        *(ast, w2v_bert, speech2text, wespeaker, funasr),
    )
}


def assert_as_good(ours, theirs, largest=0.05):
    ours = np.asarray(ours)
    assert ours.shape == theirs.shape and ours.dtype == np.float32
    errors = abs(ours - theirs)
    assert errors.mean() < 1e-4 and errors.max() < largest, f"{errors.mean()=}, {errors.max()=}"
