"""How flags, configs and presets are laid over one another, and how they are printed."""

from pathlib import Path

import pytest

from tests.support.files import assert_same, extract, run, write
from tests.support.kaldi import kaldi, read_ark
from tests.support.tolerance import assert_close

pytestmark = pytest.mark.usefixtures("clips")


def printed(*flags):
    lines = run("fbank", "--print-config", *flags).stdout.decode().splitlines()
    return dict(line.removeprefix("# featkit: ")[2:].split("=") for line in lines)


def test_a_config_alone_means_kaldis_defaults():
    names = "num-mel-bins", "dither", "sample-frequency"
    write("empty.conf", "# nothing\n")
    assert [printed()[name] for name in names] == ["80", "0", "auto"]
    assert [printed("--config=empty.conf")[name] for name in names] == ["23", "1", "16000"]
    assert printed("--config=empty.conf", "--preset=featkit") == printed()
    assert "preset kaldi" in run("fbank", "--config=empty.conf", "wav.scp", "out.ark").stderr


def test_the_kaldi_preset_has_the_defaults_of_kaldis_help():
    usage = kaldi("compute-fbank-feats", "--help").stderr.decode()
    lines = [line.split() for line in usage.splitlines() if line.startswith("  --")]
    theirs = {words[0][2:]: words[-1].strip('")') for words in lines}
    ours = printed("--preset=kaldi")
    shared = ours.keys() & theirs.keys()
    assert len(shared) > 25 and all(ours[name] == theirs[name] for name in shared)
    del theirs["help"]
    run("fbank", *(f"--{name}={value}" for name, value in theirs.items()), "wav.scp", "out.ark")


def test_flags_beat_later_configs_which_beat_earlier_ones_and_the_preset():
    write("a.conf", "--low-freq=1\n--high-freq=-1\n--dither=1\n")
    write("b.conf", "--High_Freq=-2\n--dither=2\n--snip-edges\n")
    values = printed("--dither=3", "--preset=lhotse", "--config=a.conf", "--config", "b.conf")
    names = "sample-scale", "low-freq", "high-freq", "snip-edges", "dither"
    assert [values[name] for name in names] == ["1", "1", "-2", "true", "3"]


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--preset=lhotse"],
        ["--preset=kaldi", "--seed=9"],
        ["--preset=wenet", "--low-freq=33.3"],
    ],
)
def test_a_printed_config_gives_the_same_features_again(flags):
    write("segments", "a spk1-utt1 0.10004 1\n")
    write("printed.conf", run("fbank", "--print-config", *flags).stdout)
    run("fbank", *flags, "--segments=segments", "wav.scp", "direct.ark")
    assert_same(extract(config=Path("printed.conf"), segments="segments"), read_ark("direct.ark"))


def test_kaldi_accepts_a_printed_config():
    write("printed.conf", run("fbank", "--print-config", "--window-type=sine").stdout)
    kaldi("compute-fbank-feats", "--config=printed.conf", "scp:wav.scp", "ark:kaldi.ark")
    ours = extract(window_type="sine")
    for key, theirs in read_ark("kaldi.ark").items():
        assert_close(ours[key], theirs)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--num-mel-bin=40", "--num-mel-bins"),
        ("--dither=0,5", "with a point"),
        ("--use-energy=yes", "true or false"),
        ("--high-freq=9000", "0 to 8000 Hz"),
        ("--output-format=htk", "htk:DIR"),
        ("--utt2spk=ark:utt2spk", "only for --vtln-map"),
    ],
)
def test_a_bad_option_is_status_2_as_a_flag_and_1_with_its_line_in_a_config(line, cause):
    assert cause in run("fbank", "--preset=kaldi", line, "wav.scp", "a.ark", status=2).stderr
    write("a.conf", f"# comment\n{line}\n")
    stderr = run("fbank", "--config=a.conf", "wav.scp", "a.ark", status=1).stderr
    assert "a.conf:2: " in stderr and cause in stderr


@pytest.mark.parametrize("line", ["dither=0", "--dither 0", "--dither"])
def test_a_config_line_that_is_no_option_is_refused(line):
    write("a.conf", line)
    assert "a.conf:1: " in run("fbank", "--config=a.conf", "wav.scp", "a.ark", status=1).stderr


@pytest.mark.parametrize("flag", ["--config=outer.conf", "--then=add-deltas --config=outer.conf"])
def test_a_config_cannot_name_another(flag):
    write("outer.conf", "--config=inner.conf\n")
    message = run("fbank", flag, "wav.scp", "out.ark", status=1).stderr
    assert "outer.conf:1: a config cannot name another" in message
