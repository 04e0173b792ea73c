"""Prints a manifest of a folder's WAV and FLAC files. Usage: manifest.py AUDIO_DIR TEXT MODEL"""

import json
import sys
from pathlib import Path

import soundfile

folder, text, model = sys.argv[1:]
files = (x for x in Path(folder).resolve().rglob("*") if x.suffix.lower() in (".wav", ".flac"))
paths = {"_".join(path.stem.split()): str(path) for path in files}
for line in Path(text).read_text("utf-8").splitlines():
    key, _, words = line.partition(" ")
    if key not in paths:
        sys.exit(f"{key} is no WAV or FLAC file. List such audio in a manifest of your own.")
    audio = {"audio_filepath": paths[key], "duration": soundfile.info(paths[key]).duration}
    print(json.dumps({"id": key, **audio, "text": words, "model_labelled_by": model}))
