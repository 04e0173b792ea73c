"""A dataset cuts segments as its front end says."""

import json
import pickle

import numpy as np
import pytest

import featkit
from featkit import FrontEnd
from tests.support.files import ROOT, write
from tests.support.oracles import need

need("torch")
from featkit.training import AudioDataset, make_loader  # noqa: E402


@pytest.mark.parametrize(
    ("rounding", "first", "stop"),
    [("nearest", 1601, 8000), ("truncate", 1600, 7999), ("truncate-ends", 1600, 8000)],
)
def test_equal_front_ends_cut_the_same_samples(clips, rounding, first, stop):
    write("segments", "utt spk1-utt1 0.10004 0.5\n")  # It starts at sample 1,600.64.
    front = FrontEnd("wenet", segment_rounding=rounding)
    again = FrontEnd.from_config(write("own.conf", front.config()))
    for each in (front, again, pickle.loads(pickle.dumps(front))):
        item = AudioDataset("wav.scp", each, segments="segments", payload="both")[0]
        assert len(item["samples"]) == stop - first
        np.testing.assert_array_equal(item["feats"], featkit.fbank(clips["spk1-utt1"][first:stop]))


def test_a_state_that_was_stored_before_front_ends_had_a_rounding_loads(clips):
    loader = make_loader(AudioDataset("clips", FrontEnd("wenet")), 2)
    loader.load_state_dict(json.loads((ROOT / "tests/data/loader-state-wenet.json").read_text()))
    assert len(list(loader)) == len(loader) - 1
    with pytest.raises(featkit.UsageError, match="the rounding of segments"):
        make_loader(AudioDataset("clips", FrontEnd()), 2).load_state_dict(loader.state_dict())
