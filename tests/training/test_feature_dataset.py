import os
import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit.training import FeatureDataset, SpecAugment
from tests.support.backends import need
from tests.support.files import assert_same, refused, store, write


def features(dataset):
    return {item["key"]: item["feats"] for item in dataset}


def test_every_kind_of_source_gives_the_same_items(table):
    os.mkdir("data")
    for name, target in [("a.scp", "feats.scp"), ("text", "text"), ("utt2spk", "utt2spk")]:
        shutil.copy(name, f"data/{target}")
    lists = {"text": "text", "labels": "utt2spk"}
    sources = [
        FeatureDataset(store(name, table), **lists) for name in ("a.npz", "a.pkl", "npy:files")
    ]
    for dataset in (FeatureDataset("pack"), FeatureDataset("data"), *sources):
        dataset = pickle.loads(pickle.dumps(dataset))
        assert_same(features(dataset), table)
        assert dataset.label_ids == {"a": 0, "b": 1, "c": 2} and len(dataset) == 23
        assert [(dataset[i]["text"], dataset[i]["label"]) for i in (0, -1)] == [
            ("", 1),
            ("to be", 0),
        ]
        assert dataset.frames.tolist() == [len(x) for x in table.values()]


def test_limit_background_and_given_labels(table):
    dataset = FeatureDataset("pack", limit=1, background=True, mixup_epochs=9)
    assert len(list(dataset)) == 1 and "mixup" not in dataset[0]
    assert dataset.label_ids == {"a": 1, "b": 2, "c": 3} and dataset[0]["label"] == 2
    given = FeatureDataset("pack", label_ids={"b": 7})
    assert given[0]["label"] == 7 and "sp0.9-utt01 has the label a" in refused(lambda: given[1])


def test_tensors_on_request(table):
    need("torch")
    import torch

    featkit.pack("pack", "half", dtype="float16")
    item = FeatureDataset("half", tensors=True, augmentor=SpecAugment())[2]
    assert (item["feats"].dtype, item["word_ids"].dtype) == (torch.float32, torch.int64)


def test_a_detection_list_with_payloads_under_a_root(caplog):
    store("npy:images", {"one": np.full((2, 2), 16384, "i2"), "two": np.ones((3, 2))})
    boxes = np.ones((2, 4), "f4")
    records = [
        {"im_id": np.array([7]), "im_file": "one.npy", "classes": ["dog", "cat"], "boxes": boxes},
        {"im_id": np.array([9]), "im_file": "two.npy", "classes": ["dog"], "boxes": boxes[:1]},
    ]
    write("list.roidb", pickle.dumps(records))
    assert "It has im_id, im_file" in refused(FeatureDataset, "list.roidb", root="images")
    names = {
        "root": "images",
        "id_field": "im_id",
        "path_field": "im_file",
        "label_field": "classes",
    }
    mistyped = names | {"label_field": "class"}
    assert "label" not in FeatureDataset("list.roidb", **mistyped)[0]
    assert "no record has the label_field class" in caplog.text
    dataset = FeatureDataset("list.roidb", background=True, **names)
    assert dataset.paths == {7: "images/one.npy", 9: "images/two.npy"}
    assert dataset.label_ids == {"cat": 1, "dog": 2} and dataset[0]["label"].tolist() == [2, 1]
    dataset[0]["boxes"][:] = 0
    assert dataset[0]["feats"].max() == 0.5 and (dataset[0]["boxes"] == boxes).all()
    assert FeatureDataset("list.roidb", payload="path", **names)[1]["path"] == "images/two.npy"
    raw = FeatureDataset("list.roidb", payload="bytes", **names)[1]["bytes"]
    assert raw == Path("images/two.npy").read_bytes()
    os.remove("images/two.npy")
    for payload in ("feats", "path", "bytes"):
        assert "9: " in refused(list, FeatureDataset("list.roidb", payload=payload, **names))


class InPlace:
    def perturb(self, features):
        features += np.random.random() + random.random()


@pytest.mark.parametrize(
    "augmentor",
    [InPlace(), lambda x, rng: x + rng.random(), SpecAugment(time_share=0.4, freq_width=3)],
)
def test_augmentors_are_seeded_by_epoch_and_key_and_cannot_alter_the_store(table, augmentor):
    name = store("a.pkl", table)  # This format stays in memory.
    dataset = FeatureDataset(name, augmentor=augmentor)
    np.random.seed(0)
    first = features(dataset)
    assert np.random.random() == np.random.RandomState(0).random()
    assert_same(features(dataset), first)
    backwards = FeatureDataset(store("b.pkl", dict(reversed(table.items()))), augmentor=augmentor)
    assert_same(dict(reversed(features(backwards).items())), first)
    dataset.set_epoch(1)
    assert sum((x != first[key]).any() for key, x in features(dataset).items()) > 20


