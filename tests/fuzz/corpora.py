"""Manifests and tar shards, through a whole job with all its lists."""

import gzip
import json
import tarfile
from pathlib import Path

import numpy as np

import featkit
from tests.support.corpora import json_lines, tar_bytes
from tests.support.files import wav_bytes, write

_WAV = wav_bytes(np.arange(1600) % 50 * 100)
_RECORDING = {
    "id": "r",
    "sources": [{"type": "file", "channels": [n], "source": "a.wav"} for n in (0, 1)],
    "sampling_rate": 8000,
    "num_samples": 727,
    "channel_ids": [0, 1],
    "transforms": [
        {"name": "Speed", "kwargs": {"factor": 1.1}},
        {"name": "Resample", "kwargs": {"source_sampling_rate": 16000}},
        {"name": "Volume", "kwargs": {"factor": 2}},
    ],
}
_SUPERVISION = {"id": "s", "start": 0, "duration": 0.05, "text": "a", "speaker": "b"}
_CUT = {"id": "c", "start": 0.01, "duration": 0.06, "channel": 1, "type": "MonoCut"}


def manifest_seeds():
    write("a.wav", _WAV)
    write("LJ001-0001.wav", _WAV)
    texts = [
        json_lines([_RECORDING, _CUT | {"recording": _RECORDING, "supervisions": [_SUPERVISION]}]),
        json_lines([{"audio_filepath": "a.wav", "offset": 0.01, "duration": 0.05, "text": "a"}]),
        json_lines([{"key": "k", "wav": "a.wav", "txt": "a", "start": 0, "end": 0.05}]),
        json.dumps({"k": {"wav": {"file": "{root}/a.wav", "start": 1, "stop": 900}}}, indent=1),
        json.dumps([{"id": 1, "audio": ["a.wav", "a.wav"], "channel": "B"}]),
        'ID,duration,wav,start,stop,spk_id,wrd\r\nk,0.1,$data_root/a.wav,0,800,s,"a, b"\r\n',
        'client_id\tpath\tsentence\ns\ta.wav\t"a\n',
        'path\ttext\tn\na.wav\t"a ""b""\nc"\t1\n',
        "id,path,onset,offset\nk,a.wav,0,0.05\n",
        json_lines([{"audio": {"path": "a.wav", "t": [7e6, 8e6]}, "words": ["a"], "x": "9:00:00"}]),
        "LJ001-0001|a|b\n",
        ".\na.wav\t1600\n" + f"a.wav:0:{len(_WAV)}\t1600\n",
    ]
    return [*map(str.encode, texts), gzip.compress(texts[1].encode(), mtime=0)]


def tar_seeds():
    members = {"a.txt": b"a", "a.wav": _WAV, "a.json": b'{"spk": 1}', f"{'b' * 120}.wav": _WAV}
    plain = [tar_bytes(members, form) for form in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)]
    return [*plain, gzip.compress(tar_bytes(members), mtime=0)]


def parse(data):
    write("corpus", data)
    lists = {f"write_{name}": f"{name}.out" for name in ("utt2spk", "segments", "cuts")}
    summary = featkit.extract_fbank("corpus", "out.ark", device="cpu", jobs=1, **lists)
    for name in lists.values():
        assert Path(name).read_bytes().count(b"\n") == summary.utterances
