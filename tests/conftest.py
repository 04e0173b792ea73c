import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

import featkit
from tests.support.files import CLIPS, clip_samples
from tests.support.kaldi import read_ark

pytest_plugins = ["tests.support.oracle_hooks"]

# It must be set before Triton is imported, which transformers and torch.compile do too.
if not (os.path.exists("/proc/driver/nvidia") or shutil.which("nvidia-smi")):
    os.environ["TRITON_INTERPRET"] = "1"

# No test may reach the Hub. Otherwise `datasets` reports even the loading of a local file to it.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_kernel_cache(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    of_run = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ["FEATKIT_CACHE_DIR"] = str(of_run / "kernels")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_silent_fallback(request, caplog):
    """A broken Triton kernel must not pass its tests on the torch back end."""
    yield
    if "fallback" not in request.node.name:
        assert not any("self-check" in record.getMessage() for record in caplog.get_records("call"))


@pytest.fixture(scope="session")
def speech(speech_folder):
    """Real speech at 16 kHz, by key."""
    import soundfile  # Not at the top: `make gpu-check` does without it.

    paths = sorted(path for path in speech_folder.rglob("*") if path.suffix in (".flac", ".wav"))
    return {path.stem: soundfile.read(path, dtype="int16")[0] for path in paths[:100]}


@pytest.fixture(scope="session")
def voice():
    """The samples of one of the committed clips."""
    return clip_samples(CLIPS / "spk1-utt1.wav")


@pytest.fixture
def clips():
    """Copies the committed clips here, lists them in wav.scp, and gives their samples by key."""
    paths = sorted(Path(shutil.copytree(CLIPS, "clips")).iterdir())
    Path("wav.scp").write_text("".join(f"{path.stem} {path}\n" for path in paths))
    return {path.stem: clip_samples(path) for path in paths}


@pytest.fixture
def feats(clips):
    """Writes the clips' features to feats.ark and feats.scp, and gives them by key."""
    featkit.extract_fbank("wav.scp", "feats.ark", "feats.scp", device="cpu")
    return read_ark("feats.ark")
