import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import pytest

from featkit._cli import report
from tests.support.files import FEATKIT, run, write
from tests.support.oracles import need

pytestmark = pytest.mark.usefixtures("clips")


def on_a_terminal(*arguments):
    master, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    job = subprocess.Popen([FEATKIT, *arguments], stderr=terminal, env=env | {"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):
        while data := os.read(master, 4096):
            shown += data
    job.wait()
    return shown.decode()


@pytest.mark.parametrize(
    "line",
    [
        "--num_mel_bins 30 --use_energy wav.scp - --snip_edges=f --high_freq -400",
        "--NUM-MEL-BINS=30 --Use-Energy=T --snip-edges=0 --high-freq=-4e2 -- wav.scp ark:-",
        "--debug-mel --print-args=false --max-feature-vectors=5 --num-mel-bins=30 "
        "--use-energy=1 --snip-edges=FALSE --high-freq=7600 scp:wav.scp ark,b,nf:-",
    ],
)
def test_every_spelling_of_the_flags_means_the_same(line):
    plain = "--num-mel-bins=30 --use-energy=true --snip-edges=false --high-freq=-400 wav.scp -"
    assert run("fbank", *line.split()).stdout == run("fbank", *plain.split()).stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--snip-edges false wav.scp out.ark", "write --snip-edges=false"),
        ("wav.scp", "both AUDIO and OUT"),
        ("wav.scp a.ark a.scp more", "unexpected extra argument"),
        ("--jobs=0 wav.scp out.ark", "--jobs must be"),
        ("--preset=htk wav.scp out.ark", "featkit, kaldi, wenet, lhotse"),
        ("--frame-shift=0 wav.scp out.ark", "in milliseconds"),
        ("--frame_length 0.025 wav.scp out.ark", "in milliseconds"),
        ("wav.scp out.ark --use-energy 0", "write --use-energy=0"),
        ("--segments= wav.scp out.ark", "empty name"),
        ("scp:wav.scp segments ark:-", "goes in --segments"),
        ("wav.scp segments out.ark", "goes in --segments"),
        ("wav.scp /dev/stdout out.scp", "cannot point into a pipe"),
    ],
)
def test_bad_usage_is_status_2(line, cause):
    assert cause in run("fbank", *line.split(), status=2).stderr


def test_a_log_gets_a_plain_summary_and_standard_output_nothing():
    result = run("fbank", "--jobs=2", "wav.scp", "out.ark")
    summary = (
        r"fbank: 4 utterances, 0\.00\d\d hours, 0 skipped; .* times real time on cpu with 2 jobs"
    )
    assert re.match(summary, result.stderr.splitlines()[-1])
    assert not result.stdout and "\x1b" not in result.stderr and "\r" not in result.stderr


def test_a_terminal_gets_a_bar_with_the_time_left():
    write("wav.scp", "".join(f"utt{i} sleep 0.2; cat clips/spk1-utt1.wav |\n" for i in range(3)))
    shown = on_a_terminal("fbank", "--jobs=1", "wav.scp", "out.ark")
    assert re.search(r"2/3 \[\d\d:\d\d<\d\d:\d\d", shown) and "\x1b[1;32mfbank:" in shown


def test_a_long_job_tells_its_log_how_far_it_is(monkeypatch, capsys):
    clock = iter([0, 10, 40, 50])
    monkeypatch.setattr(report.time, "monotonic", lambda: next(clock))
    with report.progress("fbank") as progress:
        for done in (100, 400, 500):
            progress(done, 1000)
    monkeypatch.undo()
    assert capsys.readouterr().err == "fbank: 400 utterances of 1,000, about 60.00 s left\n"


def test_markup_and_control_characters_are_shown_as_text():
    write("wav.scp", b"[bold]a[/oops] \x1b]0;title\x07\xff.wav\n")
    expected = r"[bold]a[/oops]: \x1b]0;title\x07\xff.wav"
    assert expected in run("fbank", "wav.scp", "out.ark", status=1).stderr
    assert expected in on_a_terminal("fbank", "wav.scp", "out.ark")


@pytest.mark.parametrize(
    ("arguments", "heavy"),
    [(["--help"], {"numpy", "llvmlite", "rich"}), (["wav.scp", "a.ark"], {"torch", "kaldiio"})],
)
def test_nothing_slow_is_imported_without_need(arguments, heavy):
    if "torch" in heavy:
        need("torch")  # While it is hidden, featkit could not import it anyway.
    command = [sys.executable, "-X", "importtime", "-m", "featkit", "fbank", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "click" in imported and not heavy & imported


def test_the_plain_job_loads_no_reader_of_tables_or_manifests(clips):
    code = """if True:
        import sys, featkit
        featkit.extract_fbank("wav.scp", "out.ark", "out.scp", device="cpu")
        print(*sys.modules)
    """
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    unneeded = "_tables.formats.registry", "_tables.catalog", "_corpus.manifests", "_parts"
    assert "featkit._job.job" in loaded
    assert not loaded & {f"featkit.{name}" for name in unneeded}
