"""An aarch64 Python under qemu compiles the kernels, loads them and runs them."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.jit import guest
from tests.support import flac, stored
from tests.support.definitions import assert_as_good
from tests.support.files import ROOT, clip_samples, write
from tests.support.kaldi import read_ark
from tests.support.oracles import folder, program
from tests.support.tolerance import assert_cepstra_close, assert_features_close


def results_on_aarch64():
    # Graviton2's core. With qemu's own default, each call would pay for pointer authentication.
    qemu = [program("qemu-aarch64"), "-cpu", "neoverse-n1"]
    root = folder("FEATKIT_AARCH64")
    libc = "-L", root / "aarch64-conda-linux-gnu/sysroot"
    env = os.environ | {"PYTHONPATH": str(ROOT / "src"), "FEATKIT_CPU": ""}
    subprocess.run([*qemu, *libc, root / "bin/python", guest.__file__, "out"], env=env, check=True)
    return dict(np.load("out.npz"))


@pytest.mark.slow
def test_the_kernels_give_the_same_on_aarch64():
    samples = clip_samples(shutil.copy(stored.CLIP, "clip.wav"))
    write("clip.flac", flac.encode(samples, sizes=(4096,), taps=(29, -15, 1), shift=4))
    shutil.copy(stored.FOLDER / "default.ark", "kaldi.ark")
    there = results_on_aarch64()
    compressed = Path("out.ark").read_bytes()
    here = guest.results()
    assert there["machine"] == "aarch64"
    for name in ("default", "resampled"):
        kaldis = read_ark(stored.FOLDER / f"{name}.ark")["clip"]
        assert_features_close(there[name], kaldis, stored.CASES[name])
    np.testing.assert_array_equal(there["flac"] * 32768, samples)
    assert_as_good(there["whisper"], here["whisper"])
    assert_cepstra_close(there["mfcc"], here["mfcc"])
    np.testing.assert_allclose(there["pitch"], here["pitch"], atol=1e-4)
    np.testing.assert_allclose(there["steps"], here["steps"], atol=1e-4)
    np.testing.assert_allclose(there["compressed"], here["compressed"], atol=1e-5)
    assert compressed == Path("out.ark").read_bytes()
