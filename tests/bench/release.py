"""The source of the release, to run beside the present one."""

import compileall
import functools
import os
import subprocess
import sys
from pathlib import Path

import featkit
from tests.support.files import ROOT

RELEASE = "36994d7"
TARGET = 1.05  # the most that any work may take of the release's time or memory


@functools.cache
def environments(folder):
    """The variables that select the present source, and those that select the release."""
    release = folder / "release-source"
    release.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=release, check=True)
    sources = Path(featkit.__file__).parents[1], release.absolute() / "src"
    return [_selecting(source) for source in sources]


def _selecting(source):
    # Under PYTHONDONTWRITEBYTECODE each run would compile the source.
    compileall.compile_dir(source / "featkit", quiet=1)
    env = {"PYTHONPATH": str(source)}
    command = [sys.executable, "-P", "-c", "import featkit; print(featkit.__file__)"]
    found = subprocess.check_output(command, env=os.environ | env, text=True).strip()
    assert Path(found).is_relative_to(source), f"{found} is imported in place of {source}"
    return env
