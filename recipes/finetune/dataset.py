"""Saves a folder's WAV and FLAC files as a Hugging Face dataset, with their transcripts.

Usage: dataset.py AUDIO_DIR TEXT MODEL OUT, where TEXT has the lines of KEY WORDS that MODEL wrote.
"""

import sys
from pathlib import Path

import datasets

folder, text, model, out = sys.argv[1:]
files = (x for x in Path(folder).resolve().rglob("*") if x.suffix.lower() in (".wav", ".flac"))
paths = {"_".join(path.stem.split()): str(path) for path in files}
rows = []
for line in Path(text).read_text("utf-8").splitlines():
    key, _, words = line.partition(" ")
    if key not in paths:
        sys.exit(f"{key} is no WAV or FLAC file. Give train.py a dataset of your own.")
    audio = {"bytes": None, "path": paths[key]}
    rows.append({"id": key, "audio": audio, "text": words, "model_labelled_by": model})
dataset = datasets.Dataset.from_list(rows).cast_column("audio", datasets.Audio(decode=False))
dataset.save_to_disk(out)
