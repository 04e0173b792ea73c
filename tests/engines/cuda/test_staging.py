import contextlib
import gc
import itertools
import logging

import numpy as np
import pytest
import torch

import featkit
from featkit._engines.cuda import self_check, staging
from featkit._engines.cuda import staging as pinned
from featkit._engines.plan import EngineInput
from featkit._frontend.kinds import FbankOptions
from featkit._frontend.plan import make_plan
from featkit._frontend.torchaudio_backend import TorchaudioBackend
from featkit._jit.arena import Arena
from tests.support.backends import device, where
from tests.support.files import assert_same, extract, refusal, wav_bytes, write
from tests.support.tolerance import assert_close


@pytest.fixture
def ragged(voice):
    """Utterances of one frame to several seconds, at two rates."""
    cuts = {}
    for i, count in enumerate([400, 559, 560, 30000, 401, 7000, 90000, 880, 12345] * 2):
        cuts[f"utt{i}"] = np.resize(voice[37 * i :], count), 8000 if i in (4, 5) else 16000
    lines = [f"{key} {write(f'{key}.wav', wav_bytes(*cut))}\n" for key, cut in cuts.items()]
    write("wav.scp", "".join(lines))
    return cuts


@pytest.fixture
def watch(monkeypatch):
    """Calls a function with each batch, before an engine that has passed its check gets it."""

    def install(look):
        get = self_check.CheckedEngines.get

        def watched(self, plan, dtype):
            engine = get(self, plan, dtype)
            return lambda batch: (look(batch), engine(batch))[1]

        monkeypatch.setattr(self_check.CheckedEngines, "get", watched)

    return install


def test_a_ragged_batch_keeps_its_clips_apart_and_in_order(ragged, place):
    ours = extract(snip_edges=False, **place)
    assert list(ours) == list(ragged)
    for key, (samples, rate) in ragged.items():
        assert_close(ours[key], featkit.fbank(samples, rate, snip_edges=False))


@pytest.mark.parametrize(
    "backend", ["torch", pytest.param("triton", marks=pytest.mark.slow), "torchaudio"]
)
def test_batch_boundaries_and_jobs_do_not_change_a_bit(ragged, backend, monkeypatch):
    options = {"dither": 1, "use_energy": True, **where(backend)}
    kind = TorchaudioBackend if backend == "torchaudio" else staging.StagedBackend
    compute, batches = kind.compute, []

    def watched(self, clips, arena):
        batches.append(len(clips))
        return compute(self, clips, arena)

    monkeypatch.setattr(kind, "compute", watched)
    together, counts = extract(jobs=1, **options), [len(batches)]
    assert_same(extract(jobs=5, **options), together)
    # With more jobs than these, the job may take larger batches than the back end asks for.
    for jobs, batch_bytes in [(1, 150_000), (3, 20_000)]:
        batches.clear()
        monkeypatch.setattr(kind, "batch_bytes", batch_bytes)
        assert_same(extract(jobs=jobs, **options), together)
        assert sum(batches) == len(ragged)
        counts.append(len(batches))
    assert counts[0] < counts[1] < counts[2]
    write("alone.scp", "utt8 utt8.wav\n")
    np.testing.assert_array_equal(extract("alone.scp", **options)["utt8"], together["utt8"])


@pytest.mark.parametrize(
    "options", [{"dither": 1}, {"snip_edges": False, "subtract_mean": True}, {"frame_shift": 40}]
)
def test_chunk_seams_do_not_change_a_bit(ragged, place, options, watch, monkeypatch):
    whole, sizes = extract(**place, **options), []
    monkeypatch.setattr(staging, "CHUNK_VALUES", 15_000)
    watch(lambda batch: sizes.append(len(batch.samples)))
    assert_same(extract(**place, **options), whole)
    assert max(sizes) < 25_000 and len(sizes) > 15  # Two of the clips have 90,000 samples.


