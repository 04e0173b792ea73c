"""The models' presets, beside their definitions in float64 and the real libraries."""

import numpy as np
import pytest
import soundfile

import featkit
from featkit._frontend.presets import MODEL_PRESETS
from tests.support import definitions, libraries
from tests.support.definitions import DEFINITIONS, assert_as_good, rate_of
from tests.support.files import extract, refusal, wav_bytes, write
from tests.support.long import speech_of
from tests.support.oracles import need

pytestmark = pytest.mark.filterwarnings("ignore:.*cover no FFT bin")
each_preset = pytest.mark.parametrize("preset", MODEL_PRESETS)
# In silence these divide one rounding error by another, where featkit and float64 give zero.
DIVIDING = ("parakeet", "w2v-bert", "speech2text")


def signals(voice):
    speech = voice / np.float32(32768)
    quiet = np.zeros(4000, np.float32)
    odd = [speech[3000:][:count] for count in (2049, 2239, 2240, 2241, 4097, 16001)]
    return [speech, np.concatenate([quiet, speech[:9000], quiet]), *odd]


@each_preset
def test_a_preset_matches_its_definition_in_float64(voice, preset):
    for samples in [*signals(voice), np.zeros(8000, np.float32)]:
        assert_as_good(featkit.fbank(samples, preset=preset), DEFINITIONS[preset](samples))


@each_preset
def test_a_preset_matches_its_library(voice, preset):
    theirs, front = libraries.reference(preset), featkit.FrontEnd(preset)
    silence = [] if preset in DIVIDING else [np.zeros(8000, np.float32)]
    for samples in signals(voice) + silence:
        assert_as_good(front(samples), theirs(samples))


@pytest.mark.slow
@each_preset
def test_a_preset_matches_its_library_on_real_speech(speech, preset):
    theirs, front = libraries.reference(preset), featkit.FrontEnd(preset)
    for samples in list(speech.values())[::5]:
        samples = samples[:160_000]
        assert_as_good(front(samples), theirs(samples / np.float32(32768)), largest=0.1)


@pytest.mark.parametrize("count", [1, 159, 160, 479_000, 479_799, 479_801, 479_999, 480_000])
def test_whispers_padding_is_right_up_to_the_end_of_its_window(voice, count):
    samples = speech_of(voice, count) / np.float32(32768)
    assert_as_good(featkit.fbank(samples, preset="whisper"), definitions.whisper(samples))


@pytest.mark.parametrize(
    "options",
    [
        {"subtract_mean": True, "unit_variance": "sample"},
        {"stack_frames": 3, "stack_shift": 2},
        {"dither": 1e-3},
        {"framing": "valid", "n_fft": 1024},
        {"snip_edges": False},
    ],
    ids=str,
)
def test_padding_gives_the_bits_of_audio_that_comes_padded(voice, options):
    ours = featkit.fbank(voice[:9001], preset="whisper", pad_to=2, **options)
    padded = np.pad(voice[:9001], (0, 32000 - 9001))
    np.testing.assert_array_equal(
        ours, featkit.fbank(padded, preset="whisper", pad_to=0, **options)
    )


@pytest.mark.parametrize(("preset", "most"), [("whisper", 480_000), ("ast", 400 + 1024 * 160 - 1)])
def test_audio_past_the_window_is_refused_and_never_cut(voice, preset, most):
    samples = speech_of(voice, most + 1)
    assert len(featkit.fbank(samples[:most], preset=preset)) in (3000, 1024)
    with pytest.raises(featkit.DataError, match=r"(?s)past the window.*chunk"):
        featkit.fbank(samples, preset=preset)


