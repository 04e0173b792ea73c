"""NeMo: a tiny model, saved as a .nemo, with the loader that its `validation_ds` asks for."""

import json
import os
import shutil

import numpy as np
import soundfile
import torch
from common import leave_out, run_example, store, store_example

leave_out("nemo.lightning.one_logger_callback")  # its telemetry
leave_out("datasets", "datasets.distributed", "wget", "jiwer", "texterrors", "mediapy")
leave_out("IPython", "IPython.display", "pyannote", "pyannote.core", "pyannote.metrics")
leave_out("pyannote.metrics.diarization")

from nemo.collections.asr.models import EncDecCTCModel  # noqa: E402
from omegaconf import OmegaConf  # noqa: E402

MODULES = "nemo.collections.asr.modules"
USUAL = {"window_size": 0.025, "features": 80, "n_fft": 512}
CLASSIC, LHOTSE = {"channel_selector": "average"}, {"use_lhotse": True, "channel_selector": 0}
# The preprocessor's settings and the loader's.
VARIANTS = {
    "usual": (USUAL, CLASSIC),
    "lhotse": (USUAL, LHOTSE),
    "silent": ({}, {"channel_selector": 0}),
    "unusual": (
        {"sample_rate": 22050, "window": "hamming", "normalize": "NA", "preemph": None}
        | {"lowfreq": 60, "highfreq": 3800, "mag_power": 1.0, "mel_norm": None, "stft_conv": True}
        | {"log_zero_guard_type": "clamp", "log_zero_guard_value": "eps"},
        CLASSIC,
    ),
}


def saved_model(variant, preprocessor, loader):
    rate, columns = preprocessor.get("sample_rate", 16000), preprocessor.get("features", 64)
    block = {"filters": 8, "repeat": 1, "kernel": [3], "stride": [1], "dilation": [1]}
    block |= {"dropout": 0.0, "residual": False}
    config = {
        "sample_rate": rate,
        "labels": ["a"],
        "preprocessor": {"_target_": f"{MODULES}.AudioToMelSpectrogramPreprocessor"} | preprocessor,
        "encoder": {"_target_": f"{MODULES}.ConvASREncoder", "feat_in": columns}
        | {"activation": "relu", "jasper": [block]},
        "decoder": {"_target_": f"{MODULES}.ConvASRDecoder", "feat_in": 8}
        | {"num_classes": 1, "vocabulary": ["a"]},
        "validation_ds": {"manifest_filepath": None, "sample_rate": rate, "labels": ["a"]}
        | {"batch_size": 1, "shuffle": False, "num_workers": 0, "defer_setup": True}
        | loader,
    }
    os.mkdir(variant)
    EncDecCTCModel(OmegaConf.create(config)).save_to(path := f"{variant}/model.nemo")
    return EncDecCTCModel.restore_from(path).eval()


def model_input(model, path, **times):
    row = {"audio_filepath": os.path.abspath(path), "text": "a"}
    with open("row.json", "w") as manifest:
        print(json.dumps(row | {"duration": soundfile.info(path).duration} | times), file=manifest)
    config = OmegaConf.to_container(model.cfg.validation_ds) | {"manifest_filepath": "row.json"}
    model.setup_validation_data(OmegaConf.create(config))
    samples, lengths, *_ = next(iter(model.val_dataloader()))
    features, frames = model.preprocessor(input_signal=samples, length=lengths)
    return features[0, :, : frames[0]].T


models = {variant: saved_model(variant, *settings) for variant, settings in VARIANTS.items()}
for variant, model in models.items():
    store(variant, lambda path, model=model: model_input(model, path))

with open("manifest.json") as rows:
    stretches = [
        model_input(models["lhotse"], row.pop("audio_filepath"), **row)
        for row in map(json.loads, rows)
    ]
np.savez("manifest.npz", *stretches)

shutil.copy("usual/model.nemo", "model.nemo")
ours = run_example("NeMo")["log_probs"].detach()
samples = torch.from_numpy(soundfile.read("utt1.wav", dtype="float32")[0])[None]
lengths = torch.tensor([samples.shape[1]])
theirs, frames, _ = models["usual"](input_signal=samples, input_signal_length=lengths)
store_example(ours, theirs[:, : frames[0]].detach())
