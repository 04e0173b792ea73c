"""The kernel for each kind of processor, against float64, between pages that cannot be touched."""

import numpy as np
import pytest

import featkit
from featkit._engines import dither
from featkit._engines.cpu import backend, kernel
from featkit._engines.cpu.layout import FrameKernelShape
from featkit._engines.plan import EngineInput, Logarithm
from featkit._frontend.kinds import FbankOptions, MfccOptions
from featkit._frontend.plan import make_plan
from featkit._frontend.presets import feature_options
from featkit._frontend.settings import make_pipeline
from featkit._jit import target
from featkit._jit.arena import Arena
from featkit._jit.program import KernelProgram
from tests.support import definitions, stored
from tests.support.fences import fenced
from tests.support.files import clip_samples
from tests.support.kaldi import read_ark
from tests.support.reference import documented_noise, reference_fbank
from tests.support.tolerance import assert_close, assert_features_close

x86_only = pytest.mark.only_with("x86")


def fenced_features(samples, plan, at_end, monkeypatch):
    kept = []

    def scratch(size):
        kept.append(fenced(size, np.uint8, at_end))
        kept[-1][:] = 0xFF  # NaN, which spoils the result if it is read before it is written
        return kept[-1].ctypes.data

    monkeypatch.setattr(backend, "_scratch", scratch)
    frames = plan.frame_count(len(samples))
    rows = fenced(frames * plan.columns, np.float32, at_end).reshape(frames, -1)
    copy = fenced(len(samples), samples.dtype, at_end)
    copy[:] = samples
    backend.fill([EngineInput("", copy, plan, frames)], rows)
    return rows


@pytest.mark.usefixtures("processor")
@pytest.mark.parametrize("dtype", [np.int16, np.float32])
@pytest.mark.parametrize("snip_edges", [True, False])
def test_every_clip_length_stays_in_bounds(voice, dtype, snip_edges, monkeypatch):
    # 403 samples are no whole number of tiles, and 23 bins no whole number of quads.
    options = FbankOptions(frame_length=25.2, num_mel_bins=23, snip_edges=snip_edges)
    plan = make_plan(options, 16000)
    for count in [*range(80, 100), *range(395, 420), *range(420, 6000, 53)]:
        if plan.frame_count(count):
            samples = voice[3000 : 3000 + count]
            given = samples if dtype is np.int16 else samples / np.float32(32768)
            expected = reference_fbank(samples, bins=23, length=403, snip_edges=snip_edges)
            for at_end in (False, True):
                assert_close(fenced_features(given, plan, at_end, monkeypatch), expected)


@pytest.mark.usefixtures("processor")
@pytest.mark.parametrize("edges", ["reflect", "zeros"])
def test_the_other_edges_stay_in_bounds(voice, edges, monkeypatch):
    options = feature_options("fbank", "espnet", {"edges": edges, "win_length": 403})
    for count in [1, 2, 3, *range(120, 135), *range(195, 210), *range(400, 2000, 53)]:
        samples = voice[3000 : 3000 + count]
        power = definitions.power(samples / 32768, 512, 128, 256, edges, window=403)
        expected = np.log(np.maximum(power @ definitions.filters(16000, 512, 80), 1e-10))
        for at_end in (False, True):
            ours = fenced_features(samples, make_plan(options, 16000), at_end, monkeypatch)
            assert_close(ours, expected)


def check_frame_length(voice, length, padded, monkeypatch):
    options = FbankOptions(
        frame_length=(length + 0.5) / 16, num_mel_bins=5, round_to_power_of_two=padded
    )
    samples = np.resize(voice[3000:], length + 3000)
    size = 1 << (length - 1).bit_length() if padded else length
    expected = reference_fbank(samples, bins=5, length=length, fft_length=size)
    assert_close(fenced_features(samples, make_plan(options, 16000), True, monkeypatch), expected)


@pytest.mark.parametrize("length", [2, 3, 7, 9, 17, 33, 100, 200, 513, 1025, 4096, 32768])
def test_frames_padded_to_a_power_of_two(voice, length, monkeypatch):
    check_frame_length(voice, length, True, monkeypatch)


@pytest.mark.parametrize("length", [6, 18, 22, 30, 34, 54, 98, 250, 286, 400, 1102, 1200, 2018])
def test_any_even_fft_length(voice, length, monkeypatch):
    check_frame_length(voice, length, False, monkeypatch)


@pytest.mark.usefixtures("processor")
@pytest.mark.parametrize("name", stored.CASES)
def test_equals_stored_kaldi_output(name, monkeypatch):
    options = {"num_mel_bins": 23} | stored.CASES[name]
    clip = make_pipeline(FbankOptions(**options), 16000).engine_input("", clip_samples(stored.CLIP))
    ours = fenced_features(clip.samples, clip.plan, True, monkeypatch)
    assert_features_close(ours, read_ark(stored.FOLDER / f"{name}.ark")["clip"], options)


@pytest.mark.usefixtures("processor")
def test_dither_is_the_documented_noise(voice, monkeypatch):
    plan = make_plan(FbankOptions(dither=30, seed=7), 16000)
    ours = fenced_features(voice, plan, True, monkeypatch)
    noise = 30 * documented_noise(dither.utterance_seed(7, ""), len(ours), 400)
    assert_close(ours, reference_fbank(voice, noise=noise))


@pytest.mark.usefixtures("processor")
def test_a_clips_neighbours_do_not_change_a_bit_of_it(voice):
    plan = make_plan(FbankOptions(dither=1), 16000)
    cuts = {f"utt{i}": voice[100 * i : 400 + 477 * i] for i in range(20)}
    clips = [EngineInput(key, cut, plan, plan.frame_count(len(cut))) for key, cut in cuts.items()]
    for clip, together in zip(clips, backend.CpuBackend().compute(clips, Arena()), strict=True):
        np.testing.assert_array_equal(together, featkit.fbank(clip.samples, dither=1, key=clip.key))


def test_full_scale_samples_do_not_overflow():
    square = np.tile(np.repeat(np.int16([-32768, 32767]), 40), 50)
    assert_close(featkit.fbank(square), reference_fbank(square))


@x86_only
@pytest.mark.parametrize(
    ("name", "widest"), [("generic", "xmm"), ("avx2", "ymm"), ("avx512", "zmm")]
)
def test_each_baseline_uses_its_widest_registers_and_no_wider(name, widest):
    program = KernelProgram(target.BASELINES[name][0])
    kernel.generate(program, FrameKernelShape(400, 512, 80, True, False, "none", True, Logarithm()))
    code = program.target.machine().emit_assembly(program.optimised())
    assert next(register for register in ("zmm", "ymm", "xmm") if register in code) == widest


@pytest.mark.usefixtures("processor")
@pytest.mark.parametrize(("bins", "cepstra"), [(23, 13), (40, 40), (3, 1)])
def test_cepstra_are_the_dct_of_the_mel_bins_and_stay_in_bounds(voice, bins, cepstra, monkeypatch):
    options = MfccOptions(num_mel_bins=bins, num_ceps=cepstra, use_energy=False, cepstral_lifter=0)
    ours = fenced_features(voice[:9000], make_plan(options, 16000), True, monkeypatch)
    basis = np.cos(np.pi / bins * np.outer(np.arange(bins) + 0.5, np.arange(cepstra)))
    theirs = reference_fbank(voice[:9000], bins=bins) @ (basis / np.linalg.norm(basis, axis=0))
    np.testing.assert_allclose(ours, theirs, atol=2e-3)
