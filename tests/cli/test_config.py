"""A config means the same to the commands on tables as it does to fbank."""

import os

import pytest

from tests.support.files import run, write

pytestmark = pytest.mark.usefixtures("feats")

COMMANDS = [("fbank", "wav.scp"), ("convert", "feats.ark")]


@pytest.mark.parametrize(("command", "source"), COMMANDS)
def test_a_bad_value_names_its_line(command, source):
    write("c.conf", "--compress=yes\n")
    said = run(command, "--config=c.conf", source, "o.ark", status=1).stderr
    assert "c.conf:1: --compress must be true or false" in said


@pytest.mark.parametrize(("command", "source"), COMMANDS)
def test_a_bar_inside_a_name_is_no_command(command, source):
    write("c.conf", "--write-num-frames=a|b\n")
    run(command, "--config=c.conf", source, "o.ark")
    assert os.path.isfile("a|b")


def test_a_config_cannot_name_a_command_to_read_or_to_write():
    lines = [
        "--rejects=| touch RAN",
        "--write-num-frames=ark,t:| touch RAN",
        "--write-utt2dur=ark,scp:x,| touch RAN",
        "--cmvn=touch RAN |[0:1]",
        "--utt2spk=ark:touch RAN |",
        "--then=apply-cmvn 'touch RAN |' --norm-vars",
    ]
    write("c.conf", "\n".join(lines))
    said = run("convert", "--config=c.conf", "feats.ark", "o.ark", status=1).stderr
    assert said.count("names a shell command") == len(lines) and not os.path.exists("RAN")
