import re

import numpy as np
import pytest

import featkit
from tests.support import files
from tests.support.backends import BACKENDS, need, where
from tests.support.files import wav_bytes, write
from tests.support.kaldi import kaldi, read_ark
from tests.support.reference import reference_fbank
from tests.support.stored import as_flags
from tests.support.sweep import at_rate, draw_mfcc_options, draw_options
from tests.support.tolerance import (
    assert_cepstra_close,
    assert_close,
    assert_features_close,
    assert_within_the_table,
)

HIRES = {"use_energy": False, "num_mel_bins": 40, "num_ceps": 40, "high_freq": -400}


# Triton's interpreter takes minutes over these. tests/engines/cuda has quicker ones for it.
SLOW = {"triton": pytest.mark.slow}


@pytest.fixture(params=[pytest.param(x, marks=SLOW.get(x, ())) for x in ["cpu", *BACKENDS]])
def extract(request):
    """The whole job on each back end."""
    place = where(request.param)

    def run(**options):
        return files.extract(**place, **options)

    run.backend = place["backend"]
    return run


def from_kaldi(utterances, rate=16000, kind="fbank", **options):
    lines = [f"{key} {write(f'{key}.wav', wav_bytes(x, rate))}\n" for key, x in utterances.items()]
    write("wav.scp", "".join(lines))
    flags = as_flags({"dither": 0, "num_mel_bins": 80 if kind == "fbank" else 23} | options)
    kaldi(f"compute-{kind}-feats", *flags, "scp:wav.scp", "ark:kaldi.ark")
    return read_ark("kaldi.ark")


def test_real_speech_is_within_tolerance_and_twice_as_exact_as_kaldi(speech, extract):
    theirs = list(from_kaldi(speech).values())
    ours = list(extract().values())
    assert_within_the_table(ours, theirs)
    exact = np.concatenate([reference_fbank(samples) for samples in speech.values()])
    our_error, their_error = (np.abs(np.concatenate(x) - exact).mean() for x in (ours, theirs))
    assert our_error <= their_error * (2 if extract.backend == "torchaudio" else 0.5)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(x, marks=pytest.mark.slow) for x in range(12, 60))]
)
def test_option_sweep_on_real_speech(speech, extract, seed):
    rate, options = draw_options(seed)
    if extract.backend == "torchaudio":  # It lacks these two.
        options["window_type"] = options["window_type"].replace("sine", "povey")
        options["num_mel_bins"] = max(4, options["num_mel_bins"])
    keys = (list(speech) * 3)[seed % len(speech) :: 37][:3]
    theirs = from_kaldi({key: at_rate(speech[key][:80000], rate) for key in keys}, rate, **options)
    ours = extract(**options)
    assert list(ours) == list(theirs)
    for key in ours:
        assert_features_close(ours[key], theirs[key], options)


@pytest.mark.parametrize("rate", [48000, 44100, 22050, 17600, 8000])
def test_resampled_speech_is_within_tolerance(voice, rate):
    options = {"sample_frequency": 16000, "allow_downsample": True, "allow_upsample": True}
    samples = at_rate(voice, rate)
    theirs = from_kaldi({"voice": samples}, rate, **options)["voice"]
    assert_close(featkit.fbank(samples, sample_rate=rate, **options), theirs)


@pytest.mark.parametrize("options", [{}, HIRES], ids=["default", "hires"])
def test_mfcc_of_real_speech_is_within_tolerance(speech, extract, options):
    chosen = dict(list(speech.items())[:: 1 if extract.backend == "cpu" else 10])
    theirs = from_kaldi(chosen, kind="mfcc", **options)
    ours = extract(kind="mfcc", **options)
    assert [x.shape for x in ours.values()] == [x.shape for x in theirs.values()]
    assert_cepstra_close(*(np.concatenate(list(table.values())) for table in (ours, theirs)))


