"""Which back end a job gets. The driver and the card are stand-ins; the choice is real."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from featkit._frontend import backends
from featkit._frontend.kinds import FbankOptions
from tests.support.backends import need
from tests.support.files import run, write

pytestmark = pytest.mark.usefixtures("clips")


@pytest.fixture
def driver(monkeypatch):
    os.mkdir("bin")
    os.chmod(write("bin/nvidia-smi", "#!/bin/sh\n"), 0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def without_torch(*flags):
    hide = "import sys; sys.modules['torch'] = None; from featkit._cli.main import main; main()"
    command = [sys.executable, "-c", hide, "fbank", *flags, "wav.scp", "out.ark"]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_small_job_does_not_import_torch_even_with_a_driver(driver):
    need("torch")
    code = "import sys, featkit as f; f.extract_fbank('clips', 'a'); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_driver_without_the_extra_is_told_once_how_to_get_it(driver):
    result = without_torch()
    assert result.returncode == 0 and result.stderr.count("pip install '.[torch]'") == 1
    assert "pip install" not in without_torch("--device=cpu").stderr


@pytest.mark.parametrize("flag", ["--device=cuda", "--backend=torch"])
def test_asking_for_what_needs_the_extra_is_an_error_without_it(flag):
    result = without_torch(flag)
    assert result.returncode == 2 and "pip install '.[torch]'" in result.stderr
    assert not Path("out.ark").exists()


@pytest.mark.parametrize("flag", ["--device=cuda", "--backend=triton"])
def test_asking_for_a_gpu_is_an_error_without_one(flag):
    need("torch")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert "cannot use cuda" in run("fbank", flag, "wav.scp", "out.ark", env=env, status=2).stderr


@pytest.mark.parametrize(
    "flags", ["--device=gpu", "--backend=numba", "--backend=cpu --device=cuda"]
)
def test_names_that_make_no_sense_are_refused(flags):
    assert (
        flags.split("=")[0] in run("fbank", *flags.split(), "wav.scp", "out.ark", status=2).stderr
    )


def test_triton_on_the_cpu_is_interpreted_without_being_told():
    need("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = run("fbank", "--backend=triton", "--device=cpu", "wav.scp", "out.ark", env=env)
    assert "backend triton" in result.stderr


@pytest.mark.parametrize(
    ("hours", "jobs", "card", "visible", "takes_gpu"),
    [
        (5000, 16, True, "0", True),
        (500, 16, True, "0", False),
        (500, 2, True, "0", True),
        (5000, 16, False, "0", False),
        (5000, 16, True, "", False),
    ],
)
def test_auto_takes_a_gpu_that_repays_its_start(
    driver, monkeypatch, hours, jobs, card, visible, takes_gpu
):
    need("torch")
    from tests.support.cards import pretend

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    pretend(int(card), monkeypatch.setattr)
    chosen = backends.choose_backend("auto", "auto", FbankOptions(), lambda: hours * 3600, jobs)
    assert chosen.device == ("cuda:0" if takes_gpu else "cpu")
