"""The campaigns that harm an input see it if a check is missing."""

import logging
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from featkit._audio.sources import AudioSource
from featkit._parts.files import PartFiles
from tests.stress import damage
from tests.stress.formats import CASES, Case
from tests.stress.settings import Settings
from tests.stress.tally import OTHER, WRONG, Tally
from tests.support.files import store


def faults(campaign, name, share):
    settings = Settings(SimpleNamespace(seed=1, share=share, formats=[name]), Path.cwd())
    return {kind for tally in campaign(settings) for kind in tally.faults}


def test_only_the_warning_that_a_format_names_excuses_other_output():
    def run(**_):
        logging.getLogger("featkit").warning("something else")
        store("out.ark", {"a": np.ones((1, 1))})

    for pattern, is_excused in [("", False), ("a gap", False), ("something", True)]:
        assert damage.judge(Case("", None, run, (), pattern), [], 1, Tally(""), "") == is_excused


def test_a_parts_archive_that_is_trusted_by_size_and_time_is_seen(monkeypatch):
    assert not faults(damage.harmed_bytes, "a part's archive", 0.02)
    monkeypatch.setattr(PartFiles, "is_intact", PartFiles._has_recorded_sizes_and_mtimes)
    assert faults(damage.harmed_bytes, "a part's archive", 0.02) == {WRONG}


def test_a_mixture_of_old_and_new_audio_is_seen(monkeypatch):
    assert not faults(damage.replaced_meanwhile, "wav.scp", 0.5)
    monkeypatch.setattr(AudioSource, "check", lambda *_: None)
    assert WRONG in faults(damage.replaced_meanwhile, "wav.scp", 0.5)


def test_a_run_in_which_nothing_was_replaced_is_a_fault(monkeypatch):
    case = CASES["archive"]
    monkeypatch.setitem(CASES, "archive", case._replace(run=lambda **_: case.run()))
    assert faults(damage.replaced_meanwhile, "archive", 0.05) == {OTHER}
