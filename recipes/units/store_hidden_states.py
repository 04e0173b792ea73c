"""Run wav2vec2 over any corpus, and store one layer's hidden states as a table of features."""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoFeatureExtractor, AutoModel

import featkit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("audio")
parser.add_argument("folder", type=Path)
parser.add_argument("model")
parser.add_argument("--layer", type=int, default=6)
arguments = parser.parse_args()

extractor = AutoFeatureExtractor.from_pretrained(arguments.model)
model = AutoModel.from_pretrained(arguments.model).eval()
rate = extractor.sampling_rate
frame_rate = rate / model.config.inputs_to_logits_ratio  # 50 frames a second


@torch.no_grad()
def hidden_states(samples):
    inputs = extractor(samples, sampling_rate=rate, return_tensors="pt")
    return model(**inputs, output_hidden_states=True).hidden_states[arguments.layer][0].numpy()


# The model's memory grows with the square of the length, so long recordings go in chunks. Its first
# frame takes 25 ms. Compression stores a value in one byte.
corpus = featkit.open_corpus(arguments.audio, chunk=30, min_duration=0.025)
ark, scp = arguments.folder / "hidden.ark", arguments.folder / "hidden.scp"
with featkit.write(ark, index=scp, frame_rate=frame_rate, compress=True) as out:
    for utterance in corpus:
        samples, _ = utterance.load(sample_rate=rate)
        out[utterance.key] = hidden_states(samples)
for key in corpus.filtered:
    print(f"{key} is left out: it is shorter than 25 ms", file=sys.stderr)
