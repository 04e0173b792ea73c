"""Audio and lists that change during a job end it, and backups do not."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from featkit._errors import JobError
from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from tests.support.files import FEATKIT, assert_same, bash, store, table_of, write

CHANGED = "changed while it was being read"


def corpus(folder, extension, value, samples):
    os.mkdir(folder)
    for key in "abc":
        soundfile.write(name := f"{folder}/{key}.{extension}", np.full(samples, value), 16000)
        os.utime(name, (value * 8, value * 8))
    write("wav.scp", "".join(f"{key} audio/{key}.{extension}\n" for key in "abc"))


def extract(script, **flags):
    def progress(*_):
        assert bash(script).returncode == 0

    flags = {"jobs": 1, "device": "cpu", "skip_bad": "all", "progress": progress} | flags
    featkit.extract_fbank("wav.scp", "out.ark", **flags)
    return table_of("out.ark")


@pytest.mark.parametrize("script", ["cp -p new/c.* audio", "cp -alf new/c.* audio", ": > $F"])
@pytest.mark.parametrize("extension", ["wav", "flac", "aiff"])
def test_audio_that_is_replaced_after_it_was_listed_is_never_skipped(extension, script):
    corpus("new", extension, 0.5, 800), corpus("audio", extension, 0.25, 800)
    with pytest.raises(featkit.DataError, match=CHANGED):
        extract(f"F=audio/c.{extension}; {script}")


@pytest.mark.parametrize("script", ["chmod -R u+r audio", "cp -al audio snapshot; rm -r snapshot"])
@pytest.mark.parametrize("extension", ["wav", "aiff"])
def test_a_backup_between_two_segments_does_no_harm(extension, script):
    corpus("audio", extension, 0.25, 200 * 16000)
    write("segments", "".join(f"{n} a {n} {n + 20}\n" for n in range(0, 200, 20)))
    assert_same(extract(script, segments="segments"), extract("", segments="segments"))


@pytest.mark.parametrize("size", [10, -1])
def test_a_list_that_is_written_to_while_it_is_read_is_refused(size):
    os.utime(write("list", "old\n" * 10**6), (1, 1))
    with ChildProcesses() as commands, Inputs(commands).open("list") as file:
        file.read(2**20)
        write("list", "new\n" * 10**6)
        with pytest.raises(JobError, match=CHANGED):
            file.read(size)


def test_an_archive_on_standard_input_that_is_cut_between_entries_is_refused():
    store("in.ark", {f"{n:02d}": np.ones((4000, 80), "f4") for n in range(40)})
    command = [FEATKIT, "convert", "--jobs=1", "ark:-", "ark:-"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with open("in.ark", "rb") as file, subprocess.Popen(command, stdin=file, **pipes) as job:
        job.stdout.read(1)
        os.truncate("in.ark", Path("in.ark").stat().st_size // 40 * 39)
        said = job.communicate()[1].decode()
    assert job.returncode == 1 and f"standard input {CHANGED}" in said
