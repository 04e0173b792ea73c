import pytest
import torch

import featkit
from featkit._engines.cuda import staging
from featkit._engines.torch_engine import TorchEngine
from tests.support.backends import where
from tests.support.files import assert_same, extract, refusal
from tests.support.kaldi import read_ark


def fail_to_compile(features):
    raise RuntimeError("Failed to find C compiler.\nMany more lines.")


FAULTS = {
    "compiler": fail_to_compile,
    "slightly off": lambda features: features + 1e-3,
    "nan": lambda features: features.index_fill(0, features.new_tensor([1]).long(), float("nan")),
    "rows swapped": lambda features: features.roll(1, 0),
}


def spoil(monkeypatch, engine, fault):
    right = engine.__call__
    monkeypatch.setattr(engine, "__call__", lambda self, batch: FAULTS[fault](right(self, batch)))


@pytest.mark.parametrize("fault", FAULTS)
def test_fallback_to_torch_when_triton_fails_its_check(clips, fault, monkeypatch, caplog):
    place = where("triton")
    from featkit._engines.cuda.triton_engine import TritonEngine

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


def upload_too_early(monkeypatch):
    staged = staging.StagedBackend._stage

    def early(self, chunk):
        samples, table = staged(self, chunk)
        samples[-len(samples) // 4 :] = 0
        return samples, table

    monkeypatch.setattr(staging.StagedBackend, "_stage", early)


def lose_the_download(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "copy_", lambda self, *_, **__: self)


def slip_at_a_seam(monkeypatch):
    def slipping(clips, at, most):
        chunk = next_chunk(clips, at, most)
        chunk.table[0, 0] += at.frame > 0
        return chunk

    next_chunk = staging.next_chunk
    monkeypatch.setattr(staging, "next_chunk", slipping)


@pytest.mark.parametrize("fault", [upload_too_early, lose_the_download, slip_at_a_seam])
def test_self_check_covers_the_upload_the_download_and_the_seams(clips, fault, monkeypatch):
    extract(**where("torch"))  # It leaves the right answer in memory that is used again.
    fault(monkeypatch)
    assert "failed its self-check" in refusal(**where("torch"))
