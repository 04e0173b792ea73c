"""SpeechBrain: the samples that it reads for each row of a CSV."""

import numpy as np
from common import run_example, store_example
from speechbrain.dataio.dataio import read_audio
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.lobes.features import Fbank

found = {}
for key, row in DynamicItemDataset.from_csv("rows.csv").data.items():
    stretch = {"file": row["wav"], "start": int(row["start"]), "stop": int(row["stop"])}
    found[key] = read_audio(stretch).numpy()
np.savez("rows.npz", **found)

theirs = Fbank(n_mels=80)(read_audio({"file": "utt1.wav", "start": 8000, "stop": 24000})[None])
store_example(run_example("SpeechBrain")["features"], theirs)
