import filecmp
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.files import CLIPS, ROOT, environment, write
from tests.support.oracles import folder, need

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _libraries():
    for name in ("transformers", "accelerate", "datasets"):
        need(name)


def start(*command):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, text=True, env=environment(), **streams)


def finish(process):
    said = process.communicate()[0]
    assert process.returncode == 0, said
    return said


def test_a_killed_fine_tuning_ends_with_the_weights_of_an_unbroken_one():
    model = folder("FEATKIT_WHISPER")

    def recipe(out, *flags):
        return start(ROOT / "recipes/finetune/run.sh", CLIPS, out, model, "--batch-size=1", *flags)

    said = finish(recipe("unbroken", "--steps=5", "--workers=0"))
    assert "model-labelled" in said and said.count("'loss'") == 5, said
    shutil.copytree("unbroken/dataset", "broken/dataset")
    with recipe("broken", "--steps=5", "--workers=0") as killed:
        while killed.poll() is None and not os.path.exists("broken/checkpoint-3"):
            time.sleep(0.01)
        killed.kill()
    assert not os.path.exists("broken/model")
    assert "resuming after step 2" in finish(recipe("broken", "--steps=5", "--workers=2"))
    weights = [f"{x}/model.safetensors" for x in ("broken/model", "unbroken/checkpoint-4")]
    unbroken = "unbroken/model/model.safetensors"
    assert [filecmp.cmp(unbroken, other, shallow=False) for other in weights] == [True, False]


def test_a_ctc_model_is_trained_by_the_same_script():
    model = folder("FEATKIT_WAV2VEC2")
    write("train.csv", "wav,text\n" + "".join(f"{x},SOME WORDS\n" for x in CLIPS.glob("*.wav")))
    script = ROOT / "recipes/finetune/train.py"
    said = finish(start(sys.executable, script, "train.csv", "out", model, "--steps=1"))
    assert "'loss'" in said and "nan" not in said and "unknown" not in said, said
    assert Path("out/model/model.safetensors").exists()
