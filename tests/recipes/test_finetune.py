import filecmp
import os
import shutil
import subprocess

import pytest

from tests.support.files import CLIPS, ROOT, environment
from tests.support.oracles import folder, need


@pytest.mark.slow
def test_a_killed_fine_tuning_ends_with_the_weights_of_an_unbroken_one():
    model = folder("FEATKIT_WHISPER")
    need("transformers")

    def start(out, *flags):
        command = [ROOT / "recipes/finetune/run.sh", CLIPS, out, model, "--batch-size=1", *flags]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, text=True, env=environment(), **streams)

    said = start("unbroken", "--steps=5", "--workers=0").communicate()[0]
    assert "model-labelled" in said and "step 5 epoch 1" in said, said
    os.mkdir("broken")
    shutil.copy("unbroken/train.jsonl", "broken")
    with start("broken", "--steps=5", "--workers=2") as killed:
        next(line for line in killed.stdout if line.startswith("step 2"))
        killed.kill()
    assert not os.path.exists("broken/model")
    shutil.copytree("broken", "early")
    assert "resuming after step 2" in start("broken", "--steps=5").communicate()[0]
    assert start("early", "--steps=2").communicate()[0]
    weights = [f"{name}/model/model.safetensors" for name in ("unbroken", "broken", "early")]
    assert [filecmp.cmp(weights[0], other, shallow=False) for other in weights[1:]] == [True, False]
