import os
from pathlib import Path

from tests.support.files import extract, refusal, run, wav_bytes, write


def fill(voice, *names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write(name, wav_bytes(voice))


def test_a_folder_is_searched_and_sorted_in_the_c_locale(voice):
    fill(voice, "in/x/b.wav", "in/a.1.WAV", "in/y/z/Z.wav", "in/é.wav", "far/c.wav")
    write("in/._a.wav", "attributes")
    write("in/notes.txt", "not audio")
    os.symlink("../far", "in/link")
    os.symlink("..", "in/x/loop")
    assert list(extract("in")) == ["Z", "a.1", "b", "c", "é"]


def test_one_file_is_keyed_by_its_stem_with_any_extension(voice):
    fill(voice, "in/a.wav", "in/b.bin")
    assert [*extract("in/a.wav"), *extract("in/b.bin")] == ["a", "b"]


def test_names_that_make_bad_keys_are_refused(voice):
    fill(voice, "in/x/a.wav", "in/y/a.wav", "in/a\ab.wav")
    message = refusal("in")
    assert "in/x/a.wav and in/y/a.wav" in message and "contains a control character" in message


def test_spaces_in_a_name_become_underscores(voice):
    fill(voice, "in/Episode 1 - Pilot.wav")
    assert list(extract("in")) == ["Episode_1_-_Pilot"]


def test_the_summary_counts_the_other_files(voice):
    fill(voice, "in/a.wav", "in/b.xyz", "in/x/c.XYZ", "in/README", "in/._a.wav")
    assert "not taken for audio: 2 .xyz, 1 with no extension" in run("fbank", "in", "x.ark").stderr


def test_error_for_a_data_directory_suggests_its_wav_scp():
    os.mkdir("train")
    write("train/wav.scp", "")
    assert "Did you mean train/wav.scp, or --data-dir?" in refusal("train")


def test_a_link_to_a_disk_that_is_not_there_is_refused(voice):
    fill(voice, "in/a.wav")
    os.symlink("../unmounted/speaker2", "in/speaker2")
    assert "in/speaker2 is a link to nothing" in refusal("in")
