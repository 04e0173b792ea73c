"""The working tree takes over a data directory from the release."""

import shutil

import pytest

from tests.release.case import Case, command
from tests.release.comparison import file_differences
from tests.release.directory_cases import DIRECTORIES

pytestmark = pytest.mark.slow

FLAGS = {
    "formats": "mfcc --preset kaldi",
    "segments": "fbank --min-duration 0.1",
    "warps": "mfcc --snip-edges=false --dither 1",
    "bad": "fbank --skip-bad all",
    "long_segments": "fbank --compress",
    "long_damaged": "mfcc --skip-bad 1",
}


@pytest.fixture(params=FLAGS)
def case(request):
    line = f"{FLAGS[request.param]} --data-dir data --parts 3"
    return Case(
        request.param, [command(line), command(f"{line} --part 2")], DIRECTORIES[request.param]
    )


def times_of(folder, pattern):
    return {path: path.stat().st_mtime_ns for path in (folder / "data").rglob(pattern)}


def test_a_finished_directory_is_up_to_date(case, release, tree, inputs, tmp_path):
    folder, (whole, _) = tmp_path / "work", case.steps
    case.lay_out(folder, inputs)
    assert "3 of 3 parts made" in release.check(whole, folder)
    before = shutil.copytree(folder, tmp_path / "before", symlinks=True)
    times = times_of(folder, "raw_*.ark")

    assert "0 of 3 parts made" in tree.check(whole, folder)
    assert len(times) == 3 and times_of(folder, "raw_*.ark") == times
    assert list(file_differences(before, folder)) == []


def test_a_half_made_directory_is_finished(case, release, tree, inputs, tmp_path):
    folder, (whole, one_part) = tmp_path / "work", case.steps
    for side in (release, tree):
        case.lay_out(folder, inputs)
        release.check(one_part, folder)
        times = times_of(folder, "raw_*.2.ark")
        assert "2 of 3 parts made" in side.check(whole, folder)
        assert len(times) == 1 and times_of(folder, "raw_*.2.ark") == times
        folder.rename(tmp_path / side.name)
    assert list(file_differences(tmp_path / "release", tmp_path / "tree")) == []
