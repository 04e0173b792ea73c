"""Each program beside Kaldi's, on the same command line."""

import re
import select
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit._commands.kaldi.registry import PROGRAM_NAMES, load_program
from featkit._frontend.steps.options import STEP_USAGES
from featkit._frontend.steps.parsing import STEP_PROGRAMS
from featkit._options.declare import parse_option_value
from tests.support.files import FEATKIT, bash, refused, run, store, table_of, wav_bytes, write
from tests.support.kaldi import kaldi, kaldi_program, ours


@pytest.fixture
def tables(clips):
    """MFCCs, one of them of a single frame, and what the programs take beside them."""
    featkit.extract_mfcc("wav.scp", "all.ark")
    mfcc = table_of("all.ark")
    store("f.ark", mfcc := mfcc | {"spk3-one": mfcc["spk1-utt1"][90:91]}, "f.scp")
    write("utt2spk", "".join(f"{key} {key[:4]}\n" for key in mfcc))
    write("spk2utt", "spk2 spk2-utt1 spk2-utt2\nspk1 spk1-utt1 spk1-utt2\nspk3 spk3-one\n")
    featkit.compute_cmvn("f.scp", "spk.ark", utt2spk="utt2spk")
    featkit.compute_cmvn("f.scp", "ark:utt.ark")
    featkit.compute_cmvn("f.scp", "global")
    random = np.random.default_rng(0)
    store("fmllr.ark", {f"spk{n}": random.normal(size=(13, 14)).astype("f4") for n in (1, 2, 3)})
    rows = "\n".join(" ".join(map(str, row)) for row in random.normal(size=(20, 13)))
    write("lda.mat", f"[\n{rows} ]\n")
    write("row.mat", f"[ {'1 ' * 13}]\n")
    store("vad.ark", {k: (np.arange(len(x)) % 3 < 1).astype("f4") for k, x in mfcc.items()})
    store(
        "short.ark",
        {k: x[: max(1, len(x) - 2), :2] for k, x in reversed(mfcc.items())},
        "short.scp",
    )
    store("sides.ark", {key: x[:200] for key, x in mfcc.items()})
    write("calls", "spk2-utt1 b A\nspk1-utt1 a A\nspk1-utt2 b B\nspk2-utt2 a B\nspk3-one c A\n")
    write("segments", "b spk2-utt1 0.503 1.27\na spk1-utt1 0 1.5\nc spk2-utt1 1.1 1.5\n")
    write("keys", "spk2-utt1 more\nspk1-utt2\n")
    featkit.extract_features("wav.scp", "pitch.ark", features="pitch")


