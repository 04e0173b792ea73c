import json
import subprocess
import sys

from tests.fuzz.targets import TARGETS
from tests.support.backends import need
from tests.support.files import ROOT


def fuzz(*arguments):
    need("atheris")
    command = [sys.executable, *arguments, "-seed=1", "-runs=500"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return result, [json.loads(line) for line in result.stdout.splitlines()]


def test_a_short_seeded_run_finds_nothing(tmp_path):
    result, counts = fuzz("-m", "tests.fuzz.parsers", tmp_path)
    expected = [(name, 500, []) for name in TARGETS]
    assert [(x["target"], x["runs"], x["found"]) for x in counts] == expected, result.stderr
    assert result.returncode == 0


def test_an_exception_and_a_crash_are_found(tmp_path):
    script = """
import os
from tests.fuzz import parsers, targets
targets.TARGETS["raises"] = targets.Target(lambda: [b"1"], int)
targets.TARGETS["dies"] = targets.Target(list, lambda data: os._exit(0))
parsers.main()
"""
    result, (raises, dies) = fuzz("-c", script, tmp_path, "raises", "dies")
    assert "ValueError" in raises["found"][0] and "crashed" in dies["found"][0]
    assert result.returncode == 1
