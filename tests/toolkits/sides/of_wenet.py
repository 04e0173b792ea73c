"""WeNet is not on PyPI, so these are the calls of its dataset/processor.py, in their order.

soundfile reads the samples, since `torchaudio.load` now needs another package.
"""

import json
import os
import shutil

import librosa
import numpy as np
import soundfile
import torch
import torchaudio
import yaml
from common import run_example, store, store_example
from torchaudio.compliance import kaldi

FRAMES = {"num_mel_bins": 80, "frame_shift": 10, "frame_length": 25, "dither": 0.1}
TRAINING = {"speed_perturb": True, "spec_aug": True, "split_with_space": True, "batch_conf": {}}
VARIANTS = {
    "usual": {"fbank_conf": FRAMES, "resample_conf": {"resample_rate": 16000}} | TRAINING,
    "8k": {"fbank_conf": {"window_type": "hamming"}, "resample_conf": {"resample_rate": 8000}},
    "mfcc": {"feats_type": "mfcc", "mfcc_conf": {"num_mel_bins": 40, "high_freq": 3800}},
    "log-mel": {"feats_type": "log_mel_spectrogram"},
}


def log_mel(samples, rate):
    spectra = torch.stft(samples, 400, 160, window=torch.hann_window(400), return_complex=True)
    filters = torch.from_numpy(librosa.filters.mel(sr=rate, n_fft=400, n_mels=80))
    logs = (filters @ spectra[:, :-1].abs() ** 2).clamp(min=1e-10).log10()
    return ((logs.clamp(min=logs.max() - 8) + 4) / 4).T


def model_input(config, wav, start=None, end=None):
    channels, rate = soundfile.read(wav, dtype="float32", always_2d=True)
    if start is not None:
        channels = channels[int(start * rate) : int(end * rate)]
    wanted = config.get("resample_conf", {}).get("resample_rate", 16000)
    samples = torchaudio.transforms.Resample(rate, wanted)(torch.from_numpy(channels.T[:1]))
    if (kind := config.get("feats_type", "fbank")) == "log_mel_spectrogram":
        return log_mel(samples[0], wanted)
    settings = config[f"{kind}_conf"] | {"dither": 0.0, "sample_frequency": wanted}
    if kind == "mfcc":
        return kaldi.mfcc(samples * 32768, num_ceps=40, **settings)
    return kaldi.fbank(samples * 32768, energy_floor=0.0, **settings)


for variant, config in VARIANTS.items():
    os.mkdir(variant)
    with open(f"{variant}/train.yaml", "w") as file:
        yaml.safe_dump({"encoder": "conformer", "dataset_conf": config}, file)
    store(variant, lambda path, config=config: model_input(config, path))

with open("data.list") as file:
    rows = [json.loads(line) for line in file]
usual = VARIANTS["usual"]
np.savez("data.npz", **{x["key"]: model_input(usual, x["wav"], x["start"], x["end"]) for x in rows})

shutil.copytree("usual", "exp")
theirs = model_input(usual, rows[0]["wav"], rows[0]["start"], rows[0]["end"])
store_example(run_example("WeNet")["speech"][0], theirs)
