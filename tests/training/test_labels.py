"""Labels and tokens that a set for evaluation cannot number, and labels that are sequences."""

import json
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit import FrontEnd, UsageError
from featkit.training import AudioDataset, FeatureDataset, PaddedBatch, make_loader
from tests.support.files import ROOT, refused, store, write
from tests.support.oracles import need

IDS = {"spk1-utt1": [7, 7, 499], "spk1-utt2": [3], "spk2-utt1": [0, -100], "spk2-utt2": [7, 7, 499]}


def write_ids(form="{}"):
    lines = (f"{key} {form.format(' '.join(map(str, ids)))}\n" for key, ids in IDS.items())
    return write("ids", "".join(lines))


def sequences(dataset):
    assert all(item["label"].dtype == np.int64 for item in dataset) and not dataset.label_ids
    return {item["key"]: item["label"].tolist() for item in dataset}


@pytest.fixture
def held_out(table):
    """A pack that would number its one label and its words otherwise than `pack` does."""
    lists = {"text": write("text2", "dev be be to\n"), "labels": write("labels2", "dev c\n")}
    featkit.pack(store("dev.ark", {"dev": np.ones((3, 8), "f4")}), "dev", **lists)


@pytest.mark.parametrize("mode", ["valid", "test", "infer"])
def test_without_label_ids_a_set_for_evaluation_gives_names(held_out, clips, mode):
    write("speakers", "".join(f"{key} {key[3]}\n" for key in clips))
    for name, dataset in [
        ("c", FeatureDataset("dev", mode=mode)),
        ("c", FeatureDataset("dev.ark", labels="labels2", mode=mode)),
        ("1", AudioDataset("wav.scp", FrontEnd(), labels="speakers", mode=mode)),
    ]:
        assert PaddedBatch([dataset[0]])["label"] == [name] and dataset.label_ids == {}
    assert (
        FeatureDataset("dev", mode=mode, label_ids=FeatureDataset("pack").label_ids)[0]["label"]
        == 2
    )


def test_numeric_labels_of_a_pickled_list_are_served_as_text_for_evaluation():
    np.save("a.npy", np.ones((2, 2), "f4"))
    write("list.pkl", pickle.dumps([{"id": 0, "path": "a.npy", "label": [3, 17]}]))
    assert FeatureDataset("list.pkl", mode="valid")[0]["label"] == ["3", "17"]


def test_a_validation_pack_gives_ids_of_words_only_with_the_training_vocabulary(held_out):
    own = FeatureDataset("dev", mode="valid")
    assert own[0]["text"] == "be be to" and own.token_ids == {}
    with pytest.raises(KeyError, match="give the training set's as vocab="):
        PaddedBatch([own[0]])["word_ids"]
    assert pickle.loads(pickle.dumps(own))[0]["key"] == "dev"

    featkit.pack("a.scp", "letters", text="text", unit="char")
    spelled = [*"be", "<space>", *"be", "<space>", *"to"]
    for vocab, tokens in [("pack/vocab.txt", ["be", "be", "to"]), ("letters", spelled)]:
        lines = Path(vocab.split("/")[0], "vocab.txt").read_text().splitlines()
        item = FeatureDataset("dev", mode="valid", vocab=vocab)[0]
        assert [lines[n].split()[0] for n in item["word_ids"]] == ["<s>", *tokens]
    both = ["dev", "pack"]
    assert (
        FeatureDataset("dev", mode="valid", vocab=both).token_ids == FeatureDataset(both).token_ids
    )


def test_a_loader_does_not_resume_with_other_ids(table):
    need("torch")
    state = make_loader(FeatureDataset("pack")).state_dict()
    make_loader(FeatureDataset("pack", vocab="pack/vocab.txt")).load_state_dict(state)
    for name, change in {
        "label_ids": {"background": True},
        "the vocabulary": {"vocab": write("swapped", "<s>\n</s>\n<unk>\nto\nbe\n")},
    }.items():
        loader = make_loader(FeatureDataset("pack", **change))
        assert f"differs in {name}" in refused(loader.load_state_dict, state, error=UsageError)


@pytest.mark.parametrize("form", ["{}", "[ {} ]"])
@pytest.mark.parametrize("mode", ["train", "test"])
def test_sequences_of_integers_are_arrays_from_any_source(feats, form, mode):
    write_ids(form)
    featkit.pack("feats.scp", "stored", labels="ids")
    featkit.pack("wav.scp", "computed", labels="ids", compress=True)
    featkit.pack("stored", "again", dtype="float16")
    datasets = [FeatureDataset(name, mode=mode) for name in ("stored", "computed", "again")]
    datasets.append(FeatureDataset("feats.scp", labels="ids", mode=mode, label_ids={}))
    datasets.append(AudioDataset("wav.scp", FrontEnd(), labels="ids", mode=mode))
    assert [sequences(dataset) for dataset in datasets] == [IDS] * 5
    data, lengths = PaddedBatch([datasets[0][0], datasets[0][1]])["label"]
    assert (data.tolist(), lengths.tolist()) == ([[7, 7, 499], [3, 0, 0]], [3, 1])
    with tarfile.open("stored/shard-000000.tar") as shard:
        assert json.load(shard.extractfile("spk1-utt1.json"))["label"] == [7, 7, 499]


