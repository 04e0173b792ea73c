import os
import sys

import numpy as np
import pytest

from featkit.streams import folder_sink
from tests.support.files import store, table_of


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_is_never_absent_where_names_can_be_exchanged(monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(folder_sink, "_exchange", lambda *names: False)
    elif sys.platform != "linux":
        pytest.skip("only Linux exchanges names")
    store("npy:out", {"a": np.zeros(1)})
    rename, present = os.rename, []

    def watched(*names):
        rename(*names)
        present.append(os.path.exists("out/a.npy"))

    monkeypatch.setattr(os, "rename", watched)
    store("npy:out", {"a": np.ones(1)})
    assert all(present) == can_exchange
    assert table_of("out")["a"] == 1 and os.listdir() == ["out"]
