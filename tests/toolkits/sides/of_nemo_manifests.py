"""NeMo: its writer of manifests, and the collections and the audio reader of its classic loader."""

import os

import numpy as np
from common import leave_out
from manifests import MONO, store_rows, text_of

leave_out("nemo.lightning.one_logger_callback")  # its telemetry
leave_out("datasets", "datasets.distributed", "wget", "jiwer", "texterrors", "mediapy")
leave_out("IPython", "IPython.display", "pyannote", "pyannote.core", "pyannote.metrics")
leave_out("pyannote.metrics.diarization")

from nemo.collections.asr.parts.preprocessing.segment import AudioSegment  # noqa: E402
from nemo.collections.asr.parts.utils.manifest_utils import write_manifest  # noqa: E402
from nemo.collections.common.parts.preprocessing import collections  # noqa: E402


def samples_of(entry, selector=None):
    times = {"offset": entry.offset or 0, "duration": entry.duration}
    return AudioSegment.from_file(entry.audio_file, channel_selector=selector, **times).samples


random = np.random.default_rng(0)
rows = []
for number in range(200):
    offset, duration = (int(x) / 1000 for x in random.integers([1, 150], [400, 900]))
    times = [
        {"offset": offset, "duration": duration},  # Some go beyond the end.
        {"offset": offset, "duration": duration},
        {"duration": duration},
        {"offset": offset, "duration": 100000},
        {"duration": 30, "start_time": 0.2, "end_time": 0.5, "channel": 1},
    ][number % 5]
    text = {"normalized_text" if number % 3 else "text": text_of(number)}
    path = f"../{MONO[number % len(MONO)]}"
    rows.append({"audio_filepath": path, "id": number, "label": f"s{number % 7}"} | times | text)
rows = [row for row in rows if "start_time" not in row or row["id"] < 40]
os.mkdir("lists")
write_manifest("lists/train.json", rows)
entries = collections.ASRAudioText("lists/train.json", parser=lambda text: [0])
labelled = collections.ASRSpeechLabel("lists/train.json")
store_rows(
    "lists/train.json",
    (
        {"samples": samples_of(entry), "text": entry.text_raw, "speaker": other.label}
        for entry, other in zip(entries, labelled, strict=True)
    ),
)

# NeMo takes the selector from its config, and so it is handed over here.
rows = [
    {"audio_filepath": "clips/odd-16000-stereo.wav", "duration": 1, "channel_selector": selector}
    for selector in ("average", 0, 1, [1])
]
write_manifest("channels.json", [row | {"id": number} for number, row in enumerate(rows)])
entries = collections.ASRAudioText("channels.json", parser=lambda text: [0])
pairs = zip(entries, rows, strict=True)
store_rows("channels.json", ({"samples": samples_of(x, y["channel_selector"])} for x, y in pairs))
