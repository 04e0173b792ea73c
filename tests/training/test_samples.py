"""`AudioDataset` with no front end."""

import os
import pickle

import numpy as np
import pytest
import soundfile

import featkit
from featkit import FrontEnd, UsageError
from featkit.training import AudioDataset, BatchSampler, PaddedBatch, make_loader
from tests.support.files import refused, wav_bytes, write
from tests.support.oracles import need


def samples_by_key(dataset):
    return {item["key"]: item["samples"] for item in dataset}


def batches_as_bytes(batches):
    return [(batch["key"], batch["samples"].data.numpy().tobytes()) for batch in batches]


@pytest.fixture
def stereo(clips):
    """The clips as FLAC at 22,050 Hz, with each one reversed on a second channel."""
    os.mkdir("stereo")
    for key, samples in clips.items():
        soundfile.write(f"stereo/{key}.flac", np.c_[samples, samples[::-1]], 22050)
    return "stereo"


def test_items_are_the_files_samples_with_their_text_and_labels(clips):
    rows = "".join(f"clips/{key}.wav\tsaid {key}\t{key[:4]}\n" for key in clips)
    dataset = AudioDataset(write("train.tsv", f"path\ttext\tspeaker\n{rows}"), sample_rate=16000)
    for item, (key, samples) in zip(dataset, clips.items(), strict=True):
        assert item.keys() == {"key", "samples", "sample_rate", "text", "label"}
        assert (item["text"], item["label"]) == (f"said {key}", int(key[3]) - 1)
        assert item["samples"].dtype == np.float32 and item["sample_rate"] == 16000
        np.testing.assert_array_equal(item["samples"], samples / 32768)

    batch = PaddedBatch(list(dataset))
    lengths = [len(samples) for samples in clips.values()]
    assert batch["samples"].lengths.tolist() == dataset.frames.tolist() == lengths
    assert batch["samples"].data.shape == (4, max(lengths))


@pytest.mark.parametrize(
    ("rate", "options"),
    [
        (16000, {"channel": 1}),
        (22050, {"channel": "mix"}),
        (24000, {"channel": "mix"}),
        (8000, {"channel": 0, "resampler": "soxr"}),
    ],
    ids=str,
)
def test_files_and_segments_have_the_bits_of_load_audio(clips, stereo, rate, options):
    if "resampler" in options:
        need("soxr")
    write("segments", "".join(f"{key} {key} 0.10003 0.93\n" for key in clips))
    for segments, times in ((None, {}), ("segments", {"start": 0.10003, "end": 0.93})):
        dataset = AudioDataset(stereo, sample_rate=rate, segments=segments, **options)
        for item, planned in zip(dataset, dataset.frames, strict=True):
            expected, _ = featkit.load_audio(f"stereo/{item['key']}.flac", rate, **times, **options)
            np.testing.assert_array_equal(item["samples"], expected)
            assert abs(planned - len(expected)) <= (2 if segments else 0)


def test_the_first_channel_is_used_with_a_warning(clips, stereo, caplog):
    item = AudioDataset(stereo, sample_rate=22050)[0]
    np.testing.assert_array_equal(item["samples"], clips["spk1-utt1"] / 32768)
    assert "has 2 channels. The first is used" in caplog.text
    assert "has no channel 2" in refused(list, AudioDataset(stereo, sample_rate=22050, channel=2))


