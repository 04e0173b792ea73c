"""The fixture that runs a test with the kernels for each kind of processor."""

import pytest

from featkit._engines.cpu import backend
from featkit._jit import target

x86_only = pytest.mark.only_with("x86")


@pytest.fixture(params=["", pytest.param("avx2", marks=x86_only), "generic", "16 lanes"])
def processor(request, monkeypatch):
    def forget():
        target.current_target.cache_clear()
        backend._prepare.cache_clear()

    # AVX-512's layout, in whatever registers there are.
    monkeypatch.setitem(target.BASELINES, "16 lanes", (target.CpuTarget("generic", "", 16), None))
    monkeypatch.setenv("FEATKIT_CPU", request.param)
    forget()
    yield
    forget()
