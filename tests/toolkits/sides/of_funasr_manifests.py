"""FunASR: its scp2jsonl, its index of such a file, and its audio reader."""

from pathlib import Path

import common  # noqa: F401
from funasr.datasets.audio_datasets.index_ds import IndexDSJsonlRankFull
from funasr.datasets.audio_datasets.scp2jsonl import gen_jsonl_from_wav_text_list
from funasr.utils.load_utils import load_audio_text_image_video
from manifests import MONO, store_rows, text_of

paths = [path for path in MONO if "16000" in path] + ["utt1.wav"]  # It resamples any other.
Path("wav.scp").write_text("".join(f"u{n} {path}\n" for n, path in enumerate(paths)))
Path("text").write_text("".join(f"u{n} {text_of(n)}\n" for n in range(len(paths))))
gen_jsonl_from_wav_text_list(["wav.scp", "text"], jsonl_file_out="train.jsonl")
store_rows(
    "train.jsonl",
    (
        {"text": row["target"], "samples": load_audio_text_image_video(row["source"])}
        for row in IndexDSJsonlRankFull("train.jsonl").contents
    ),
)