def test_sources_at_different_rates_come_out_at_one(clips, stereo):
    dataset = AudioDataset(["clips", stereo], sample_rate=22050, channel=0)
    count = len(clips["spk1-utt1"])
    lengths = [len(dataset[index]["samples"]) for index in (0, 4)]
    assert lengths == dataset.frames[[0, 4]].tolist() == [-(-count * 22050 // 16000), count]


@pytest.mark.parametrize("crop", [None, 0.5, 3], ids=["whole", "cropped", "repeated"])
def test_augmentation_is_that_of_a_dataset_with_a_front_end(clips, noise, crop):
    options = {"speed": (0.9, 1.1), "noise": "long", "reverb": "rirs", "gain": (-6, 6)}
    options |= {"crop": crop, "transform": lambda samples, rate, rng: samples * rng.random()}
    front = FrontEnd(sample_frequency=8000, allow_downsample=True)
    with_front = AudioDataset("wav.scp", front, payload="samples", **options)
    without = AudioDataset("wav.scp", sample_rate=8000, **options)
    for epoch in range(3):
        with_front.set_epoch(epoch)
        without.set_epoch(epoch)
        np.testing.assert_equal(list(without), list(with_front))
        assert without.frames.tolist() == [len(item["samples"]) for item in without]
    assert crop is None or set(without.frames) == {crop * 8000}


def test_max_frames_counts_samples_at_each_epochs_speeds(clips):
    dataset = AudioDataset("wav.scp", sample_rate=8000, speed=(0.5, 1, 2))
    sampler = BatchSampler(dataset, max_frames=64000, shuffle=True)
    sizes = set()
    for _ in range(6):
        for indices in sampler:
            batch = PaddedBatch(dataset.__getitems__(indices))
            assert batch["samples"].data.size <= 64000
            sizes.add(len(batch))
    assert max(sizes) > 1


def test_limits_tokens_and_sequences_of_labels(clips):
    write("text", "".join(f"{key} ab\n" for key in clips))
    write("units", "".join(f"{key} 7 7 499\n" for key in clips))
    options = {"text": "text", "labels": "units", "tokenizer": str.encode, "max_duration": 1.6}
    dataset = AudioDataset("wav.scp", sample_rate=8000, **options)
    short = [key for key, samples in clips.items() if len(samples) <= 1.6 * 16000]
    assert list(samples_by_key(dataset)) == short and 0 < len(short) < 4
    assert dataset[0]["tokens"].tolist() == [97, 98] and dataset[0]["label"].tolist() == [7, 7, 499]
    decoded = AudioDataset("wav.scp", sample_rate=16000, mode="test")[0]
    assert decoded["end"] == len(clips["spk1-utt1"]) / 16000


def test_audio_that_is_shorter_than_any_frame_is_served():
    write("a.wav", wav_bytes(np.ones(3)))
    assert len(AudioDataset("a.wav", sample_rate=16000)[0]["samples"]) == 3


@pytest.mark.parametrize("crop", [None, 0.5])
def test_bad_audio_names_its_key_or_is_skipped(clips, crop):
    write("clips/spk1-utt1.wav", wav_bytes(np.ones(1000), 50))
    soundfile.write("clips/spk2-utt1.wav", np.full(1000, np.nan), 16000, "FLOAT")
    write(
        "segments", "".join(f"{key} {key} 0 -1\n" for key in clips) + "none spk1-utt2 1 1.00001\n"
    )
    options = {"sample_rate": 16000, "segments": "segments", "crop": crop}
    dataset = AudioDataset("wav.scp", **options)
    for index, words in ((0, "50 Hz"), (2, "NaN"), (4, "segments:5: none has no samples")):
        assert words in refused(dataset.__getitem__, index)

    dataset = AudioDataset("wav.scp", skip_bad="all", **options)
    assert len(dataset.frames) == 5
    assert list(samples_by_key(dataset)) == ["spk1-utt2", "spk2-utt2"]
    assert list(dataset.skipped) == ["spk1-utt1", "spk2-utt1", "none"]


def test_a_pickle_has_the_same_items(clips, stereo):
    dataset = AudioDataset(stereo, sample_rate=8000, channel=1, crop=0.3, gain=(-9, 9))
    dataset.set_epoch(2)
    np.testing.assert_equal(list(pickle.loads(pickle.dumps(dataset))), list(dataset))


def test_a_resumed_run_has_the_same_batches_with_any_workers(clips, noise):
    need("torch")

    def loader(workers=0, sample_rate=8000, **changes):
        options = {"speed": (0.9, 1.1), "noise": "short", **changes}
        dataset = AudioDataset("wav.scp", sample_rate=sample_rate, **options)
        return make_loader(dataset, max_frames=32000, shuffle=True, num_workers=workers)

    unbroken = loader()
    next(iter(unbroken))
    state = unbroken.state_dict()
    expected = batches_as_bytes(unbroken) + batches_as_bytes(unbroken)
    resumed = loader(workers=2)
    resumed.load_state_dict(state)
    assert batches_as_bytes(resumed) + batches_as_bytes(resumed) == expected and len(expected) > 2

    for name, value in (("sample_rate", 16000), ("channel", "mix")):
        other = loader(**{name: value})
        assert f"differs in {name}" in refused(other.load_state_dict, state, error=UsageError)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sample_rate": None}, "needs a front end or a sample_rate"),
        ({"sample_rate": 16}, "sample_rate must be a whole number from 100"),
        ({"sample_rate": "16k"}, "sample_rate must be"),
        ({"channel": "each"}, "channel must be"),
        ({"channel": -1}, "channel must be"),
        ({"resampler": "sox"}, "resampler must be"),
        ({"payload": "feats"}, "needs a front end"),
        ({"payload": "both"}, "needs a front end"),
        ({"payload": "audio"}, "payload is one of"),
        ({"then": "add-deltas"}, "then works on features, and this dataset has no front end"),
        ({"cmvn": "stats"}, "cmvn works on features"),
        ({"augmentor": abs}, "transform="),
        ({"sample_rate": 100, "crop": 0.001}, "too short for a sample"),
        ({"crop": 1, "text": "text"}, "would not fit a crop"),
        ({"front": 16000, "sample_rate": None}, "give sample_rate="),
        ({"front": FrontEnd()}, "Give the front end a sample_frequency"),
        ({"front": FrontEnd(), "sample_rate": None, "channel": 0}, "Give it to the front end"),
        ({"front": FrontEnd(), "sample_rate": None, "resampler": "soxr"}, "resampler is for"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_arguments_that_make_no_sense_are_refused(clips, options, words):
    arguments = {"sample_rate": 16000} | options
    assert words in refused(AudioDataset, "wav.scp", error=UsageError, **arguments)
