import re
import subprocess

import numpy as np
import pytest

import featkit
from tests.support.data_dirs import read_list
from tests.support.files import CLIPS, ROOT, clip_samples, environment
from tests.support.oracles import folder, need


@pytest.mark.slow
def test_the_stored_states_are_the_models_and_training_learns_their_units():
    model = folder("FEATKIT_WAV2VEC2")
    need("transformers")
    import torch
    from transformers import AutoFeatureExtractor, AutoModel

    command = [ROOT / "recipes/units/run.sh", CLIPS, "out", model, "--epochs=60"]
    printed = subprocess.check_output(command, text=True, env=environment())
    shares = [float(share) for share in re.findall(r"([0-9.]+)% of the masked", printed)]
    assert len(shares) == 60 and shares[0] < 10 and np.mean(shares[-5:]) > 50

    samples = clip_samples(CLIPS / "spk1-utt1.wav") / 32768
    inputs = AutoFeatureExtractor.from_pretrained(model)(samples, sampling_rate=16000)
    with torch.no_grad():
        values = torch.tensor(np.array(inputs["input_values"]))
        layers = AutoModel.from_pretrained(model)(values, output_hidden_states=True).hidden_states
    expected = layers[6][0].numpy()
    stored = featkit.open_table("out/hidden.scp")["spk1-utt1-0000"]
    # One byte holds a column's range in three stretches, of 64, 128 and 63 steps.
    assert (np.abs(stored - expected) <= np.ptp(expected, axis=0) / 63 + 1e-3).all()
    assert len(read_list("out/units")["spk1-utt1-0000"].split()) == len(expected)
    report = featkit.inspect("out/hidden.scp")
    assert (report["frame_rate"], list(report["encodings"])) == (50, ["CM"])
