"""Each test runs pytest on a small file, on a machine whose oracles are stand-ins."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.files import ROOT, write

HEAD = """import os, subprocess, sys, pytest
from tests.support.files import bash
from tests.support.oracles import kaldi_program, need, program
def works(script): assert bash(script).returncode == 0
"""
# How each kind of oracle is declared, and a use of it.
USES = {
    "kaldi_bin": ("kaldi_program('fstinfo')", "works('fstinfo')"),
    "kaldi_on_the_path": ("kaldi_program('copy-feats')", "works('copy-feats')"),
    "sox": ("program('sox')", "subprocess.run(['sox'], check=True)"),
    "ffmpeg": ("program('ffmpeg')", "works('command -v ffmpeg')"),
    "package": ("need('webdataset')", "import webdataset"),
    "package_in_a_child": ("need('lhotse')", "works(f'{sys.executable} -m lhotse')"),
    "folder": ("request.getfixturevalue('speech_folder')", "os.environ['FEATKIT_SPEECH']"),
}
DECLARED = "".join(f"def test_{k}(request): {'; '.join(lines)}\n" for k, lines in USES.items())
UNDECLARED = "".join(f"def test_undeclared_{k}(): {use}\n" for k, (_, use) in USES.items())


@pytest.fixture
def outcomes(tmp_path):
    for name in ("kaldi/fstinfo", "bin/copy-feats", "bin/sox", "bin/ffmpeg"):
        Path(name).parent.mkdir(exist_ok=True)
        os.chmod(write(name, "#!/bin/sh\n"), 0o755)
    for name in ("webdataset.py", "lhotse.py", "pytest.ini"):
        write(name, "")
    os.mkdir("tests")

    def run(source, *flags, **variables):
        write("tests/test_it.py", HEAD + source)
        env = {
            "PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, sys.path)]),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "KALDI_BIN": "kaldi",
            "FEATKIT_SPEECH": ".",
        }
        command = [sys.executable, "-m", "pytest", "-p", "tests.support.oracle_hooks", "-v"]
        command += ["--import-mode=importlib", *flags]
        result = subprocess.run(command, env=env | variables, capture_output=True, text=True)
        found = dict(re.findall(r"^tests/test_it.py::test_(\w+) ([A-Z]+)", result.stdout, re.M))
        return result.returncode, found

    return run


def each(outcome, prefix=""):
    return {prefix + name: outcome for name in USES}


def test_an_undeclared_use_fails_even_after_another_test_has_declared_it(outcomes):
    assert outcomes(DECLARED + UNDECLARED) == (1, each("PASSED") | each("FAILED", "undeclared_"))


def test_a_missing_oracle_skips_but_fails_in_ci(outcomes):
    source = DECLARED + "def test_plain(): works('true')\n"
    assert outcomes(source, "--note-oracles=noted")[0] == 0
    assert outcomes(source, "--bare=noted") == (0, each("SKIPPED"))
    assert outcomes(source, "--bare=noted", CI="true") == (1, each("FAILED"))
    write("noted", "tests/test_it.py::test_plain\n")
    assert outcomes(source, "--bare=noted") == (1, {"plain": "FAILED"})


def test_an_import_at_the_top_declares_for_the_whole_module(outcomes):
    source = "import lhotse\ndef test_it(): works(f'{sys.executable} -m lhotse')\n"
    assert outcomes(source, "--note-oracles=noted") == (0, {"it": "PASSED"})
    assert outcomes(source, "--bare=noted") == (pytest.ExitCode.NO_TESTS_COLLECTED, {})
    assert outcomes(source, "--bare=noted", CI="true") == (pytest.ExitCode.INTERRUPTED, {})


@pytest.mark.parametrize(
    "source",
    [
        "def test_it(): pytest.skip()",
        "def test_it(): pytest.xfail()",
        "def test_it(): pytest.importorskip('no_such_package')",
        "@pytest.mark.skipif(True, reason='')\ndef test_it(): pass",
        "@pytest.mark.only_with('sox')\ndef test_it(): pass",
    ],
)
def test_any_other_skip_fails(outcomes, source):
    status, found = outcomes(source)
    assert status == 1 and found["it"] in ("FAILED", "ERROR")


def test_any_other_skip_of_a_module_fails(outcomes):
    assert outcomes("pytest.importorskip('no_such_package')")[0] == pytest.ExitCode.INTERRUPTED


def test_another_platform_skips_even_in_ci(outcomes):
    source = """import platform; platform.machine = lambda: 'arm64'
@pytest.mark.only_with('x86')
def test_it(): pass"""
    assert outcomes(source, CI="true") == (0, {"it": "SKIPPED"})


def test_no_other_skip_lies_in_wait_for_another_machine():
    ways = r"importorskip|collect_ignore|ignore_collect|\b(pytest|mark)\.(skip|xfail)|SkipTest"
    paths = (ROOT / "tests").rglob("*.py")
    found = {str(path.relative_to(ROOT)) for path in paths if re.search(ways, path.read_text())}
    assert found == {"tests/support/oracles.py", "tests/support/test_oracles.py"}
