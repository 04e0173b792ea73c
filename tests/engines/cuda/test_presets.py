"""The models' presets on torch and Triton."""

import numpy as np
import pytest
import torch

import featkit
from featkit._frontend.presets import MODEL_PRESETS
from tests.support import definitions
from tests.support.backends import device, where
from tests.support.definitions import DEFINITIONS, assert_as_good, rate_of
from tests.support.files import extract, refusal, wav_bytes, write
from tests.support.kaldi import read_ark
from tests.support.tolerance import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*cover no FFT bin")
each_engine = pytest.mark.parametrize(
    "backend", ["torch", pytest.param("triton", marks=pytest.mark.slow)]
)


def expected(preset, samples):
    own = {"total": 16000} if preset == "whisper" else {}
    return DEFINITIONS[preset](samples / 32768, **own)


def shortened(preset):
    return {"preset": preset} | ({"pad_to": 1} if preset == "whisper" else {})


@each_engine
@pytest.mark.parametrize("preset", MODEL_PRESETS)
def test_a_job_gives_the_definition(voice, preset, backend):
    cuts = {"a": voice[2000:11001], "b": voice[5000:7240]}
    for key, samples in cuts.items():
        write(f"{key}.wav", wav_bytes(samples, rate_of(preset)))
    write("wav.scp", "a a.wav\nb b.wav\n")
    summary = featkit.extract_fbank("wav.scp", "out.ark", **shortened(preset), **where(backend))
    assert summary.backend == backend
    for key, ours in read_ark("out.ark").items():
        assert_as_good(ours, expected(preset, cuts[key]))


@each_engine
@pytest.mark.parametrize("preset", MODEL_PRESETS)
def test_each_clip_of_a_padded_batch_gives_its_features_alone(voice, preset, backend):
    lengths = [9001, 2240, 0, 4000]
    batch = torch.tensor(np.stack([voice[2000:11001]] * 3 + [np.zeros(9001, np.int16)]))
    flags = shortened(preset) | {"backend": where(backend)["backend"], "lengths": lengths}
    features, frames = featkit.fbank(batch.to(device()), **flags)
    for row, count in enumerate(frames.tolist()):
        assert not features[row, count:].any() and bool(count) == bool(lengths[row])
        if count:
            theirs = expected(preset, batch[row, : lengths[row]].numpy())
            assert_as_good(features[row, :count].cpu(), theirs)


@pytest.mark.parametrize("preset", MODEL_PRESETS)
def test_a_module_that_is_called_directly_gives_the_definition(voice, preset):
    samples = torch.tensor(voice[2000:11001] / 32768, dtype=torch.float32, device=device())
    module = featkit.FrontEnd(**shortened(preset)).module().to(device())
    assert_as_good(module(samples).cpu(), expected(preset, voice[2000:11001]))


@each_engine
@pytest.mark.parametrize(
    ("size", "edges"), [(400, "reflect"), (512, "zeros"), (140, "mirror"), (1200, "reflect")]
)
def test_any_smooth_size_with_the_bin_at_nyquist(voice, backend, size, edges, caplog):
    options = {"n_fft": size, "win_length": size, "edges": edges, "high_freq": 9000}
    for count in (1, 2, 61, 3001):
        samples = voice[3000:][:count] // 2 + np.resize(np.int16([900, -900]), count)
        write("utt.wav", wav_bytes(samples))
        ours = extract("utt.wav", preset="espnet", num_mel_bins=20, **options, **where(backend))
        power = definitions.power(samples / 32768, size, 128, size // 2, edges)
        mel = power @ definitions.filters(16000, size, 20, 9000)
        assert_close(ours["utt"], np.log(np.maximum(mel, 1e-10)))
    assert "no Triton kernel" not in caplog.text


def test_torchaudio_refuses_what_it_lacks_and_takes_the_rest(clips):
    flags = where("torchaudio")
    assert "no --mel-scale" in refusal(preset="espnet", error=featkit.UsageError, **flags)
    ours = extract(preset="funasr", **flags)["spk1-utt1"]
    assert_as_good(ours, expected("funasr", clips["spk1-utt1"]))
