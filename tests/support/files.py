"""Inputs for tests, and ways to run featkit on them."""

import os
import struct
import subprocess
import sys
import time
import wave
from pathlib import Path

import numpy as np
import pytest

import featkit
from tests.support.kaldi import read_ark

ROOT = Path(__file__).parents[2]
CLIPS = ROOT / "recipes/demo/clips"
FEATKIT = str(Path(sys.executable).with_name("featkit"))


def run(*arguments, status=0, **settings):
    """The installed command. Its standard error comes back as text."""
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": 120} | settings
    result = subprocess.run([FEATKIT, *map(str, arguments)], **settings)
    result.stderr = result.stderr.decode()
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    return result


def environment():
    """With featkit on the PATH, and Kaldi too unless this is a test that has not declared it."""
    path = [os.path.dirname(FEATKIT), os.environ.get("KALDI_BIN"), os.environ["PATH"]]
    outside_make = {k: v for k, v in os.environ.items() if not k.startswith("MAKE")}
    return outside_make | {"PATH": os.pathsep.join(filter(None, path))}


def bash(script, timeout=120):
    return subprocess.run(
        ["bash", "-c", script], env=environment(), capture_output=True, timeout=timeout
    )


def clip_samples(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2")


def extract(audio="wav.scp", kind="fbank", **options):
    getattr(featkit, f"extract_{kind}")(audio, "out.ark", **{"allow_commands": True} | options)
    return read_ark("out.ark")


def features_of(source, **options):
    """The features of one wav.scp entry."""
    write("one.scp", f"utt {source}\n")
    return extract("one.scp", **options)["utt"]


def refusal(audio="wav.scp", error=featkit.DataError, **options):
    options = {"allow_commands": True} | options
    return refused(featkit.extract_fbank, audio, "out.ark", "out.scp", error=error, **options)


def refusal_of(source, **options):
    write("one.scp", f"utt {source}\n")
    return refusal("one.scp", **options)


def snapshot():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def write(name, contents):
    if isinstance(contents, str):
        contents = contents.encode(errors="surrogateescape")
    Path(name).write_bytes(contents)
    return name


def chunk(name, body, size=None):
    return (
        name
        + struct.pack("<I", len(body) if size is None else size)
        + body
        + b"\0" * (len(body) % 2)
    )


def wav_bytes(samples, rate=16000, *, size=None, before=b"", after=b""):
    """Mono 16-bit WAV, with any length field and any chunks around the samples."""
    form = chunk(b"fmt ", struct.pack("<HHIIHH", 1, 1, rate, 2 * rate, 2, 16))
    data = chunk(b"data", np.asarray(samples, "<i2").tobytes(), size)
    return chunk(b"RIFF", b"WAVE" + form + before + data + after)


def assert_same(ours, theirs):
    assert list(ours) == list(theirs)
    for key in ours:
        np.testing.assert_array_equal(ours[key], theirs[key], key)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def store(output, table, index=None):
    with featkit.write(output, index) as out:
        for key, array in table.items():
            out[key] = array
    return output


def table_of(source, **options):
    return dict(featkit.read(source, **options))


def refused(function, *arguments, error=featkit.DataError, **options):
    """The message that a call is refused with, as the command has it. No file may change."""
    from featkit._errors import (
        command_line_text,  # The benchmarks import this file under the release.
    )

    before = snapshot()
    with pytest.raises(error) as caught:
        function(*arguments, **options)
    assert snapshot() == before
    return command_line_text(caught.value)
