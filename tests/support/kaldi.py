"""Real Kaldi, from the folder KALDI_BIN or the PATH."""

import os
import shutil
import subprocess

import kaldiio
import pytest


def missing(what):
    """An oracle may be absent on a user's machine, but never in CI."""
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and CI must not skip it")
    pytest.skip(f"{what} is missing")


def program(name):
    return shutil.which(name) or missing(name)


def kaldi_program(name):
    return shutil.which(name, path=os.environ.get("KALDI_BIN")) or program(name)


def kaldi(name, *arguments, check=True, **settings):
    command = [kaldi_program(name), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, timeout=120, **settings)
    assert result.returncode == 0 or not check, result.stderr.decode(errors="replace")
    return result


def read_ark(path):
    return dict(kaldiio.load_ark(str(path)))
