"""Every command that writes features takes the same flags for them."""

from pathlib import Path

import numpy as np
import pytest

import featkit
from tests.support.data_dirs import read_list
from tests.support.files import assert_same, run, store, table_of, write
from tests.support.kaldi import kaldi

TO_ARCHIVES = ["fbank", "mfcc", "convert", "slice"]


@pytest.fixture
def job(command, clips, feats):
    """The command's arguments up to OUT, and the matrices that it should write."""
    if command in ("fbank", "mfcc"):
        return [command, "wav.scp"], {key: getattr(featkit, command)(x) for key, x in clips.items()}
    if command == "slice":
        write("segments", "".join(f"{key}-cut {key} 0.5 1\n" for key in feats))
        arguments = ["slice", "--snip-edges=false", "feats.scp", "segments"]
        return arguments, {f"{key}-cut": matrix[50:100] for key, matrix in feats.items()}
    return [command, *["--shuffle=false"] * (command == "pack"), "feats.scp"], feats


@pytest.mark.parametrize("command", TO_ARCHIVES)
@pytest.mark.parametrize(
    ("flags", "form"),
    [
        (["--compress=true"], "ark:-"),
        (["--compress=true", "--compression-method=3"], "ark:-"),
        (["--binary=false"], "ark,t:-"),
    ],
)
def test_compression_and_text_are_those_of_copy_feats(job, flags, form):
    arguments, expected = job
    theirs = kaldi("copy-feats", *flags, f"ark:{store('plain.ark', expected)}", form).stdout
    assert run(*arguments, "-", *flags).stdout == theirs


@pytest.mark.parametrize(
    ("command", "dtype", "output"),
    [
        *((command, "float64", "out.ark") for command in TO_ARCHIVES),
        *((command, "float16", "out.npz") for command in TO_ARCHIVES),
        ("pack", "float16", "out"),
    ],
)
def test_the_type_and_the_side_files_are_as_asked(command, job, clips, dtype, output):
    arguments, expected = job
    run(*arguments, output, f"--dtype={dtype}", "--write-num-frames=frames", "--write-utt2dur=dur")
    assert_same(ours := table_of(output), {key: x.astype(dtype) for key, x in expected.items()})
    assert {matrix.dtype for matrix in ours.values()} == {np.dtype(dtype)}
    assert read_list("frames") == {key: f"{len(matrix)} " for key, matrix in expected.items()}
    lengths, rate = (clips, 16000) if command in ("fbank", "mfcc") else (expected, 100)
    seconds = {key: float(text) for key, text in read_list("dur").items()}
    assert seconds == pytest.approx({key: len(x) / rate for key, x in lengths.items()})


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        *((command, "--compress --dtype=float32", "no --dtype") for command in TO_ARCHIVES),
        *((command, "--dtype=float16", "cannot hold float16") for command in TO_ARCHIVES),
        ("pack", "--compress --dtype=float16", "no --dtype"),
        ("pack", "--binary=false", "in binary form"),
        ("pack", "--dtype=float64", "float32 or float16"),
    ],
)
def test_what_the_output_cannot_hold_is_refused(job, flags, cause):
    assert cause in run(*job[0], "out", *flags.split(), status=2).stderr
    assert not Path("out").exists()
