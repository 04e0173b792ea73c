"""Whisper's transcripts of stored features, as lines of KEY WORDS.

The pieces of a recording are joined. They were cut by the clock, so a word at a seam may be lost.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import torch
import transformers

import featkit

BATCH = 8


def transcripts(folder, features, language=None):
    """For each key and its (frames, bins), the key and the words."""
    transformers.logging.set_verbosity_error()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()
    tokenizer, features = transformers.AutoTokenizer.from_pretrained(folder), iter(features)
    while batch := dict(itertools.islice(features, BATCH)):
        inputs = torch.from_numpy(np.stack(list(batch.values()))).transpose(1, 2)
        tokens = model.generate(inputs.to(model.dtype), language=language or None)
        texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
        yield from zip(batch, map(str.split, texts), strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "features", "text", "--language"):
        parser.add_argument(name)
    given = parser.parse_args()
    pieces, lines = transcripts(given.model, featkit.read(given.features), given.language), []
    for key, own in itertools.groupby(pieces, lambda piece: piece[0].rpartition("-")[0]):
        lines.append(" ".join([key, *(word for _, words in own for word in words)]) + "\n")
    Path(given.text).write_text("".join(lines), "utf-8", "surrogateescape")
    print(f"{len(lines)} transcripts are in {given.text}")


if __name__ == "__main__":
    main()
