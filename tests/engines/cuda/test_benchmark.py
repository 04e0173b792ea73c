"""`make gpu-check`, as far as it goes with no card."""

import os
import subprocess
import sys

import pytest

from tests.support.backends import NOT_BESIDE_A_CARD, need
from tests.support.files import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.only_with("no gpu")]


def output_of(*command):
    need("triton")
    hidden = " ".join([os.environ["UNDECLARED_PACKAGES"], *NOT_BESIDE_A_CARD])
    env = os.environ | {"UNDECLARED_PACKAGES": hidden}
    return subprocess.check_output([sys.executable, "-m", *command], cwd=ROOT, env=env, text=True)


def test_the_gpu_benchmark_runs_from_end_to_end(tmp_path):
    table = output_of("tests.bench.gpu", "--rehearse", f"--storage={tmp_path}")
    assert table.startswith("A rehearsal") and table.count("\n| ") == 8


def test_the_gpu_tests_load_with_no_library_for_audio():
    listed = output_of("pytest", "-q", "--collect-only", "-pno:cacheprovider", "tests/engines/cuda")
    assert "test_module.py" in listed and "skipped" not in listed.splitlines()[-1]
