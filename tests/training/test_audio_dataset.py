import gzip
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from featkit import FrontEnd, UsageError
from featkit._audio.decoding import DecodedAudio
from featkit._audio.flac.reader import FlacFrames
from featkit._corpus import index
from featkit._corpus.indexed import IndexedCorpus
from featkit._corpus.lists import CorpusLists
from featkit.training import AudioDataset, BatchSampler, FeatureDataset
from tests.support.corpora import cut_of, json_lines, shard_members, tar_bytes, write_parquet
from tests.support.encoding import encode
from tests.support.files import ROOT, assert_same, extract, refused, wav_bytes, write
from tests.support.oracles import need

FRONT = FrontEnd()


def features(dataset):
    """In one batch, and backwards."""
    items = dataset.__getitems__(range(len(dataset))[::-1])[::-1]
    return {item["key"]: item["feats"] for item in items}


def encoded(clips, extension, rate=16000, channels=1):
    os.mkdir(extension)
    for key, x in clips.items():
        soundfile.write(f"{extension}/{key}.{extension}", np.c_[x, x[::-1]][:, :channels], rate)
    return extension


def cuts(clips):
    listed = [cut_of(key) | {"start": 0.2} for key in clips]
    listed[1]["recording"]["transforms"] = [{"name": "Speed", "kwargs": {"factor": 1.1}}]
    return write("cuts.jsonl", json_lines(listed))


def parquet(clips):
    need("pyarrow")
    return write_parquet("a.parquet", clips)


FORMS = {
    "list": lambda clips: "wav.scp",
    "flac": lambda clips: encoded(clips, "flac"),
    "mp3": lambda clips: encoded(clips, "mp3"),
    "commands": lambda clips: write("a.scp", "".join(f"{x} cat clips/{x}.wav |\n" for x in clips)),
    "archive": lambda clips: write(
        "a.ark", b"".join(f"{key} ".encode() + wav_bytes(x) for key, x in clips.items())
    ),
    "cuts": cuts,
    "nemo": lambda clips: write(
        "a.json", json_lines({"audio_filepath": f"clips/{x}.wav", "duration": 1.2} for x in clips)
    ),
    "tar": lambda clips: write("a.tar", tar_bytes(shard_members(clips))),
    "tar.gz": lambda clips: write("a.tgz", gzip.compress(tar_bytes(shard_members(clips)))),
    "parquet": parquet,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_audio_gives_the_same_features_as_the_command(clips, form, monkeypatch):
    expected = extract(audio := FORMS[form](clips))
    dataset = pickle.loads(pickle.dumps(AudioDataset(audio, FRONT, allow_commands=True)))
    monkeypatch.chdir("clips")
    assert_same(features(dataset), expected)
    slack = 10 if form == "mp3" else 0  # Its header counts the encoder's padding.
    assert abs(dataset.frames - [len(x) for x in expected.values()]).max() <= slack


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "whisper", "channel": "mix"},
        {"preset": "wenet", "channel": 1},
        {"preset": "kaldi", "allow_downsample": True, "channel": 0, "then": "add-deltas"},
    ],
    ids=lambda x: x["preset"],
)
def test_stereo_segments_at_another_rate_give_the_same_features_as_the_command(clips, options):
    audio = encoded(clips, "flac", 22050, 2)
    write("segments", "".join(f"{key}-a {key} 0.10003 0.93\n" for key in clips))
    expected = extract(audio, segments="segments", **options)
    for payload in ("feats", "both"):
        dataset = AudioDataset(audio, FrontEnd(**options), segments="segments", payload=payload)
        assert_same(features(dataset), expected)
    assert dataset.frames.tolist() == [len(x) for x in expected.values()]


@pytest.mark.parametrize("mode", ["train", "test"])
def test_the_fields_are_those_of_a_pack_of_the_same_audio(clips, mode):
    featkit.pack(cuts(clips), "pack")
    options = {"vocab": "pack/vocab.txt", "mode": mode, "mixup_epochs": mode == "train"}
    packed, direct = FeatureDataset("pack", **options), AudioDataset("cuts.jsonl", FRONT, **options)
    for ours, theirs in zip(direct, packed, strict=True):
        assert ours.pop("end", 1) == 1 and theirs.pop("end", 0.98) == 0.98
        np.testing.assert_equal(ours, theirs)


