"""A part is kept without a warning only if its fingerprint proves that its audio is the same."""

import hashlib
import logging
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit._audio.sources import AudioSource
from featkit._io.inputs import unguarded
from featkit._parts.fingerprint import SourceStamper
from featkit._parts.records import PartRecord
from tests.support.data_dirs import edit, make_data_dir, stored_bytes
from tests.support.files import ROOT, bash, table_of, wav_bytes, write

OLD = np.arange(0, 8000, 10, np.int16)
NEW = OLD[::-1] // 3
SWAPS = {
    "in place": "cp -p new/$x old/$x",
    "renamed": "mv new/$x old/$x",
    "link": "ln -sfn new audio",
    "folder": "mv old gone; mv new old",
}
FORMS = {
    "file": ("a.wav", "a audio/a.wav"),
    "command": ("a.wav", "a cat audio/a.wav |"),
    "entry": ("a.ark", "a audio/a.ark:2"),
    "archive": ("a.ark", None),
    "shard": ("a.tar", None),
    "gzipped shard": ("a.tgz", None),
}
HIDING = [
    "cat $PWD/audio/a.wav",
    "cd audio; cat a.wav",
    "cat audio/a.w*",
    "<audio/a.wav cat",
    "sh script",
]


def shell(script):
    assert bash(f"set -e; {script}").returncode == 0


@pytest.fixture
def twins():
    """Two folders whose files differ in their samples alone. audio/ links to the old one."""
    for name, samples in (("old", OLD), ("new", NEW)):
        os.mkdir(name)
        write(f"{name}/a.wav", wav_bytes(samples))
        write(f"{name}/a.ark", b"a " + wav_bytes(samples))
    shell("""for d in old new; do tar cf $d/a.tar -C $d a.wav; tar czf $d/a.tgz -C $d a.wav; done
        touch -d @1 old/* new/*; ln -s old audio
        mkdir data; echo a a > data/utt2spk; echo cat audio/a.wav > script""")


def of_directory(**flags):
    return featkit.extract_data_dir("data", allow_commands=True, jobs=1, **flags).parts_made


def assert_features(index, samples):
    assert table_of(index)["a"] == pytest.approx(featkit.fbank(samples), abs=0.01)


@pytest.mark.parametrize("swap", SWAPS)
@pytest.mark.parametrize("form", FORMS)
def test_audio_swapped_for_other_of_the_same_size_and_time_is_noticed(twins, form, swap):
    def make():
        if line:
            return of_directory()
        return featkit.extract_fbank(f"audio/{name}", "JOB.ark", "out.scp", parts=1).parts_made

    name, line = FORMS[form]
    write("data/wav.scp", f"{line}\n")
    assert (make(), make()) == (1, 0)
    shell(f"x={name}; {SWAPS[swap]}")
    assert make() == 1
    assert_features("data" if line else "out.scp", NEW)


@pytest.mark.parametrize("command", HIDING)
def test_audio_behind_a_command_that_hides_its_files_is_made_again(twins, caplog, command):
    write("data/wav.scp", f"a {command} |\n")
    of_directory()
    shutil.copy("new/a.wav", "old/a.wav")
    with caplog.at_level(logging.INFO, "featkit"):
        assert of_directory() == 1 and f"whether `{command}" in caplog.text
    assert_features("data", NEW)


def test_an_opaque_part_made_with_part_is_joined_once_with_a_warning(twins, caplog):
    write("data/wav.scp", "a sh script |\n")
    write("script", "echo >> runs; cat audio/a.wav")
    assert of_directory(parts=1, part=1) == of_directory(parts=1, part=1) == 1
    assert of_directory() == 0 and "from --part, though" in caplog.text
    assert Path("runs").read_text() == "\n\n"
    assert of_directory() == 1


@pytest.mark.parametrize(
    "command",
    [
        "/opt/sph2pipe_v2.5/sph2pipe -f wav -p -c 1 a.wav | sox -t wav - -t wav - speed 0.9 |",
        "ffmpeg -ss 00:01:02.5 -i 'a (b).wav' -af 'pan=mono|c0=c1' -f wav pipe:1 2>/dev/null |",
        "wav-reverberate --impulse-response=\"sox 'a (b).wav' -t wav - |\" --snrs='1,2.5' - - |",
        "wav-reverberate --additive-signals='cat a.wav |,cat a.wav |' --x=a.wav - /dev/stdout |",
        "wav-copy a.wav:2 - |",
        "unzip -p a.wav folder/member.wav |",
        "/usr/bin/zcat a.wav 2>&1 | gzip -dc - | tar -xOf - member.wav |",
        "tar xfO a.wav member.wav |",
        "tar --extract --to-stdout --file=a.wav member.wav |",
    ],
)
def test_the_files_of_a_plain_command_are_known(command):
    os.mkdir("wav"), write("a.wav", "x"), write("a (b).wav", "x")
    stamp = SourceStamper(unguarded).stamp(AudioSource(command, kind="command"))
    assert stamp.files and not stamp.is_opaque


