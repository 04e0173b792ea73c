import importlib.util
import os

import pytest

from tests.support.backends import where

if not importlib.util.find_spec("torch") and not os.environ.get("CI"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(params=["torch", "triton"])
def place(request):
    """The backend and device arguments for each back end of our own."""
    return where(request.param)