@pytest.mark.parametrize("seed", range(16))
def test_mfcc_option_sweep_on_real_speech(speech, extract, seed):
    rate, options = draw_mfcc_options(seed)
    if extract.backend == "torchaudio":
        options["window_type"] = options["window_type"].replace("sine", "povey")
        options["num_mel_bins"] = max(4, options["num_mel_bins"])
    samples = at_rate(list(speech.values())[seed * 7 % len(speech)][:80000], rate)
    theirs = from_kaldi({"utt": samples}, rate, "mfcc", **options)["utt"]
    assert_cepstra_close(extract(kind="mfcc", **options)["utt"], theirs)


def test_the_mfcc_tolerance_catches_a_slightly_wrong_lifter(voice):
    theirs = from_kaldi({"utt": voice}, kind="mfcc")["utt"]
    assert_cepstra_close(featkit.mfcc(voice), theirs)
    with pytest.raises(AssertionError, match="mean"):
        assert_cepstra_close(featkit.mfcc(voice, cepstral_lifter=22.01), theirs)


def test_mfcc_has_every_option_of_kaldis_program_with_its_default():
    usage = kaldi("compute-mfcc-feats", "--help").stderr.decode()
    theirs = dict(re.findall(r"^  --([a-z0-9-]+) .*default = \"?([^\")]*)\"?\)$", usage, re.M))
    config = files.run("mfcc", "--preset=kaldi", "--print-config").stdout.decode()
    ours = dict(re.findall("^--(.*)=(.*)$", config, re.M))
    assert {"num-ceps", "cepstral-lifter"} < ours.keys() and ours.items() <= theirs.items()
    flags = [f"--{name}={value}" for name, value in theirs.items() if name != "help"]
    assert files.run("mfcc", "--preset=kaldi", *flags, "--print-config").stdout.decode() == config


def test_the_tolerance_catches_a_slightly_wrong_option(voice):
    with pytest.raises(AssertionError, match="amplitudes differ"):
        assert_close(featkit.fbank(voice, preemphasis_coefficient=0.969), reference_fbank(voice))


@pytest.mark.parametrize("raw_energy", [True, False])
@pytest.mark.parametrize("level", [0, 1234])
def test_digital_silence_sits_on_kaldis_floor(extract, level, raw_energy):
    options = {"use_energy": True, "raw_energy": raw_energy}
    theirs = from_kaldi({"silence": np.full(2000, level)}, **options)["silence"]
    np.testing.assert_allclose(extract(**options)["silence"], theirs, rtol=2e-7)


def test_subtract_mean(speech, extract):
    theirs = from_kaldi(dict(list(speech.items())[::10]), subtract_mean=True)
    assert_within_the_table(list(extract(subtract_mean=True).values()), list(theirs.values()))


def test_dither_has_kaldis_statistics(extract):
    silence = {"silence": np.zeros(160 * 20000)}
    options = {"dither": 2.5, "use_energy": True}
    theirs = from_kaldi(silence, **options)["silence"]
    ours = extract(**options)["silence"]
    # Five standard errors of a difference of two means, over frames.
    assert (np.abs(ours.mean(0) - theirs.mean(0)) < 5 * theirs.std(0) / 100).all()
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.05)
    # Overlapping frames would be correlated if the noise were added to the signal only once.
    assert abs(np.corrcoef(ours[:-1, 0], ours[1:, 0])[0, 1]) < 0.03


def test_lhotse_preset_agrees_with_lhotse(speech):
    need("lhotse")
    from lhotse import Fbank, Mfcc

    for samples in list(speech.values())[::10]:
        floats = samples / np.float32(32768)
        theirs = Fbank().extract(floats, 16000)
        assert_close(featkit.fbank(samples, preset="lhotse"), theirs)
        assert_close(featkit.fbank(floats, preset="lhotse"), theirs)
        assert_cepstra_close(featkit.mfcc(floats, preset="lhotse"), Mfcc().extract(floats, 16000))
