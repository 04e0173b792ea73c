"""Padded and mixed cuts that the real lhotse made, beside its `load_audio`."""

import os
import pickle
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile
from lhotse import CutSet, MonoCut, Recording, RecordingSet, SupervisionSegment, SupervisionSet
from lhotse.audio import AudioSource, VideoInfo
from lhotse.augmentation import Speed, Volume
from lhotse.cut import MixedCut, MixTrack, PaddingCut
from lhotse.utils import fastcopy

import featkit
from featkit.training import AudioDataset, make_loader
from tests.support.corpora import json_lines, with_lists
from tests.support.files import assert_same, extract, refusal, write
from tests.support.random_cuts import (
    assert_loads_as_lhotse,
    assert_same_samples,
    random_cuts,
    spoken_cut,
    write_sounds,
)
from tests.support.tolerance import assert_close


@pytest.fixture
def sounds(clips):
    return write_sounds(clips)


@pytest.fixture
def speech(sounds):
    return sounds[0][0]


@pytest.fixture
def noise(sounds):
    return sounds[0][1].drop_supervisions()


def saved(cuts, name="cuts.jsonl.gz"):
    CutSet.from_cuts(cuts).to_file(name)
    return name


def check(*cuts, **options):
    cuts = [cut.with_id(f"cut{number}") for number, cut in enumerate(cuts)]
    assert_loads_as_lhotse(saved(cuts), cuts, **options)


def features(cut):
    return featkit.fbank(cut.load_audio()[0].astype(np.float32), sample_rate=cut.sampling_rate)


