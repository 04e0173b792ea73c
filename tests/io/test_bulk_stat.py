"""The native search for many files, beside `os.stat`."""

import os
import shutil

import pytest

import featkit
from featkit._io.bulk_stat import modes_sizes_and_mtimes
from featkit.training import AudioDataset
from tests.support.files import write


@pytest.mark.only_with("linux")
def test_it_gives_what_os_stat_gives():
    os.mkfifo("fifo")
    os.symlink(write("file", "12345"), "link")
    os.utime("file", ns=(0, -1_500_000_001))
    names = ["file", "link", "fifo", ".", write("é", "")]
    wanted = [(x.st_mode, x.st_size, x.st_mtime_ns) for x in map(os.stat, names)]
    found = modes_sizes_and_mtimes("".join(f"{name}\0" for name in names).encode())
    assert list(zip(*found, strict=True)) == wanted
    assert modes_sizes_and_mtimes(b"file\0missing\0") is None


@pytest.mark.parametrize(
    ("odd", "cause"),
    [("missing.wav", "No such file"), ("empty.wav", "is empty"), (".", "a folder")],
)
def test_a_dataset_names_a_bad_file_among_many(clips, odd, cause):
    write("empty.wav", "")
    shutil.copy("clips/spk1-utt1.wav", "a.wav")
    lines = [f"u{number} a.wav\n" for number in range(600)]
    assert len(AudioDataset(write("good.scp", "".join(lines)), sample_rate=16000)) == 600
    lines[300] = f"u300 {odd}\n"
    with pytest.raises(featkit.DataError, match=f"bad.scp:301: u300: .*{cause}"):
        AudioDataset(write("bad.scp", "".join(lines)), sample_rate=16000)