def test_a_data_directory_brings_its_lists_and_its_durations(clips):
    write("wav.scp", "".join(f"{key} cat clips/{key}.wav; echo >>runs |\n" for key in clips))
    write("text", "".join(f"{key} of {key}\n" for key in clips))
    write("utt2spk", "".join(f"{key} {key[:4]}\n" for key in clips))
    write("utt2dur", "".join(f"{key} {len(x) / 16000}\n" for key, x in clips.items()))
    assert "is a command" in refused(AudioDataset, ".", FRONT, skip_bad="all")
    dataset = AudioDataset(".", FRONT, allow_commands=True)
    assert dataset.frames.tolist() == [(len(x) - 240) // 160 for x in clips.values()]
    assert not os.path.exists("runs")
    assert (dataset[3]["text"], dataset[3]["label"]) == ("of spk2-utt2", 1)


def test_lengths_need_no_decoding_and_a_crop_decodes_only_its_samples(clips, monkeypatch):
    audios, spans, decode = [encoded(clips, "flac"), encoded(clips, "ogg")], [], FlacFrames.decode
    monkeypatch.setattr(DecodedAudio, "__init__", None)
    monkeypatch.setattr(FlacFrames, "decode", lambda *x: spans.append(x[2] - x[1]) or decode(*x))
    monkeypatch.setattr("featkit._audio.flac.decoder.decode_small_files", None)
    for audio in audios:
        frames = AudioDataset(audio, FRONT).frames
        assert abs(frames - [(len(x) - 240) // 160 for x in clips.values()]).max() <= 1
    assert not spans and AudioDataset("flac", FRONT, crop=0.5)[0] and spans == [8000]


def test_a_playlist_is_not_followed_for_its_length(clips):
    encode("a.ts", clips["spk1-utt1"])
    write("list", "ffconcat version 1.0\nfile a.ts\nduration 2\n")
    write("wav.scp", "a list\n")
    with pytest.raises(featkit.DataError, match="playlist is not followed"):
        _ = AudioDataset("wav.scp", FRONT).frames


def test_late_segments_of_a_command_get_a_warning(caplog):
    write("a.wav", wav_bytes(np.ones(130 * 8000), 8000))
    write("segments", "a long 125 126\n")
    for place, warns in (("a.wav", False), ("cat a.wav |", True)):
        write("wav.scp", f"long {place}\n")
        assert AudioDataset("wav.scp", FRONT, segments="segments", allow_commands=True)[0]
        assert ("from its start" in caplog.text) == warns


def test_the_batches_are_planned_by_each_epochs_speeds(clips):
    dataset, seen = AudioDataset("wav.scp", FRONT, speed=(0.5, 1, 2)), set()
    sampler = BatchSampler(dataset, max_frames=400, shuffle=True)
    for epoch in range(12):
        sampler.set_epoch(epoch)
        dataset.set_epoch(epoch)
        actual = [len(item["feats"]) for item in dataset]
        assert dataset.frames.tolist() == actual
        assert all(len(x) == 1 or len(x) * max(actual[i] for i in x) <= 400 for x in sampler)
        seen.add(actual[0])
    count = len(clips["spk1-utt1"])
    assert seen == {(n - 240) // 160 for n in (2 * count, count, (count + 1) // 2)}


def test_padded_samples_give_the_same_features_through_the_module(clips):
    need("torch")
    from featkit.training import make_loader

    front = FrontEnd(sample_frequency=8000, allow_downsample=True)
    options = {"speed": (0.9, 1.1), "gain": (-9, 0)}
    (batch,) = make_loader(AudioDataset("wav.scp", front, payload="samples", **options), 4)
    (expected,) = make_loader(AudioDataset("wav.scp", front, **options), 4)
    assert "feats" not in batch and batch["sample_rate"].tolist() == [8000] * 4
    for ours, theirs in zip(front.module()(*batch["samples"]), expected["feats"], strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_bad_file_is_an_error_that_names_its_key_or_is_skipped_and_counted(clips, caplog):
    os.truncate("clips/spk1-utt2.wav", 9000)
    assert "wav.scp:2: spk1-utt2" in refused(features, AudioDataset("wav.scp", FRONT))
    assert "spk1-utt2" in refused(lambda: AudioDataset("wav.scp", FRONT).frames)
    os.remove("clips/spk2-utt1.wav")
    assert "wav.scp:3: spk2-utt1" in refused(AudioDataset, "wav.scp", FRONT)
    dataset = AudioDataset("wav.scp", FRONT, skip_bad="50%", min_duration=0.1)
    for _ in range(2):
        assert list(features(dataset)) == ["spk1-utt1", "spk2-utt2"]
    assert sorted(dataset.skipped) == ["spk1-utt2", "spk2-utt1"]
    assert caplog.text.count("skipping") == 2 and dataset[1]["key"] == "spk2-utt2"
    dataset = AudioDataset("wav.scp", FRONT, skip_bad=1)
    for _ in range(2):
        assert "more than the 1" in refused(features, dataset)
    shutil.rmtree("clips")
    assert "no sound record" in refused(features, AudioDataset("wav.scp", FRONT, skip_bad="all"))


def test_a_speed_never_takes_an_utterance_past_the_window(clips):
    front = FrontEnd(pad_to=1.8)
    dataset = AudioDataset("wav.scp", front, speed=0.5, payload="samples")
    assert len(dataset[0]["samples"]) == len(clips["spk1-utt1"])
    assert "spk1-utt2" in (message := refused(lambda: dataset[1])) and "max_duration" in message


def test_a_field_that_only_some_have_is_left_out_or_refused(clips, caplog):
    listed = [cut_of(key) for key in clips]
    listed[2]["supervisions"] = []
    write("cuts.jsonl", json_lines(listed))
    assert AudioDataset("cuts.jsonl", FRONT)[0].keys() == {"key", "feats"}
    assert "1 of 4 records have no text" in caplog.text
    message = refused(AudioDataset, "cuts.jsonl", FRONT, tokenizer=str.encode)
    assert "no text for spk2-utt1" in message


def test_sources_at_different_rates_are_refused_unless_the_front_end_resamples(clips, caplog):
    sources = ["clips", encoded(clips, "flac", 8000)]
    assert "flac at 8000 Hz" in refused(AudioDataset, sources, FRONT)
    front = FrontEnd(sample_frequency=16000, allow_upsample=True)
    assert AudioDataset(sources, front).frames[[0, 4]].tolist() == [
        (n * len(clips["spk1-utt1"]) - 240) // 160 for n in (1, 2)
    ]
    write("both.scp", "a clips/spk1-utt1.wav\nb flac/spk1-utt1.flac\n")
    assert features(AudioDataset("both.scp", FRONT)) and "mixed sample rates" in caplog.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"speed": (0.9, 3)}, "speed must be"),
        ({"speed": "fast"}, "speed must be"),
        ({"snr": 5}, "nothing without noise"),
        ({"reverb_prob": 1}, "nothing without reverb"),
        ({"snr": (20, 10)}, "the least and the most"),
        ({"noise_prob": 50}, "from 0 to 1, not 50"),
        ({"crop": 0.01}, "too short for a frame"),
        ({"crop": 1, "tokenizer": len}, "would not fit"),
        ({"payload": "samples", "then": "add-deltas"}, "works on features"),
        ({"then": "select-feats 90"}, "select-feats"),
        ({"text": ["a", "b"]}, "2 lists, for 1"),
        ({"weights": [0]}, "above 0"),
        ({"limit": "3"}, "limit must be"),
    ],
    ids=str,
)
def test_impossible_arguments_are_named(clips, options, words):
    assert words in refused(AudioDataset, "wav.scp", FRONT, error=featkit.UsageError, **options)


def test_a_second_run_reads_no_list_and_no_header_unless_they_have_changed(clips, monkeypatch):
    def opened():
        calls.clear()
        dataset = AudioDataset("wav.scp", FRONT, text="text")
        return dataset.frames[0], dataset[0]["text"], sorted(set(calls))

    calls, chunks, measured = [], CorpusLists.chunks, IndexedCorpus.measure
    monkeypatch.setattr(index, "_MIN_CACHED_ROWS", 1)
    monkeypatch.setattr(CorpusLists, "chunks", lambda *x: calls.append("list") or chunks(*x))
    monkeypatch.setattr(IndexedCorpus, "measure", lambda *x: calls.append("head") or measured(*x))
    write("text", "".join(f"{key} old\n" for key in clips))
    assert [opened(), opened()] == [(156, "old", ["head", "list"]), (156, "old", [])]
    write("clips/spk1-utt1.wav", wav_bytes(np.ones(16000)))
    assert opened() == (98, "old", ["head"])
    stale = pickle.dumps(AudioDataset("wav.scp", FRONT, text="text"))
    write("text", "".join(f"{key} newer\n" for key in clips))
    assert opened() == (98, "newer", ["head", "list"])
    assert "wav.scp changed" in refused(list, pickle.loads(stale))
    for path in Path(os.environ["FEATKIT_CACHE_DIR"]).glob("*.list"):
        path.write_bytes(path.read_bytes().replace(b"newer", b"never"))
    assert opened() == (98, "newer", ["list"])


def test_a_cached_list_of_shards_follows_its_shards(clips, monkeypatch):
    monkeypatch.setattr(index, "_MIN_CACHED_ROWS", 1)
    write("shards.list", "a.tar\n")
    for keys in (list(clips), list(clips)[2:]):
        write("a.tar", tar_bytes(shard_members(keys)))
        assert list(features(AudioDataset("shards.list", FRONT))) == keys


def test_a_cached_list_follows_a_pattern_in_a_list_of_shards(clips, monkeypatch):
    monkeypatch.setattr(index, "_MIN_CACHED_ROWS", 1)
    write("shards.list", "s*.tar\n")
    for count, key in enumerate(clips, 1):
        write(f"s{count}.tar", tar_bytes(shard_members([key])))
        assert len(AudioDataset("shards.list", FRONT)) == count


def test_a_list_with_faults_is_not_cached(clips, monkeypatch):
    monkeypatch.setattr(index, "_MIN_CACHED_ROWS", 1)
    write("m.json", json_lines({"audio_filepath": f"{key}.wav"} for key in clips))
    os.rename("clips", "away")
    AudioDataset("m.json", FRONT, skip_bad="all")
    os.rename("away", "clips")
    assert len(features(AudioDataset("m.json", FRONT, skip_bad="all"))) == 4


def test_the_working_directory_counts_only_for_relative_paths(clips, monkeypatch):
    monkeypatch.setattr(index, "_MIN_CACHED_ROWS", 1)
    whole = write("whole.scp", f"a {os.path.abspath('clips/spk1-utt1.wav')}\n")
    whole, relative = map(os.path.abspath, (whole, "wav.scp"))
    AudioDataset(whole, FRONT), AudioDataset(relative, FRONT)
    monkeypatch.chdir("clips")
    assert "No such file" in refused(AudioDataset, relative, FRONT)
    monkeypatch.setattr(CorpusLists, "chunks", None)
    assert AudioDataset(whole, FRONT)[0]["key"] == "a"


def test_keys_in_two_sources_get_a_warning_and_cannot_share_one_text_list(clips, caplog):
    write("text", "".join(f"{key} words\n" for key in clips))
    sources = ["wav.scp", write("b.scp", "x clips/spk1-utt1.wav\nspk2-utt1 clips/spk1-utt1.wav\n")]
    assert len(AudioDataset(sources, FRONT)) == 6
    assert "1 keys come again, such as spk2-utt1 in wav.scp and b.scp" in caplog.text
    assert "share their lines" in refused(AudioDataset, ["wav.scp", "clips"], FRONT, text="text")
    assert AudioDataset(["wav.scp", "clips"], FRONT, text=["text", "text"])[4]["text"] == "words"


def test_a_cut_of_a_whole_recording_is_bad_if_the_file_is_much_longer(clips):
    (cut := cut_of("spk1-utt2"))["recording"]["num_samples"] = 16000
    write("cuts.jsonl", json_lines([cut]))
    assert "its audio is longer" in refused(extract, "cuts.jsonl")
    assert "its audio is longer" in refused(list, AudioDataset("cuts.jsonl", FRONT))


def test_files_of_one_name_are_keyed_by_their_paths(clips):
    for name in ("all/a 1/x.wav", "all/b/x.flac", "all/b/x.wav"):
        os.makedirs(os.path.dirname(name), exist_ok=True)
        soundfile.write(name, clips["spk1-utt1"], 16000)
    assert "--key-column path" in refused(extract, "all")
    assert list(extract("all/", key_column="path")) == ["a_1/x", "b/x.flac", "b/x.wav"]
    assert AudioDataset("all", FRONT, key_column="path", noise="all", reverb="all")[0]


def test_a_hint_at_skipping_is_spelled_for_python(clips):
    write("a.scp", f"b {os.path.abspath('gone.wav')}\n")
    assert "skip_bad='1%'" in refused(AudioDataset, "a.scp", FRONT)


def test_an_error_in_a_noise_file_names_the_keyword_noise(clips):
    write("noise.scp", "n gone.wav\n")
    message = refused(AudioDataset, "wav.scp", FRONT, noise="noise.scp")
    assert message.startswith("noise: ") and "skip" not in message
    write("gone.wav", b"not audio")
    dataset = AudioDataset("wav.scp", FRONT, noise="noise.scp", noise_prob=1)
    assert "noise: noise.scp:1" in refused(list, dataset)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, rate: x * 32768, "Full scale"),
        (lambda x, rate: x[:0], "(0,)"),
        (lambda x, rate: (x, rate), "only the samples"),
    ],
)
def test_a_wrong_result_of_transform_names_the_key(clips, function, words):
    dataset = AudioDataset("wav.scp", FRONT, transform=function)
    assert words in (found := refused(list, dataset, error=ValueError)) and "spk1-utt1" in found


