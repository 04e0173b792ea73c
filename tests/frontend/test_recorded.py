"""What the commands say and record of a front end."""

import json
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from tests.support import definitions
from tests.support.data_dirs import make_data_dir
from tests.support.files import ROOT, extract, refused, run, store, table_of, write
from tests.support.kaldi import kaldi_program

pytestmark = pytest.mark.filterwarnings("ignore:.*cover no FFT bin")


@pytest.mark.parametrize("parts", [[], ["--parts=2"]])
def test_the_summary_says_what_was_done_to_the_audio(clips, voice, parts):
    soundfile.write("clips/two.wav", np.stack([voice, voice], 1), 44100)
    soundfile.write("clips/low.flac", voice, 8000)
    for _ in range(2):
        said = run("fbank", "--preset=parakeet", *parts, "clips", "out.JOB.ark").stderr
        assert "preset parakeet; at 16000 Hz, 2 resampled with soxr, 1 mixed down\n" in said
    assert "; at 8000 and 16000 and 44100 Hz\n" in run("mfcc", "clips", "out.ark").stderr


@pytest.mark.parametrize(("preset", "rate"), [("hifigan", 22050 / 256), ("funasr", 100 / 6)])
def test_a_data_directory_and_its_packs_give_the_front_end_again(clips, preset, rate):
    make_data_dir("data")
    for _ in range(3):
        assert "Hz" in run("fbank", "--data-dir=data", f"--preset={preset}").stderr
    featkit.pack("data", "pack")
    featkit.pack("pack", "again")
    featkit.convert("data", "plain.ark")
    run("pack", f"--preset={preset}", "plain.ark", "told")
    key, path = Path("data/wav.scp").read_text().split()[:2]
    stored = featkit.load("data", key)
    assert Path("data/feats_dim").read_text() == f"{stored.shape[1]}\n"
    write("segments", f"second {key} 0.2 0.4\n")
    for place in ("data", "pack", "again", "told"):
        np.testing.assert_array_equal(featkit.FrontEnd.from_config(place)(path), stored)
        np.testing.assert_array_equal(extract("data/wav.scp", config=place)[key], stored)
        summary = featkit.slice_features(place, "segments", "cut.npy", snip_edges=False)
        assert summary.frame_rate == pytest.approx(rate)
        np.testing.assert_array_equal(
            np.load("cut.npy"), stored[round(0.2 * rate) : round(0.4 * rate)]
        )
    said = run("slice", f"--preset={preset}", "plain.ark", "segments", "cut.npy").stderr
    assert f"{rate:g} frames a second, from the front end" in said


def test_the_record_in_a_committed_pack_is_read():
    front = featkit.FrontEnd.from_config(ROOT / "tests/data/pack-v1-front-end")
    assert front == featkit.FrontEnd("hifigan", num_mel_bins=3)


def test_a_pack_claims_no_front_end_that_it_was_not_told_of(clips):
    make_data_dir("data")
    featkit.extract_data_dir("data")
    store("other.ark", table_of("data"), "data/other.scp")
    featkit.pack("data/other.scp", "pack")
    assert "front_end" not in json.loads(Path("pack/manifest.json").read_text())


def test_kaldi_refuses_the_config_of_features_that_it_lacks(clips):
    program = kaldi_program("compute-fbank-feats")
    for preset, is_taken in {"wespeaker": True, "whisper": False, "funasr": False}.items():
        write("a.conf", run("fbank", f"--preset={preset}", "--print-config").stdout)
        command = [program, "--config=a.conf", "scp:wav.scp", "ark:out.ark"]
        assert (subprocess.run(command, capture_output=True).returncode == 0) == is_taken


@pytest.mark.parametrize("preset", definitions.DEFINITIONS)
def test_inspect_accepts_another_correct_program_and_no_wrong_one(voice, preset):
    ours = {"a": featkit.fbank(voice, preset=preset)}
    store("theirs.ark", {"a": definitions.DEFINITIONS[preset](voice / 32768).astype("f4")})
    assert not featkit.inspect(store("ours.ark", ours), against="theirs.ark")["problems"]
    store("ours.ark", {"a": featkit.fbank(voice, preset=preset, low_freq=21)})
    assert featkit.inspect("ours.ark", against="theirs.ark")["problems"]


