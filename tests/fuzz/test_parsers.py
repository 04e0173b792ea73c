import subprocess
import sys

from tests.support.backends import need
from tests.support.files import ROOT


def test_a_short_seeded_run_finds_nothing(tmp_path):
    need("atheris")
    command = [
        sys.executable,
        "-m",
        "tests.fuzz.parsers",
        tmp_path / "corpus",
        "-seed=1",
        "-runs=20000",
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0 and "Done 20000 runs" in result.stderr, (
        result.stdout + result.stderr[-3000:]
    )
