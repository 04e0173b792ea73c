import json
import os
import subprocess
import sys

import pytest

import featkit
from featkit._features.gpu.torch_engine import TorchEngine
from tests.support.backends import need, where
from tests.support.files import ROOT, assert_same, extract, refusal
from tests.support.kaldi import read_ark


def fail_to_compile(features):
    raise RuntimeError("Failed to find C compiler.\nMany more lines.")


FAULTS = {
    "compiler": fail_to_compile,
    "slightly off": lambda features: features + 1e-3,
    "nan": lambda features: features.index_fill(0, features.new_tensor([9]).long(), float("nan")),
    "rows swapped": lambda features: features.roll(1, 0),
}


def spoil(monkeypatch, engine, fault):
    right = engine.__call__
    monkeypatch.setattr(engine, "__call__", lambda self, batch: FAULTS[fault](right(self, batch)))


@pytest.mark.parametrize("fault", FAULTS)
def test_fallback_to_torch_when_triton_fails_its_check(clips, fault, monkeypatch, caplog):
    place = where("triton")
    from featkit._features.gpu.triton_engine import TritonEngine

    spoil(monkeypatch, TritonEngine, fault)
    assert featkit.extract_fbank("wav.scp", "got.ark", **place).backend == "torch"
    assert caplog.text.count("going on with the torch back end") == 1
    assert_same(read_ark("got.ark"), extract(**where("torch")))


@pytest.mark.parametrize("fault", ["slightly off", "nan"])
def test_nothing_is_written_when_torch_fails_its_check(clips, fault, monkeypatch):
    spoil(monkeypatch, TorchEngine, fault)
    assert "torch back end failed its self-check" in refusal(skip_bad="all", **where("torch"))


def test_nothing_is_written_when_torchaudio_fails_its_check(clips, monkeypatch):
    place = where("torchaudio")
    from torchaudio.compliance import kaldi

    right = kaldi.fbank
    monkeypatch.setattr(
        kaldi, "fbank", lambda *samples, **options: right(*samples, **options) * 1.001
    )
    assert "torchaudio back end failed its self-check" in refusal(**place)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernel_compiles_for_real_gpus_without_spills(capability, tmp_path):
    need("triton")
    cases = [
        {},
        {"rate": 8000, "num_mel_bins": 23, "use_power": False, "use_log_fbank": False},
        {"rate": 48000, "dtype": "float32", "dither": 1, "use_energy": True},
        {"kind": "mfcc", "num_mel_bins": 80, "num_ceps": 80, "use_energy": False},
        {"preset": "whisper", "high_freq": 9000},
        {"preset": "librosa", "rate": 22050, "dtype": "float32"},
    ]
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [
        sys.executable,
        "-m",
        "tests.support.cross_compile",
        str(capability),
        json.dumps(cases),
    ]
    usages = json.loads(subprocess.check_output(command, cwd=ROOT, env=env))
    assert [usage["STACK"] for usage in usages] == [0] * len(cases)
    assert all(usage["shared"] <= 48 * 1024 for usage in usages)
    assert [usage["stores"] for usage in usages] == [1, 1, 2, 1, 1, 1]  # Only the features.
