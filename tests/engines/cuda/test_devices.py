"""Which card a process takes, and what `auto` does when it fails. The cards are stand-ins."""

import contextlib
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch

import featkit
from featkit._engines.cuda import staging
from featkit._engines.torch_engine import TorchEngine
from featkit._parts import workers
from tests.support import cards
from tests.support.files import assert_same, extract, refusal, table_of
from tests.support.tolerance import assert_close

pytestmark = pytest.mark.only_with("linux")
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"


@pytest.fixture
def machine(monkeypatch):
    """The name of a machine with two cards."""
    cards.pretend(2, monkeypatch.setattr, name := uuid.uuid4().hex)
    return name


@contextlib.contextmanager
def other_process(*names):
    """Another process that sees these cards, and the one that it has taken."""
    code = "import sys; from featkit._engines.cuda.gpu_assignment import assign_gpu\n"
    code += "print(assign_gpu(tuple(sys.argv[1:])), flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, *names], **pipes) as process:
        yield process, names[int(process.stdout.readline())]


def test_processes_spread_over_the_gpus_and_a_killed_one_frees_its_slot():
    a, b, c = (uuid.uuid4().hex for _ in range(3))
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(other_process(a, b, c)) for _ in range(4)]
        assert [card for _, card in started] == [a, b, c, a]
        started[2][0].kill()
        started[2][0].wait()
        assert stack.enter_context(other_process(b, c))[1] == c  # It has other numbers for them.


def test_a_job_takes_the_card_that_is_free_unless_it_names_one(clips, machine):
    def device_of(name):
        return featkit.extract_fbank("wav.scp", "out.ark", device=name).device

    with other_process(f"{machine}-0"):
        assert list(map(device_of, ["cuda", "auto", "cuda:0"])) == ["cuda:1", "cuda:1", "cuda:0"]


@pytest.mark.slow
def test_parts_get_a_process_for_each_card(clips, machine, monkeypatch):
    start = f"\nfrom tests.support.cards import pretend\npretend(2, machine='{machine}')\nserve()"
    program = workers._WORKER_PROGRAM.replace("\nserve()", start)
    monkeypatch.setattr(workers, "_WORKER_PROGRAM", program)
    summary = featkit.extract_fbank("wav.scp", "out.JOB.ark", "out.scp", parts=4, jobs=3)
    assert summary.device == "cuda:0 and cuda:1"
    assert_same(table_of("out.scp"), extract(device="cpu", backend="torch"))


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


FAULTS = {
    "busy": (cards.Card, "__init__", failing(RuntimeError(BUSY))),
    "no start": (torch.cuda, "get_device_properties", failing(torch.cuda.DeferredCudaCallError())),
    "full": (cards.Card, "_run", failing(torch.OutOfMemoryError("CUDA out of memory."))),
    "too old": (TorchEngine, "__call__", failing(RuntimeError("CUDA error: no kernel image"))),
    "wrong": (TorchEngine, "_fft", lambda _, x: torch.ones(len(x), 257, 2)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fallback_to_the_cpu_is_logged_once_and_only_for_auto(
    clips, machine, fault, monkeypatch, caplog
):
    monkeypatch.setattr(*FAULTS[fault])
    monkeypatch.setattr(cards.Card, "batch_bytes", 20_000)
    assert "use --device cpu" in refusal(device="cuda")
    summary = featkit.extract_fbank("wav.scp", "auto.ark", jobs=3)
    assert (summary.device, summary.backend) == ("cpu", "cpu")
    assert caplog.text.count("going on with the CPU") == 1
    extract(device="cpu")
    assert Path("auto.ark").read_bytes() == Path("out.ark").read_bytes()


def test_auto_finishes_on_the_cpu_what_a_card_has_begun(clips, machine, monkeypatch, caplog):
    def breaking(self, *arguments):
        staging.StagedBackend._fill(self, *arguments)
        monkeypatch.setattr(cards.Card, "_fill", failing(RuntimeError("CUDA error: ECC")))

    monkeypatch.setattr(cards.Card, "_fill", breaking)
    monkeypatch.setattr(cards.Card, "batch_bytes", 20_000)
    summary = featkit.extract_fbank("wav.scp", "out.ark", jobs=1)
    assert (summary.device, summary.backend) == ("cuda:0 and cpu", "torch and cpu")
    assert "ECC; going on with the CPU" in caplog.text
    written = table_of("out.ark")
    for key, samples in clips.items():
        assert_close(written[key], featkit.fbank(samples))


def test_auto_keeps_a_named_back_end_when_it_leaves_the_card(clips, machine, monkeypatch):
    def busy(self, device, backend):
        if device.type == "cuda":
            raise RuntimeError(BUSY)
        staging.StagedBackend.__init__(self, device, backend)

    monkeypatch.setattr(cards.Card, "__init__", busy)
    summary = featkit.extract_fbank("wav.scp", "out.ark", backend="torch")
    assert (summary.device, summary.backend) == ("cpu", "torch")
    assert BUSY in refusal(backend="triton")