@pytest.mark.parametrize("name", ["pack-v4", "pack-v2-sequences"])
def test_stored_packs_of_sequences_open_and_can_be_packed_again(name):
    featkit.pack(ROOT / "tests/data" / name, "again")
    for pack in (ROOT / "tests/data" / name, "again"):
        assert sequences(FeatureDataset(pack)) == {"sp0.9-a": [7, 7, 12], "b/发": [3]}


@pytest.mark.parametrize("names", [("19", "103"), ("boeing 747", "dog bark")])
def test_single_integers_and_several_words_stay_classes(feats, names):
    write("labels", "".join(f"{key} {names[key > 'spk2']}\n" for key in feats))
    assert FeatureDataset("feats.scp", labels="labels").label_ids.keys() == set(names)


def test_options_that_contradict_label_sequences_are_refused(feats):
    lists, front = {"labels": write_ids()}, FrontEnd()
    assert "crop" in refused(AudioDataset, "wav.scp", front, crop=1, error=UsageError, **lists)
    assert "--speed" in refused(featkit.pack, "wav.scp", "p", speed=0.9, error=UsageError, **lists)
    numbered = {"label_ids": {"3": 0}, "error": UsageError}
    assert "Drop label_ids" in refused(FeatureDataset, "feats.scp", **numbered, **lists)
    write("speakers", "".join(f"{key} a\n" for key in feats))
    assert "classes" in refused(FeatureDataset, ["feats.scp"] * 2, labels=["ids", "speakers"])

    write("ids", Path("ids").read_text().replace("spk1-utt2 3\n", ""))
    assert "spk1-utt2: it has no label" in refused(AudioDataset, "wav.scp", front, **lists)
    assert "spk1-utt2: it has no label" in refused(featkit.pack, "wav.scp", "p", **lists)
    assert featkit.pack("wav.scp", "p", skip_bad=1, **lists).utterances == 3

    write("ids", Path("ids").read_text() + "spk1-utt2 3 x\n")
    for function, *arguments in [(FeatureDataset, "feats.scp"), (featkit.pack, "wav.scp", "q")]:
        assert "ids:4: the label of spk1-utt2" in refused(function, *arguments, **lists)


def store_ids(ids=IDS):
    store("u.ark", {key: np.array(x, np.int32) for key, x in ids.items()}, "u.scp")


@pytest.mark.parametrize("labels", ["u.scp", "scp:u.scp", "u.ark", "ark:u.ark"])
@pytest.mark.parametrize("ids", [IDS, {key: [5] for key in IDS}])
def test_a_table_of_vectors_gives_sequences(feats, labels, ids):
    store_ids(ids)
    assert sequences(FeatureDataset("feats.scp", labels=labels)) == ids
    assert sequences(AudioDataset("wav.scp", FrontEnd(), labels=labels)) == ids
    featkit.pack("feats.scp", "stored", labels=labels)
    featkit.pack("wav.scp", "computed", labels=labels, features="fbank")
    assert sequences(FeatureDataset("stored")) == sequences(FeatureDataset("computed")) == ids


def test_an_empty_vector_of_labels_is_refused_by_its_key(feats):
    store_ids(IDS | {"spk2-utt1": []})
    featkit.convert("u.ark", "ark,t:u.txt")
    for labels in ("u.ark", "u.scp", "u.txt"):
        for said in (
            refused(FeatureDataset, "feats.scp", labels=labels),
            refused(AudioDataset, "wav.scp", FrontEnd(), labels=labels),
        ):
            assert "spk2-utt1" in said and "its label is empty" in said


def test_a_table_of_other_things_than_vectors_of_integers_is_no_labels(feats):
    for labels in ("feats.ark", "feats.scp"):
        assert "a vector of integers" in refused(FeatureDataset, "feats.scp", labels=labels)
    write("classes", "".join(f"{key} speaker:{key[3]}\n" for key in feats))
    assert list(FeatureDataset("feats.scp", labels="classes").label_ids) == [
        "speaker:1",
        "speaker:2",
    ]


def test_an_scp_of_vectors_with_renamed_keys_works_once_converted():
    store_ids({"old": [1, 2]})
    write("new.scp", "new u.ark:4\n")
    store("f.ark", {"new": np.ones((2, 3), "f4")})
    said = refused(FeatureDataset, "f.ark", labels="new.scp")
    assert "featkit convert scp:new.scp ark,t:labels.txt" in said
    featkit.convert("scp:new.scp", "ark,t:labels.txt")
    assert sequences(FeatureDataset("f.ark", labels="labels.txt")) == {"new": [1, 2]}