@pytest.mark.parametrize(
    ("seed", "count"), [(0, 40), *(pytest.param(n, 300, marks=pytest.mark.slow) for n in (1, 2))]
)
def test_random_cuts_have_lhotses_samples(sounds, seed, count):
    mono, stereo = sounds
    for cuts in (random_cuts(mono, count, seed), random_cuts(mono + stereo, count // 2, seed)):
        assert sum(isinstance(cut, MixedCut) for cut in cuts) > len(cuts) / 2
        assert_loads_as_lhotse(saved(cuts), cuts)


def test_padding_is_exact_in_each_direction(speech):
    cuts = [speech.pad(2.00003, direction=way).with_id(way) for way in ("left", "right", "both")]
    cuts.append(PaddingCut("silence", 0.5, 16000, 0.0, num_samples=8000))
    for utterance, cut in zip(featkit.open_corpus(saved(cuts)), cuts, strict=True):
        np.testing.assert_array_equal(utterance.load()[0], cut.load_audio()[0])


def test_an_snr_is_that_of_whole_tracks(speech, noise):
    [utterance] = featkit.open_corpus(saved([speech.pad(3).mix(noise, 2, snr=10)]))
    samples, _ = utterance.load()
    of_speech = np.mean(samples[: speech.num_samples] ** 2)
    of_noise = np.mean(samples[32000 : 32000 + noise.num_samples] ** 2)
    assert 10 * np.log10(of_speech / of_noise) == pytest.approx(10, abs=1e-3)


def test_references_nesting_and_volume_on_the_mix(speech, noise):
    quiet = fastcopy(speech.mix(noise, 0.2, snr=3), transforms=[Volume(0.25)])
    check(
        quiet,
        noise.mix(quiet, 0.1, snr=-4),
        quiet.pad(3, direction="left").mix(noise, snr=7),
        MixedCut("x", [MixTrack(noise, snr=5), MixTrack(speech, offset=0.3)]),
        MixedCut("x", [MixTrack(speech, snr=5, is_snr_reference=True), MixTrack(noise, snr=5)]),
        MixedCut("x", [MixTrack(noise), MixTrack(speech, snr=5, is_snr_reference=True)]),
        MixedCut("x", [MixTrack(speech, mute=True), MixTrack(noise, snr=5)]),
        MixedCut("x", [MixTrack(speech, mute=True), MixTrack(noise, mute=True)]),
    )


def test_tracks_that_round_short_of_their_mix_are_reflected(speech, noise):
    odd = fastcopy(noise, duration=4000.4 / 16000)
    cut = MixedCut("x", [MixTrack(speech), MixTrack(odd, offset=20000.4 / 16000)])
    assert cut.num_samples == 24001
    check(cut)


def test_the_channels_of_a_track_are_in_the_order_of_its_files(sounds, noise):
    sources = [AudioSource("file", [5], "a.wav"), AudioSource("command", [1, 2], "cat two.wav")]
    cut = Recording("room", sources, 16000, 20000, 1.25).to_cut()
    mixed = cut.mix(noise, 0.1, snr=3)
    check(mixed, cut.with_channels([2, 5]).pad(2), allow_commands=True)
    [mean] = featkit.open_corpus(saved([mixed]), channel="mix", allow_commands=True)
    assert_same_samples(mean.load()[0], mixed.load_audio().mean(0))
    assert "is a command" in refusal("cuts.jsonl.gz", allow_commands=False)


def test_a_long_mix_is_read_in_blocks(clips, noise):
    soundfile.write("long.wav", np.resize(clips["spk1-utt1"], 16000 * 280), 16000)
    cut = noise.mix(spoken_cut("long.wav"), 0.5, snr=3).pad(283, direction="both")
    check(cut)
    assert_close(extract("cuts.jsonl.gz")["cut0"], features(cut))


def test_a_recording_is_decoded_once_for_all_its_padded_cuts(speech):
    source = AudioSource("command", [0], "echo >> runs; cat a.wav")
    windows = fastcopy(speech.recording, sources=[source]).to_cut().cut_into_windows(0.25)
    assert len(extract(saved(windows.pad(1)))) == 5
    assert Path("runs").read_text() == "\n"


# Text, speakers and new cuts


def test_text_is_that_of_all_audible_tracks_in_time(sounds, speech, noise):
    other = sounds[0][2]
    cuts = {
        "noisy": speech.pad(2, direction="left").mix(noise, snr=10),
        "talk": MixedCut("x", [MixTrack(speech, offset=1), MixTrack(other)]),
        "muted": MixedCut("x", [MixTrack(speech, mute=True), MixTrack(other, snr=0)]),
        "merged": speech.append(other).merge_supervisions(),
    }
    _, texts, speakers = with_lists(saved(cut.with_id(key) for key, cut in cuts.items()))
    assert texts == {
        "noisy": "words of a.wav",
        "talk": cuts["talk"].merge_supervisions().supervisions[0].text,
        "muted": "words of c.wav",
        "merged": "words of a.wav words of c.wav",
    }
    assert texts["talk"] == "words of c.wav words of a.wav"
    assert speakers == {"noisy": "a", "talk": "talk", "muted": "c", "merged": "cat#a#c"}


def test_each_channel_of_a_mix_has_what_is_heard_on_it(sounds, speech):
    call = sounds[1][0]
    call.supervisions = [SupervisionSegment("s", "two", 0, 1, channel=1, text="right")]
    name = saved([call.append(speech).with_id("x")])
    texts = with_lists(name, channel="each")[1]
    assert texts == {"x-0": "words of a.wav", "x-1": "right words of a.wav"}


def test_new_cuts_are_those_that_lhotse_stores(sounds, speech, noise):
    speech.custom = {"topic": "weather"}
    cuts = CutSet.from_cuts(
        [speech.pad(2, direction="left").mix(noise, snr=10), speech.append(sounds[0][2])]
    )
    extract(saved(cuts), preset="lhotse", write_cuts="new.jsonl")
    lhotse.validate(ours := lhotse.load_manifest("new.jsonl"), read_data=True)
    theirs = cuts.compute_and_store_features(
        lhotse.Fbank(), "stored", storage_type=lhotse.NumpyFilesWriter, progress_bar=False
    )
    for new, stored in zip(ours, theirs, strict=True):
        assert new.drop_recording().to_dict() | {"features": 0} == stored.to_dict() | {
            "features": 0
        }
        assert_close(new.load_features(), stored.load_features())


# The other routes


def test_speeds_and_chunks_are_cut_from_the_mix(speech, noise):
    cut = speech.mix(noise, 0.5, snr=5).with_id("x")
    soundfile.write("x.wav", cut.load_audio()[0], 16000, "FLOAT")
    options = {"speed": "0.9,1", "chunk": 0.5}
    ours, theirs = extract(saved([cut]), **options), extract("x.wav", **options)
    assert list(ours) == list(theirs)
    for key in ours:  # Another speed is rounded to 16 bits, where a sample may fall either way.
        np.testing.assert_allclose(ours[key], theirs[key], atol=0.2 if "sp" in key else 1e-2)


def test_a_changed_track_makes_its_part_stale(sounds, speech, noise):
    def parts_made(*cuts):
        name = saved([cut.with_id(f"cut{n}") for n, cut in enumerate(cuts)])
        made = featkit.extract_fbank(name, "x.JOB.ark", "x.scp", parts=2).parts_made
        assert_same(dict(featkit.read("x.scp")), extract(name))
        return made

    other = sounds[0][2]
    assert parts_made(speech.mix(noise, snr=-1), other.pad(1.25001)) == 2
    assert (
        parts_made(speech.mix(noise, snr=-1), other.pad(1.25001)) == 0
    )  # The padding's id is new.
    for changed in (
        speech.mix(noise, snr=-2),
        speech.mix(noise, 0.1, snr=-2),
        speech.mix(noise.perturb_volume(-1), 0.1, snr=-2),
        speech.mix(fastcopy(noise, duration=0.5), 0.1, snr=-2),
        last := speech.mix(fastcopy(noise, start=0.1, duration=0.5), 0.1, snr=-2),
    ):
        assert parts_made(changed, other.pad(1.25001)) == 1
    soundfile.write("b.flac", soundfile.read("b.flac")[0][::-1], 16000)
    assert parts_made(last, other.pad(1.25001)) == 1


def test_a_dataset_serves_mixes_from_its_cache_and_in_workers(sounds, monkeypatch):
    monkeypatch.setattr("featkit._corpus.index._MIN_CACHED_ROWS", 1)
    monkeypatch.setenv("FEATKIT_CACHE_DIR", cache := os.path.abspath("cache"))
    cuts = random_cuts(sounds[0], 12, seed=3)
    name = os.path.abspath(saved(cuts))
    AudioDataset(name, sample_rate=16000)
    assert len(list(Path(cache).glob("*.list"))) == 1
    dataset = pickle.loads(pickle.dumps(AudioDataset(name, sample_rate=16000)))
    wanted = {cut.id: cut.load_audio()[0] for cut in cuts}
    monkeypatch.chdir("clips")
    for batch in make_loader(dataset, max_frames=200_000, num_workers=1):
        for key, samples, length in zip(batch["key"], *batch["samples"], strict=True):
            assert_same_samples(samples[:length].numpy(), wanted.pop(key), key)
    assert not wanted


def test_a_crop_keeps_the_gain_of_the_whole_mix(speech, noise):
    cut = speech.mix(noise, snr=0)
    item = AudioDataset(saved([cut]), sample_rate=16000, crop=0.25)[0]
    first = round(item["start"] * 16000)
    assert_same_samples(item["samples"], cut.load_audio()[0, first : first + 4000])


# What is refused


def test_a_bad_track_is_named_and_can_be_skipped(speech, noise):
    def refused(cut):
        name = saved([speech, cut.with_id("odd")])
        assert list(extract(name, skip_bad=1)) == ["a"]
        return refusal(name)

    too_long = speech.mix(fastcopy(noise, duration=5))
    assert "odd has a track of b that ends at 5.00 s, but b is 0.94 s long" in refused(too_long)
    faster = fastcopy(speech.mix(noise), transforms=[Speed(1.1)])
    assert "odd has the transform Speed on its mix" in refused(faster)
    all_scaled = MixedCut("x", [MixTrack(speech, snr=0), MixTrack(noise, snr=5)])
    assert "odd has an SNR for every track" in refused(all_scaled)
    two_rates = MixedCut("x", [MixTrack(speech), MixTrack(noise.resample(8000))])
    assert "odd has tracks at 8000 and at 16000 Hz" in refused(two_rates)
    assert "odd has 15999980000 samples of padding" in refused(speech.pad(10**6))
    write("b.flac", "no audio at all")
    assert "odd: a.wav + b.flac: b.flac: " in refused(speech.mix(noise))
    os.remove("b.flac")
    assert "No such file or directory: b.flac" in refused(speech.mix(noise))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"offset": -1}, "one of its tracks starts at -1 s"),
        ({"snr": "loud"}, "its snr is 'loud', which is not a number"),
        ({"snr": -1e9}, "one of its tracks has an snr of -1e+09 dB"),
        ({"cut": 3}, "one of its tracks has no cut"),
    ],
)
def test_a_malformed_track_is_refused_with_its_line(speech, noise, change, cause):
    record = speech.mix(noise).to_dict()
    record["tracks"][1] |= change
    assert f"c.jsonl:1: {cause}" in refusal(write("c.jsonl", json_lines([record])))