def test_specaugment_masks_whole_bands_and_stretches_within_their_limits():
    widest = np.zeros(2)
    for seed in range(200):
        x = np.ones((50, 80), "f4")
        SpecAugment(freq_masks=1, time_masks=1, value=0).perturb(x, np.random.default_rng(seed))
        bins, frames = ~x.any(axis=0), ~x.any(axis=1)
        assert ((x == 0) == (bins | frames[:, None])).all()
        widest = np.maximum(widest, [bins.sum(), frames.sum()])
    assert widest.tolist() == [27, 10]


def test_mixup_gives_another_record_during_the_first_epochs(table):
    dataset, partners = FeatureDataset("pack", limit=3, mixup_epochs=20), set()
    for epoch in range(20):
        dataset.set_epoch(epoch)
        for item in dataset:
            partners.add((item["key"], item["mixup"]["key"]))
            np.testing.assert_array_equal(item["mixup"]["feats"], table[item["mixup"]["key"]])
    assert len(partners) == 6 and all(one != other for one, other in partners)
    dataset.set_epoch(20)
    assert "mixup" not in dataset[0]


def test_word_ids_and_the_modes(table):
    write("vocab", "\ufeff<e> 0\r\n<s> 1\r\n\r\n<unk> 3\r\nbe 100\r\n")
    tokens = {"vocab": "vocab", "end_token": "<e>"}
    assert "vocab:5: be gets the id 4" in refused(FeatureDataset, "a.scp", text="text", **tokens)
    write("vocab", "\ufeff<e> 0\r\n<s> 1\r\n\r\n<unk> 3\r\nbe 4\r\n")
    item = FeatureDataset("a.scp", text="text", mode="valid", **tokens)[1]
    assert (item["word_ids"].tolist(), item["word_ids_next"].tolist()) == ([1, 3, 4], [3, 4, 0])
    stored = pickle.dumps(FeatureDataset("a.scp", text="text", **tokens))
    write("vocab", "<e> 9\n<s> 8\n\n<unk> 7\nbe 6\n")  # Earlier releases pickled such datasets.
    assert pickle.loads(stored)[1]["word_ids"].tolist() == [1, 3, 4]
    write("vocab", "<e>\n<s>\n<unk>\n")
    assert "has no text" in refused(list, FeatureDataset("a.scp", **tokens))
    for mode in ("test", "infer"):
        item = FeatureDataset("a.scp", mode=mode, **tokens)[0]
        assert (item["id"], item["start"], item["end"]) == ("sp0.9-utt00", 0, 0.05)
        assert (item["init_ids"].dtype, item["init_ids"].tolist()) == (np.int64, [[0]])
        assert item["init_scores"].tolist() == [[0.0]] and "word_ids" not in item


def test_dataset_sampler_and_collate_work_without_torch(table):
    code = """
import sys; sys.modules["torch"] = None
from featkit.training import *
data = FeatureDataset("pack", augmentor=lambda x: x, mixup_epochs=1)
print(sum(len(PaddedBatch([data[i] for i in rows])) for rows in BatchSampler(data, max_frames=99)))
"""
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"23"


def test_ids_of_a_stored_map_follow_a_given_one():
    store("npy:files", {"a": np.ones(2)})
    records = [
        {"id": i, "path": "files/a.npy", "label": label} for i, label in enumerate([1, 0, 9])
    ]
    write("list.pkl", pickle.dumps((records, {"cat": 0, "dog": 1})))
    training = FeatureDataset("list.pkl", background=True)
    for dataset in (training, FeatureDataset("list.pkl", label_ids=training.label_ids)):
        assert [dataset[0]["label"], dataset[1]["label"]] == [2, 1]
        assert "the label 9" in refused(dataset.__getitem__, 2)


def test_a_packed_data_directory_keeps_its_text_and_labels_and_has_paths(table):
    shutil.copy("a.scp", "feats.scp")
    featkit.pack(".", "whole")
    dataset = FeatureDataset("whole")
    assert (dataset[1]["text"], dataset[1]["label"]) == ("to be", 0)
    assert dataset.paths["sp0.9-utt01"].startswith("whole/shard-000000.tar:")
