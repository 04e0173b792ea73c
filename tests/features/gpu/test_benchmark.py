import subprocess
import sys

import pytest

from tests.support.backends import need
from tests.support.files import ROOT


@pytest.mark.slow
@pytest.mark.only_with("no gpu")  # With one, `make gpu-check` runs it in full.
def test_the_gpu_benchmark_runs_from_end_to_end(tmp_path):
    need("triton")
    command = [sys.executable, "-m", "tests.bench.gpu", "--rehearse", f"--storage={tmp_path}"]
    table = subprocess.check_output(command, cwd=ROOT, text=True)
    assert table.startswith("A rehearsal") and table.count("\n| ") == 7
