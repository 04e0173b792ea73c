import contextlib
import shutil

import pytest

from tests.release.audio_inputs import write_audio
from tests.release.sides import Side, export_release
from tests.release.table_inputs import write_tables
from tests.support.files import ROOT


@pytest.fixture(scope="session")
def release(tmp_path_factory, _own_kernel_cache):
    source = export_release(tmp_path_factory.mktemp("release"))
    with contextlib.closing(Side("release", source)) as side:
        yield side


@pytest.fixture(scope="session")
def tree(_own_kernel_cache):
    with contextlib.closing(Side("tree", ROOT / "src")) as side:
        yield side


@pytest.fixture(scope="session")
def inputs(tmp_path_factory, release):
    """One folder for both sides, since a part's digest covers the times of its audio files."""
    folder = tmp_path_factory.mktemp("inputs") / "in"
    folder.mkdir()
    write_audio(folder)
    write_tables(folder, release)
    yield folder
    shutil.rmtree(folder)  # It is some hundreds of megabytes.
