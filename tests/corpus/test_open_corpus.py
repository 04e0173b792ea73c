"""`featkit.open_corpus`. tests/test_routes.py compares its samples with every other route's."""

import gzip
import itertools
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from featkit._corpus import api
from tests.support.backends import need
from tests.support.corpora import cut_of, json_lines, shard_members, tar_bytes
from tests.support.data_dirs import make_data_dir
from tests.support.files import ROOT, assert_same, wav_bytes, write


def samples_of(utterances):
    return {utterance.key: utterance.load()[0] * 32768 for utterance in utterances}


@pytest.mark.parametrize("audio", ["wav.scp", "clips", "a.tar", "a.tar.gz", "cat a.tar |"])
def test_each_loop_gives_the_samples_of_the_files(clips, audio):
    write(
        "a.tar.gz",
        gzip.compress(Path(write("a.tar", tar_bytes(shard_members(clips)))).read_bytes()),
    )
    corpus = featkit.open_corpus(audio)
    assert_same(samples_of(corpus), clips)
    assert_same(samples_of(corpus), clips)


def test_an_utterance_has_its_text_speaker_and_duration(clips):
    write("cuts.jsonl", json_lines(map(cut_of, clips)))
    first = next(iter(featkit.open_corpus("cuts.jsonl")))
    assert (first.key, first.text, first.speaker) == ("spk1-utt1", "SOME WORDS", "spk1")
    assert (first.duration, first.sample_rate) == (1, 16000)
    bare = featkit.open_corpus("wav.scp")[0]
    assert (bare.text, bare.speaker) == (None, None)


def test_a_data_directory_brings_its_lists():
    corpus = featkit.open_corpus(make_data_dir(recordings=3, segments=2))
    found = [(x.key, x.speaker, x.text, x.duration) for x in corpus]
    assert len(corpus) == 6 and found[-1] == ("c-002-01", "c", "SOME WORDS", 0.5)


def test_load_resamples_as_load_audio_does(clips):
    for resampler in ("kaldi", "soxr"):
        samples, rate = featkit.open_corpus("wav.scp")[0].load(8000, resampler=resampler)
        expected, _ = featkit.load_audio("clips/spk1-utt1.wav", 8000, resampler=resampler)
        assert rate == 8000 and samples.dtype == np.float32
        np.testing.assert_array_equal(samples, expected)


def test_the_caller_may_write_to_what_it_has_loaded(voice):
    soundfile.write("float.wav", voice / 32768, 16000, "FLOAT")
    utterance = featkit.open_corpus("float.wav")[0]
    utterance.load()[0][:] = 0
    np.testing.assert_array_equal(utterance.load()[0] * 32768, voice)


@pytest.mark.parametrize(
    ("audio", "options"),
    [
        ("wav.scp", {}),
        ("piped.scp", {"allow_commands": True}),
        ("a.tar", {}),
        ("a.tar.gz", {}),
        ("wav.scp", {"speed": (0.9, 1), "chunk": 0.7}),
    ],
)
def test_an_utterance_loads_long_after_the_loop_has_let_go_of_it(
    clips, monkeypatch, audio, options
):
    write("piped.scp", "".join(f"{key} cat clips/{key}.wav |\n" for key in clips))
    write(
        "a.tar.gz",
        gzip.compress(Path(write("a.tar", tar_bytes(shard_members(clips)))).read_bytes()),
    )
    expected = samples_of(featkit.open_corpus(audio, **options))
    monkeypatch.setattr(api, "_RECENT_BYTES", 0)
    utterances = list(featkit.open_corpus(audio, **options))
    assert all(utterance._samples is None for utterance in utterances)
    assert_same(samples_of(utterances), expected)


def test_a_long_recording_is_whole(voice):
    samples = np.resize(voice, 5_000_000)
    [utterance] = featkit.open_corpus(write("long.wav", wav_bytes(samples)))
    assert utterance.duration == 312.5
    np.testing.assert_array_equal(utterance.load()[0] * 32768, samples)


def test_many_tiny_files_keep_their_own_samples(voice):
    expected = {f"u{n:04d}": voice[n : n + 500] for n in range(1200)}
    write(
        "tiny.scp", "".join(f"{k} {write(f'{k}.wav', wav_bytes(x))}\n" for k, x in expected.items())
    )
    corpus = featkit.open_corpus("tiny.scp", jobs=2)
    assert_same(samples_of(list(corpus)), expected)
    assert [corpus[n].key for n in (0, 600, -1)] == ["u0000", "u0600", "u1199"]
    with pytest.raises(IndexError):
        corpus[1200]


def test_standard_input_is_read_as_it_comes(clips):
    code = "import featkit; print(*(x.key for x in list(featkit.open_corpus('-'))))"
    shard = tar_bytes(shard_members(clips))
    keys = subprocess.check_output([sys.executable, "-c", code], input=shard).decode().split()
    assert keys == list(clips)


@pytest.mark.parametrize(
    ("audio", "options", "cause"),
    [
        ("cat a.tar |", {}, "only be read from its start"),
        ("wav.scp", {"chunk": 1}, "several utterances of each line"),
        ("wav.scp", {"min_duration": 1}, "only the audio tells"),
    ],
)
def test_what_cannot_be_counted_has_no_length(clips, audio, options, cause):
    write("a.tar", tar_bytes(shard_members(clips)))
    corpus = featkit.open_corpus(audio, **options)
    with pytest.raises(TypeError, match=cause):
        len(corpus)
    assert corpus and list(corpus)


