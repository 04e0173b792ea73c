"""Parity that needs neither Kaldi nor a corpus, so that it runs on any GPU machine."""

import numpy as np
import pytest

import featkit
from tests.support import stored
from tests.support.backends import BACKENDS, where
from tests.support.files import extract, refusal, wav_bytes, write
from tests.support.kaldi import read_ark
from tests.support.reference import reference_fbank
from tests.support.sweep import at_rate, draw_mfcc_options, draw_options
from tests.support.tolerance import (
    assert_cepstra_close,
    assert_close,
    assert_features_close,
    assert_within_the_table,
)


@pytest.mark.parametrize("backend", ["cpu", *BACKENDS])
@pytest.mark.parametrize("name", stored.CASES)
def test_equals_stored_kaldi_output(backend, name):
    options, theirs = stored.CASES[name], read_ark(stored.FOLDER / f"{name}.ark")["clip"]
    arguments = {"preset": "kaldi", "dither": 0, **where(backend), **options}
    if backend == "torchaudio" and options.get("window_type") == "sine":
        assert "torchaudio has no" in refusal(stored.CLIP, featkit.UsageError, **arguments)
    else:
        assert_features_close(extract(stored.CLIP, **arguments)[stored.CLIP.stem], theirs, options)


def test_default_options_are_as_exact_as_kaldi_must_be(clips, place):
    summary = featkit.extract_fbank("wav.scp", "out.ark", **place)
    assert summary.backend == place["backend"] and summary.device.startswith(place["device"])
    exact = [reference_fbank(samples) for samples in clips.values()]
    assert_within_the_table(list(read_ark("out.ark").values()), exact)


@pytest.mark.parametrize("seed", range(100, 112))
def test_option_sweep_with_dither_equals_the_cpu_kernel(voice, place, seed):
    rate, options = draw_options(seed)
    options |= {"dither": 40 * (seed % 2), "seed": seed}
    samples = at_rate(voice, rate)
    ours = extract(write("utt.wav", wav_bytes(samples, rate)), **place, **options)["utt"]
    assert_features_close(ours, featkit.fbank(samples, rate, key="utt", **options), options)


@pytest.mark.parametrize("seed", range(100, 104))
def test_mfcc_equals_the_cpu_kernel_in_a_job_and_on_tensors(voice, place, seed):
    import torch

    rate, options = draw_mfcc_options(seed)
    samples = at_rate(voice, rate)
    trusted = featkit.mfcc(samples, rate, **options)
    name = write("utt.wav", wav_bytes(samples, rate))
    assert_cepstra_close(extract(name, "mfcc", **place, **options)["utt"], trusted)
    tensor = torch.tensor(samples, device=place["device"])
    ours = featkit.mfcc(tensor, rate, backend=place["backend"], **options)
    assert_cepstra_close(ours.cpu().numpy(), trusted)


def test_clips_shorter_than_a_frame_are_mirrored_as_often_as_it_takes(voice, place):
    cuts = {f"utt{count}": voice[5000:][:count] for count in (80, 81, 119, 200, 399)}
    write("wav.ark", b"".join(f"{key} ".encode() + wav_bytes(cut) for key, cut in cuts.items()))
    for key, ours in extract("wav.ark", snip_edges=False, **place).items():
        assert_close(ours, reference_fbank(cuts[key], snip_edges=False))


def test_a_constant_signal_sits_on_the_floor(place):
    ours = extract(write("utt.wav", wav_bytes([1234] * 2000)), **place)["utt"]
    np.testing.assert_allclose(ours, np.log(np.finfo(np.float32).eps), rtol=1e-6)


def test_sizes_without_a_fused_kernel_go_to_torch(clips):
    options = {"round_to_power_of_two": False, "frame_length": 22, **where("triton")}  # 32 * 11
    assert featkit.extract_fbank("wav.scp", "out.ark", **options).backend == "torch"


def test_torchaudio_gives_what_wenets_script_computes_to_the_bit(clips):
    place = where("torchaudio")
    import torch
    from torchaudio.compliance.kaldi import fbank

    for key, ours in extract(preset="wenet", **place).items():
        waveform = torch.tensor(clips[key], device=place["device"])[None].float()
        theirs = fbank(waveform, num_mel_bins=80, dither=0, energy_floor=0.0)
        np.testing.assert_array_equal(ours, theirs.cpu().numpy())
