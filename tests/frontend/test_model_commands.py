"""A downloaded model's config runs nothing."""

from pathlib import Path

import numpy as np
import pytest

import featkit
from tests.support.files import refused, store, write


@pytest.mark.parametrize("name", ["touch ran |", "ark:touch ran |", "x; touch ran |"])
def test_a_file_of_cmvn_that_is_a_command_is_refused(name):
    Path("model").mkdir()
    write("model/x; touch ran |", "")  # A file of that name is no safer.
    write("model/config.yaml", f"frontend: WavFrontend\nfrontend_conf:\n  cmvn_file: '{name}'\n")
    assert "--global-cmvn" in refused(featkit.FrontEnd.from_model, "model")
    rows = np.random.default_rng(0).normal(size=(9, 80)).astype("f4")
    featkit.compute_cmvn(store("f.ark", {"a": rows}), "stats")
    assert featkit.FrontEnd.from_model("model", global_cmvn="stats").columns == 80
    assert not Path("ran").exists()
