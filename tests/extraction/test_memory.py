"""Peak memory follows neither the length of an utterance nor the size of the corpus."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from tests.support.files import environment, store, wav_bytes, write

# Megabytes of samples, and so of 80 bins. The shorter already fills the spool's 64 MiB.
SHORTER, LONGER = 72, 216
# A fifth of their difference, so that even a compressed copy would show.
LEEWAY = 28e6
PROBE = """import resource, subprocess, sys
command = ["bash", "-eo", "pipefail", "-c", sys.argv[1]]
subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def peak_bytes(script):
    """Of the largest process. A fresh parent starts it, as a child inherits its parent's peak."""
    command = [sys.executable, "-c", PROBE, script]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return int(result.stdout) * (1 if sys.platform == "darwin" else 1024)


@pytest.fixture(autouse=True)
def _leave_no_large_files(tmp_path):
    yield
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def long_input(tmp_path_factory, voice):
    """Gives a file with one utterance of so many megabytes, made when it is first asked for."""
    folder = tmp_path_factory.mktemp("long")
    # Compiling the kernels takes memory too, which would hide growth in the first case.
    featkit.fbank(voice, subtract_mean=True)

    def path_of(ending, megabytes):
        path, rows = folder / f"{megabytes}.{ending}", megabytes * 10**6 // 320
        if path.exists():
            return path
        if ending in ("wav", "flac"):
            soundfile.write(path, np.resize(voice, 160 * rows), 16000)
        elif ending == "ark":
            store(path, {"long": np.resize(featkit.fbank(voice), (rows, 80))})
        elif ending == "txt":
            write(path, b"long [" + (b"\n" + b" 1" * 80) * rows + b" ]\n")
        elif ending == "npz":
            archive = zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
            with archive, archive.open("long.npy", "w") as member:
                np.save(member, np.ones((rows, 80), "f4"))
        else:
            featkit.pack(path_of("ark", megabytes), path)
        return path

    yield path_of
    shutil.rmtree(folder)


FBANK, CONVERT = "featkit fbank --jobs=2 --device=cpu", "featkit convert --jobs=2"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "script"),
    [
        ("wav", f"{FBANK} $IN out.ark"),
        ("flac", f"{FBANK} $IN out.ark"),
        ("wav", f'echo "long cat $IN |" | {FBANK} - -'),
        ("wav", f"{FBANK} --compress $IN out.ark"),
        ("wav", f"{FBANK} --subtract-mean $IN out.ark"),
        ("wav", f"{FBANK} --parts=2 $IN out.JOB.ark out.scp"),
        ("wav", "featkit inspect --jobs=2 $IN"),
        ("ark", f"{CONVERT} --cmvn=stats --norm-vars $IN out.ark"),
        ("ark", f"cat $IN | {CONVERT} - -"),
        ("ark", f"{CONVERT} $IN out.npz"),
        ("ark", f"{CONVERT} $IN npy:out"),
        ("txt", f"{CONVERT} ark:$IN out.ark"),
        ("npz", f"{CONVERT} $IN out.ark"),
        ("pack", f"{CONVERT} $IN out.ark"),
        ("ark", "featkit slice --jobs=2 $IN segments out.ark"),
        ("ark", "featkit cmvn --jobs=2 $IN out"),
        ("ark", "featkit pack --jobs=2 $IN out"),
        ("ark", "featkit inspect --jobs=2 $IN"),
        ("ark", "featkit inspect --jobs=2 $IN long"),
        ("ark", "featkit inspect --jobs=2 $IN --against $IN"),
    ],
)
def test_memory_does_not_grow_with_the_length_of_an_utterance(long_input, voice, ending, script):
    featkit.compute_cmvn(store("short.ark", {"a": featkit.fbank(voice)}), "stats")
    peaks = []
    for megabytes in (SHORTER, LONGER):
        write("segments", f"most long 1 {megabytes * 10**6 // 32000 - 1}\n")
        peaks.append(peak_bytes(f"IN='{long_input(ending, megabytes)}'; {script}"))
    assert peaks[1] < peaks[0] + LEEWAY and peaks[1] < 300e6


@pytest.mark.slow
def test_memory_does_not_grow_with_the_length_of_a_matrix_that_is_compressed(long_input):
    """Only a quarter of it goes to the spool, so it takes a longer one to fill that."""
    paths = (long_input("ark", megabytes) for megabytes in (280, 480))
    shorter, longer = (peak_bytes(f"{CONVERT} --compress '{path}' out.ark") for path in paths)
    assert longer < shorter + LEEWAY and longer < 300e6


def growth(script, place, few, many):
    """From a list, in.scp, that names one place a few times to one that names it many times."""
    peaks = []
    for count in (few, many):
        write("in.scp", "".join(f"utt{i} {place}\n" for i in range(count)))
        peaks.append(peak_bytes(script))
    return peaks[1] - peaks[0]


def test_memory_does_not_grow_with_the_corpus(voice):
    write("minute.wav", wav_bytes(np.resize(voice, 960000)))
    assert growth(f"{FBANK} in.scp /dev/null", "minute.wav", 30, 300) < 50e6  # of 520 MB more


def test_many_silent_flac_files_are_weighed_by_their_samples():
    soundfile.write("silent.flac", np.zeros(960000, "i2"), 16000)
    assert Path("silent.flac").stat().st_size < 10_000
    assert growth(f"{FBANK} in.scp /dev/null", "silent.flac", 30, 200) < 50e6  # of 330 MB more


def test_wide_features_are_weighed_by_their_own_size(voice):
    write("second.wav", wav_bytes(voice[:16000]))  # 32 kB give 2 MB.
    script = f"{FBANK} --frame-shift=0.25 --num-mel-bins=120 in.scp /dev/null"
    assert growth(script, "second.wav", 12, 70) < 50e6  # of 110 MB more


@pytest.mark.parametrize(
    ("rows", "place", "many"),
    [(24_000, "large.ark:2", 30), slow(24_000, "large.npy", 96), slow(60_000, "large.npy", 24)],
)
def test_large_records_are_packed_a_few_at_a_time(rows, place, many):
    matrix = np.ones((rows, 80), "f4")  # 7.7 MB are just short of long, and 19 MB are long.
    store("large.ark", {"a": matrix})
    np.save("large.npy", matrix)
    assert growth("featkit pack --jobs=2 in.scp out", place, 10, many) < 50e6