@pytest.mark.parametrize("name", ["transform", "tokenizer"])
def test_an_exception_in_the_users_function_gets_a_note_with_the_key(clips, name):
    with pytest.raises(ZeroDivisionError) as caught:
        AudioDataset(cuts(clips), FRONT, **{name: lambda *_: 1 / 0})[3]
    assert caught.value.__notes__ == [f"in the {name}, on the record spk2-utt2"]


def test_a_speed_that_would_leave_no_frame_is_neither_applied_nor_planned():
    write("a.wav", wav_bytes(np.ones(500)))
    dataset = AudioDataset("a.wav", FRONT, speed="2,1.9")
    assert dataset.frames.tolist() == [len(dataset[0]["feats"])] == [1]


def test_a_stored_pickle_opens_and_a_later_version_is_refused(clips):
    dataset = pickle.loads((ROOT / "tests/data/audio-dataset-v1.pkl").read_bytes())
    assert len(dataset[0]["feats"]) == (2 * len(clips["spk1-utt1"]) - 240) // 160
    assert "newer featkit" in refused(dataset.__setstate__, {"version": 2})


def test_audio_and_padded_or_chunked_features_are_checked_by_pack_and_feature_dataset(clips):
    assert "AudioDataset" in refused(FeatureDataset, cuts(clips))
    assert "holds only 0 to 1" in refused(
        featkit.pack, "wav.scp", "p", compress=True, compression_method=7
    )
    featkit.pack("wav.scp", "padded", pad_to=3)
    # A stored record lasts 10 ms for each of Kaldi's frames, padded or not.
    short = [key for key, samples in clips.items() if 1 + (len(samples) - 400) // 160 <= 160]
    assert 0 < len(short) < 4
    assert [item["key"] for item in FeatureDataset("padded", max_duration=1.6)] == short
    Path("padded/.featkit-info").unlink()  # Packs of featkit 0.1 have none.
    assert "are padded" in refused(FeatureDataset, "padded", max_duration=2)
    write("m.tsv", "path\ttext\nclips/spk1-utt1.wav\tsome words\n")
    assert "--text-column none" in refused(featkit.pack, "m.tsv", "p", chunk=1)
    assert featkit.pack("m.tsv", "p", chunk=1, text_column="none").utterances == 2


@pytest.mark.parametrize("rate", [8000, 22050])
def test_the_module_matches_a_batchs_features_or_refuses_its_rate(clips, rate):
    need("torch")
    from featkit.training import make_loader

    def first_batch(front, payload="both"):
        return next(iter(make_loader(AudioDataset(audio, front, payload=payload), 4)))

    audio, hint = "other.scp", f"sample_frequency={rate}"
    for key, samples in clips.items():
        write(f"{key}.wav", wav_bytes(samples, rate))
    write(audio, "".join(f"{key} {key}.wav\n" for key in clips))
    assert hint in refused(first_batch, FrontEnd(), "samples", error=UsageError)
    batch = first_batch(FrontEnd()).to("cpu")
    assert hint in refused(FrontEnd().module(), *batch["samples"], error=UsageError)

    resampling = FrontEnd(sample_frequency=16000, allow_upsample=True, allow_downsample=True)
    for front in (FrontEnd(sample_frequency=rate), resampling, FrontEnd("whisper", pad_to=0)):
        features, frames = front.module()(*first_batch(front, "samples")["samples"])
        expected = first_batch(front)["feats"]
        assert frames.tolist() == expected.lengths.tolist()
        np.testing.assert_allclose(features, expected.data, atol=1e-3)


def test_an_unknown_keyword_is_named_with_what_does_its_job(clips):
    need("torch")
    from featkit.training import make_loader

    with pytest.raises(TypeError, match=r"AudioDataset\(\) .* 'chunk'\. .* crop="):
        AudioDataset("wav.scp", FrontEnd(), chunk=2)
    with pytest.raises(TypeError, match=r"make_loader\(\) .* 'max_duration'\. .* max_frames"):
        make_loader(range(3), max_duration=200)
