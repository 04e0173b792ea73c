"""The working tree gives what the release gave, to the byte.

One case runs by its name, or by the start of it:

    pytest tests/release -k long07

The folders of the first cases that differ are kept, and the failure names them.
"""

import shutil
from typing import NamedTuple

import pytest

from tests.release import audio_cases, directory_cases, table_cases
from tests.release.comparison import ending_differences, file_differences, summary, wording

pytestmark = pytest.mark.slow

CASES = [*audio_cases.CASES, *directory_cases.CASES, *table_cases.CASES]
FAILURES_TO_KEEP = 10  # All cases together write gigabytes.


class Outcome(NamedTuple):
    title: str
    differences: list
    released_wording: list
    new_wording: list


def run_case(case, side, root, inputs):
    """Both sides work at one path, since a data directory holds absolute ones."""
    folder = root / "work"
    case.lay_out(folder, inputs)
    endings = [
        side.run(step, folder, folder / f"stdout.{number}")
        for number, step in enumerate(case.steps, 1)
    ]
    return folder.rename(root / side.name), endings


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def outcome(request, release, tree, inputs, tmp_path_factory):
    case, root = request.param, tmp_path_factory.mktemp("case")
    old_folder, old_endings = run_case(case, release, root, inputs)
    for step, ending in zip(case.steps, old_endings, strict=True):
        assert ending.status == step.status, f"the case is wrong: {step}\n{ending.stderr}"
        assert ending.status or summary(ending.stderr) or "featkit inspect" in str(step)
    new_folder, new_endings = run_case(case, tree, root, inputs)

    pairs = zip(old_endings, new_endings, strict=True)
    differences = [line for pair in pairs for line in ending_differences(*pair)]
    differences += file_differences(old_folder, new_folder)
    title = "\n  ".join([f"case {case.name}", *map(str, case.steps)])
    if differences and request.session.testsfailed < FAILURES_TO_KEEP:
        title += f"\nkept in {old_folder} and {new_folder}"
    else:
        shutil.rmtree(root)
    said = ([wording(ending.stderr) for ending in side] for side in (old_endings, new_endings))
    return Outcome(title, differences, *said)


def test_bytes_are_the_same(outcome):
    if outcome.differences:
        pytest.fail("\n".join([outcome.title, *outcome.differences[:10]]), pytrace=False)


def test_wording_is_the_same(outcome):
    assert outcome.new_wording == outcome.released_wording, outcome.title
