"""ESPnet: a task reads a recipe, writes its config.yaml, and builds the preprocessor and model."""

import os
import shutil

import librosa
import soundfile
import torch
import yaml
from common import leave_out, run_example, store, store_example

leave_out("g2p_en", "tacotron_cleaner", "tacotron_cleaner.cleaners")  # g2p_en downloads data.

from espnet2.tasks.asr import ASRTask  # noqa: E402
from espnet2.tasks.s2t import S2TTask  # noqa: E402
from espnet2.train.iterable_dataset import IterableESPnetDataset  # noqa: E402
from espnet2.utils.yaml_no_alias_safe_dump import yaml_no_alias_safe_dump  # noqa: E402

TOKENS = "<blank> <unk> <na> <notimestamps> <0.00> <30.00> <sop> <sos> <eos> <sos/eos>"
TINY = {"num_blocks": 1, "linear_units": 8, "attention_heads": 1}
RECIPE = {
    "encoder": "transformer",
    "encoder_conf": TINY | {"output_size": 8},
    "decoder": "transformer",
    "decoder_conf": TINY,
    "batch_type": "numel",
}
OWSM = {"n_fft": 512, "win_length": 400, "hop_length": 160, "fs": "16k"}
UNUSUAL = {"win_length": 401, "hop_length": 80, "window": "hamming", "center": False}
UNUSUAL |= {"n_mels": 40, "fmin": 60, "fmax": 3800, "htk": True}
VARIANTS = {
    "silent": (ASRTask, {}),
    "8k": (ASRTask, {"frontend_conf": UNUSUAL | {"fs": "8k"}}),
    "22k": (ASRTask, {"frontend_conf": {"fs": 22050, "window": None}}),
    "44k": (ASRTask, {"frontend_conf": {"fs": "44.1k", "n_fft": 2048, "hop_length": 441}}),
    "mixed": (ASRTask, {"preprocessor_conf": {"force_single_channel": True}}),
    "volume": (ASRTask, {"speech_volume_normalize": 0.3}),
    "unused": (ASRTask, {"speech_volume_normalize": 0.3, "use_preprocessor": False}),
    "owsm": (
        S2TTask,
        {"frontend_conf": OWSM, "preprocessor_conf": {"fs": 16000, "speech_length": 30}},
    ),
    "owsm-volume": (
        S2TTask,
        {"speech_volume_normalize": 1.0, "preprocessor_conf": {"speech_length": 2.5}},
    ),
}


def saved_model(variant, task, settings):
    os.mkdir(variant)
    with open(recipe := f"{variant}/recipe.yaml", "w") as file:
        yaml.safe_dump(RECIPE | settings, file)
    flags = ["--config", recipe, "--token_list", "tokens.txt", "--token_type", "char"]
    arguments = task.get_parser().parse_args([*flags, "--output_dir", variant])
    model = task.build_model(arguments)
    with open(f"{variant}/config.yaml", "w") as file:  # as its trainer does
        yaml_no_alias_safe_dump(vars(arguments), file, indent=4, sort_keys=False)
    torch.save(model.state_dict(), f"{variant}/model.pth")
    return model.eval(), task.build_preprocess_fn(arguments, train=False)


def samples_of(path, preprocess, rate):
    """ESPnet does not resample. For other rates its users load the audio with librosa."""
    if soundfile.info(path).samplerate != rate:
        samples, _ = librosa.load(path, sr=rate, mono=False)
        soundfile.write(path := "resampled.wav", samples.T, rate, "FLOAT")
    with open("wav.scp", "w") as file:
        print("utt", path, file=file)
    [(_, data)] = IterableESPnetDataset([("wav.scp", "speech", "sound")], preprocess=preprocess)
    return torch.from_numpy(data["speech"])[None], torch.tensor([len(data["speech"])])


def model_input(model, preprocess, path):
    rate = model.frontend.logmel.mel_options["sr"]
    features, frames = model._extract_feats(*samples_of(path, preprocess, rate))
    return features[0, : frames[0]]


with open("tokens.txt", "w") as file:
    print(*TOKENS.split(), sep="\n", file=file)
models = {variant: saved_model(variant, *settings) for variant, settings in VARIANTS.items()}
for variant, made in models.items():
    store(variant, lambda path, made=made: model_input(*made, path))

shutil.copytree("volume", "exp")
model, preprocess = models["volume"]
theirs, _ = model.encode(*samples_of("utt1.wav", preprocess, 16000))
store_example(run_example("ESPnet")["encoded"].detach(), theirs.detach())
