"""Limits, several sources and their weights, and the steps on the features."""

import pickle
from collections import Counter

import numpy as np
import pytest

import featkit
from featkit.training import AudioDataset, BatchSampler, FeatureDataset, SpecAugment
from tests.support.files import assert_same, refused, store, table_of, write
from tests.support.kaldi import kaldi


def features(dataset):
    return {item["key"]: item["feats"] for item in dataset}


def test_limits_count_what_they_drop(table, caplog):
    limits = {"min_duration": 0.07, "max_duration": 0.21, "min_tokens": 1, "max_tokens": 2}
    timely = [(i, key) for i, key in enumerate(table) if 7 <= len(table[key]) <= 21]
    words = Counter(i % 3 for i, _ in timely)
    for source, lists in (("pack", {}), ("a.scp", {"text": "text"})):
        dataset = FeatureDataset(source, **lists, **limits)
        assert list(features(dataset)) == [key for i, key in timely if i % 3 == 1]
        assert dataset.dropped == dict(zip(limits, (2, 6, words[0], words[2]), strict=True))
        assert dataset.frames.tolist() == [len(item["feats"]) for item in dataset]
    assert "of 23 records, the limits leave out 2 by min_duration, 6 by max_dur" in caplog.text
    assert len(FeatureDataset("pack", tokenizer=str.encode, max_tokens=4)) == 8
    assert "none of the 23" in refused(FeatureDataset, "pack", min_duration=9)
    assert "has no text" in refused(FeatureDataset, "a.scp", max_tokens=9)


def test_a_limit_on_audio_goes_by_its_length_before_any_speed(clips):
    dataset = AudioDataset("wav.scp", featkit.FrontEnd(), speed=0.5, max_duration=1.7)
    assert list(features(dataset)) == [key for key, x in clips.items() if len(x) <= 27200]
    assert 0 < dataset.dropped["max_duration"] == 4 - len(dataset)


@pytest.fixture
def second(table):
    records = {f"new{i}": np.full((i + 1, 8), i, "f4") for i in range(7)}
    write("text2", "".join(f"{key} or be\n" for key in records))
    write("labels2", "".join(f"{key} aa\n" for key in records))
    featkit.pack(store("b.ark", records), "second", text="text2", labels="labels2")
    return records


def test_several_sources_share_their_labels_and_their_vocabulary(table, second, caplog):
    dataset = pickle.loads(pickle.dumps(FeatureDataset(["pack", "second"])))
    assert_same(features(dataset), table | second)
    assert dataset.label_ids == {"a": 0, "aa": 1, "b": 2, "c": 3} and dataset[-1]["label"] == 1
    assert list(dataset.token_ids) == ["<s>", "</s>", "<unk>", "be", "to", "or"]
    assert dataset[-1]["word_ids"].tolist() == [0, 5, 3]
    partly = FeatureDataset(["a.scp", "b.ark"], text=["text", "text2"], labels=[None, "labels2"])
    assert partly[-1].keys() == {"key", "feats", "text"} and "23 of 30 records" in caplog.text


def test_weights_are_shares_of_an_epoch_and_sources_are_sampled_without_replacement(table, second):
    dataset = FeatureDataset(
        ["pack", "second"], weights=(1, 2), augmentor=lambda x, rng: x + rng.random()
    )
    seen, values = Counter(), set()
    for epoch in range(5):
        dataset.set_epoch(epoch)
        items = list(dataset)
        assert sum(item["key"] in second for item in items) == 20 and len(items) == 30
        assert dataset.frames.tolist() == [len(item["feats"]) for item in items]
        seen.update(item["key"] for item in items)
        values |= {item["feats"].tobytes() for item in items}
        for source in (table, second):
            assert np.ptp([seen[key] for key in source]) <= 1
    assert len(values) == 150
    rare = FeatureDataset(["pack", "second"], weights=(1, 1e-9))
    assert sum(item["key"] in second for item in rare) == 1