CLOSE = [
    "add-deltas ark:f.ark",
    "add-deltas --delta-order=3 --delta-window=1 --truncate=5 scp:f.scp",
    "add-deltas --delta_order=0 ark:f.ark",
    "apply-cmvn ark:utt.ark ark:f.ark",
    "apply-cmvn --norm-vars global ark:f.ark",
    "apply-cmvn --norm-vars --reverse --skip-dims=0:12 global ark:f.ark",
    "apply-cmvn --utt2spk=ark:utt2spk 'ark:cat spk.ark |' 'ark,s,cs:cat f.ark |'",
    "apply-cmvn-sliding ark:f.ark",
    "apply-cmvn-sliding --norm-vars --center --cmn-window=75 ark:f.ark",
    "apply-cmvn-sliding --center --cmn-window=300 ark:f.ark",
    "apply-cmvn-sliding --norm-vars --cmn-window=50 --min-cmn-window=20 ark:f.ark",
    "transform-feats lda.mat ark:f.ark",
    "transform-feats row.mat ark:f.ark",
    "transform-feats --utt2spk=ark:utt2spk lda.mat ark:f.ark",
    "transform-feats --utt2spk=ark:absent 'cat lda.mat |' ark:f.ark",
    "transform-feats 'cat lda.mat |' ark:f.ark",
    "transform-feats --utt2spk=ark:utt2spk ark:fmllr.ark ark:f.ark",
    "process-kaldi-pitch-feats --delta-pitch-noise-stddev=0 ark:pitch.ark",
    "process-kaldi-pitch-feats --delta-pitch-noise-stddev=0 --add-raw-log-pitch --delay=3 "
    "--pov-scale=1 --pov-offset=2 --pitch-scale=3 --delta-pitch-scale=4 --delta-window=3 "
    "--normalization-left-context=10 --normalization-right-context=0 ark:pitch.ark",
    "compute-cmvn-stats ark:f.ark",
    "compute-cmvn-stats --spk2utt=ark:spk2utt scp:f.scp",
    "compute-cmvn-stats --weights=ark:vad.ark --spk2utt=ark:spk2utt ark:f.ark",
    "compute-cmvn-stats-two-channel calls ark:sides.ark",
    "compute-cmvn-stats-two-channel --quieter-channel-weight=0.5 calls ark:f.ark",
    "compute-cmvn-stats-two-channel calls 'ark:cat sides.ark |'",
    "modify-cmvn-stats --convert-to-mean-and-var ark:spk.ark",
    "copy-matrix --scale=0.1 --apply-exp --apply-power=0.5 ark:f.ark",
    "copy-matrix --apply-log ark:f.ark",
    "copy-matrix --apply-softmax-per-row ark:f.ark",
]
EQUAL = [
    "splice-feats ark:f.ark",
    "splice-feats --left-context=0 --right-context=2 ark:f.ark",
    "apply-cmvn --norm-means=false ark:absent ark:f.ark",
    "subsample-feats --n=3 ark:f.ark",
    "subsample-feats --n=4 --offset=2 ark:all.ark",
    "subsample-feats --n=-2 ark:f.ark",
    "select-feats 0,12-10,3-5 ark:f.ark",
    "select-feats '1 - 3, 7,7,5-0,' ark:f.ark",
    "select-voiced-frames ark:f.ark ark:vad.ark",
    "paste-feats ark:f.ark 'ark,s,cs:cat f.ark |' ark,o,s:f.ark",
    "paste-feats --length-tolerance=2 ark:short.ark ark,s,cs,ncs:f.ark ark,s,ns:short.ark",
    "compute-vad ark:f.ark",
    "compute-vad --vad-energy-threshold=5.5 --vad-energy-mean-scale=0.7 --vad-frames-context=2 "
    "--vad-proportion-threshold=0.12 ark:f.ark",
    "compute-vad --omit-unvoiced-utts --vad-energy-mean-scale=1 --vad-energy-threshold=1 ark:f.ark",
    "modify-cmvn-stats 0:3 ark:spk.ark",
    "copy-feats --compress ark:f.ark",
    "copy-feats --compress=true --compression-method=3 --print-args=false --verbose=2 ark:f.ark",
    "copy-feats 'ark:copy-feats --compress ark:f.ark ark:- |'",
    "copy-feats ark:spk.ark",
    "copy-matrix --scale=2 ark:spk.ark",
    "copy-vector --scale=0.5 --change_dim=250 ark:vad.ark",
    "paste-feats --length-tolerance=2 ark:f.ark ark:short.ark scp:short.scp 'ark:cat short.ark |'",
    "subset-feats --n=2 ark:f.ark",
    "subset-feats --include=keys scp:f.scp",
    "subset-feats --exclude=keys ark:f.ark",
    "feat-to-dim ark:f.ark",
    "feat-to-len scp:f.scp",
    "extract-segments scp:wav.scp segments",
    "extract-feature-segments scp:f.scp segments",
    "extract-feature-segments --snip-edges=false --frame-shift=20 --min-segment-length=0.8 "
    "ark:f.ark segments",
    "wav-copy scp:wav.scp",
    "wav-copy 'ark:wav-copy scp:wav.scp ark:- |'",
    "wav-to-duration scp:wav.scp",
]


def both(line, output="ark:{}"):
    real = Path(kaldi_program("copy-feats")).parent
    words = shlex.split(re.sub("ark:(?=copy-|wav-)", f"ark:{real}/", line))
    ours(*words, output.format("ours"))
    kaldi(*words, output.format("theirs"))


@pytest.mark.parametrize("line", CLOSE)
def test_a_program_gives_kaldis_numbers(tables, line):
    both(line)
    mine, theirs = table_of("ark:ours"), table_of("ark:theirs")
    assert list(mine) == list(theirs) and mine
    for key, matrix in theirs.items():
        assert mine[key].dtype == matrix.dtype
        np.testing.assert_allclose(mine[key], matrix, rtol=2e-5, atol=1e-4, err_msg=key)