@pytest.mark.parametrize(
    "command",
    [
        *("cat ~/a.wav", "cat `ls`", 'cat "$X"', "cat a.{wav,x}", "cat a\\.wav", "cat 'a'.wav"),
        *("sox '*.wav' -", "sox '|./script' -", "sox a.m3u -", "X=/bin/cat script", "cat fifo"),
        *(
            "ffmpeg -i file:a.wav -",
            "ffmpeg -f concat -i a.wav -",
            "ffmpeg -i 'concat:a.wav|b.wav'",
        ),
        *("wav-reverberate --x=a.wav,b.wav - -", "wav-reverberate --x='script a.wav |' - -"),
        *("cat a.wav | script", "catalog a.wav", "wav-copy scp:a.scp -"),
        *("zcat b", "gzip -dc b", "gunzip -rc .", "unzip -p b a.wav", "./sox a.wav -t wav -"),
        *("tar -xO -fa.wav b", "tar -xOfa.wav b", "tar cf - .", "tar -c . | tar -xO"),
        *("wav-reverberate --config=a.wav - -", "sox - - --effects-file a.wav"),
    ],
)
def test_a_command_outside_the_plain_subset_is_opaque(command):
    os.mkfifo("fifo"), write("a.wav", "x"), write("b.gz", "x"), write("sox", "#!/bin/sh\n")
    assert SourceStamper(unguarded).stamp(AudioSource(f"{command} |", kind="command")).is_opaque


def flip(path, at):
    status, data = os.stat(path), bytearray(Path(path).read_bytes())
    data[at] ^= 0x10
    write(path, bytes(data))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_flipped_bit_in_the_statistics_is_noticed():
    featkit.extract_data_dir(data := make_data_dir(), parts=3)
    before = stored_bytes(data)
    flip(data / "data/.featkit/raw_fbank_train.2.stats", 6)
    edit(data / "text", "WORDS", "WORD")
    assert featkit.extract_data_dir(data).parts_made == 1 and stored_bytes(data) == before


def test_a_flipped_bit_in_an_archive_is_noticed_though_its_time_is_set_back():
    featkit.extract_data_dir(data := make_data_dir(), parts=3)
    before = stored_bytes(data)
    time.sleep(0.02)  # Files may be stamped by a coarse clock.
    flip(data / "data/raw_fbank_train.2.ark", 99)
    assert featkit.extract_data_dir(data).parts_made == 1 and stored_bytes(data) == before


@pytest.mark.parametrize(
    ("script", "flags", "reason"),
    [
        ("touch audio/a.wav", {}, "the size or time of its audio"),
        ("rm data/data/raw*", {}, "its own files were removed"),
        ("echo >> data/data/.featkit/*.1.record", {}, "its record is missing, damaged"),
        ("", {"parts": 2}, "the last run had 1 parts"),
        ("chmod u+r audio/a.wav", {}, "replaced, moved or touched"),
    ],
)
def test_the_reason_for_making_a_part_again_is_given(twins, caplog, script, flags, reason):
    write("data/wav.scp", "a audio/a.wav\n")
    with caplog.at_level(logging.INFO, "featkit"):
        assert of_directory() and "again" not in caplog.text
        shell(script)
        assert of_directory(**flags) and reason in caplog.text


STEM = "train/data/.featkit/raw_mfcc_train.1"


def stored_part(version):
    shutil.copytree(ROOT / "tests/data/part-v1", "train")
    shutil.copy(ROOT / f"tests/data/part-v{version}" / f"{STEM[6:]}.record", f"{STEM}.record")
    write("a.wav", wav_bytes(OLD))
    os.utime("a.wav", (1, 1))
    record = PartRecord.decode(Path(f"{STEM}.record").read_bytes())
    names = "train/data/raw_mfcc_train.1.ark", f"{STEM}.stats"
    for name, (_, written) in zip(names, record.files, strict=True):
        os.utime(name, ns=(written, written))  # git keeps no times.
    os.utime(f"{STEM}.record")
    return record


def resume():
    return featkit.extract_data_dir("train", "mfcc", num_ceps=4, skip_bad=1, min_duration=0.02)


def test_a_part_of_version_1_is_joined_with_one_warning_and_its_record_is_upgraded(caplog):
    stored_part(1)
    for summary in (resume(), resume()):
        assert (summary.parts_made, summary.skipped, summary.filtered) == (0, 1, 1)
    assert caplog.text.count("of an earlier featkit") == 1
    matrix = table_of("train")["a-1"]
    assert matrix == pytest.approx(featkit.mfcc(OLD, num_ceps=4), abs=0.01)
    assert table_of("train/cmvn.scp")["a"][0] == pytest.approx([*matrix.sum(axis=0), 3])
    shell("cp -p a.wav b.wav; mv b.wav a.wav")
    assert resume().parts_made == 1


@pytest.mark.parametrize("path", ["a.wav", f"{STEM}.stats", "train/data/raw_mfcc_train.1.ark"])
def test_version_1_does_not_vouch_for_a_file_that_was_touched_later(path):
    stored_part(1)
    while os.stat(path).st_ctime_ns <= os.stat(f"{STEM}.record").st_mtime_ns:
        flip(path, 50)
    assert resume().parts_made == 1


@pytest.mark.parametrize("version", [2, 3])
def test_a_part_of_version_2_or_3_is_joined_if_its_audio_is_the_same_file(version):
    record = stored_part(version)
    assert record.multichannel == ([] if version == 3 else None)
    assert version == 2 or record.encode() == Path(f"{STEM}.record").read_bytes()
    status = os.stat("a.wav")  # What ties a record to its machine cannot be stored.
    record.identity = hashlib.sha256(b"%d %d\n" % (status.st_ctime_ns, status.st_ino)).hexdigest()
    write(f"{STEM}.record", record.encode())
    assert resume().parts_made == 0
