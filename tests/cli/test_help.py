"""Help, and completion in a real bash."""

import re

import click
import pytest

from featkit._cli.main import cli
from featkit._frontend.kinds import FEATURE_KINDS
from tests.support.files import bash

COMPLETE = """eval "$(_FEATKIT_COMPLETE=bash_source featkit)"
compopt() { echo "$*"; }  # The real one works only at a prompt.
offer() {
  COMP_WORDS=(featkit "$@") COMP_CWORD=$# COMPREPLY=()
  echo $(_featkit_completion featkit; echo "${COMPREPLY[@]}")
}
"""


@pytest.mark.parametrize("name", cli.commands)
def test_each_help_has_examples_and_groups_its_options(name):
    text = click.Context(cli.commands[name], info_name=name).get_help()
    headings = re.findall("^([A-Z][A-Za-z ]+):$", text, re.M)
    assert f"    featkit {name} " in text
    assert name == "kaldi" or (len(headings) >= 3 and "Options" not in headings)


@pytest.mark.parametrize("name", FEATURE_KINDS)
def test_a_long_help_opens_with_the_few_flags_that_most_need(name):
    text = click.Context(cli.commands[name], info_name=name).get_help()
    heading, section = re.search(r"^([A-Z].*):\n((?:  .*\n)+)", text, re.M).groups()
    flags = re.findall(r"^  (--[\w-]+)", section, re.M)
    assert heading == "Most used" and "--skip-bad" in flags and len(flags) <= 10
    assert all(len(re.findall(rf"^  {flag}[ \[]", text, re.M)) == 1 for flag in flags)


def test_bash_completes_commands_flags_values_and_files():
    cases = {
        "mf": "mfcc",
        "mfcc --num-c": "--num-ceps",
        "fbank --window-type ha": "hamming hanning",
        "fbank --compress wa": "-o default",
        "convert --config missing.conf feats.scp ou": "-o default",
    }
    result = bash(COMPLETE + "".join(f"offer {words}\n" for words in cases))
    assert result.stdout.decode().splitlines() == list(cases.values()) and not result.stderr
