"""A failure reaches whoever reads the stream."""

import os
import select
import subprocess
from pathlib import Path

import kaldiio
import numpy as np
import pytest

from tests.support.files import FEATKIT, bash, run, snapshot, store, wait_until, wav_bytes, write
from tests.support.kaldi import kaldi

pytestmark = pytest.mark.usefixtures("clips")

GOOD = "".join(f"utt{i} cat clips/spk1-utt1.wav |\n" for i in range(5))


@pytest.mark.parametrize(
    "script",
    [
        "featkit fbank wav.scp - > got",
        "featkit fbank - ark:- < wav.scp | cat > got",
        "featkit fbank <(cat wav.scp) ark,f:- > got",
        "featkit fbank 'scp:cat wav.scp |' 'ark:| gzip | gunzip > got'",
        "mkfifo fifo; cat fifo > got & featkit fbank wav.scp fifo; wait",
        "(echo x; featkit fbank wav.scp /dev/stdout) > both; tail -c +3 both > got",
    ],
)
def test_streams_carry_the_bytes_of_the_file(script):
    run("fbank", "wav.scp", "out.ark")
    assert bash(f"set -eo pipefail; {script}").returncode == 0
    assert Path("got").read_bytes() == Path("out.ark").read_bytes()


@pytest.mark.parametrize("output", ["ark:-", "ark,t:-", "ark,f:-"])
@pytest.mark.parametrize("last", ["late false |\n", "early gone.wav\n"])
def test_a_failed_job_fails_its_reader(output, last):
    write("wav.scp", GOOD + last)
    stream = run("fbank", "wav.scp", output, status=1).stdout
    assert (b"utt4 " in stream) == last.startswith("late")
    with pytest.raises(Exception):  # noqa: B017
        list(kaldiio.load_ark(write("got.ark", stream)))
    reader = kaldi("copy-feats", "ark:-", "ark:/dev/null", input=stream, check=False)
    assert reader.returncode != 0


@pytest.mark.parametrize("output", ["ark:-", "ark,t:-"])
def test_a_killed_job_fails_its_reader(output):
    write("wav.scp", GOOD + "stuck touch waiting; sleep 300 |\n")
    with open("got.ark", "wb") as file:
        job = subprocess.Popen([FEATKIT, "fbank", "--jobs=1", "wav.scp", output], stdout=file)
    wait_until(Path("waiting").exists)
    job.kill()
    job.wait()
    assert b"utt4 " in Path("got.ark").read_bytes()
    assert kaldi("copy-feats", "ark:got.ark", "ark:/dev/null", check=False).returncode != 0


def test_an_output_command_sees_a_late_failure_and_never_starts_for_an_early_one():
    write("wav.scp", GOOD + "early gone.wav\n")
    run("fbank", "wav.scp", "ark:| cat > got", status=1)
    assert not Path("got").exists()
    write("wav.scp", GOOD + "late false |\n")
    run("fbank", "wav.scp", "ark:| cat > got", status=1)
    assert Path("got").read_bytes().endswith(b"featkit-failed \0BFM \4")


@pytest.mark.parametrize("command", ["cat > /dev/null; exit 3", "exit 3"])
def test_a_failed_output_command_fails_the_job(command):
    result = run("fbank", "--write-utt2dur=dur", "wav.scp", f"ark:| {command}", status=1)
    assert "exited with status 3" in result.stderr and not Path("dur").exists()


@pytest.mark.parametrize("arguments", [["wav.scp", "-"], ["--print-config"], ["--help"]])
def test_a_closed_standard_output_exits_quietly_with_status_141(arguments):
    run("fbank", "wav.scp", "out.ark")
    reading, writing = os.pipe()
    os.close(reading)
    assert run("fbank", *arguments, stdout=writing, status=141).stderr == ""


@pytest.mark.only_with("linux")  # for /dev/full
def test_a_full_device_is_an_error():
    assert "No space left" in run("fbank", "wav.scp", "/dev/full", status=1).stderr


def test_an_index_on_a_pipe_comes_when_its_archive_is_in_place():
    run("fbank", "wav.scp", "ark,scp:out.ark,| cat > /dev/null; cp out.ark seen.ark")
    assert Path("seen.ark").read_bytes() == Path("out.ark").read_bytes()


