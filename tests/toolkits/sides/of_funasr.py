"""FunASR: `AutoModel` loads a model's folder, and a hook sees what `generate` gives the network."""

import inspect
import json
import os

import numpy as np
import torch
from common import run_example, store, store_example
from funasr import AutoModel
from funasr.register import tables
from omegaconf import OmegaConf

FRONT_END = {"fs": 16000, "window": "hamming", "n_mels": 80, "lfr_m": 7, "lfr_n": 6, "dither": 0.0}
UNUSUAL = {"fs": 8000, "window": "povey", "n_mels": 40, "frame_length": 20, "frame_shift": 8}
UNUSUAL |= {"lfr_m": 5, "lfr_n": 1, "snip_edges": False, "upsacle_samples": False, "dither": 0.0}
TINY = {"output_size": 8, "attention_heads": 1, "linear_units": 8, "num_blocks": 1}
SENSE_VOICE = {
    "model": "SenseVoiceSmall",
    "model_conf": {},
    "encoder": "SenseVoiceEncoderSmall",
    "encoder_conf": TINY | {"tp_blocks": 1},
    "tokenizer": "CharTokenizer",
    "tokenizer_conf": {"token_list": ["<blank>", "a", "<unk>"]},
    "frontend": "WavFrontend",
    "frontend_conf": FRONT_END,
}
SPEAKER = {
    "model_conf": {"feat_dim": 80},
    "frontend": "WavFrontend",
    "frontend_conf": {"fs": 16000},
}
LISTED = {"init_param": "model.pt", "config": "config.yaml"}
# The config, the files of statistics in the folder, and what a configuration.json lists.
VARIANTS = {
    "usual": (SENSE_VOICE, [], None),
    "unusual": (SENSE_VOICE | {"frontend_conf": UNUSUAL | {"filter_length_min": 5}}, [], None),
    "statistics": (SENSE_VOICE, ["am.mvn"], None),
    "listed": (
        SENSE_VOICE,
        ["am.mvn", "other.mvn"],
        LISTED | {"frontend_conf": {"cmvn_file": "other.mvn"}},
    ),
    "unlisted": (SENSE_VOICE, ["am.mvn"], LISTED),
    "campplus": (SPEAKER | {"model": "CAMPPlus"}, [], None),
    "eres2net": (SPEAKER | {"model": "ERes2NetV2"}, [], None),
}


class Seen(Exception):
    """It carries the network's input out of `generate`, which spares running the network."""


def write_statistics(path, seed):
    random = np.random.default_rng(seed)
    layers = {"AddShift": random.uniform(-14, -8, 560), "Rescale": random.uniform(0.1, 0.2, 560)}
    with open(path, "w") as file:
        file.write("<Nnet>\n<Splice> 560 560\n[ 0 ]\n")
        for name, numbers in layers.items():
            print(f"<{name}> 560 560\n<LearnRateCoef> 0 [", *numbers, "]", file=file)
        file.write("</Nnet>\n")


def saved_model(variant, config, statistics, listed):
    os.mkdir(variant)
    OmegaConf.save(config, f"{variant}/config.yaml")
    for seed, name in enumerate(statistics):
        write_statistics(f"{variant}/{name}", seed)
    if listed:
        with open(f"{variant}/configuration.json", "w") as file:
            json.dump({"file_path_metas": listed}, file)
    torch.save({}, f"{variant}/model.pt")  # The weights stay as its seed makes them.
    return AutoModel(model=variant, device="cpu", disable_update=True, disable_pbar=True)


def model_input(auto, path):
    def stop(features, *_):
        raise Seen(features[0].detach())

    is_recogniser = hasattr(auto.model, "encoder")
    network = auto.model.encoder if is_recogniser else auto.model
    network.forward = stop
    try:
        auto.generate(path)
    except Seen as seen:  # SenseVoice puts four learnt prompts before the frames.
        return seen.args[0][4 * is_recogniser :]
    finally:
        del network.forward


models = {variant: saved_model(variant, *settings) for variant, settings in VARIANTS.items()}
for variant, auto in models.items():
    store(variant, lambda path, auto=auto: model_input(auto, path))

sources = {
    name: "".join(inspect.getsource(x) for x in kind.__mro__ if x.__module__.startswith("funasr"))
    for name, kind in tables.model_classes.items()
}
with open("classes.json", "w") as file:
    calls = "extract_fbank(", "extract_feature(", "def inference("
    json.dump({name: [x for x in calls if x in text] for name, text in sources.items()}, file)

example = run_example("FunASR")
store_example(
    example["embedding"].detach(), example["auto"].generate("utt1.wav")[0]["spk_embedding"]
)