@pytest.mark.parametrize("line", EQUAL)
def test_a_program_gives_kaldis_bytes(tables, line):
    both(line)
    assert Path("ours").read_bytes() == Path("theirs").read_bytes() != b""


@pytest.mark.parametrize(
    "line",
    [
        "copy-feats lda.mat",
        "copy-feats --binary=false f.ark:10",
        "copy-matrix --binary=false 'cat global |'",
        "copy-matrix row.mat",
        "copy-vector --binary=false row.mat",
        "paste-feats lda.mat lda.mat",
        "feat-to-dim scp:f.scp",
        "feat-to-dim 'ark:cat f.ark f.ark f.ark |'",
        "wav-copy clips/spk1-utt1.wav",
        "wav-copy 'cat clips/spk1-utt1.wav |'",
    ],
)
def test_a_plain_name_is_one_value_with_no_key(tables, line):
    both(line, "{}")
    assert Path("ours").read_bytes() == Path("theirs").read_bytes() != b""


@pytest.mark.parametrize(
    "line", ["wav-to-duration scp:wav.scp", "feat-to-len ark:f.ark", "compute-vad ark:f.ark"]
)
def test_text_output_equals_kaldis(tables, line):
    both(line, "ark,t:{}")
    assert Path("ours").read_text() == Path("theirs").read_text() != ""


@pytest.mark.parametrize("flags", ["ark,t,b", "ark,b,t", "t,b,ark", "b,ark,t,t", "t,f,nf,p,ark"])
@pytest.mark.parametrize("line", ["feat-to-len ark:f.ark", "copy-vector ark:vad.ark"])
def test_the_last_of_an_outputs_flags_counts(tables, line, flags):
    both(line, flags + ":{}")
    assert Path("ours").read_bytes() == Path("theirs").read_bytes() != b""


@pytest.mark.parametrize("flags", ["scp,np,p", "p,scp", "scp,p,np", "np,p,np,scp"])
def test_the_last_of_an_inputs_flags_counts(tables, flags):
    write("stale.scp", Path("f.scp").read_text() + "z gone.ark:5\n")
    line = "copy-feats", f"{flags}:stale.scp"
    if kaldi(*line, "ark:theirs", check=False).returncode:
        assert "gone.ark" in refused(ours, *line, "ark:ours")
    else:
        ours(*line, "ark:ours")
        assert Path("ours").read_bytes() == Path("theirs").read_bytes()


@pytest.mark.parametrize("output", ["ARK:x", "ark,T:x", "ark:x ", "ark: x", "ark,scp:x, x.scp"])
def test_an_output_that_kaldi_refuses_makes_no_oddly_named_file(tables, output):
    before = sorted(Path().iterdir())
    assert run("kaldi", "feat-to-dim", "ark:f.ark", output, status=2).stderr
    assert run("convert", "f.ark", output, status=2).stderr
    assert sorted(Path().iterdir()) == before
    assert kaldi("copy-feats", "ark:f.ark", output, check=False).returncode


@pytest.mark.parametrize("columns", ["0:5", "2:5,7", "0-12:2", "0-4-8", "1,,2", "1 2", "3,-1", "a"])
def test_columns_that_kaldi_would_misread_are_refused(tables, columns):
    error = run("kaldi", "select-feats", columns, "ark:f.ark", "ark:x", status=2).stderr
    assert "Write 0-12" in error and not Path("x").exists()


def test_a_falling_range_is_as_kaldis_help_describes_it(tables):
    """Kaldi itself reads 12-9 as 1-9: it cuts the first number to the length of the second."""
    ours("select-feats", "12-9", "ark:f.ark", "ark:ours")
    kaldi("select-feats", "12,11,10,9", "ark:f.ark", "ark:theirs")
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()


def test_global_statistics_and_the_sum_of_lengths(tables):
    both("compute-cmvn-stats scp:f.scp", "{}")
    np.testing.assert_allclose(featkit.load("ours"), featkit.load("theirs"), rtol=1e-6)
    total = run("kaldi", "feat-to-len", "scp:f.scp").stdout
    assert total == kaldi("feat-to-len", "scp:f.scp").stdout


