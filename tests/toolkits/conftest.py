"""Runs each toolkit's side once for all its tests, in whichever worker needs it first."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

from tests.support.files import CLIPS, ROOT, clip_samples
from tests.support.oracles import folder, need, program

RATES = 8000, 16000, 22050, 44100
# A short clip has a few frames. A tiny one has at most one, and some programs refuse it.
SECONDS = {"even": 1.0, "odd": 1.3713, "short": 0.0771, "tiny": 0.0121}
# The module of each side, and its folders of packages.
SIDES = {
    "nemo-3.0": ("nemo", ["current"]),
    "nemo-2.4": ("nemo", ["nemo-2.4", "current"]),
    **{name: (name, ["current"]) for name in ("espnet", "funasr", "speechbrain", "whisper")},
    "wenet": ("wenet", []),
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


def write_clips(place):
    """Speech with a little noise up to Nyquist. The right channel is other speech, and louder."""
    random = np.random.default_rng(0)
    voices = [clip_samples(path)[4000:] / 32768 for path in sorted(CLIPS.iterdir())[:2]]
    voices = np.stack([np.resize(x / abs(x).max(), 32000) for x in voices], axis=1) * [0.4, 0.7]
    (place / "clips").mkdir()
    for rate in RATES:
        both = soxr.resample(voices, 16000, rate) + random.normal(0, 1e-3, (2 * rate, 2))
        for length, seconds in SECONDS.items():
            stereo = both[: int(seconds * rate) | (length == "odd")]
            for layout, samples in {"mono": stereo[:, 0], "stereo": stereo}.items():
                soundfile.write(place / f"clips/{length}-{rate}-{layout}.wav", samples, rate)
    shutil.copy(CLIPS / "spk1-utt1.wav", place / "utt1.wav")


def write_lists(place):
    """Stretches of the mono clips, as NeMo, WeNet and SpeechBrain list them."""
    random, nemo, wenet, speechbrain = np.random.default_rng(0), [], [], ["ID,wav,start,stop"]
    for number in range(200):
        rate = RATES[number % 4]
        key, path = f"u{number:03d}", str(place / f"clips/odd-{rate}-mono.wav")
        start, length = int(random.integers(1, 600)), 25 + 10 * int(random.integers(3, 60))
        times = {"start": start / 1000, "end": (start + length) / 1000}
        wenet.append({"key": key, "wav": path, "txt": "a"} | times)
        if number < 24:
            nemo.append({"audio_filepath": path, "offset": start / 1000, "duration": length / 1000})
            first, stop = random.integers([0, rate // 2], [rate // 4, rate])
            speechbrain.append(f"{key},{path},{first},{stop}")
    for name, rows in {"manifest.json": nemo, "data.list": wenet}.items():
        (place / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (place / "rows.csv").write_text("\n".join(speechbrain) + "\n")


def run_side(module, paths, place):
    place.mkdir()
    write_clips(place)
    write_lists(place)
    # The toolkits need most of the optional packages, which are hidden from a test's children.
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "UNDECLARED_PACKAGES": ""}
    with open(place / "log", "w") as log:
        subprocess.run(
            [sys.executable, ROOT / f"tests/toolkits/sides/of_{module}.py"],
            cwd=place,
            env=os.environ | OFFLINE | variables,
            stdout=log,
            stderr=log,
            timeout=900,
            check=False,
        )


@pytest.fixture
def side(tmp_path_factory):
    """`side(name)` is the folder in which that toolkit has left its models and their inputs."""

    def results(name):
        module, packages = SIDES[name]
        paths = [folder("FEATKIT_TOOLKITS") / each for each in packages]
        need("torch"), need("librosa")
        if name == "whisper":
            program("ffmpeg")
        base = tmp_path_factory.getbasetemp()
        place = Path(base.parent if "PYTEST_XDIST_WORKER" in os.environ else base, name)
        with open(f"{place}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not place.exists():
                run_side(module, paths, place)
        # A side ends with its example.
        assert (place / "example.npz").exists(), (place / "log").read_text()[-4000:]
        return place

    return results