def test_bad_utterances_are_errors_with_their_place_unless_they_may_be_skipped(clips):
    write("clips/spk1-utt2.wav", Path("clips/spk1-utt2.wav").read_bytes()[:-1000])
    for read in (list, lambda corpus: corpus[1]):
        with pytest.raises(featkit.DataError, match=r"wav.scp:2: spk1-utt2: .*truncated"):
            read(featkit.open_corpus("wav.scp"))
    os.remove("clips/spk2-utt2.wav")
    with pytest.raises(featkit.DataError, match=r"wav.scp:4: spk2-utt2"):
        featkit.open_corpus("wav.scp")
    with pytest.raises(featkit.DataError, match="more than the 1"):
        list(featkit.open_corpus("wav.scp", skip_bad=1))
    corpus = featkit.open_corpus("wav.scp", skip_bad=2)
    for _ in range(2):
        assert [utterance.key for utterance in corpus] == ["spk1-utt1", "spk2-utt1"]
    assert list(corpus.skipped) == ["spk2-utt2", "spk1-utt2"] and not corpus.filtered
    assert "truncated" in corpus.skipped["spk1-utt2"]


def test_what_is_too_short_is_listed(clips):
    write("segments", "long spk1-utt1 0 1\nshort spk1-utt1 1 1.1\n")
    corpus = featkit.open_corpus("wav.scp", segments="segments", min_duration=0.5)
    assert [utterance.key for utterance in corpus] == ["long"]
    assert list(corpus.filtered) == ["short"] and not corpus.skipped


def test_a_file_that_could_not_be_loaded_is_bad_in_the_loop(voice):
    files = {"empty": wav_bytes([]), "slow": wav_bytes(voice, rate=1), "good": wav_bytes(voice)}
    write("wav.scp", "".join(f"{k} {write(f'{k}.wav', data)}\n" for k, data in files.items()))
    corpus = featkit.open_corpus("wav.scp", skip_bad="all")
    assert list(samples_of(corpus)) == ["good"] and list(corpus.skipped) == ["empty", "slow"]


def test_a_front_end_brings_its_channel_unless_a_keyword_names_another(voice):
    soundfile.write("two.wav", np.stack([voice, voice[::-1]], axis=1), 16000)
    front = featkit.FrontEnd("whisper")
    mixed = samples_of(featkit.open_corpus("two.wav", front=front, channel=None))
    assert_same(mixed, {"two": (voice.astype(float) + voice[::-1]) / 2})
    second = samples_of(featkit.open_corpus("two.wav", front=front, channel=1))
    assert_same(second, {"two": voice[::-1]})


def test_indexing_runs_a_command_once_for_all_its_segments(clips):
    write("piped.scp", "rec echo >> runs; cat clips/spk1-utt1.wav |\n")
    write("segments", "".join(f"u{n} rec {n / 10} 1\n" for n in range(5)))
    corpus = featkit.open_corpus("piped.scp", segments="segments", allow_commands=True)
    assert [len(corpus[n].load()[0]) for n in (4, 0, 2)] == [9600, 16000, 12800]
    assert Path("runs").read_text() == "\n"


def test_relative_paths_start_where_the_corpus_was_opened(clips, monkeypatch):
    corpus = featkit.open_corpus("wav.scp")
    monkeypatch.chdir("clips")
    assert_same(samples_of(corpus), clips)
    assert_same(samples_of(corpus[n] for n in range(4)), clips)


def test_the_workers_of_a_data_loader_can_return_utterances(clips):
    need("torch")
    from torch.utils.data import DataLoader

    loader = DataLoader(featkit.open_corpus("wav.scp"), 3, num_workers=2, collate_fn=list)
    assert_same(samples_of(itertools.chain.from_iterable(loader)), clips)


def test_an_utterance_that_was_pickled_in_version_1_loads(voice):
    utterance = pickle.loads((ROOT / "tests/data/corpus-utterance-v1.pkl").read_bytes())
    assert (utterance.key, utterance.text, utterance.duration) == ("word", "HELLO", 0.01)
    np.testing.assert_array_equal(utterance.load()[0] * 32768, voice[8000:8160])


def test_commands_run_only_if_they_are_allowed(clips):
    write("piped.scp", "utt touch ran; cat clips/spk1-utt1.wav |\n")
    with pytest.raises(featkit.DataError, match="allow_commands"):
        featkit.open_corpus("piped.scp")
    assert not os.path.exists("ran")


def test_an_empty_list_and_an_option_of_features_are_refused(clips):
    with pytest.raises(featkit.DataError, match="empty"):
        featkit.open_corpus(write("empty.scp", ""))
    with pytest.raises(TypeError, match="num_mel_bins"):
        featkit.open_corpus("wav.scp", num_mel_bins=80)


def test_a_loop_that_is_left_early_leaves_no_thread_behind(clips):
    before = threading.active_count()
    write("many.scp", "".join(f"u{n} clips/spk1-utt1.wav\n" for n in range(2000)))
    assert len(list(itertools.islice(featkit.open_corpus("many.scp", jobs=3), 2))) == 2
    assert threading.active_count() == before


def test_a_pickled_corpus_is_only_the_call_that_opened_it(clips):
    pickled = pickle.dumps(featkit.open_corpus("wav.scp", channel="mix", skip_bad=1))
    assert b"featkit._" not in pickled
    assert_same(samples_of(pickle.loads(pickled)), clips)
