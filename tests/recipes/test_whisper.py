import runpy

import numpy as np
import pytest

from tests.support import libraries
from tests.support.data_dirs import read_list
from tests.support.files import ROOT, bash
from tests.support.oracles import folder, need

RECIPE = ROOT / "recipes/whisper"


@pytest.mark.slow
def test_the_transcripts_are_those_from_the_models_own_extractor(speech, speech_folder):
    model = folder("FEATKIT_WHISPER")
    need("transformers")
    import transformers

    result = bash(f"'{RECIPE}/run.sh' '{speech_folder}' out '{model}' en", timeout=900)
    assert result.returncode == 0, result.stderr.decode()
    ours = read_list("out/text")
    extract = libraries.through(transformers.AutoFeatureExtractor.from_pretrained(model))
    short = {key: x / np.float32(32768) for key, x in speech.items() if len(x) <= 480_000}
    features = ((key, extract(short[key])) for key in ours if key in short)
    theirs = dict(runpy.run_path(f"{RECIPE}/transcribe.py")["transcripts"](model, features, "en"))
    assert theirs.keys() == short.keys() and all(theirs.values())
    assert {key: ours[key].split() for key in theirs} == theirs
