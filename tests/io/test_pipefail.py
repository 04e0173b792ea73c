"""A failure anywhere in a pipeline counts, and a program that is only cut off does not."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile

from featkit._io.processes import shell_arguments
from tests.support.files import FEATKIT, features_of, refusal_of, run, store, wav_bytes, write
from tests.support.kaldi import program
from tests.support.oracles import kaldi_program
from tests.support.reference import reference_fbank
from tests.support.tolerance import assert_close

# /bin/sh is dash on Debian, and bash on Red Hat and macOS.
SHELLS = ["/bin/sh", "bash"]


def in_shell(name, arguments):
    done = subprocess.run(
        ["sh", *arguments],
        executable=shutil.which(name),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=30,
    )
    return done.returncode, done.stdout


@pytest.mark.parametrize("name", SHELLS)
@pytest.mark.parametrize(
    "command",
    [
        "echo a|tr a b|tr b c",
        r"""echo 'a|b' "c|d" e\|f "it's" '"' | cat # | false""",
        r"""sh -c "echo \"a | b\" | tr a c" | cat""",
        """echo "$(echo ")|" | cat)" `echo a | cat` $((1 | (2 << 1))) | cat""",
        """echo ${none:-a|b} "${none:-"|"}" "${none:-a}'" $ a#b "<(" | cat""",
        "echo a | false || echo b | cat",
        "false | false || echo instead",
        "true || echo a | cat",
        "{ false || true; } | echo forgiven",
        "! echo a | grep b && echo none",
        "cd . || exit; x=1; echo $x | cat; echo $x",
        "set -eu -- a b; echo $2 | cat; echo $#",
        "echo a | exit 3",
        "echo a | exec cat",
        "echo a | (cat; echo b | cat) | { cat; echo }; }",
        "for x in do done; do echo $x | cat; done | sort -r",
        "printf 'a\\nb\\n' | while read x; do echo $x$x; done 2> /dev/null | cat",
        "if echo a | grep -q b; then echo c; elif true; then (echo d) fi | cat",
        "case b in a|b) echo c | cat;; (d) echo e;; esac | cat",
        "echo $(case b in a|b) echo c;; esac) | cat",
        "f() { echo $1 | cat; }; f a | cat",
        "echo a >| file; < file cat 2>&1 | cat >&1",
        "echo a > file; exec 9< file 8< file; cat <&9 | cat - /dev/fd/8",
        "echo a |\n  cat \\\n  | cat\necho b",
        "cat <<END | cat\na | b\nEND",
        "echo a | cat & wait",
        "exec >&-; echo a | cat > file",
        "PATH=/nowhere; echo a | read x",
        "yes | head -n 2",
        "set -e; { yes | cat | head -n 2; } > file; cat file",
        "cat /dev/zero | cat | head -c 5 | cat && echo more",
        "(trap '' PIPE; while echo y; do :; done; exit 1) 2> /dev/null | head -n 1",
        "echo 'a | cat",
        "echo a | | cat",
        "echo a |",
        "(echo a | cat",
    ],
)
def test_a_command_with_no_hidden_failure_does_what_the_shell_alone_does(name, command):
    assert in_shell(name, shell_arguments(command)[1:]) == in_shell(name, ["-c", command])


