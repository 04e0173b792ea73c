"""The pytest plugin that hides the oracles from each test, and fails a skip from elsewhere.

A test that suits only some platforms says so with `@pytest.mark.only_with("linux")`.
"""

import platform
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.oracles import Machine, Missing, folder, need

_MACHINE = pytest.StashKey()
_DECLARED = pytest.StashKey()
_NOT_A_SKIP = "Only tests/support/oracles.py and the mark only_with may skip a test"


def _has_gpu():
    need("torch")
    import torch

    return torch.cuda.is_available()


# A closed list, so that no oracle can pass for a platform.
PLATFORMS = {
    "linux": lambda: sys.platform == "linux",
    "x86": lambda: platform.machine() == "x86_64",
    "gpu": _has_gpu,
    "no gpu": lambda: not _has_gpu(),
}


@pytest.fixture(scope="session")
def speech_folder():
    return folder("FEATKIT_SPEECH")


@pytest.fixture(scope="session")
def samples_folder():
    return folder("FEATKIT_SAMPLES")


def pytest_addoption(parser):
    for flag, meaning in {
        "--note-oracles": "add the tests that declare an oracle to FILE",
        "--bare": "run the tests noted in FILE as if no oracle were installed; each must skip",
    }.items():
        parser.addoption(flag, metavar="FILE", type=lambda name: Path(name).resolve(), help=meaning)


def pytest_configure(config):
    config.addinivalue_line("markers", f"only_with(platform): one of {', '.join(PLATFORMS)}")
    scratch = Path(tempfile.mkdtemp(prefix="featkit-oracles-"))
    config.add_cleanup(lambda: shutil.rmtree(scratch))
    config.stash[_MACHINE] = Machine(scratch, bare=bool(config.option.bare))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """What a module imports or declares at its top is declared for all of its tests."""
    if not isinstance(collector, pytest.Module):
        report = yield
    else:
        machine = collector.config.stash[_MACHINE]
        with machine.hiding(imports_declare=True):
            report = yield
        collector.stash[_DECLARED] = machine.declared
    if report.skipped and not report.call.excinfo.errisinstance(Missing):
        _fail(report, f"{_NOT_A_SKIP}: {report.longrepr}")
    return report


def pytest_collection_modifyitems(config, items):
    if config.option.bare:
        noted = set(config.option.bare.read_text().splitlines())
        items[:] = [item for item in items if item.nodeid in noted]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    machine = item.config.stash[_MACHINE]
    with machine.hiding(but=item.getparent(pytest.Module).stash[_DECLARED]):
        result = yield
    # A session's fixture runs only for the first test that asks for it.
    uses_one = machine.declared or {"speech_folder", "samples_folder"} & {*item.fixturenames}
    if uses_one and item.config.option.note_oracles:
        with open(item.config.option.note_oracles, "a") as notes:
            notes.write(f"{item.nodeid}\n")
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for mark in item.iter_markers("only_with"):
        if not PLATFORMS[mark.args[0]]():
            raise Missing(f"only with {mark.args[0]}")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and not call.excinfo.errisinstance(Missing):
        _fail(report, f"{_NOT_A_SKIP}: {call.excinfo.exconly()}")
    elif report.passed and call.when == "call" and item.config.option.bare:
        _fail(report, "It passed, so its oracle was not hidden")
    return report


def _fail(report, message):
    report.outcome, report.longrepr = "failed", message
    vars(report).pop("wasxfail", None)  # pytest would not count it.