@pytest.mark.parametrize(
    ("preset", "change", "rule", "cause"),
    [
        ("whisper", {"pad_to": 0}, "", "--pad-to"),
        ("whisper", {"dynamic_range": 5}, "normalised", "--dynamic-range"),
        ("parakeet", {"drop_last_frame": False}, "", "--drop-last-frame"),
        ("espnet", {"edges": "zeros"}, "log-mel", "--edges"),
        ("espnet", {"log_base": "10"}, "log-mel", "--log-base"),
        ("espnet", {"resampler": "kaldi"}, "log-mel", "--resampler"),
        ("librosa", {"mel_norm": "none", "dynamic_range": 0}, "decibels", ""),
        ("hifigan", {"mel_norm": "none", "log_floor": 1e-9}, "log-mel", "--mel-norm"),
        ("funasr", {"stack_frames": 1, "stack_shift": 1}, "", "--stack-frames"),
    ],
    ids=str,
)
def test_inspect_names_the_likely_cause(voice, preset, change, rule, cause):
    noisy = voice // 2 + np.random.default_rng(0).integers(-30, 30, len(voice), np.int16)
    rate = 22050 if "resampler" in change else None
    for name, options in {"ours.ark": change, "theirs.ark": {}}.items():
        store(name, {"a": featkit.fbank(noisy, rate, preset=preset, **options)})
    found = featkit.inspect("ours.ark", against="theirs.ark")["comparison"]
    assert found["different"] and found["rule"].startswith(rule)
    assert cause in (found["likely_cause"] or "")


def test_global_cmvn_comes_after_a_presets_own_scaling(clips):
    flags = {"preset": "whisper", "pad_to": 0}
    featkit.compute_cmvn("wav.scp", "stats.json", **flags)
    extract(global_cmvn="stats.json", **flags)
    values = np.concatenate(list(table_of("out.ark").values()), dtype=np.float64)
    np.testing.assert_allclose([values.mean(axis=0) + 1, values.std(axis=0)], 1, atol=1e-4)
    with pytest.raises(featkit.DataError, match=r"stats\.json: it has 80 columns"):
        featkit.FrontEnd("funasr", global_cmvn="stats.json")


def test_a_pack_records_no_front_end_that_its_features_cannot_have(feats):
    message = refused(featkit.pack, "feats.ark", "pack", preset="funasr", error=featkit.UsageError)
    assert "gives 560 columns, and feats.ark has 80" in message


@pytest.mark.parametrize("preset", ["espnet", "featkit", "funasr"])
def test_no_preset_shows_through_a_printed_config(preset):
    printed = run("fbank", f"--preset={preset}", "--print-config").stdout
    again = run("fbank", "--preset=whisper", "--config", write("a.conf", printed), "--print-config")
    assert again.stdout == printed


def test_new_statistics_for_a_model_are_gathered_without_its_old_ones(clips):
    run("cmvn", "--preset=funasr", "clips", "am.mvn")
    write("config.yaml", "frontend: WavFrontend\nfrontend_conf: {lfr_m: 7, lfr_n: 6}")
    run("cmvn", "--model=.", "clips", "new.mvn")
    assert Path("new.mvn").read_bytes() == Path("am.mvn").read_bytes()
    assert (
        "means --format wenet" in run("cmvn", "--format=espnet", "clips", "a.json", status=2).stderr
    )


def test_a_data_directory_records_the_one_rate_that_its_audio_had(clips, voice):
    make_data_dir("data")
    for line in Path("data/wav.scp").read_text().splitlines():
        soundfile.write(line.split()[1], voice, 8000)
    featkit.extract_data_dir("data")
    featkit.pack("data", "pack")
    for record in ("data", "pack"):
        front = featkit.FrontEnd.from_config(record)
        assert np.array_equal(front(voice), featkit.fbank(voice, 8000))
        with pytest.raises(featkit.FeatkitError, match="sample_frequency is 8000"):
            front(voice, 16000)


def test_cmvn_gives_each_piece_to_the_speaker_of_its_line(clips):
    make_data_dir("data")
    flags = "--chunk=0.5", "--utt2spk=data/utt2spk", "--min-duration=0.1"
    assert "; at 16000 Hz" in run("cmvn", *flags, "data/wav.scp", "ark:spk.mvn").stderr
    run("fbank", flags[0], flags[2], "data/wav.scp", "out.ark")
    speakers = dict(map(str.split, Path("data/utt2spk").read_text().splitlines()))
    expected = Counter()
    for key, matrix in featkit.read("out.ark"):
        expected[speakers[key[:-5]]] += len(matrix)
    assert {key: x[0, -1] for key, x in featkit.read("ark:spk.mvn")} == expected


def test_a_slice_of_centred_frames_keeps_its_last_two():
    store("in.ark", {"rec": np.zeros((500, 80), np.float32)})
    write("segments", "a rec 1 2\n")
    for flags, frames in ((["--preset=parakeet"], 100), (["--preset=wespeaker"], 98), ([], 98)):
        run("slice", *flags, "in.ark", "segments", "out.ark")
        assert len(table_of("out.ark")["a"]) == frames


@pytest.mark.parametrize("framing", ["kaldi", "center", "same", "valid"])
def test_audio_as_long_as_the_window_fits_any_framing(voice, framing):
    options = {"pad_to": 1, "pad_with": "zeros", "framing": framing}
    assert len(featkit.fbank(voice[:16000], **options)) == 100 + (framing == "center")


def test_numbers_for_each_column_may_be_a_list(voice):
    shifted = featkit.fbank(voice, num_mel_bins=3, value_shift=[0, 1, 2])
    assert np.allclose(shifted, featkit.fbank(voice, num_mel_bins=3) + np.arange(3))
