"""x.parquet beside those who load it: Hugging Face's datasets, pandas, and a loader's workers."""

import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
import torch

import featkit
from featkit.training import FeatureDataset
from tests.support.backends import need
from tests.support.files import assert_same, refused, store, table_of, write


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture
def table(feats):
    """Writes x.parquet, in which each text is the key in capitals."""
    text = write("text", "".join(f"{key} {key.upper()}\n" for key in feats))
    utt2spk = write("utt2spk", "".join(f"{key} {key[:4]}\n" for key in feats))
    featkit.extract_fbank("wav.scp", "x.parquet", text=text, utt2spk=utt2spk)
    return feats


def from_parquet(name="x.parquet"):
    return datasets.Dataset.from_parquet(name, cache_dir="cache")


def assert_has(rows, table, speaker="speaker"):
    rows = sorted(rows, key=lambda row: row["key"])
    assert_same({str(row["key"]): np.asarray(row["feats"]) for row in rows}, table)
    assert [(x["text"], x[speaker]) for x in rows] == [(key.upper(), key[:4]) for key in table]


def test_datasets_gives_matrices_with_their_text_and_speakers(table):
    options = {"data_files": "x.parquet", "split": "train", "cache_dir": "cache"}
    streamed = datasets.load_dataset("parquet", streaming=True, **options)
    for dataset in (datasets.load_dataset("parquet", **options), from_parquet(), streamed):
        assert dataset.features["feats"] == datasets.Array2D((None, 80), "float32")
        assert_has(dataset.with_format("numpy"), table)
    assert from_parquet().with_format("torch")[0]["feats"].shape == table["spk1-utt1"].shape


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8", "int64"])
@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_datasets_loads_other_types_and_featkit_reads_what_it_saves(dtype, shape):
    array = np.arange(6, dtype=dtype).reshape(shape)
    dataset = from_parquet(store("x.parquet", {"a": array, "b": array[:1]}))
    assert dataset["feats"][:] == [array.tolist(), array[:1].tolist()]
    dataset.to_parquet("again.parquet")
    assert table_of("again.parquet")["a"].dtype == dtype
    assert_same(table_of("again.parquet"), {"a": array, "b": array[:1]})


@pytest.mark.slow
def test_pandas_reads_it_with_and_without_datasets(table):
    assert_has(pandas.read_parquet("x.parquet").to_dict("records"), table)
    script = "import numpy, pandas; frame = pandas.read_parquet('x.parquet')\n"
    script += "numpy.save('first.npy', numpy.stack(frame.feats[0])); frame.to_parquet('y.parquet')"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert np.array_equal(np.load("first.npy"), table["spk1-utt1"])
    assert_same(table_of("y.parquet"), table)


def test_a_live_dataset_is_no_table_until_it_is_saved(table):
    dataset = from_parquet()
    assert "to_parquet" in refused(FeatureDataset, dataset, error=featkit.UsageError)
    dataset.to_parquet("saved.parquet")
    assert len(FeatureDataset("saved.parquet")) == len(table)


def test_what_datasets_has_saved_again_serves_a_loader_with_workers(table):
    dataset = from_parquet().shuffle(seed=0).add_column("mine", range(len(table)))
    dataset.to_parquet("again.parquet", batch_size=3)
    dataset.save_to_disk("saved", num_shards=2)
    for name in ("x.parquet", "again.parquet", "saved"):
        features = FeatureDataset(name, mode="valid")
        loader = torch.utils.data.DataLoader(features, None, shuffle=True, num_workers=2)
        assert_has(loader, table, speaker="label")
        assert featkit.inspect(name)["problems"] == []


@pytest.mark.slow
def test_a_live_dataset_becomes_whispers_input(clips):
    need("transformers")
    import transformers

    audio = [{"bytes": Path(f"clips/{key}.wav").read_bytes(), "path": None} for key in clips]
    columns = {"id": [*clips], "audio": audio, "sentence": [key.upper() for key in clips]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("audio", datasets.Audio())
    featkit.extract_fbank(dataset, "x.parquet", preset="whisper")
    extractor = transformers.WhisperFeatureExtractor()
    for row, (key, samples) in zip(from_parquet().with_format("numpy"), clips.items(), strict=True):
        (expected,) = extractor(samples / 32768, sampling_rate=16000).input_features
        np.testing.assert_allclose(row["feats"].T, expected, atol=1e-3)
        assert (row["key"], row["text"]) == (key, key.upper())
