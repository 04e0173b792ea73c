import json
import subprocess
import sys

import pytest

from tests.fuzz.targets import TARGETS
from tests.support.backends import need
from tests.support.files import ROOT

WITH_TWO_FAULTY_TARGETS = """
import os
from tests.fuzz import parsers, targets
targets.TARGETS["raises"] = targets.Target(lambda: [b"1"], int)
targets.TARGETS["dies"] = targets.Target(list, lambda data: os._exit(0))
parsers.main()
"""


@pytest.mark.slow
def test_a_short_seeded_run_finds_only_the_faults_that_were_planted(tmp_path):
    need("atheris")
    need("lilcom")
    need("pyarrow")
    command = [sys.executable, "-c", WITH_TWO_FAULTY_TARGETS, tmp_path, "-seed=1", "-runs=300"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and result.stdout, result.stderr
    *ours, raises, dies = map(json.loads, result.stdout.splitlines())
    expected = [(name, 300, []) for name in TARGETS]
    assert [(x["target"], x["runs"], x["found"]) for x in ours] == expected
    assert "ValueError" in raises["found"][0] and "crashed" in dies["found"][0]
