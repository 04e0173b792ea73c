"""The two featkits that are compared: the release, and the working tree."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

from tests.support.files import ROOT
from tests.support.oracles import missing, program

RELEASE = "36994d7"


def export_release(folder):
    """Gives the folder for PYTHONPATH."""
    git = subprocess.run([program("git"), "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    if git.returncode:
        missing(f"the commit {RELEASE} ({git.stderr.decode().strip()})")
    with tarfile.open(fileobj=io.BytesIO(git.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder / "src"


class Ending(NamedTuple):
    status: int
    stderr: str


class Side:
    def __init__(self, name, source):
        self.name = name
        self.environment = os.environ | {
            "PYTHONPATH": str(source),
            # With one cache, a side could run the machine code that the other compiled.
            "FEATKIT_CACHE_DIR": os.path.join(os.environ["FEATKIT_CACHE_DIR"], name),
            "CUDA_VISIBLE_DEVICES": "",
            "OPENBLAS_NUM_THREADS": "1",  # Threads do not survive a fork.
        }
        self._child = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("child.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.environment,
            text=True,
        )
        # An installed featkit in its place would be compared with itself, and always pass.
        assert source.samefile(json.loads(self._child.stdout.readline()))

    def run(self, step, folder, stdout=os.devnull):
        stderr = folder.with_name(f"{folder.name}.stderr")
        streams = {"stdin": step.stdin, "stdout": str(stdout), "stderr": str(stderr)}
        action = dict(step.action)
        if self.name == "release":  # It ran every command without being asked to.
            action["arguments"] = [x for x in action["arguments"] if x != "--allow-commands"]
        request = {"folder": str(folder), "action": action, **streams}
        print(json.dumps(request), file=self._child.stdin, flush=True)
        return Ending(int(self._child.stdout.readline()), stderr.read_text(errors="replace"))

    def check(self, step, folder):
        """Runs a step that must end as it says, and gives its standard error."""
        ending = self.run(step, folder)
        assert ending.status == step.status, f"{self.name}: {step}\n{ending.stderr}"
        return ending.stderr

    def close(self):
        self._child.communicate()
