"""What the sides for manifests share. Each has its toolkit write manifests, and read them back."""

import json
from pathlib import Path

import numpy as np

MONO = sorted(map(str, Path("clips").glob("[eo]*-mono.wav")))  # of a second or more, at each rate
TEXTS = ['"Yes," she said', "naïve 你好", "it's 1,5", "plain"]


def text_of(number):
    return TEXTS[number % len(TEXTS)]


def store_rows(manifest, rows):
    """Keeps what the toolkit read: each row's "samples", and any "key", "text" or "speaker"."""
    rows = list(rows)
    np.savez(f"{manifest}.npz", *(np.asarray(row.pop("samples")) for row in rows))
    Path(f"{manifest}.read").write_text(json.dumps(rows))
