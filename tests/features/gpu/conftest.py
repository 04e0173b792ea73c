import pytest

from tests.support.backends import where


@pytest.fixture(params=["torch", "triton"])
def place(request):
    """The backend and device arguments for each back end of our own."""
    return where(request.param)
