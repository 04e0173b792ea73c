"""Pitch, PLP and the spectrogram, beside Kaldi's programs."""

import os

import numpy as np
import pytest

import featkit
from tests.support.files import assert_same, table_of, wav_bytes, write
from tests.support.kaldi import kaldi, ours, read_ark
from tests.support.tolerance import assert_cepstra_close, assert_close

NO_NOISE = "--delta-pitch-noise-stddev=0"


def both(program, *arguments):
    ours(program, *arguments, "ark:ours.ark")
    kaldi(program, *arguments, "ark:theirs.ark")
    mine, theirs = read_ark("ours.ark"), read_ark("theirs.ark")
    assert {k: x.shape for k, x in mine.items()} == {k: x.shape for k, x in theirs.items()}
    return np.concatenate(list(mine.values())), np.concatenate(list(theirs.values()))


def listed(samples, rate=16000):
    lines = (f"{key} {write(f'{key}.wav', wav_bytes(x, rate))}\n" for key, x in samples.items())
    return "scp:" + write("wav.scp", "".join(lines))


def assert_same_pitch(mine, theirs, share=0.99):
    agree = abs(mine[:, 1] / theirs[:, 1] - 1) <= 0.01
    assert agree.mean() >= share
    same = abs(mine[:, 1] / theirs[:, 1] - 1) < 1e-4
    assert same.mean() > 0.9 and abs(mine[same, 0] - theirs[same, 0]).max() < 2e-3


