"""`inspect --against` passes the output of correct programs, and fails even small errors."""

import numpy as np
import pytest

import featkit
from tests.support.files import store, wav_bytes, write
from tests.support.kaldi import kaldi

OPTIONS = [
    ("mfcc", ""),
    ("mfcc", "num-mel-bins=80 num-ceps=80 cepstral-lifter=100"),
    ("mfcc", "num-mel-bins=120 num-ceps=120 frame-length=50 cepstral-lifter=1000"),
    ("mfcc", "round-to-power-of-two=false num-mel-bins=60 num-ceps=60"),
    ("mfcc", "num-ceps=2 cepstral-lifter=500"),
    ("mfcc", "htk-compat=true use-energy=false subtract-mean=true"),
    ("fbank", "num-mel-bins=80 use-energy=true"),
    ("fbank", "use-log-fbank=false subtract-mean=true"),
    ("fbank", "preemphasis-coefficient=0 window-type=blackman num-mel-bins=120 frame-length=50"),
]


def different(ours, theirs):
    return featkit.inspect(ours, against=theirs)["comparison"]["different"]


@pytest.mark.parametrize(("kind", "options"), OPTIONS)
def test_kaldi_passes_beside_featkit_and_a_slightly_wrong_option_does_not(speech, kind, options):
    chosen = dict(list(speech.items())[::8])
    write("wav.scp", "".join(f"{k} {write(f'{k}.wav', wav_bytes(x))}\n" for k, x in chosen.items()))
    write("conf", "".join(f"--{option}\n" for option in ["dither=0", *options.split()]))
    kaldi(f"compute-{kind}-feats", "--config=conf", "scp:wav.scp", "ark:kaldi.ark")
    extract = getattr(featkit, f"extract_{kind}")
    extract("wav.scp", "ours.ark", config="conf")
    assert different("ours.ark", "kaldi.ark") == 0
    extract("wav.scp", "ours.ark", config="conf", low_freq=22)
    assert different("ours.ark", "kaldi.ark") == len(chosen)


def test_one_wrong_cepstrum_fails_however_wide_its_column(voice):
    right = featkit.mfcc(voice)
    (wrong := right.copy())[50, 5] += 0.2
    assert right[:, 5].std() > 10
    assert different(store("a.ark", {"a": wrong}), store("b.ark", {"a": right})) == 1


@pytest.mark.parametrize("scale", [1, 300, 32768])
@pytest.mark.parametrize("step", [12, -12])
def test_quiet_bins_in_decibels_count_too(voice, scale, step):
    right = featkit.fbank(voice, log_base="dB", sample_scale=scale, log_floor=1e-10)
    frame = right.max(axis=1).argmax()
    right[frame, 60:] = right[frame].max() - 88
    (wrong := right.copy())[frame, 60:] += step
    assert different(store("a.ark", {"a": wrong}), store("b.ark", {"a": right})) == 1
    assert different(store("a.ark", {"a": right * np.float32(1 + 2e-7)}), "b.ark") == 0


def test_small_linear_values_are_held_to_their_own_size(voice):
    right = featkit.fbank(voice // 100, use_log_fbank=False, sample_scale=1)
    assert different(store("a.ark", {"a": right * 1.01}), store("b.ark", {"a": right})) == 1