def test_sources_with_different_front_ends_are_refused(clips, table):
    for name, options in {"a": {}, "b": {"seed": 1}, "c": {"window_type": "hamming"}}.items():
        featkit.pack("wav.scp", name, **options)
    assert len(FeatureDataset(["a", "b"])) == 8
    assert "window_type is povey in one, and hamming" in refused(FeatureDataset, ["a", "b", "c"])
    assert "columns is 80 in one, and 8" in refused(FeatureDataset, ["a", "a.scp"])


@pytest.mark.parametrize("by", ["all", "speaker", "utterance"])
def test_cmvn_is_global_or_by_speaker_or_by_utterance(feats, by):
    write("utt2spk", "".join(f"{key} {key[:4]}\n" for key in feats))
    width = {"all": 0, "speaker": 4, "utterance": 99}[by]
    groups = {key[:width]: [] for key in feats}
    for key, matrix in feats.items():
        groups[key[:width]].append(matrix.astype("f8"))
    groups = {name: np.concatenate(own) for name, own in groups.items()}
    if by == "all":
        featkit.compute_cmvn("feats.scp", name := "global_cmvn")
    else:
        sums = {k: np.c_[[x.sum(0), (x * x).sum(0)], [len(x), 0]] for k, x in groups.items()}
        name = store("cmvn.ark", sums)
    options = {"cmvn": name, "norm_vars": True, "labels": "utt2spk"}
    stored = features(FeatureDataset("feats.scp", **options))
    assert_same(features(AudioDataset("wav.scp", featkit.FrontEnd(), **options)), stored)
    for key, matrix in stored.items():
        own = groups[key[:width]]
        np.testing.assert_allclose(matrix, (feats[key] - own.mean(0)) / own.std(0), atol=1e-4)
    if by == "speaker":
        assert "nothing for spk1-utt1" in refused(list, FeatureDataset("feats.scp", cmvn=name))


def test_steps_match_kaldi_and_planned_lengths_follow_them(feats):
    kaldi("add-deltas", "scp:feats.scp", "ark:deltas.ark")
    kaldi("subsample-feats", "--n=3", "ark:deltas.ark", "ark:kaldi.ark")
    then = ["add-deltas", "subsample-feats --n=3"]
    direct = AudioDataset("wav.scp", featkit.FrontEnd(), then=then)
    for dataset in (FeatureDataset("feats.scp", then=then), direct):
        for item, frames, matrix in zip(
            dataset, dataset.frames, table_of("kaldi.ark").values(), strict=True
        ):
            np.testing.assert_allclose(item["feats"], matrix, atol=1e-5)
            assert frames == len(matrix)


def test_a_time_warp_moves_one_frame_and_stretches_the_rest_evenly():
    shifts, warp = set(), SpecAugment(freq_masks=0, time_masks=0, time_warp=5)
    for seed in range(200):
        times = np.arange(30, dtype="f4")[:, None] * np.float32([1, 2])
        warp.perturb(times, np.random.default_rng(seed))
        moved = times[:, 0] - np.arange(30)
        shifts.add(shift := round(moved[place := abs(moved).argmax()]))
        expected = np.interp(range(30), (0, place, 29), (0, place + shift, 29))
        np.testing.assert_allclose(times, expected[:, None] * [1, 2], atol=1e-4)
    assert shifts == set(range(-5, 6))


def test_a_record_longer_than_max_frames_gets_one_warning(table, caplog):
    assert list(BatchSampler(FeatureDataset("pack"), max_frames=27)) and not caplog.text
    assert list(BatchSampler(FeatureDataset("pack"), max_frames=25))
    (message,) = caplog.messages
    assert message.startswith("2 of") and f"{max(table, key=lambda x: len(table[x]))}, w" in message


def test_the_remainder_of_a_weight_is_carried_from_epoch_to_epoch(table, second):
    dataset, count = FeatureDataset(["pack", "second"], weights=(11, 1)), 0
    for epoch in range(4):
        dataset.set_epoch(epoch)
        count += sum(item["key"] in second for item in dataset)
    assert count == 4 * 30 // 12


def test_sources_with_the_same_keys_cannot_share_a_list(table):
    assert "23 keys come again" in refused(FeatureDataset, ["a.scp", "a.ark"], text="text")
