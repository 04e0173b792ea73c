"""Manifests that a toolkit wrote, beside that toolkit's reader. The toolkits run in sides/."""

import json
from pathlib import Path

import numpy as np
import pytest

import featkit
from tests.support.oracles import folder, need
from tests.toolkits.conftest import run_side

pytestmark = pytest.mark.slow

# Each toolkit's folder of packages, and its manifests with their dialects.
OWNERS = {
    "nemo": ("current", {"lists/train.json": "NeMo", "channels.json": "NeMo"}),
    "speechbrain": ("current", {"train.csv": "SpeechBrain", "train.json": "SpeechBrain"}),
    "funasr": ("current", {"train.jsonl": "FunASR"}),
    "fairseq": (
        "fairseq",
        {"train.tsv": "fairseq", "zipped.tsv": "fairseq", "s2t.tsv": "fairseq's speech-to-text"},
    ),
}


@pytest.mark.parametrize("toolkit", OWNERS)
def test_a_manifest_gives_the_samples_and_the_text_of_its_owners_reader(toolkit, monkeypatch):
    packages, dialects = OWNERS[toolkit]
    paths = [folder("FEATKIT_TOOLKITS") / packages]
    need("torch"), need("librosa")
    run_side(f"{toolkit}_manifests", paths, place := Path(toolkit).resolve())
    monkeypatch.chdir(place)
    for manifest, dialect in dialects.items():
        assert Path(f"{manifest}.read").exists(), Path("log").read_text()[-4000:]
        rows = json.loads(Path(f"{manifest}.read").read_text())
        all_samples = np.load(f"{manifest}.npz").values()
        ours = featkit.open_corpus(manifest, segment_rounding="truncate")
        for utterance, row, samples in zip(ours, rows, all_samples, strict=True):
            assert {name: getattr(utterance, name) for name in row} == row
            np.testing.assert_array_equal(utterance.load()[0], samples, utterance.key)
        assert rows and featkit.inspect(manifest)["dialect"] == dialect