def test_pitch_of_real_speech_is_kaldis(speech):
    assert_same_pitch(*both("compute-kaldi-pitch-feats", listed(speech)), share=0.995)


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--snip-edges=false",
        "--frame-length=32 --frame-shift=12.5 --preemphasis-coefficient=0.5",
        "--min-f0=70 --max-f0=600 --delta-pitch=0.01 --soft-min-f0=20 --penalty-factor=0.2",
        "--resample-frequency=6000 --lowpass-cutoff=1500 --lowpass-filter-width=3",
        "--upsample-filter-width=2 --nccf-ballast=100",
        "--frames-per-chunk=10 --recompute-frame=100",
        "--frames-per-chunk=10 --nccf-ballast-online",
        "--frames-per-chunk=7 --simulate-first-pass-online --max-frames-latency=5",
    ],
)
def test_pitch_follows_each_option(clips, options):
    assert_same_pitch(*both("compute-kaldi-pitch-feats", *options.split(), "scp:wav.scp"))


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
def test_pitch_at_other_rates(clips, rate):
    audio = listed({key: np.repeat(x, rate // 16000 or 1) for key, x in clips.items()}, rate)
    assert_same_pitch(*both("compute-kaldi-pitch-feats", f"--sample-frequency={rate}", audio))


def test_pitch_has_kaldis_number_of_frames_at_any_length(voice):
    audio = listed({f"u{n}": voice[8000 : 8000 + n] for n in range(900, 1500, 23)})
    for edges in ("true", "false"):
        both("compute-kaldi-pitch-feats", f"--snip-edges={edges}", audio)


def test_a_tone_has_its_pitch():
    tone = (8000 * np.sin(2 * np.pi * 220 * np.arange(16000) / 16000)).astype(np.int16)
    nccf, hertz = featkit.FrontEnd(features="pitch")(tone, sample_rate=16000)[5:-5].T
    assert abs(hertz / 220 - 1).max() < 0.006 and nccf.min() > 0.99


def test_a_long_recording_has_kaldis_pitch_and_silence_has_some(clips):
    long = np.tile(np.concatenate([*clips.values(), np.zeros(16000, np.int16)]), 36)
    assert long.nbytes > 2**23
    audio = listed({"long": long, "silent": np.zeros(8000)})
    assert_same_pitch(*both("compute-kaldi-pitch-feats", audio))


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--use-energy=false --htk-compat --cepstral-scale=10",
        "--lpc-order=16 --num-ceps=17 --compress-factor=0.5 --cepstral-lifter=0",
        "--num-mel-bins=40 --vtln-warp=1.1 --raw-energy=false --htk-compat --energy-floor=1e6",
        "--snip-edges=false --window-type=hamming --num-ceps=5 --subtract-mean",
    ],
)
def test_plp_is_kaldis(clips, options):
    assert_cepstra_close(*both("compute-plp-feats", "--dither=0", *options.split(), "scp:wav.scp"))


@pytest.mark.parametrize(
    "options", ["", "--raw-energy=false --round-to-power-of-two=false", "--energy-floor=1e7"]
)
def test_the_spectrogram_is_kaldis(clips, options):
    mine, theirs = both("compute-spectrogram-feats", "--dither=0", *options.split(), "scp:wav.scp")
    np.testing.assert_allclose(mine[:, 0], theirs[:, 0], atol=2e-3)
    assert_close(mine[:, 1:], theirs[:, 1:])


def test_the_raw_transform_is_kaldis(clips):
    mine, theirs = both(
        "compute-spectrogram-feats", "--dither=0", "--return-raw-fft", "scp:wav.scp"
    )
    assert (abs(mine - theirs) <= 1e-4 * abs(theirs).max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("kind", ["fbank", "mfcc", "plp"])
def test_with_pitch_is_kaldis_pipeline(clips, kind):
    kaldi(f"compute-{kind}-feats", "--dither=0", "scp:wav.scp", "ark:own.ark")
    kaldi("compute-kaldi-pitch-feats", "scp:wav.scp", "ark:raw.ark")
    kaldi("process-kaldi-pitch-feats", NO_NOISE, "ark:raw.ark", "ark:pitch.ark")
    kaldi("paste-feats", "--length-tolerance=2", "ark:own.ark", "ark:pitch.ark", "ark:theirs.ark")
    options = {"preset": "kaldi", "dither": 0, "with_pitch": True, "pitch_options": NO_NOISE}
    featkit.extract_features("wav.scp", "ours.ark", features=kind, **options)
    for (key, mine), theirs in zip(
        table_of("ours.ark").items(), read_ark("theirs.ark").values(), strict=True
    ):
        assert mine.shape == theirs.shape, key
        assert_cepstra_close(mine[:, :-3], theirs[:, :-3])
        assert (abs(mine[:, -3:] - theirs[:, -3:]).max(axis=1) < 0.01).mean() > 0.97


def stepping_tone(rate, seconds):
    """It changes between 150 and 250 Hz at each whole second."""
    hertz = np.where(np.arange(int(rate * seconds)) // rate % 2, 250, 150)
    return (8000 * np.sin(2 * np.pi * hertz.cumsum() / rate)).astype(np.int16)


def assert_steps_at_each_second(hertz, frame_rate, first_centre):
    """`first_centre` is in frames."""
    steps = np.flatnonzero(np.diff(hertz > 200)) + 0.5 + first_centre
    assert len(steps) == 29
    np.testing.assert_allclose(steps / frame_rate, np.arange(1, 30), atol=0.025)


@pytest.mark.parametrize(
    ("options", "rate", "hop", "first_centre"),
    [
        ({"preset": "hifigan"}, 22050, 256, 0.5),
        ({"preset": "vocos"}, 24000, 256, 0),
        ({"preset": "espnet", "framing": "valid"}, 16000, 128, 2),
        ({"preset": "parakeet"}, 16000, 160, 0),
        ({"preset": "kaldi", "sample_frequency": 22050, "hop_length": 256}, 22050, 256, 1),
        ({}, 22050, 220, 1.25),
    ],
    ids=str,
)
def test_pitch_beside_other_features_has_their_frames_and_does_not_drift(
    options, rate, hop, first_centre
):
    samples, options = stepping_tone(rate, 29.9), options | {"dither": 0}
    front = featkit.FrontEnd(with_pitch=True, pitch_options="--add-raw-log-pitch", **options)
    ours, alone = front(samples, rate), featkit.FrontEnd(**options)(samples, rate)
    np.testing.assert_array_equal(ours[:, :-4], alone)
    assert_steps_at_each_second(np.exp(ours[:, -1]), rate / hop, first_centre)


@pytest.mark.parametrize("preset", ["hifigan", "vocos", "librosa", "espnet"])
def test_pitch_has_a_frame_for_each_of_a_models_at_any_length(voice, preset):
    plain, both = featkit.FrontEnd(preset), featkit.FrontEnd(preset, with_pitch=True)
    for rate in (None, 8000):
        for count in range(257, 3000, 61):
            ours = both(samples := voice[5000 : 5000 + count], rate)
            assert len(ours) == len(plain(samples, rate)) and np.isfinite(ours).all()


@pytest.mark.parametrize(("rate", "shift"), [(22050, 11.61), (22050, 256 / 22.05), (24000, 10.667)])
def test_pitch_alone_does_not_drift_either(rate, shift):
    front = featkit.FrontEnd(features="pitch", frame_shift=shift, snip_edges=False)
    hertz = front(stepping_tone(rate, 29.9), rate)[:, 1]
    assert len(hertz) == round(29.9 * rate / 256)
    assert_steps_at_each_second(hertz, rate / 256, 0.5)


def test_exact_frames_are_kaldis_at_a_rate_where_the_hop_is_whole(clips):
    audio, flags = listed(clips, 22050), ("--sample-frequency=22050", "--frame-shift=11.61")
    assert_same_pitch(*both("compute-kaldi-pitch-feats", *flags, audio))  # with Kaldi's drift
    kaldi("compute-kaldi-pitch-feats", *flags, "--resample-frequency=11025", audio, "ark:whole.ark")
    featkit.extract_features(audio, "exact.ark", features="pitch", frame_shift=11.61)
    tables = table_of("exact.ark"), read_ark("whole.ark")
    assert_same_pitch(*(np.concatenate(list(table.values())) for table in tables))


def test_the_noise_in_delta_pitch_is_seeded_and_of_kaldis_size(clips):
    def made(**options):
        featkit.extract_features("wav.scp", "out.ark", features="pitch", process=True, **options)
        return table_of("out.ark")

    assert_same(made(jobs=1), made(jobs=3))
    first, other, none = (
        np.concatenate(list(made(**x).values()))
        for x in ({}, {"seed": 1}, {"delta_pitch_noise_stddev": 0})
    )
    assert (first[:, :2] == other[:, :2]).all() and (first[:, 2] != other[:, 2]).mean() > 0.99
    assert (first - none)[:, 2].std() == pytest.approx(10 * 0.005, rel=0.1)


def test_every_width_of_vector_gives_kaldis_numbers(clips, processor):
    assert_same_pitch(*both("compute-kaldi-pitch-feats", "scp:wav.scp"))
    mine, theirs = both("compute-spectrogram-feats", "--dither=0", "scp:wav.scp")
    assert_close(mine[:, 1:], theirs[:, 1:])
    assert_cepstra_close(*both("compute-plp-feats", "--dither=0", "scp:wav.scp"))
    os.rename("theirs.ark", "plp.ark")
    for step in ("add-deltas", "apply-cmvn-sliding"):
        np.testing.assert_allclose(*both(step, "ark:plp.ark"), atol=1e-4)
