"""fairseq: the scripts of its examples write the manifests, and its datasets read them.

Its packages' `__init__` load every model and fail on today's Python, so they are not run.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

import pandas as pd
import soundfile
from common import leave_out
from manifests import MONO, store_rows, text_of

FAIRSEQ = Path(importlib.util.find_spec("fairseq").origin).parent
leave_out("fairseq", "fairseq.data", "fairseq.data.data_utils", "fairseq.data.audio.data_cfg")
leave_out("torchaudio", "torchaudio.sox_effects")  # Mono audio gets no effects.
sys.modules["fairseq.data"].__path__ = [str(FAIRSEQ / "data")]
sys.modules["fairseq.data"].FairseqDataset = object

from fairseq.data.audio.audio_utils import get_features_or_waveform  # noqa: E402
from fairseq.data.audio.raw_audio_dataset import FileAudioDataset  # noqa: E402
from fairseq.data.audio.speech_to_text_dataset import SpeechToTextDatasetCreator  # noqa: E402


def run_example(script, *arguments):
    sys.argv = [script, *arguments]
    return runpy.run_path(str(FAIRSEQ / "examples" / script), run_name="__main__")


def read_samples(manifest):
    dataset = FileAudioDataset(manifest, 16000, shuffle=False)
    return [dataset[number]["source"].numpy() for number in range(len(dataset))]


chapter = Path("LibriSpeech/19/198")
chapter.mkdir(parents=True)
texts = {f"19-198-{number:04d}": text_of(number) for number in range(4)}
paths = [path for path in MONO if "16000" in path] + ["utt1.wav"]
for number, key in enumerate(texts):
    samples, rate = soundfile.read(paths[number % len(paths)], dtype="int16")
    soundfile.write(chapter / f"{key}.flac", samples[number:], rate)
(chapter / "19-198.trans.txt").write_text("".join(f"{k} {v}\n" for k, v in texts.items()))

run_example("wav2vec/wav2vec_manifest.py", "LibriSpeech", "--valid-percent=0")
run_example("wav2vec/libri_labels.py", "train.tsv", "--output-dir=.", "--output-name=train")
pairs = zip(read_samples("train.tsv"), Path("train.wrd").read_text().splitlines(), strict=True)
store_rows("train.tsv", ({"samples": samples, "text": text} for samples, text in pairs))

tools = run_example("speech_to_text/data_utils.py")
tools["create_zip"](chapter, Path("flac.zip"))
ranges, lengths = tools["get_zip_manifest"](Path("flac.zip"), is_audio=True)
Path("zipped.tsv").write_text(".\n" + "".join(f"{ranges[x]}\t{lengths[x]}\n" for x in ranges))
store_rows("zipped.tsv", ({"samples": samples} for samples in read_samples("zipped.tsv")))

rows = [(key, ranges[key], lengths[key], texts[key], "19") for key in ranges]
names = ["id", "audio", "n_frames", "tgt_text", "speaker"]
tools["save_df_to_tsv"](pd.DataFrame(rows, columns=names), "s2t.tsv")
store_rows(
    "s2t.tsv",
    (
        {"key": row["id"], "text": row["tgt_text"], "speaker": row["speaker"]}
        | {"samples": get_features_or_waveform(row["audio"], need_waveform=True)}
        for row in SpeechToTextDatasetCreator._load_samples_from_tsv(".", "s2t")
    ),
)
