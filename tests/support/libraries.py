"""Each preset's reference, from the real libraries: samples within ±1 to (frames, columns).

Where a model's own package is too heavy, these are the calls that it makes to torch and librosa.
"""

import warnings

import numpy as np

from tests.support.definitions import low_frame_rate
from tests.support.oracles import need

CLASSES = {
    "whisper": "WhisperFeatureExtractor",
    "parakeet": "ParakeetFeatureExtractor",
    "ast": "ASTFeatureExtractor",
    "w2v-bert": "SeamlessM4TFeatureExtractor",
    "speech2text": "Speech2TextFeatureExtractor",
}


def extractor(preset, **settings):
    need("transformers")
    import transformers

    with warnings.catch_warnings(action="ignore"):
        return getattr(transformers, CLASSES[preset])(**settings)


def through(own, **flags):
    def compute(samples):
        result = own(samples, sampling_rate=own.sampling_rate, **flags)
        rows = np.asarray(result[own.model_input_names[0]][0])
        if type(own).__name__ == CLASSES["parakeet"]:
            return rows[: int(result["attention_mask"].sum())]
        return rows.T if type(own).__name__ == CLASSES["whisper"] else rows

    return compute


def _of_torch(preset):
    need("torch"), need("librosa")
    import librosa
    import torch
    import torchaudio

    def spectra(samples, size, hop, center):
        window = torch.hann_window(size)
        return torch.stft(samples, size, hop, window=window, center=center, return_complex=True)

    rate, size, high = (16000, 512, None) if preset == "espnet" else (22050, 1024, 8000)
    weights = torch.from_numpy(librosa.filters.mel(sr=rate, n_fft=size, n_mels=80, fmax=high))
    vocos = torchaudio.transforms.MelSpectrogram(24000, 1024, hop_length=256, n_mels=100, power=1)

    def espnet(samples):
        parts = torch.view_as_real(spectra(samples, 512, 128, True))
        return (weights @ (parts[..., 0] ** 2 + parts[..., 1] ** 2)).clamp(min=1e-10).log().T

    def hifigan(samples):
        padded = torch.nn.functional.pad(samples[None], (384, 384), "reflect")[0]
        parts = torch.view_as_real(spectra(padded, 1024, 256, False))
        return (weights @ (parts.pow(2).sum(-1) + 1e-9).sqrt()).clamp(min=1e-5).log().T

    def kaldi(samples):
        flags = {"num_mel_bins": 80, "window_type": "hamming", "energy_floor": 0.0}
        return torchaudio.compliance.kaldi.fbank(samples[None] * 32768, **flags)

    compute = {
        "espnet": espnet,
        "hifigan": hifigan,
        "vocos": lambda samples: vocos(samples).clamp(min=1e-7).log().T,
        "wespeaker": lambda samples: (logs := kaldi(samples)) - logs.mean(dim=0),
        "funasr": lambda samples: low_frame_rate(kaldi(samples).numpy()),
    }[preset]
    return lambda samples: np.asarray(compute(torch.from_numpy(samples)))


def reference(preset):
    if preset in CLASSES:
        return through(extractor(preset))
    if preset != "librosa":
        return _of_torch(preset)
    need("librosa")
    import librosa

    return lambda samples: librosa.power_to_db(librosa.feature.melspectrogram(y=samples)).T
