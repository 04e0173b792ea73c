import os
from pathlib import Path

import pytest

import featkit
from tests.support.files import assert_same, extract, refusal, run, wav_bytes, write

pytestmark = pytest.mark.usefixtures("clips")

LISTS = {
    "segments": "a spk1-utt1 0.10 1.00\nb spk2-utt1 0.25 -1 0\n",
    "warps": "one 0.9\ntwo 1.1\n",
    "utt2spk": "a one\nb two\n",
    "fbank.conf": "--num-mel-bins=30 # few\n--dither=0\n--use-energy\n",
}
OPTIONS = {
    "segments": "segments",
    "config": "fbank.conf",
    "vtln_map": "warps",
    "utt2spk": "utt2spk",
}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: "\ufeff" + text.replace("\n", "\n\ufeff", 1),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", "   ").replace("\n", " \t\n "),
        lambda text: "\n" + text.replace("\n", "\n\n \n"),
        lambda text: text.rstrip("\n"),
    ],
)
def test_lists_as_people_save_them_equal_clean_ones(save):
    lists = LISTS | {"wav.scp": Path("wav.scp").read_text()}
    for name, text in lists.items():
        write(name, text)
    expected = extract(**OPTIONS)
    for name, text in lists.items():
        write(name, save(text))
    assert_same(extract(**OPTIONS), expected)


@pytest.mark.parametrize(
    "name",
    ["发音".encode(), "发音".encode("gbk"), "a\u00a0b\u3000\x85\u2028".encode(), b"$(x);`y`"],
)
def test_keys_and_paths_are_kept_to_the_byte(voice, name):
    write(os.fsdecode(name + b" one.WAV"), wav_bytes(voice))
    write("wav.scp", name + b" " + name + b" one.WAV\n")
    assert run("fbank", "wav.scp", "out.ark", "-").stdout == b"%s out.ark:%d\n" % (
        name,
        len(name) + 1,
    )
    assert Path("out.ark").read_bytes().startswith(name + b" \0B")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a clips/spk1-utt1.wav\na clips/spk1-utt2.wav\n", "wav.scp:2: a is on line 1 too"),
        ("clips/spk1-utt1.wav\n", "wav.scp:1: expected `KEY AUDIO`"),
        ("a,clips/spk1-utt1.wav\n", "not commas"),
        ("a, clips/spk1-utt1.wav\n", "not commas"),
        ("a clips/spk1-utt1.wav\n".encode("utf-16"), "UTF-16"),
        ("\n\n", "wav.scp is empty"),
        ("a\x1b clips/spk1-utt1.wav\n", "control character"),
        ("a" * 4097 + " clips/spk1-utt1.wav\n", "longer than 4096 bytes"),
        ("a " + "b" * 70000, "longer than 65536 characters"),
    ],
)
def test_a_malformed_wav_scp_is_refused_even_when_skipping(text, cause):
    write("wav.scp", text)
    assert cause in refusal(skip_bad="all")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("utt rec start end\n", "header row"),
        ("a spk1-utt1 0,5 1,0\n", "point, not a comma"),
        ("a spk1-utt1 0.5\n", "expected `KEY RECORDING START END [CHANNEL]`"),
        ("a spk1-utt1 1.0 0.5\n", "not after its start"),
        ("a spk1-utt1 -1 0.5\n", "before its recording"),
        ("a spk1-utt1 0 nan\n", "not a number"),
        ("a spk1-utt1 0 1e999\n", "not a number"),
        ("a spk1-utt1 0 1 A\n", "numbered from 0"),
        ("a nobody 0 1\n", "nobody, not in wav.scp"),
    ],
)
def test_a_bad_segment_is_refused_with_its_line(text, cause):
    message = refusal(segments=write("segments", text))
    assert message.startswith("segments:1: ") and cause in message


def test_problems_are_listed_together_before_any_work():
    missing = "".join(f"utt{i} gone{i}.wav\n" for i in range(30))
    write("wav.scp", f"first touch ran |\nlonely\n{missing}")
    message = refusal()
    assert "31 problems; the first 20" in message and "wav.scp:2: expected" in message
    assert "wav.scp:21: utt18: gone18.wav: No such file" in message and "utt19" not in message


def test_only_recordings_in_use_are_checked():
    write("wav.scp", "used clips/spk1-utt1.wav\nunused gone.wav\n")
    assert list(extract(segments=write("segments", "a used 0 1\n"))) == ["a"]


def test_commands_run_only_when_allowed():
    write("wav.scp", "a touch ran; cat clips/spk1-utt1.wav |\n")
    write("fbank.conf", "--vtln-map=ark:touch ran |\n")
    assert "is a command" in run("fbank", "--no-commands", "wav.scp", "a.ark", status=1).stderr
    with pytest.raises(featkit.DataError, match="allow_commands=True"):
        featkit.extract_fbank("wav.scp", "a.ark", skip_bad="all")
    with pytest.raises(featkit.DataError, match=r"fbank\.conf:1: --vtln-map names a shell command"):
        featkit.extract_fbank("clips", "a.ark", config="fbank.conf")
    assert not Path("ran").exists()
    run("fbank", "wav.scp", "a.ark")
    assert Path("ran").exists()
