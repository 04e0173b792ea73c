from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from tests.support.files import assert_same, bash, extract, refusal, run, wav_bytes, write
from tests.support.kaldi import kaldi, kaldi_program, read_ark
from tests.support.tolerance import assert_close


def test_output_is_the_same_to_the_byte_for_any_number_of_jobs(voice):
    soundfile.write("a.flac", voice, 16000)
    write("a.wav", wav_bytes(np.tile(voice, 9)))
    sources = ["a.wav", "a.flac", "a.wav", "a.flac", "cat a.wav |"] * 20
    write("wav.scp", "".join(f"utt{i} {source}\n" for i, source in enumerate(sources)))
    outputs = {run("fbank", "--dither=1", f"--jobs={n}", "wav.scp", "-").stdout for n in (1, 2, 7)}
    assert len(outputs) == 1


def test_dither_depends_on_the_key_and_not_on_the_list(clips):
    expected = {key: featkit.fbank(x, dither=1, seed=5, key=key) for key, x in clips.items()}
    assert_same(extract(dither=1, seed=5), expected)


def test_takes_kaldis_place_in_a_pipeline(clips):
    kaldi_program("extract-segments")
    write("segments", "a spk1-utt1 0.1 1\nb spk2-utt2 0.25 1.25\n")
    write("fbank.conf", "--dither=0\n--use-energy=false # as in the recipes\n")
    pipeline = (
        "extract-segments scp,p:wav.scp segments ark:- | {0} --verbose=2 --config=fbank.conf "
        "--write-utt2dur=ark,t:{1}.dur ark:- ark:- | copy-feats ark:- ark,scp:{1}.ark,{1}.scp"
    )
    for program, name in [("featkit fbank", "ours"), ("compute-fbank-feats", "theirs")]:
        assert bash("set -o pipefail; " + pipeline.format(program, name)).returncode == 0
    ours, theirs = read_ark("ours.ark"), read_ark("theirs.ark")
    assert list(ours) == list(theirs) == ["a", "b"]
    for key in ours:
        assert_close(ours[key], theirs[key])
    assert Path("ours.dur").read_text() == Path("theirs.dur").read_text()


@pytest.mark.parametrize("form", ["ark,t:", "ark:"])
def test_durations_and_frame_counts_are_kaldis_bytes(clips, form):
    extract(write_utt2dur=f"{form}dur", write_num_frames=f"{form}frames")
    assert Path("dur").read_bytes() == kaldi("wav-to-duration", "scp:wav.scp", f"{form}-").stdout
    assert Path("frames").read_bytes() == kaldi("feat-to-len", "ark:out.ark", f"{form}-").stdout


def test_warps_by_utterance_or_by_speaker_equal_kaldis(clips):
    speakers = {"spk1": 0.85, "spk2": 1.2}
    write("utt2warp", "".join(f"{key} {speakers[key[:4]]}\n" for key in clips))
    write("spk2warp", "".join(f"{speaker} {warp}\n" for speaker, warp in speakers.items()))
    write("utt2spk", "".join(f"{key} {key[:4]}\n" for key in clips))
    flags = "--dither=0", "--num-mel-bins=80", "--vtln-map=ark:utt2warp"
    kaldi("compute-fbank-feats", *flags, "scp:wav.scp", "ark:kaldi.ark")
    ours = extract(vtln_map="ark:utt2warp")
    for key, theirs in read_ark("kaldi.ark").items():
        assert_close(ours[key], theirs)
    assert_same(extract(vtln_map="spk2warp", utt2spk="ark,t:utt2spk"), ours)
    write("spk2warp", "spk1 0.85\n")
    assert "no warp for spk2, the speaker of" in refusal(vtln_map="spk2warp", utt2spk="utt2spk")


def test_several_channels_and_mixed_rates_each_warn_once(voice):
    for name, rate in [("a", 16000), ("b", 8000), ("c", 16000)]:
        soundfile.write(f"{name}.wav", np.stack([voice, voice // 2], axis=1), rate)
    stderr = run("fbank", ".", "out.ark").stderr
    assert stderr.count("channels") == 1 and stderr.count("2 at 16000 Hz, 1 at 8000 Hz") == 1
    np.testing.assert_array_equal(read_ark("out.ark")["b"], featkit.fbank(voice, 8000))
    assert "b.wav: the sample rate is 8000 Hz" in refusal(".", sample_frequency=16000)
    flags = "--channel=0", "--sample-frequency=16000", "--allow-upsample"
    assert "warning" not in run("fbank", *flags, ".", "out.ark").stderr


def test_the_summary_and_the_progress_count_everything(clips):
    calls = []
    summary = featkit.extract_fbank("wav.scp", "out.ark", progress=lambda *call: calls.append(call))
    assert (calls[0], calls[-1]) == ((0, 4), (4, 4))
    assert summary.audio_seconds == pytest.approx(sum(map(len, clips.values())) / 16000)
    assert summary.frames == sum(1 + (len(samples) - 400) // 160 for samples in clips.values())
