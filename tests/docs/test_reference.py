import doctest
import re
import shutil

import pytest

import featkit
from featkit import _limits as limits
from featkit import training
from featkit._corpus.manifests.dialects import COMMON_NAMES, DIALECTS, START_END_PAIRS
from tests.support import reference_page
from tests.support.backends import need
from tests.support.files import CLIPS, ROOT, bash
from tests.support.kaldi import read_ark


def run_examples(subject):
    shutil.copytree(CLIPS, "clips")
    examples = doctest.DocTestParser().get_doctest(subject.__doc__, {}, subject.__name__, None, 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted and not result.failed


def test_the_command_reference_is_current():
    assert reference_page.PAGE.read_text() == reference_page.render(), "run `make docs`"


@pytest.mark.parametrize("name", [name for name in featkit.__all__ if name.islower()])
def test_each_public_function_has_an_example_that_runs(name):
    run_examples(getattr(featkit, name))
    assert f"featkit.{name}" in (ROOT / "docs/python.md").read_text()


@pytest.mark.parametrize("name", sorted(set(training.__all__) - {"PaddedData"}))
def test_each_name_for_training_has_an_example_that_runs(name):
    need("transformers" if name == "TrainerCollator" else "torch")
    run_examples(getattr(training, name))
    assert name in (ROOT / "docs/training.md").read_text()


def test_every_limit_is_stated():
    page = (ROOT / "docs/input.md").read_text()
    for name, value in vars(limits).items():
        if name.isupper():
            spellings = f"{value:,.0f}", f"{value / 2**30:g} GiB"
            assert any(re.search(rf" {spelling}\b", page) for spelling in spellings), name


def test_every_name_of_a_column_is_stated():
    page = (ROOT / "docs/corpora.md").read_text()
    for role, names in COMMON_NAMES.items():
        listed = ", ".join(f"`{name}`" for name in names)
        assert listed in page and (role == "opts" or f"| {role} | {listed} |" in page)
    assert all(f"`{start}` and `{end}`" in page for start, end in START_END_PAIRS)


def test_every_dialect_is_stated():
    page = (ROOT / "docs/corpora.md").read_text()
    for dialect in DIALECTS:
        row = next(line for line in page.splitlines() if line.startswith(f"| {dialect.name} |"))
        assert all(f"`{name}`" in row for mark in dialect.marks for name in mark)


def test_the_demo_extracts_every_clip():
    assert bash(f"'{ROOT}/recipes/demo/run.sh' demo").returncode == 0
    assert list(read_ark("demo/feats.ark")) == sorted(path.stem for path in CLIPS.iterdir())
