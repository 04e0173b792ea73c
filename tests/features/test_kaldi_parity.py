import numpy as np
import pytest

import featkit
from tests.support import files
from tests.support.backends import BACKENDS, where
from tests.support.files import wav_bytes, write
from tests.support.kaldi import kaldi, missing, read_ark
from tests.support.reference import reference_fbank
from tests.support.stored import as_flags
from tests.support.sweep import at_rate, draw_options
from tests.support.tolerance import assert_close, assert_features_close, assert_within_the_table


@pytest.fixture(params=["numba", *BACKENDS])
def extract(request):
    """The whole job on each back end."""
    place = where(request.param)

    def run(**options):
        return files.extract(**place, **options)

    run.backend = place["backend"]
    return run


def from_kaldi(utterances, rate=16000, **options):
    lines = [f"{key} {write(f'{key}.wav', wav_bytes(x, rate))}\n" for key, x in utterances.items()]
    write("wav.scp", "".join(lines))
    flags = as_flags({"dither": 0, "num_mel_bins": 80} | options)
    kaldi("compute-fbank-feats", *flags, "scp:wav.scp", "ark:kaldi.ark")
    return read_ark("kaldi.ark")


def test_real_speech_is_within_tolerance_and_twice_as_exact_as_kaldi(speech, extract):
    theirs = list(from_kaldi(speech).values())
    ours = list(extract().values())
    assert_within_the_table(ours, theirs)
    exact = np.concatenate([reference_fbank(samples) for samples in speech.values()])
    our_error, their_error = (np.abs(np.concatenate(x) - exact).mean() for x in (ours, theirs))
    assert our_error <= their_error * (2 if extract.backend == "torchaudio" else 0.5)


@pytest.mark.parametrize("seed", range(60))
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
    try:
        from lhotse import Fbank
    except ImportError:
        missing("lhotse")
    for samples in list(speech.values())[::10]:
        floats = samples / np.float32(32768)
        theirs = Fbank().extract(floats, 16000)
        assert_close(featkit.fbank(samples, preset="lhotse"), theirs)
        assert_close(featkit.fbank(floats, preset="lhotse"), theirs)