def test_long_and_stereo_audio_is_copied_and_cut_as_by_kaldi(voice):
    header = bytearray(wav_bytes(np.resize(voice, 2 * 2**22 + 2)))
    header[22:24], header[28:34] = b"\2\0", (64000).to_bytes(4, "little") + b"\4\0"
    write("wav.scp", f"r {write('r.wav', bytes(header))}\n")
    write("segments", "a r 0 -1 1\nb r 3 4 0\n")
    for line in ("wav-copy scp:wav.scp", "extract-segments scp:wav.scp segments"):
        both(line)
        assert Path("ours").read_bytes() == Path("theirs").read_bytes()
    write("segments", "a r 0 1\n")
    assert "fifth column" in refused(ours, "extract-segments", "scp:wav.scp", "segments", "ark:x")


def test_step_usages_lists_every_step_with_its_argument():
    assert [f"{name} {step.argument}".strip() for name, step in STEP_PROGRAMS.items()] == list(
        STEP_USAGES
    )


@pytest.mark.parametrize("name", PROGRAM_NAMES)
def test_each_of_kaldis_options_is_there_with_its_default(name):
    if name in STEP_PROGRAMS:
        kaldi_folder = Path(kaldi_program("copy-feats")).parent
        assert (kaldi_folder / name).exists(), (
            f"{kaldi_folder} has no {name}. Every row of STEP_MODULES must be one of Kaldi's "
            "programs, since `featkit kaldi --link` offers it as one. Make a step that Kaldi lacks "
            'an option instead: see "Adding to it" in docs/architecture.md.'
        )
    own, *_ = kaldi(name, "--help").stderr.decode().partition("Standard options")
    program = load_program(name)
    for flag, usual in re.findall(r"(?m)^  --(\S+) +: .*default = \"?([^\"\n]*)\"?\)$", own):
        field = program.fields[flag.replace("-", "_")]
        mine = parse_option_value(field, program.defaults.get(field.name, field.default))
        assert mine == pytest.approx(parse_option_value(field, usual)), flag


LOSSES = {
    "apply-cmvn ark{}:some.ark ark:f.ark": "some.ark has nothing for spk1-utt1",
    "apply-cmvn scp{}:stale.scp ark:f.ark": "gone.ark",
    "select-voiced-frames ark:short.ark ark{}:vad.ark": "frames, and its VAD",
    "subsample-feats --n=4 --offset=2 ark{}:f.ark": "none of its 1 frames is left",
    "paste-feats ark:f.ark ark{}:short.ark": "more than 0 apart",
    "paste-feats ark{}:utt.ark ark:some.ark": "some.ark: it has no spk1-utt1",
    "paste-feats ark{}:utt.ark ark,s,cs:some.ark": "some.ark: it has no spk1-utt1",
    "compute-cmvn-stats --spk2utt=ark:spk2utt ark{}:all.ark": "fix_data_dir.sh",
    "subset-feats --include=utt2spk ark{}:all.ark": "utt2spk:5: spk3-one is not in all.ark",
    "extract-segments scp{}:wav.scp brief": "brief:2: b is too short",
    "extract-segments --max-overshoot=0.01 scp{}:wav.scp late": "late:2: b ends at",
    "extract-feature-segments ark{}:f.ark brief": "brief:2: b",
    "extract-feature-segments ark{}:f.ark late": "late:2: b: it ends at",
    "compute-mfcc-feats --dither=0 scp{}:gone.scp": "gone.wav",
    "wav-to-duration scp{}:gone.scp": "gone.wav",
}


