import sys

import pytest

from tests.support.backends import NOT_BESIDE_A_CARD, where


@pytest.fixture(autouse=True)
def _as_beside_a_card(monkeypatch):
    for package in NOT_BESIDE_A_CARD:
        monkeypatch.setitem(sys.modules, package, None)


@pytest.fixture(params=["torch", pytest.param("triton", marks=pytest.mark.slow)])
def place(request):
    """The backend and device arguments for each back end of our own."""
    return where(request.param)