# Recordings that are not quite as long as they say


def longer(cut, samples):
    count = cut.recording.num_samples + samples
    return fastcopy(cut.recording, num_samples=count, duration=count / cut.sampling_rate).to_cut()


@pytest.mark.parametrize("missing", [1, 1500, 7999])
def test_a_short_recording_is_padded_as_lhotse_pads_it(sounds, speech, noise, missing):
    whole = longer(speech, missing)
    video = fastcopy(whole.recording.sources[0], video=VideoInfo(25, 30, 8, 8))
    check(
        whole,
        whole.truncate(offset=1.24),  # Its padding may be longer than its audio.
        whole.mix(longer(noise, missing), snr=3),
        longer(sounds[1][0], missing),
        longer(speech, missing // 2).perturb_speed(0.9),
        fastcopy(whole, recording=fastcopy(whole.recording, sources=[video])),
    )
    frames = len(extract(saved([whole]), preset="lhotse")["a"])
    assert frames == len(lhotse.Fbank().extract(whole.load_audio(), 16000))


def test_a_recording_that_is_much_shorter_is_refused_as_by_lhotse(speech):
    cut = longer(speech, 8100)
    with pytest.raises(Exception, match="declared samples"):
        cut.load_audio()
    assert "ends at 1.76 s, but a is 1.25 s long" in refusal(saved([cut]))


def test_files_for_channels_are_padded_to_the_longest(sounds):
    sources = [AudioSource("file", [0], "b.flac"), AudioSource("file", [1], "a.wav")]
    cut = Recording("room", sources, 16000, 20100, 20100 / 16000).to_cut()
    check(cut, cut.truncate(offset=0.9))


def test_a_supervision_is_padded_only_to_the_stated_end_of_its_recording(speech):
    cut = longer(speech, 800)
    RecordingSet.from_recordings([cut.recording]).to_file("r.jsonl")
    SupervisionSet.from_segments([SupervisionSegment("s", "a", 0.5, 0.9)]).to_file("s.jsonl")
    [utterance] = featkit.open_corpus("r.jsonl", segments="s.jsonl")
    np.testing.assert_array_equal(utterance.load()[0], cut.truncate(offset=0.5).load_audio()[0])


def test_a_resampled_cut_starts_at_the_sample_of_the_file_that_lhotse_reads(sounds):
    recording = Recording.from_file("d.flac")
    cuts = [MonoCut("x", first / 44100, 0.20003, 0, recording=recording) for first in range(1, 7)]
    nearly_all = fastcopy(sounds[0][0].perturb_speed(1.1), duration=1.1357)
    check(*(cut.resample(16000) for cut in cuts), nearly_all)