def test_running_out_of_memory_halves_the_batch_and_goes_on(ragged, place, watch, caplog):
    expected, tried = extract(dither=1, **place), []

    def small_card(batch):
        tried.append(len(batch.owners))
        if tried[-1] > 60:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    watch(small_card)
    with caplog.at_level(logging.INFO):
        assert_same(extract(dither=1, jobs=1, **place), expected)
    first = sum(len(expected[f"utt{i}"]) for i in range(4))  # Those before the rate changes.
    assert (
        tried[:3] == [first, first // 2, first // 4] and caplog.text.count("ran out of memory") == 1
    )


def rows_tried(voice, watch, monkeypatch, fits):
    """By each chunk of 4,000 frames of audio. A chunk may have 64."""

    def card(batch):
        tried.append(len(batch.owners))
        if not fits(tried):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    tried, plan = [], make_plan(FbankOptions(), 16000)
    monkeypatch.setattr(staging, "CHUNK_VALUES", 64 * plan.shift)
    watch(card)
    clip = EngineInput("", np.resize(voice, plan.most_samples(4000)), plan, 4000)
    staging.StagedBackend(torch.device(device(), 0), "torch").compute([clip], Arena())
    return tried


def test_chunks_grow_again_once_the_memory_is_back(voice, watch, monkeypatch):
    tried = rows_tried(voice, watch, monkeypatch, lambda tried: len(tried) > 3)
    assert [rows for rows, _ in itertools.groupby(tried[:-1])] == [64, 32, 16, 8, 16, 32, 64]


def test_larger_chunks_are_retried_less_often_while_memory_stays_short(voice, watch, monkeypatch):
    tried = rows_tried(voice, watch, monkeypatch, lambda tried: tried[-1] <= 32)
    fitted = [len(list(run)) for rows, run in itertools.groupby(tried) if rows == 32]
    assert fitted[:4] == [8, 16, 32, 64]


@pytest.fixture
def pins(monkeypatch):
    """The sizes that torch is asked to pin. Without a card it only pretends."""

    def empty(size, *, pin_memory, **kind):
        sizes.append(size)
        return real(size, pin_memory=pin_memory and device() == "cuda", **kind)

    gc.collect()  # Earlier jobs give theirs back.
    sizes, real = [], torch.empty
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(pinned, "MAX_PINNED_BYTES", pinned._pinned_bytes + 2**20)
    return sizes


def test_pinned_memory_counts_for_as_long_as_any_of_it_is_held(pins):
    views = [pinned.allocate_pinned(300_000, None)[5:9].view(np.float32) for _ in range(5)]
    assert pins == [2**19] * 2  # The others are plain.
    del views[0]
    assert len(pinned.allocate_pinned(300_000, None)) >= 300_000 and len(pins) == 3
    views.clear()
    for _ in range(5):
        pinned.allocate_pinned(2**20 - 100, None)
    assert pins[3:] == [2**20] * 5


def test_memory_that_cannot_be_pinned_is_plain_and_does_not_count(pins, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("CUDA error: out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", refuse)
        assert len(pinned.allocate_pinned(600_000, None)) == 600_000
    pinned.allocate_pinned(600_000, None)
    assert pins == [2**20]


def test_torch_on_the_cpu_does_not_start_cuda(clips, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("it has started CUDA"))
    extract(device="cpu", backend="torch", jobs=1)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("CUDA error: ECC")]
)
def test_a_device_that_cannot_go_on_fails_the_job_even_when_skipping(ragged, place, watch, error):
    def broken(batch):
        raise error

    watch(broken)
    assert str(error) in refusal(skip_bad="all", **place)


def test_a_device_failure_in_a_long_recording_is_not_skipped(clips, voice, watch):
    def broken(batch):
        if len(batch.owners) > 2000:
            raise RuntimeError("CUDA error: ECC")

    write("long.wav", wav_bytes(np.resize(voice, 600 * 16000)))
    write("wav.scp", "short clips/spk1-utt1.wav\nlong long.wav\n")
    watch(broken)
    assert "ECC" in refusal(skip_bad="all", **where("torch"))


@pytest.mark.only_with("gpu")
def test_a_long_recording_fits_a_small_share_of_a_real_gpu(voice, place):
    samples = np.resize(voice, 3600 * 16000)
    write("hour.wav", wav_bytes(samples))
    torch.cuda.empty_cache()
    # Less than its samples. What earlier tests hold, such as cuBLAS's workspace, counts too.
    allowed = torch.cuda.memory_reserved() + 100e6
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        ours = extract("hour.wav", **place | {"device": "cuda:0"})["hour"]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_close(ours, featkit.fbank(samples))