@pytest.mark.parametrize("line", LOSSES)
def test_what_kaldi_would_lose_is_an_error_unless_an_input_has_p(tables, clips, line):
    store("some.ark", dict(list(table_of("utt.ark").items())[1:]))
    featkit.convert("some.ark", "stale.scp")
    write("stale.scp", "spk1-utt1 gone.ark:5\n" + Path("stale.scp").read_text())
    write("brief", "a spk1-utt1 0 1\nb spk1-utt1 1 1.05\n")
    write("late", f"a spk1-utt1 0 1\nb spk1-utt1 1 {len(clips['spk1-utt1']) / 16000 + 0.2}\n")
    write("gone.scp", Path("wav.scp").read_text() + "z gone.wav\n")
    assert LOSSES[line] in refused(ours, *shlex.split(line.format("")), "ark:ours")
    both(line.format(",p"), "ark,t:{}" if "duration" in line else "ark,scp:{0},{0}.scp")
    lists = ("ours", "theirs") if "duration" in line else ("ours.scp", "theirs.scp")
    mine, theirs = ([x.split()[0] for x in Path(name).read_text().splitlines()] for name in lists)
    assert mine == theirs != []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("add-delta ark:f.ark ark:x", "Did you mean add-deltas?"),
        ("add-deltas ark:f.ark", "takes IN OUT, and not 1 argument"),
        ("select-voiced-frames ark:f.ark ark:x", "takes IN VAD OUT"),
        ("add-deltas --delta-ordr=1 ark:f.ark ark:x", "--delta-order"),
        ("compute-mfcc-feats --output-format=htk scp:wav.scp ark:x", "not supported"),
        ("copy-feats f.ark ark:x", "some of the arguments are tables"),
        ("apply-cmvn --utt2spk=ark:utt2spk global ark:f.ark ark:x", "Drop --utt2spk"),
        ("select-feats 0-9999999 ark:f.ark ark:x", "cannot be more than"),
        ("wav-copy scp:wav.scp scp:x", "cannot write to"),
        ("wav-copy scp:wav.scp ark,t:x", "no text form"),
    ],
)
def test_a_command_line_that_cannot_be_honoured_is_refused(tables, line, cause):
    assert cause in run("kaldi", *line.split(), status=2).stderr
    assert not Path("x").exists()


def test_a_failure_in_a_pipe_reaches_its_end(tables):
    script = "featkit kaldi add-deltas 'ark:head -c 20000 f.ark |' ark:- | "
    script += "featkit kaldi copy-feats ark:- ark:x"
    assert bash(script).returncode == 1 and not Path("x").exists()
    late = "ark:cat f.ark; exit 3 |"
    assert "status 3" in refused(ours, "paste-feats", "ark:f.ark", late, "ark:x")


def test_links_run_this_featkit_from_anywhere_and_replace_only_their_own(tables):
    for _ in range(2):
        run("kaldi", "--link", "my bin")
    assert sorted(x.name for x in Path("my bin").iterdir()) == sorted(PROGRAM_NAMES)
    Path("featkit").mkdir()
    write("featkit/__init__.py", "raise SystemExit(9)")
    assert bash("PATH='my bin' feat-to-dim scp:f.scp -").stdout == b"13\n"
    write("my bin/copy-feats", "Kaldi's own")
    assert "copy-feats is there already" in run("kaldi", "--link", "my bin", status=1).stderr
    assert Path("my bin/copy-feats").read_text() == "Kaldi's own"


def test_keys_that_only_a_later_table_has_get_a_warning(tables, caplog):
    for later in ("scp:f.scp", "ark:f.ark"):
        ours("paste-feats", "ark:all.ark", later, "ark:x")
    assert caplog.text.count("1 more than the first table, such as spk3-one") == 2


def test_with_the_flush_flag_a_number_is_sent_before_the_next_entry_comes(tables):
    command = [FEATKIT, "kaldi", "feat-to-len", "ark:-", "ark,t,f:-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdin.write(Path(store("one.ark", {"a": np.ones((3, 2), "f4")})).read_bytes())
        child.stdin.flush()
        assert select.select([child.stdout], [], [], 60)[0]
        assert child.stdout.readline() == b"a 3 \n"


def test_a_sorted_pipe_that_lacks_a_key_is_not_read_to_its_end():
    one = np.ones((3, 2), "f4")
    store("first.ark", dict.fromkeys("abc", one))
    line = "paste-feats ark:first.ark ark,s:- ark,f:-"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([FEATKIT, "kaldi", *line.split()], **pipes) as child:
        child.stdin.write(Path(store("later.ark", dict.fromkeys("acd", one))).read_bytes())
        child.stdin.flush()
        assert child.wait(30) == 1  # The pipe is still open.
        assert b"it has no b" in child.stderr.read()


@pytest.mark.parametrize(
    ("first", "later", "flag", "cause"),
    [("abc", "bca", "s", "later.ark is not sorted: a"), ("bca", "abc", "cs", "Drop ,cs")],
)
def test_an_unsorted_table_marked_as_sorted_fails_even_with_p(first, later, flag, cause):
    for name, keys in (("first.ark", first), ("later.ark", later)):
        store(name, {key: np.full((3, 2), ord(key), "f4") for key in keys})
    assert cause in refused(
        ours, "paste-feats", "ark:first.ark", f"ark,p,{flag}:later.ark", "ark:x"
    )
    both("paste-feats ark:first.ark ark,p:later.ark")
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()
