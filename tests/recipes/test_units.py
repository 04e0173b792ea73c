import os
import re
import shutil
import subprocess
import wave

import numpy as np
import pytest

import featkit
from tests.support.data_dirs import read_list
from tests.support.files import CLIPS, ROOT, clip_samples, environment, store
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


@pytest.mark.slow
def test_the_number_of_units_can_be_chosen_and_changed():
    need("torch")
    import torch

    os.mkdir("out")
    states = np.random.default_rng(0).normal(size=(2, 100, 4)).astype("f4")
    store("out/hidden.ark", dict(zip("ab", states, strict=True)), "out/hidden.scp")
    for units in (60, 20):
        command = [ROOT / "recipes/units/run.sh", "unused", "out", "unused", "--epochs=1"]
        subprocess.check_call(command, env=environment() | {"UNITS": str(units)})
        assert len(torch.load("out/model.pt")["2.bias"]) == units


@pytest.mark.slow
def test_a_clip_too_short_for_a_frame_is_named():
    model = folder("FEATKIT_WAV2VEC2")
    need("transformers")
    os.mkdir("audio")
    shutil.copy(CLIPS / "spk1-utt1.wav", "audio")
    with wave.open("audio/short.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(2 * 399))
    command = ["python", ROOT / "recipes/units/store_hidden_states.py", "audio", ".", model]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    assert "short is left out" in done.stderr
    assert list(featkit.open_table("hidden.scp")) == ["spk1-utt1-0000"]