def test_the_bin_at_nyquist_counts_where_a_filter_reaches_it():
    samples = np.tile(np.float32([0.5, -0.5]), 2000)
    ours = featkit.fbank(samples, preset="espnet", high_freq=9000, use_log_fbank=False)
    power = definitions.power(samples, 512, 128, 256)
    weights = definitions.filters(16000, 512, 80, 9000)
    np.testing.assert_allclose(ours, power @ weights, rtol=1e-4, atol=1e-6)
    assert (power[:, :-1] @ weights[:-1]).max() < ours.max() / 2


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 48000])
@pytest.mark.parametrize("preset", ["whisper", "vocos"])
def test_any_file_is_taken_as_librosa_loads_it(voice, preset, rate):
    need("librosa")
    import librosa

    left = speech_of(voice, rate + 7)
    for name in ("stereo.wav", "stereo.flac"):
        soundfile.write(name, np.stack([left, left[::-1] // 3], 1), rate)
        samples, _ = librosa.load(name, sr=rate_of(preset))
        np.testing.assert_array_equal(
            extract(name, preset=preset)["stereo"], featkit.fbank(samples, preset=preset)
        )


@pytest.mark.parametrize("rate", [16000, 11025])
@pytest.mark.parametrize("preset", sorted(MODEL_PRESETS.keys() - {"ast"}))
def test_a_long_utterance_has_the_bits_of_the_whole(voice, preset, rate):
    flags = {"hop_length": 4, "pad_to": 0} | ({"pad_to": 9} if preset == "whisper" else {})
    write("utt.wav", wav_bytes(samples := speech_of(voice, 8 * rate + 3), rate))
    whole = featkit.FrontEnd(preset, **flags)(samples, rate)
    assert whole.nbytes > 2**23
    np.testing.assert_array_equal(extract("utt.wav", preset=preset, jobs=2, **flags)["utt"], whole)


@pytest.mark.parametrize(("preset", "channel"), [("wespeaker", 0), ("funasr", "mix")])
@pytest.mark.parametrize("rate", [8000, 44100])
def test_a_file_is_taken_as_torchaudio_resamples_it(voice, preset, channel, rate):
    theirs = libraries.reference(preset)
    import torch
    import torchaudio

    soundfile.write("two.wav", both := np.stack([voice, voice[::-1] // 3], 1), rate)
    samples = torch.tensor(both.mean(axis=1) if channel == "mix" else both[:, channel]) / 32768
    resampled = torchaudio.functional.resample(samples.float(), rate, 16000).numpy()
    assert_as_good(extract("two.wav", preset=preset)["two"], theirs(resampled))


@pytest.mark.parametrize("gain", [1, 1e-40, 0])
def test_the_peak_is_normalised_whatever_it_was(gain):
    samples = np.random.default_rng(0).uniform(-1, 0.5, 4000).astype("f4") * np.float32(gain)
    scaled = 0.3 * samples.astype("f8") / (float(abs(samples).max()) or 1)
    ours = featkit.fbank(samples, preset="espnet", normalize_peak=0.3)
    assert_as_good(ours, definitions.espnet(scaled))


def test_the_peak_of_16_bit_samples_may_be_the_lowest_one(voice):
    samples = np.append(voice, np.int16(-32768))
    ours = featkit.fbank(samples, preset="espnet", normalize_peak=0.5)
    assert_as_good(ours, definitions.espnet(samples / 65536))


@pytest.mark.parametrize("rate", [16000, 11025])
def test_a_long_utterance_is_scaled_by_the_peak_of_all_of_it(voice, rate):
    samples = speech_of(voice, 2**22 + 999) // 4
    samples[-5000] = 30000
    write("utt.wav", wav_bytes(samples, rate))
    whole = featkit.FrontEnd("espnet", normalize_peak=1)(samples, rate)
    ours = extract("utt.wav", preset="espnet", normalize_peak=1, jobs=2)["utt"]
    np.testing.assert_array_equal(ours, whole)


def test_the_peak_of_several_channels_needs_one_to_be_chosen(voice):
    soundfile.write("two.wav", np.stack([voice // 2, voice[::-1]], 1), 16000)
    flags = {"preset": "espnet", "normalize_peak": 0.5}
    message = refusal("two.wav", channel=-1, **flags)
    assert "has 2 channels" in message and "--channel 0" in message
    expected = definitions.espnet(0.5 * (voice // 2) / abs(voice // 2).max())
    assert_as_good(extract("two.wav", channel=0, **flags)["two"], expected)
    assert_as_good(extract("two.wav", channel="each", **flags)["two-0"], expected)


def test_normalize_peak_cannot_stream():
    with pytest.raises(featkit.UsageError, match="normalize_peak needs the whole utterance"):
        featkit.FrontEnd(normalize_peak=1).stream()


def test_a_module_scales_each_clip_by_its_own_peak(voice):
    need("torch")
    import torch

    module = featkit.FrontEnd("espnet", normalize_peak=0.3).module()
    rows, lengths = (
        np.stack([voice[:9000], voice[:9000], np.zeros(9000)]) / 32768,
        [9000, 5000, 700],
    )
    rows[1, 6000] = 1  # beyond its clip
    batch = torch.tensor(rows, dtype=torch.float32, requires_grad=True), torch.tensor(lengths)
    for run in (module, torch.export.export(module, batch).module()):
        features, frames = run(*batch)
        for row, length, ours, count in zip(rows, lengths, features, frames, strict=True):
            scaled = 0.3 * row[:length] / (abs(row[:length]).max() or 1)
            assert_as_good(ours[:count].detach(), definitions.espnet(scaled))
    assert torch.autograd.grad(module(*batch)[0].sum(), batch[0])[0].isfinite().all()


def test_a_window_that_filled_its_fft_fills_a_new_one(voice):
    mel = definitions.power(voice / 32768, 1024, 128, 512) @ definitions.filters(16000, 1024, 80)
    assert_as_good(featkit.fbank(voice, preset="espnet", n_fft=1024), np.log(mel.clip(1e-10)))


def test_a_flag_in_milliseconds_beats_a_presets_samples(voice):
    assert len(featkit.fbank(voice[:22050], preset="hifigan", frame_shift=20)) == 49
    assert len(featkit.fbank(voice[:16000], preset="espnet", snip_edges=True)) == 122


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hop_length": 160}, "hop_length needs sample_frequency"),
        ({"n_fft": 256}, "n_fft must be even and at least a frame"),
        ({"value_shift": (1, 2)}, "2 numbers, for 80 columns"),
        ({"value_scale": "1,x"}, "must be a number"),
        ({"pad_to": 0.001}, "less than a frame"),
        ({"high_freq": 9000}, "holds 0 to 8000 Hz"),
    ],
)
def test_impossible_options_are_refused(voice, options, cause):
    with pytest.raises(featkit.UsageError, match=cause):
        featkit.fbank(voice, **options)


def test_a_models_preset_has_no_cepstra(voice):
    with pytest.raises(featkit.UsageError, match="preset of fbank"):
        featkit.mfcc(voice, preset="whisper")