def test_a_command_line_that_cannot_be_parsed_fails_its_reader_too():
    assert run("fbank", "--num-mel-binz=4", "wav.scp", "ark:-", status=2).stdout.endswith(b"FM \4")


def test_a_failed_side_output_keeps_the_index_from_appearing():
    run("fbank", "--write-utt2dur=ark,t:| cat; false", "wav.scp", "out.ark", "out.scp", status=1)
    assert not Path("out.scp").exists()


def test_closed_standard_streams_neither_spoil_nor_swallow_the_output():
    assert bash("featkit fbank wav.scp closed.ark <&- >&- 2>&-").returncode == 0
    assert Path("closed.ark").read_bytes() == run("fbank", "wav.scp", "-").stdout
    assert bash("featkit fbank wav.scp - >&-").returncode == 1


@pytest.mark.only_with("linux")  # for the timeout program
def test_a_child_that_leaves_our_group_does_not_delay_stopping():
    write("wav.scp", "".join(f"u{i} timeout 9 sh -c 'touch {i}; sleep 9'; : |\n" for i in range(2)))
    job = subprocess.Popen([FEATKIT, "fbank", "--jobs=2", "wav.scp", "out.ark"])
    wait_until(lambda: Path("0").exists() and Path("1").exists())
    job.terminate()
    assert job.wait(7) == 143


@pytest.mark.parametrize(
    "script",
    [
        "featkit convert in.ark - >> in.ark",
        "featkit convert in.ark /dev/stdout 1<> in.ark",
        "featkit convert - - < in.ark >> in.ark",
        "featkit convert --jobs=0 in.ark - >> in.ark",
        "featkit convert --no-such-flag in.ark ark:- >> in.ark",
        "featkit fbank wav.scp - >> wav.scp",
        "featkit inspect in.ark >> in.ark",
        "featkit inspect --json in.scp >> in.ark",
        "featkit inspect late.scp.wav >> late.scp.wav",
        "featkit inspect one.scp >> late.scp.wav",
        "trap '' XFSZ; ulimit -f 1; featkit convert large.ark - >> in.ark",
        "featkit fbank --jobs=1 late.scp - >> late.scp.wav",
    ],
)
def test_a_failed_job_leaves_a_file_that_it_appends_to_as_it_was(script):
    store("in.ark", {"a": np.ones((2, 3), "f4")}, "in.scp")
    store("large.ark", {"a": np.ones((99, 80), "f4")})
    write("one.scp", "a late.scp.wav\n")
    write("late.scp", GOOD + "late cat late.scp.wav |\n")
    write("late.scp.wav", "no audio")
    before = snapshot()
    assert bash(script).returncode in (1, 2) and snapshot() == before


def test_a_file_is_not_restored_if_another_program_has_appended_to_it():
    write("wav.scp", GOOD + "late echo theirs >> all.ark; false |\n")
    bash(f"featkit fbank --jobs=1 wav.scp - >> {write('all.ark', 'old')}")
    got = Path("all.ark").read_bytes()
    assert b"theirs" in got and got.endswith(b"featkit-failed \0BFM \4")


@pytest.mark.parametrize(
    "command",
    [
        "convert ark:- ark,f:-",
        "convert --compress ark:- ark,t,f:-",
        "fbank ark:- ark,f:-",
        "fbank --speed=0.9,1 ark:- ark,f:-",
    ],
)
def test_with_flushing_each_result_leaves_before_the_next_input_comes(command):
    name, *rest = command.split()
    arguments = [name, "--jobs=3", *rest]
    matrix = Path(store("a.ark", {"a": np.ones((2, 3), "f4")})).read_bytes()[2:]
    value = matrix if name == "convert" else wav_bytes(np.arange(800))
    entries = [b"key%d %s" % (number, value) for number in range(3)]
    expected = run(*arguments, input=b"".join(entries)).stdout
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([FEATKIT, *arguments], **pipes) as job:
        got = b""
        for number, entry in enumerate(entries, 1):
            job.stdin.write(entry)
            while len(got) < len(expected) * number // len(entries):
                assert select.select([job.stdout], [], [], 10)[0], f"result {number} is held back"
                got += (more := job.stdout.read(2**16))
                assert more
    assert got == expected and job.returncode == 0
