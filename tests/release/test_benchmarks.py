"""`make bench ARGS=--beside-release` runs today's benchmarks on the release's source."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.sides import export_release
from tests.support.files import ROOT
from tests.support.oracles import need


@pytest.mark.slow
def test_the_benchmarks_import_nothing_that_the_release_lacks(tmp_path):
    need("torch")
    need("kaldi_native_io")
    source = export_release(tmp_path)
    # This peer is installed only by `make bench`.
    code = """if True:
        import sys, unittest.mock
        sys.modules["asrfront"] = sys.modules["asrfront.sensevoice"] = unittest.mock.MagicMock()
        import featkit, tests.bench.turns
        print(featkit.__file__)
    """
    environment = os.environ | {"PYTHONPATH": str(source)}
    found = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)
    assert Path(found.decode().strip()).is_relative_to(source)