@pytest.mark.parametrize("name", SHELLS)
@pytest.mark.parametrize(
    "command",
    [
        "FAIL | cat",
        "echo a | FAIL | cat",
        "FAIL 2>/dev/null|cat|cat",
        "exit 7 | cat",
        "cd . || exit; FAIL | cat",
        "FAIL | cat; true",
        "FAIL | cat || true",
        "false || FAIL | cat",
        "(FAIL | cat) | cat",
        "{ FAIL | cat; } 2> /dev/null",
        "(set -e; FAIL; true) | cat",
        "set -e; { FAIL; true; } | cat",
        "for x in a b; do FAIL | cat; done",
        "if true; then FAIL | cat; fi",
        "case a in a|b) FAIL | cat;; esac",
        "f() { FAIL | cat; }; f",
        """FAIL "$(echo ')')" $((1 << 2)) ${none:-|} `echo` | cat # it's""",
        "exec 9< /dev/null; FAIL | cat",
        "{ echo a; sleep 0.1; exit 7; } | head -n 1",  # As gzip does, for a wrong checksum.
    ],
)
def test_an_early_stages_failure_becomes_the_commands_status(name, command):
    command = command.replace("FAIL", "sh -c 'echo a; exit 7'")
    assert in_shell(name, ["-c", command])[0] == 0
    assert in_shell(name, shell_arguments(command)[1:])[0] == 7


@pytest.mark.parametrize("last", ["sox -t wav - -t wav -", "ffmpeg -i - -f wav -"])
def test_a_failed_decoder_makes_the_utterance_bad_and_is_quoted(voice, last):
    program("flac"), program(last.split()[0])
    soundfile.write("cut.flac", np.tile(voice, 4), 16000)
    os.truncate("cut.flac", os.path.getsize("cut.flac") // 2)
    message = refusal_of(f"flac -sdc cut.flac | {last} |")
    assert "| in the pipeline, `flac -sdc cut.flac` exited with status 1" in message
    assert "| cut.flac: ERROR" in message and "--skip-bad" in message


def test_a_killed_stage_is_not_bad_audio(voice):
    write("a.wav", wav_bytes(voice))
    assert "was killed" in refusal_of("sh -c 'cat a.wav; kill -9 $$' | cat |", skip_bad="all")


@pytest.mark.parametrize(
    "first",
    [
        "flac -sdc long.flac",
        "sox long.flac -t wav -",
        "ffmpeg -i long.flac -f wav -",
        "ffmpeg -v quiet -i long.flac -f wav -",  # It exits with 1, and does not say why.
    ],
)
def test_a_decoder_may_be_cut_off_by_a_trim(voice, first):
    program("sox"), program(first.split()[0])
    soundfile.write("long.flac", np.tile(voice, 20), 16000)
    features = features_of(f"{first} | sox -t wav - -t wav - trim 0 1 |")
    assert_close(features, reference_fbank(voice[:16000]))


@pytest.mark.parametrize("whose", ["kaldi", "featkit"])
def test_a_table_may_be_cut_off_by_a_program_that_wants_its_start(whose):
    prefix = f"{FEATKIT} kaldi "
    if whose == "kaldi":
        prefix = os.path.dirname(kaldi_program("copy-feats")) + "/"
    store("in.ark", {f"k{i}": np.ones((999, 80), "f4") for i in range(9)})
    copy = f"{prefix}copy-feats ark:in.ark ark:-"
    assert in_shell("/bin/sh", shell_arguments(f"{copy} | {prefix}feat-to-dim ark:- -")[1:]) == (
        0,
        b"80\n",
    )
    assert run("kaldi", "feat-to-dim", f"ark:{copy} | cat |", "-").stdout == b"80\n"
    subset = f"ark:{copy} | {prefix}subset-feats --n=1 ark:- ark:- |"
    assert run("kaldi", "feat-to-len", subset, "ark,t:-").stdout.split() == [b"k0", b"999"]


def test_a_failure_in_the_pipeline_of_an_input_or_an_output_fails_the_job(voice):
    write("wav.scp", f"a {write('a.wav', wav_bytes(voice))}\n")
    failure = run("fbank", "scp:cat wav.scp gone.scp | sort |", "out.ark", status=1)
    assert "gone.scp: No such file" in failure.stderr and not Path("out.ark").exists()
    failure = run("fbank", "wav.scp", "ark:| cat - gone | cat > got", status=1)
    assert "gone: No such file" in failure.stderr and "`cat - gone` exited" in failure.stderr
