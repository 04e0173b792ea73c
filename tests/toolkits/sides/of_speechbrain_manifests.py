"""SpeechBrain: its datasets from CSV and from JSON, which are written as its recipes write them."""

import csv
import json

from manifests import MONO, store_rows, text_of
from speechbrain.dataio.dataio import read_audio
from speechbrain.dataio.dataset import DynamicItemDataset

ROOT = {"data_root": "."}
stretches = [(path, 101 * n, 101 * n if n == 3 else 5000 + n) for n, path in enumerate(MONO)]

with open("train.csv", "w", newline="", encoding="utf-8") as file:
    writer = csv.writer(file)
    writer.writerow(["ID", "duration", "wav", "start", "stop", "end_time", "spk_id", "wrd"])
    for n, (path, start, stop) in enumerate(stretches):
        writer.writerow([f"u{n}", 0.3, f"$data_root/{path}", start, stop, 0.9, n % 3, text_of(n)])
store_rows(
    "train.csv",
    (
        {"key": key, "text": row["wrd"], "speaker": row["spk_id"]}
        | {
            "samples": read_audio(
                {"file": row["wav"]} | {x: int(row[x]) for x in ("start", "stop")}
            )
        }
        for key, row in DynamicItemDataset.from_csv("train.csv", ROOT).data.items()
    ),
)

by_key = {}
for n, (path, start, stop) in enumerate(stretches):
    file = f"{{data_root}}/{path}"
    wav = [file, {"file": file, "start": start}, {"file": file, "start": start, "stop": stop}]
    by_key[f"u{n}"] = {"wav": wav[n % 3], "length": 1.0, "words": text_of(n)}
with open("train.json", "w", encoding="utf-8") as file:
    json.dump(by_key, file, indent=2)
store_rows(
    "train.json",
    (
        {"key": key, "text": row["words"], "samples": read_audio(row["wav"])}
        for key, row in DynamicItemDataset.from_json("train.json", ROOT).data.items()
    ),
)
